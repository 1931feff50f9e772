// Step 4: train a new model on the sheet or the one in use on the review, watch that, and choose between the models.
import { post } from "./api.js";
import { Columns, useChoice } from "./choice.js";
import { Candidates, Comparison } from "./comparison.js";
import { Examples } from "./try.js";
import { Alert, Progress, Unready, byId, counted, duration, html, isRunning, number, submitting, useAction, useApp, useEffect, useKept } from "./ui.js";

const SHOWN_SAMPLES = 4;
const PAUSE_MS = 500;

const Samples = ({ samples }) => samples.map(({ step, inputs, text }) => html`
  <li>
    <span class="badge">Step ${step}</span>
    <div><p class="text" dir="auto">${text || "(nothing yet)"}</p><p class="hint" dir="auto">${inputs}</p></div>
  </li>`);

// A job of training or of learning, from its start to its end.
function Training({ job }) {
  const { state } = useApp();
  const action = useAction();
  const { samples = [], notes = [], warnings = [] } = job.progress;
  const newest = samples.toReversed();
  const model = byId(state.models, job.result?.model);
  const outcome = model ? (job.status === "stopped" ? `Stopped. The best so far is saved as ${model.name}.` : `${model.name} is ready and saved.`)
    : job.result?.model ? "The model of this training has been removed." : "Training was stopped before it had a model.";
  const drafts = html`<p class="hint">The newest comes first. These are quick drafts, which may be cut short.</p>`;
  return html`
    <section class="card" aria-label="Training">
      ${isRunning(job) && html`
        <${Progress} job=${state.stopping ? { progress: {} } : job} title=${state.stopping ? "Stopping, and saving the best so far…" : job.progress.title ? "Working…" : "Getting ready to train…"} />
        <div class="actions">
          <button disabled=${state.stopping} onClick=${() => action.run(() => post("training/stop"))}>Stop and keep the best so far</button>
          <span class="hint">You may close this page. If the app is closed, training can go on later.</span>
        </div>`}
      <div role="status">${job.result && html`<p class="lead">${outcome}</p>`}</div>
      ${job.status === "failed" && html`
        <${Alert} error=${job.error} />
        <button onClick=${() => action.run(() => post(`training/${job.id}/retry`))}>Try again from where it was</button>`}
      <${Alert} error=${action.error} />
      <${Candidates} comparison=${model?.about.comparison} />
      ${model?.id === state.model && html`
        <a class="button main" href="#review">Write and review</a>
        ${state.review?.counts.look + state.review?.counts.pass > 0 && html`<p class="hint">“Write many again” there has it rewrite what is not approved.</p>`}`}
      ${warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      ${samples.length > 0 && isRunning(job) && html`
        <h2>What it writes as it learns</h2>${drafts}<ul class="samples"><${Samples} samples=${newest.slice(0, SHOWN_SAMPLES)} /></ul>`}
      ${samples.length > (isRunning(job) ? SHOWN_SAMPLES : 0) && html`
        <details><summary>Earlier drafts</summary><ul class="samples"><${Samples} samples=${newest.slice(isRunning(job) ? SHOWN_SAMPLES : 0)} /></ul></details>`}
      ${notes.length > 0 && html`<details><summary>Technical log</summary><pre tabindex="0">${notes.join("\n")}</pre></details>`}
    </section>`;
}

function Lesson() {
  const { state } = useApp();
  const { lesson: { corrected, unchanged, taken, fewest }, examples } = state.review;
  const action = useAction();
  const model = byId(state.models, state.model);
  return html`
    <section class="card" aria-labelledby="lesson">
      <h2 id="lesson">Teach <span dir="auto">${model.name}</span> your review</h2>
      <div class="sides counts">
        <p><span class="figure">${number(corrected)}</span> corrected and approved</p>
        <p><span class="figure">${number(unchanged)}</span> approved without a change</p>
      </div>
      <p>A copy trains on these texts. You then see whether that has helped, and keep either model. No approved text changes.</p>
      ${examples !== null && html`<${Examples} />`}
      ${taken < unchanged && html`<p class="hint">Of the unchanged texts it takes ${number(taken)}, so that they do not drown your corrections.</p>`}
      ${corrected + taken < fewest ? html`<p class="hint"><a href="#review">Approve at least ${fewest} texts</a> first.</p>`
        : corrected < 10 && html`<p class="hint">It learns the most from corrections. A few dozen make a difference.</p>`}
      <${Alert} error=${action.error} />
      <button disabled=${corrected + taken < fewest} onClick=${() => action.run(() => post(`reviews/${state.review.id}/learn`))}>Learn from my review</button>
    </section>`;
}

const Findings = ({ found }) => html`
  <ul class="findings">${found.findings.map(({ text, warns, examples }) => html`
    <li class=${warns ? "warning" : ""}>${text}${examples.length > 0 && html`<ul class="hint">${examples.map((example) => html`<li>${example}</li>`)}</ul>`}</li>`)}
  </ul>`;

function Plan({ sheet }) {
  const { state } = useApp();
  const choice = useChoice(sheet);
  const { request, missing } = choice;
  const [minutes, setMinutes] = useKept("minutes", "");
  const [inspecting, training] = [useAction(), useAction()];
  const [job, teacher] = [state.jobs.inspect, state.services.teacher];
  const isCurrent = job && Object.keys(request).every((key) => JSON.stringify(job.request[key]) === JSON.stringify(request[key]));
  const found = isCurrent && job.result;
  const inspect = () => inspecting.run(() => post("inspect", request));
  useEffect(() => {
    const timer = !missing && setTimeout(inspect, PAUSE_MS);
    return () => clearTimeout(timer);
  }, [JSON.stringify(request)]);
  const train = () => training.run(async () => {
    if (!/^\s*([1-9]\d{0,5})?\s*$/.test(minutes)) throw new Error("Type the time limit as whole minutes from 1 up, such as 10, or leave it empty.");
    await post("train", { ...request, minutes: Number(minutes) || null });
  });
  return html`
    <${Columns} choice=${choice} several />
    ${request.prompt && html`<p class="hint">It also gets <a href="#try">your instruction</a>: <q dir="auto">${request.prompt}</q></p>`}
    ${!missing && html`
      <div aria-live="polite">${found ? html`<${Findings} found=${found} />` : html`<${Alert} error=${inspecting.error ?? (isCurrent && job.error)} />`}</div>
      ${!found && (inspecting.error || (isCurrent && job.error) ? html`<button onClick=${inspect}>Look again</button>`
        : html`<${Progress} job=${isCurrent ? job : { progress: {} }} title="Looking at the rows…" />`)}
      ${found && (found.usable_rows > 0 || teacher) && html`
        <form onSubmit=${submitting(train)}>
          ${teacher ? html`<p class="warning">The teacher <b dir="auto">${teacher.model}</b> writes texts to learn from. That sends up to 1,000 rows, your instruction and a few of your texts to ${teacher.url}.</p>`
            : found.seconds !== null && html`<p class="lead">${found.compares ? "The first candidate" : "Training"} will take ${duration(found.seconds)}.</p>`}
          ${found.compares && !teacher && html`<p class="hint">Up to two others are then tried for several minutes each, and the best is kept. Under 10 minutes, only one is made.</p>`}
          <label>Stop it after this many minutes <small>(optional)</small>
            <input class="short" inputmode="numeric" value=${minutes} onInput=${(event) => setMinutes(event.target.value)} />
          </label>
          <${Alert} error=${training.error} />
          <button class="main">Train a model</button>
        </form>`}`}`;
}

// Looking at the rows keeps the model from writing, so beside a model it waits until it is asked for.
function NewModel({ sheet }) {
  const { state } = useApp();
  const [isOpen, setOpen] = useKept(`plan ${sheet.id} ${state.jobs.train?.id}`, false);
  const { texts, enough } = state.review?.lesson ?? {};
  const helps = !state.review || texts >= enough || state.services.teacher;
  return html`
    <section class="card" aria-labelledby="new">
      <h2 id="new">Train a new model on <span dir="auto">${sheet.name}</span></h2>
      <p>${helps ? `It learns from the sheet's own texts and those that you approved${texts ? `, ${number(texts)} in all` : ""}. ${state.review ? "You then compare it with the model in use." : ""}`
        : html`Training helps from about ${enough} texts, and this sheet has ${number(texts)}. Approve more of them, or <a href="#models">set a teacher</a>.`}</p>
      ${isOpen || !state.model ? html`<${Plan} sheet=${sheet} />` : html`<button class=${helps ? "main" : ""} onClick=${() => setOpen(true)}>See what it would take</button>`}
    </section>`;
}

export function Train() {
  const { state } = useApp();
  const sheet = byId(state.sheets, state.sheet);
  const jobs = [state.jobs.train, state.jobs.learn].filter(Boolean).sort((a, b) => b.id - a.id);
  const shown = jobs.filter((job, index) => !index || job.status === "failed" || isRunning(job));
  return html`
    <h1 tabindex="-1">Train</h1>
    ${shown.map((job) => html`<${Training} key=${job.id} job=${job} />`)}
    ${state.comparisons.map((comparison) => html`<${Comparison} key=${comparison.new} comparison=${comparison} />`)}
    ${!sheet ? html`<${Unready} />` : !jobs.some(isRunning) && html`
      <${NewModel} key="${sheet.id} ${state.jobs.train?.id}" sheet=${sheet} />
      ${state.review && html`<${Lesson} />`}`}`;
}

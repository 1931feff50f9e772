// Step 2: watch a model train, stop it, or open one that exists.
import { get, post, remove } from "./api.js";
import { Alert, Progress, byId, counted, go, html, isRunning, submitting, useAction, useApp, useEffect, useKept, useState } from "./ui.js";

const SHOWN_SAMPLES = 4;

const Samples = ({ samples }) => samples.map(({ step, inputs, text }) => html`
  <li key=${step}>
    <span class="badge">Step ${step}</span>
    <div><p class="text" dir="auto">${text || "(nothing yet)"}</p><p class="hint" dir="auto">${inputs}</p></div>
  </li>`);

// A job of training or of learning, from its start to its end.
export function Training({ job, children }) {
  const { state } = useApp();
  const action = useAction();
  const { samples = [], notes = [], warnings = [] } = job.progress;
  const newest = samples.toReversed();
  const model = byId(state.models, job.result?.model);
  const outcome = model ? (job.status === "stopped" ? `Stopped. The best so far is saved as ${model.name}.` : `${model.name} is trained and saved.`)
    : job.result?.model ? "The model of this training has been removed." : "Training was stopped before its first step, so there is no model.";
  return html`
    <section class="card" aria-label="Training">
      ${isRunning(job) && html`
        <${Progress} job=${state.stopping ? { progress: {} } : job} title=${state.stopping ? "Stopping, and saving the best so far…" : job.progress.title === "Training" ? "Saving the model…" : "Getting ready to train…"} />
        <div class="actions">
          <button disabled=${state.stopping} onClick=${() => action.run(() => post("training/stop"))}>Stop and keep the best so far</button>
          <span class="hint">You may close this page. Training goes on while the app runs.</span>
        </div>`}
      <div role="status">${job.result && html`<p class="lead">${outcome}</p>`}</div>
      ${job.status === "failed" && html`
        <${Alert} error=${job.error} />
        <button onClick=${() => action.run(() => post(`training/${job.id}/retry`))}>Try again</button>`}
      <${Alert} error=${action.error} />
      ${children}
      ${warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      ${samples.length > 0 && html`
        <h2>What it wrote as it learned</h2>
        <p class="hint">The newest comes first. These are quick drafts, which may be cut short.</p>
        <ul class="samples"><${Samples} samples=${newest.slice(0, SHOWN_SAMPLES)} /></ul>`}
      ${samples.length > SHOWN_SAMPLES && html`<details><summary>Earlier drafts</summary><ul class="samples"><${Samples} samples=${newest.slice(SHOWN_SAMPLES)} /></ul></details>`}
      ${notes.length > 0 && html`<details><summary>Technical log</summary><pre tabindex="0">${notes.join("\n")}</pre></details>`}
    </section>`;
}

function Models() {
  const { state, say } = useApp();
  const action = useAction();
  const use = (model) => action.run(() => post(`models/${model.id}/use`).then(() => say(`${model.name} writes from now on.`)));
  const erase = (model) => confirm(`Delete ${model.name} from the disk? This cannot be undone. Your texts stay.`) && action.run(() => remove(`models/${model.id}`));
  return html`
    <section class="card" aria-labelledby="models">
      <h2 id="models">Your models</h2>
      <ul class="models">${state.models.toReversed().map((model) => html`
        <li key=${model.id}>
          <div>
            <b dir="auto">${model.name}</b> ${model.id === state.model && html`<span class="badge approved">In use</span>`}
            <p class="hint">Writes ${model.about.targets.join(", ")}.
              ${model.about.rows && (model.parent ? ` Learned from ${counted(model.about.rows, "approved text")}.` : ` Trained on ${counted(model.about.rows, "row")}.`)}
              ${" "}Its folder is ${model.folder.startsWith("models/") ? `${state.workspace}/` : ""}${model.folder}</p>
          </div>
          ${model.id !== state.model && html`
            <button aria-label="Use ${model.name}" onClick=${() => use(model)}>Use</button>
            ${model.folder.startsWith("models/") && html`<button aria-label="Delete ${model.name}" onClick=${() => erase(model)}>Delete</button>`}`}
        </li>`)}
      </ul>
      <${Alert} error=${action.error} />
    </section>`;
}

function Open() {
  const { state } = useApp();
  const [folder, setFolder] = useKept("folder", "");
  const [nearby, setNearby] = useState([]);
  const action = useAction();
  useEffect(() => void get("models/nearby").then(({ folders }) => setNearby(folders), () => {}), []);
  const open = () => action.run(async () => {
    await post("models", { folder });
    setFolder(null);
    go(state.sheet ? "review" : "data");
  });
  return html`
    <form class="card" onSubmit=${submitting(open)}>
      <h2>Open a model that exists</h2>
      <label>Its folder
        <input list="nearby" spellcheck=${false} autocapitalize="off" value=${folder} onInput=${(event) => setFolder(event.target.value)} />
        <span class="hint">A path on the machine that runs this app, or a name on the Hugging Face Hub.</span>
      </label>
      <datalist id="nearby">${nearby.map((path) => html`<option value=${path} />`)}</datalist>
      <${Alert} error=${action.error} />
      <button disabled=${action.busy}>Open the model</button>
    </form>`;
}

export function Train() {
  const { state } = useApp();
  const job = state.jobs.train;
  return html`
    <h1 tabindex="-1">Train</h1>
    ${job ? html`<${Training} job=${job}>${job.result?.model && html`<a class="button main" href="#review">Write and review</a>`}<//>` : html`
      <div class="card">
        <p>A model learns from the rows that have a text. Choose what it should write, and see how long that will take.</p>
        <a class="button ${state.model ? "" : "main"}" href="#data">${state.sheet ? "Choose the columns" : "Bring a sheet"}</a>
      </div>`}
    ${state.models.length > 0 && html`<${Models} />`}
    <${Open} />`;
}

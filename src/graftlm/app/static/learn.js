// Step 4: train on the review, choose between the old and the new model, and see how far a pass can be trusted.
import { post } from "./api.js";
import { Training } from "./train.js";
import { Alert, Inputs, Key, Texts, Unready, Verdict, byId, counted, html, isRunning, number, percent, useAction, useApp, useKeys, useLayoutEffect, useRef, useState } from "./ui.js";

const ENOUGH_READ = 30;

function Lesson() {
  const { state } = useApp();
  const { corrected, unchanged, taken, fewest } = state.review.lesson;
  const action = useAction();
  const model = byId(state.models, state.model);
  return html`
    <section class="card" aria-labelledby="lesson">
      <h2 id="lesson">Teach the model your corrections</h2>
      <div class="sides counts">
        <p><span class="figure">${number(corrected)}</span> corrected and approved</p>
        <p><span class="figure">${number(unchanged)}</span> approved without a change</p>
      </div>
      <p>A copy of ${model.name} trains on these texts. You then compare the two, and keep either. No approved text changes.</p>
      ${taken < unchanged && html`<p class="hint">Of the unchanged texts it takes ${number(taken)}, so that they do not drown your corrections.</p>`}
      ${corrected + taken < fewest ? html`<p class="hint"><a href="#review">Approve at least ${fewest} texts</a> first.</p>`
        : corrected < 10 && html`<p class="hint">It learns the most from corrections. A few dozen make a difference.</p>`}
      <${Alert} error=${action.error} />
      <button class="main" disabled=${corrected + taken < fewest || action.busy} onClick=${() => action.run(() => post(`reviews/${state.review.id}/learn`))}>Learn from my review</button>
    </section>`;
}

const Side = ({ title, outcome }) => html`
  <div>
    <h4 class="row-head">${title} ${outcome && html`<${Verdict} ...${outcome} />`}</h4>
    ${outcome ? html`<${Texts} ...${outcome} />` : html`<p class="hint">Being written…</p>`}
  </div>`;

function Comparison() {
  const { state, say } = useApp();
  const { rows, learned, ...ids } = state.comparison;
  const action = useAction();
  const done = rows.filter((row) => row.new);
  const keep = (model) => action.run(() => post(`models/${model.id}/use`).then(() => say(`${model.name} writes from now on. The other stays under Train.`)));
  const choice = (side, title) => {
    const model = byId(state.models, ids[side]);
    return html`
      <div>
        <p><b>${title}:</b> <span dir="auto">${model.name}</span></p>
        ${done.length > 0 && html`<p><span class="figure">${done.filter((row) => !row[side].problems.length).length} of ${done.length}</span> pass the check</p>`}
        <button class=${side === "new" ? "main" : ""} onClick=${() => keep(model)}>Keep the ${title.toLowerCase()} model</button>
      </div>`;
  };
  return html`
    <section aria-labelledby="comparison">
      <div class="card">
        <h2 id="comparison">Which model do you keep?</h2>
        <p>The new one has learned from ${counted(learned, "approved text")}. ${rows.length
          ? `Below, both write ${counted(rows.length, "row")} that neither has seen. Read them: the check tells whether a text agrees with its row, and not whether it sounds like you.`
          : "There is no row left that neither model has seen, so they cannot be compared fairly. Bring a sheet with new rows to try them on."}</p>
        ${done.length < rows.length && html`<progress aria-label="Writing with both models" value=${done.length} max=${rows.length} />`}
        <div class="sides">${choice("old", "Old")}${choice("new", "New")}</div>
        <${Alert} error=${action.error} />
      </div>
      ${rows.map((row) => html`
        <article key=${row.number} class="compared">
          <h3 class="row-head">Row ${row.number}</h3>
          <div class="sides">
            <${Inputs} cells=${row.cells} />
            <${Side} title="Old" outcome=${row.old} />
            <${Side} title="New" outcome=${row.new} />
          </div>
          ${Object.keys(row.texts).length > 0 && html`<details><summary>Your own text</summary><${Texts} texts=${row.texts} /></details>`}
        </article>`)}
    </section>`;
}

function Trust() {
  const { state } = useApp();
  const { id, trust, counts } = state.review;
  const { passed, read, right, interval } = trust;
  const [sample, setSample] = useState(null);
  const element = useRef();
  const action = useAction();
  const draw = async () => setSample((await post(`reviews/${id}/sample`)).sample);
  const answer = (isRight) => sample && action.run(async () => {
    await post(`samples/${sample.id}`, { is_right: isRight }).catch((error) => (error.status === 409 ? null : Promise.reject(error)));
    await draw();
  });
  const canUndo = state.review.undo?.startsWith("the answer");
  const undo = () => canUndo && action.run(() => post(`reviews/${id}/undo`).then(draw));
  useKeys({ y: () => answer(true), n: () => answer(false), u: undo });
  useLayoutEffect(() => element.current?.focus(), [sample?.id]);
  return html`
    <section class="card" aria-labelledby="trust">
      <h2 id="trust">How far can you trust a pass?</h2>
      <p>A pass means that a small checker found nothing wrong. Read passed texts that are drawn at random, and see how often that holds for your data.</p>
      <div role="status">${read > 0 && html`
        <p class="lead">You found ${number(right)} of ${counted(read, "passed text")} right.
          ${read >= passed ? " That is all of them." : ` So ${percent(interval[0])} to ${percent(interval[1])} of the ${number(passed)} that passed are right, with 95% confidence.`}</p>`}
      </div>
      ${read > 0 && read < passed && html`
        <div class="meter" aria-hidden="true"><span style=${{ width: `${100 * interval[0]}%` }} class="approved" /><span style=${{ width: `${100 * (interval[1] - interval[0])}%` }} class="unsure" /></div>
        <p class="hint">Of those that you have not read, up to ${number(Math.min(passed - read, Math.ceil((1 - interval[0]) * (passed - read))))} may be wrong.
          ${read < ENOUGH_READ ? ` Read ${ENOUGH_READ} or more for a useful range.` : " Read more to narrow the range."}
          ${counts.waiting > 0 && " The sheet is still being written, so this speaks only for the rows so far."}</p>`}
      ${sample ? html`
        <article ref=${element} tabindex="-1" aria-labelledby="sample" aria-describedby="sample-text">
          <h3 class="row-head" id="sample">Row ${sample.number}: could this text be used as it is?</h3>
          <div class="beside">
            <${Inputs} cells=${sample.cells} />
            <div>
              <div id="sample-text"><${Texts} texts=${sample.texts} /></div>
              <div class="actions">
                <button class="approve" onClick=${() => answer(true)}>Yes, it is right<${Key}>Y<//></button>
                <button onClick=${() => answer(false)}>No, it is wrong<${Key}>N<//></button>
              </div>
              <p class="hint">A right text is approved. A wrong one goes back to those that need a look.</p>
            </div>
          </div>
        </article>` : passed === 0 ? html`<p class="hint">This model has no passed text in this sheet yet.</p>`
        : read < passed && html`<button onClick=${() => action.run(draw)}>Read a random sample</button>`}
      ${canUndo && html` <button onClick=${undo}>Undo ${state.review.undo}<${Key}>U<//></button>`}
      <${Alert} error=${action.error} />
    </section>`;
}

export function Learn() {
  const { state } = useApp();
  const job = state.jobs.learn;
  const hasNoModel = job && !isRunning(job) && !job.result?.model;
  return html`
    <h1 tabindex="-1">Learn from the review</h1>
    ${(isRunning(job) || hasNoModel) && html`<${Training} job=${job} />`}
    ${state.comparison && !isRunning(job) ? html`<${Comparison} />` : !state.review ? html`<${Unready} />` : html`
      ${!isRunning(job) && job?.result?.model === state.model && html`
        <p class="notice">The new model writes from now on. To have it rewrite what is not approved, choose “Write many again” under <a href="#review">Review</a>.</p>`}
      ${!isRunning(job) && html`<${Lesson} />`}
      <${Trust} key="${state.review.id} ${state.model}" />`}`;
}

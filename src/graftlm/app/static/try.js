// Step 2: say what to write, and see it tried on five rows.
import { get, post } from "./api.js";
import { Columns, useChoice } from "./choice.js";
import { List } from "./list.js";
import { Alert, Progress, Unready, byId, counted, go, html, isRunning, submitting, useAction, useApp, useEffect, useState } from "./ui.js";

export function Instruction({ sheet, isTried, children }) {
  const choice = useChoice(sheet);
  const action = useAction();
  const send = () => !choice.missing && action.run(() => post("instruct", choice.request).then(() => go("try")));
  const columns = html`<${Columns} choice=${choice} />`;
  return html`
    <form class="card" aria-labelledby="instruction" onSubmit=${submitting(send)}>
      <h2 id="instruction">What should be written?</h2>
      <label><span class="hint">Say it in your own words, as you would to a colleague.</span>
        <textarea rows="3" dir="auto" required aria-label="Instruction" placeholder="Describe this product for our shop in two plain sentences."
          value=${choice.prompt} onInput=${(event) => choice.change({ prompt: event.target.value })}
          onKeyDown=${(event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat && send()} />
      </label>
      ${isTried ? html`<details><summary>Columns</summary>${columns}</details>` : columns}
      <${Alert} error=${action.error} />
      <div class="actions"><button class="main">${isTried ? "Try again" : "Try it on five rows"}</button>${children}</div>
    </form>`;
}

export function Examples() {
  const { examples, lesson } = useApp().state.review;
  if (examples === null) return lesson.corrected > 0 && html`<p class="hint">This model takes no examples, so it learns your corrections only in a round of <a href="#train">training</a>.</p>`;
  return html`
    <p class="hint" role="status">${examples ? `The model is shown ${examples < lesson.corrected ? "the last " : ""}${counted(examples, "correction")} of yours before each row. It follows those more than the instruction.`
      : "A text that you edit and approve becomes an example for the next ones at once."}</p>`;
}

function Tried() {
  const { state, say } = useApp();
  const { id, counts, lesson } = state.review;
  const [page, setPage] = useState({ rows: null });
  const action = useAction();
  const newest = (rows, row) => (byId(rows ?? [], row.id)?.revision > row.revision ? byId(rows, row.id) : row);
  useEffect(() => {
    let isCurrent = true;
    get(`reviews/${id}/tried`).then(({ rows }) => isCurrent && setPage((last) => ({ rows: rows.map((row) => newest(last.rows, row)) })), () => {});
    return () => (isCurrent = false);
  }, [state.version]);
  const replace = (row) => setPage((last) => ({ rows: last.rows.map((old) => (old.id === row.id ? row : old)) }));
  const undo = () => action.run(() => post(`reviews/${id}/undo`).then(({ message }) => say(message)));
  const others = () => action.run(() => post(`reviews/${id}/try`, { others: true }).then(({ count }) => count || say("Every row has a text of yours already.")));
  const writeAll = () => action.run(() => post(`reviews/${id}/write`).then(() => go("review")));
  return html`
    <${Examples} />
    <${List} page=${{ ...page, replace }} undo=${undo} />
    <div class="card">
      <div class="actions">
        ${counts.empty > 0 ? html`<button class="main" onClick=${writeAll}>Write the other ${counted(counts.empty, "text")}</button>` : html`<a class="button main" href="#review">Go to the review</a>`}
        <button onClick=${others}>Try other rows</button>
      </div>
      <${Alert} error=${action.error} />
      ${lesson.texts >= lesson.enough && html`
        <p class="hint">This sheet has ${counted(lesson.texts, "text")} of yours, which is enough to <a href="#train">train a model</a>. That takes longer, but it may sound more like you, or write faster.</p>`}
    </div>`;
}

export function Try() {
  const { state } = useApp();
  const [sheet, model, job] = [byId(state.sheets, state.sheet), byId(state.models, state.model), state.jobs.instruct];
  const isOwn = job?.request.sheet === state.sheet;
  const isTried = model?.about.instructed;
  const busy = [job, isTried && !state.review && state.jobs.prepare].find(isRunning);
  return html`
    <h1 tabindex="-1">Try an instruction</h1>
    ${!sheet ? html`<${Unready} />` : html`
      <${Instruction} key=${sheet.id} sheet=${sheet} isTried=${isTried} />
      ${busy && html`
        <div class="card">
          <${Progress} job=${{ progress: {} }} title="Getting the model ready. The first time, it is downloaded…" />
          ${job?.progress.notes?.filter((note) => note.includes("downloaded")).map((note) => html`<p class="hint">${note}</p>`)}
        </div>`}
      ${isOwn && html`<${Alert} error=${job.error} />${job.result?.warnings.map((warning) => html`<p class="warning">${warning}</p>`)}`}
      ${isTried && model.about.unread.length > 0 && html`<p class="hint">An instruction cannot use ${model.about.unread.join(", ")} beside other columns. A trained model can.</p>`}
      ${isTried && (state.review ? html`<${Alert} error=${state.jobs.prepare?.error} /><${Tried} key=${state.review.id} />` : !busy && html`<${Unready} />`)}`}`;
}

// Step 1: bring a sheet, see its rows, choose what to write and from what, and see what training would make of it.
import { get, post } from "./api.js";
import { Alert, Cell, Progress, Tick, byId, counted, duration, entry, go, html, isRunning, number, submitting, useAction, useApp, useEffect, useKept, useRef, useState } from "./ui.js";
import { Upload } from "./upload.js";

const PAGE_ROWS = 10;
const PAUSE_MS = 500;
const KINDS = { text: "text", label: "category", number: "number", date: "date", image: "picture", audio: "sound", video: "video", vector: "vector", series: "series" };

function Rows({ sheet }) {
  const [start, setStart] = useState(0);
  const [page, setPage] = useState({ rows: [] });
  useEffect(() => void get(`sheets/${sheet.id}/rows`, { start }).then(setPage, (error) => setPage({ rows: [], error })), [start]);
  return html`
    <div class="wide sheet" tabindex="0" role="region" aria-label="The sheet's rows"><table>
      <thead><tr><th scope="col">Row</th>${sheet.columns.map((name) => html`<th scope="col" dir="auto">${name}</th>`)}</tr></thead>
      <tbody>${page.rows.map(({ number, cells }) => html`
        <tr key=${number}><th scope="row">${number}</th>${sheet.columns.map((name) => {
          const cell = entry(cells, name) ?? "";
          return html`<td dir="auto"><div title=${cell.length > 60 ? cell : undefined}><${Cell} name=${name} cell=${cell} /></div></td>`;
        })}</tr>`)}
      </tbody>
    </table></div>
    <${Alert} error=${page.error} />
    <div class="actions">
      <button disabled=${!start} onClick=${() => setStart(start - PAGE_ROWS)}>Earlier</button>
      <button disabled=${start + PAGE_ROWS >= sheet.length} onClick=${() => setStart(start + PAGE_ROWS)}>Later</button>
      <span class="hint">Rows ${number(start + 1)} to ${number(Math.min(start + PAGE_ROWS, sheet.length))} of ${number(sheet.length)}</span>
    </div>`;
}

// `choice.inputs` is null until the user changes what graftlm proposes. It then holds each input's kind, or "" to have it guessed.
function Inputs({ sheet, choice, found, onChange }) {
  const inputs = new Map(choice.inputs ?? Object.keys(found.inputs).map((name) => [name, ""]));
  const all = [...sheet.columns, ...Object.keys(found.inputs), ...Object.keys(found.left_out), ...inputs.keys()];
  const names = [...new Set(all)].filter((name) => !choice.targets.includes(name));
  function change(name, kind) {
    kind === null ? inputs.delete(name) : inputs.set(name, kind);
    onChange([...inputs]);
  }
  const line = (name) => html`
    <li key=${name}>
      <${Tick} checked=${inputs.has(name)} onChange=${(on) => change(name, on ? "" : null)}>
        <span dir="auto">${name}</span> ${!inputs.has(name) && entry(found.left_out, name) && html`<small>Left out: ${found.left_out[name]}</small>`}
      <//>
      ${inputs.has(name) && html`
        <select aria-label="What ${name} holds" value=${inputs.get(name) || entry(found.inputs, name)?.kind || ""} onChange=${(event) => change(name, event.target.value)}>
          <option value="">let graftlm decide</option>
          ${Object.entries(KINDS).map(([kind, label]) => html`<option value=${kind}>${label}</option>`)}
        </select>`}
    </li>`;
  const others = names.length > 12 ? names.filter((name) => !inputs.has(name) && !entry(found.inputs, name)) : [];
  return html`
    <fieldset>
      <legend>From which columns?</legend>
      <ul class="columns">${names.filter((name) => !others.includes(name)).map(line)}</ul>
      ${others.length > 0 && html`<details><summary>${counted(others.length, "column")} left out</summary><ul class="columns">${others.map(line)}</ul></details>`}
    </fieldset>`;
}

const Findings = ({ found }) => html`
  <ul class="findings">${found.findings.map(({ text, warns, examples }) => html`
    <li class=${warns ? "warning" : ""}>${text}${examples.length > 0 && html`<ul class="hint">${examples.map((example) => html`<li>${example}</li>`)}</ul>`}</li>`)}
  </ul>
  ${found.notes.length > 0 && html`<details open=${found.notes.length <= 2}><summary>How the sheet was read</summary><ul class="hint">${found.notes.map((note) => html`<li>${note}</li>`)}</ul></details>`}`;

// A new tab goes on with the choice that was last looked at.
function firstChoice(sheet, last) {
  if (last?.sheet !== sheet.id) return { targets: [sheet.likely_target], inputs: null, strip_html: true };
  const withKind = (word) => word.match(`^([^]*):(${Object.keys(KINDS).join("|")})$`)?.slice(1) ?? [word, ""];
  return { targets: last.targets, inputs: last.inputs?.map(withKind) ?? null, strip_html: last.strip_html };
}

function Choice({ sheet }) {
  const { state } = useApp();
  const [choice, setChoice] = useKept(`choice ${sheet.id}`, firstChoice(sheet, state.jobs.inspect?.request));
  const [minutes, setMinutes] = useKept("minutes", "");
  const [inspecting, training] = [useAction(), useAction()];
  const request = { sheet: sheet.id, targets: choice.targets, strip_html: choice.strip_html };
  request.inputs = choice.inputs && choice.inputs.map(([name, kind]) => (kind ? `${name}:${kind}` : name));
  const job = state.jobs.inspect;
  const isOf = (keys) => job && keys.every((key) => JSON.stringify(job.request[key]) === JSON.stringify(request[key]));
  const isCurrent = isOf(Object.keys(request));
  const missing = !choice.targets.length ? "Tick the column to write." : choice.inputs?.length === 0 && "Tick at least one column to write from.";
  // The last findings stay in view while newer ones are made.
  const last = useRef(null);
  if (job?.result && isOf(["sheet"])) last.current = job.result;
  const found = last.current ?? (job?.status === "failed" && isCurrent && { inputs: {}, left_out: {} });
  useEffect(() => {
    if (isCurrent || missing) return;
    const timer = setTimeout(() => inspecting.run(() => post("inspect", request)), PAUSE_MS);
    return () => clearTimeout(timer);
  }, [JSON.stringify(request)]);

  function setTarget(name, on) {
    setChoice({ ...choice, inputs: null, targets: on ? [...choice.targets, name] : choice.targets.filter((other) => other !== name) });
  }
  const train = () => training.run(async () => {
    if (minutes.trim() && !/^\d+$/.test(minutes.trim())) throw new Error("Type the time limit as whole minutes, such as 10, or leave it empty.");
    await post("train", { ...request, minutes: Number(minutes) || null });
    go("train");
  });
  const isDone = isCurrent && job.status === "done";
  return html`
    <div class="sides">
      <section class="card" aria-labelledby="choice">
        <h2 id="choice">What should be written?</h2>
        <fieldset>
          <legend class="unseen">Columns to write</legend>
          <div class="chips scrolls">${[...new Set([sheet.likely_target, ...sheet.columns])].map((name) => html`
            <${Tick} checked=${choice.targets.includes(name)} onChange=${(on) => setTarget(name, on)}>${name}<//>`)}
          </div>
          <${Tick} checked=${choice.strip_html} onChange=${(on) => setChoice({ ...choice, strip_html: on })}>Write plain text, even if the sheet's texts hold HTML<//>
        </fieldset>
        ${found && html`<${Inputs} sheet=${sheet} choice=${choice} found=${found} onChange=${(inputs) => setChoice({ ...choice, inputs })} />`}
      </section>
      <section class="card" aria-labelledby="findings">
        <h2 id="findings">What graftlm found</h2>
        <div aria-live="polite">
          ${missing ? html`<p class="warning">${missing}</p>`
            : isDone ? html`<${Findings} found=${job.result} />`
            : isCurrent && job.status === "failed" ? html`<${Alert} error=${job.error} />` : null}
        </div>
        ${!missing && (isCurrent ? isRunning(job) : !inspecting.error) && html`<${Progress} job=${isCurrent ? job : { progress: {} }} title="Looking at the rows…" />`}
        <${Alert} error=${inspecting.error} />
        ${!missing && !isDone && !isRunning(job) && html`<button onClick=${() => inspecting.run(() => post("inspect", request))}>Look again</button>`}
        ${!missing && !(isCurrent && job.status === "failed") && last.current?.usable_rows > 0 && html`
          <form onSubmit=${submitting(train)}>
            ${isDone && job.result.seconds !== null && html`<p class="lead">Training will take ${duration(job.result.seconds)}.</p>`}
            <label>Stop it after this many minutes <small>(optional)</small>
              <input class="short" inputmode="numeric" value=${minutes} onInput=${(event) => setMinutes(event.target.value)} />
            </label>
            <${Alert} error=${training.error} />
            <button class="main" disabled=${training.busy}>Train a model</button>
          </form>`}
      </section>
    </div>`;
}

function Sheet({ sheet }) {
  const { state } = useApp();
  const [wantsNew, setWantsNew] = useKept(`new model ${sheet.id}`, false);
  const model = byId(state.models, state.model);
  return html`
    <section class="card" aria-labelledby="sheet">
      <h2 id="sheet"><span dir="auto">${sheet.name}</span> <small class="hint">${counted(sheet.length, "row")}, ${counted(sheet.columns.length, "column")}</small></h2>
      ${sheet.notes.map((note) => html`<p class="notice">${note}</p>`)}
      <${Rows} sheet=${sheet} />
    </section>
    ${model && html`
      <div class="card">
        <p><b>${model.name}</b> writes ${model.about.targets.join(", ")} from ${model.about.inputs.join(", ")}.</p>
        <div class="actions">
          <a class="button main" href="#review">Write and review this sheet</a>
          ${!wantsNew && html`<button onClick=${() => setWantsNew(true)}>Train a new model on it</button>`}
        </div>
      </div>`}
    ${(!model || wantsNew) && html`<${Choice} sheet=${sheet} />`}
    ${!model && html`<p class="hint">Do you have a model already? <a href="#train">Open it</a>.</p>`}`;
}

export function Data() {
  const { state } = useApp();
  const [isAdding, setAdding] = useState(false);
  const action = useAction();
  const sheet = byId(state.sheets, state.sheet);
  return html`
    <div class="heading">
      <h1 tabindex="-1">${sheet ? "Your data" : "From a sheet to approved texts"}</h1>
      ${state.sheets.length > 1 && html`
        <select aria-label="Open sheet" value=${state.sheet} onChange=${(event) => action.run(() => post(`sheets/${event.target.value}/use`))}>
          ${state.sheets.map(({ id, name }) => html`<option value=${id}>${id}. ${name}</option>`)}
        </select>`}
      ${sheet && html`<button aria-expanded=${isAdding} onClick=${() => setAdding(!isAdding)}>Bring another sheet</button>`}
    </div>
    ${!sheet && html`<p>Bring a sheet in which some rows have a text already. graftlm learns from those, writes the others, and shows you which need a look.</p>`}
    <${Alert} error=${action.error} />
    ${(!sheet || isAdding) && html`<div class="card"><${Upload} onLoaded=${() => setAdding(false)} /></div>`}
    ${sheet && html`<${Sheet} key=${sheet.id} sheet=${sheet} />`}`;
}

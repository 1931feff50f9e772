// The choice of what to write and from which columns, which an instruction and a training share.
import { post } from "./api.js";
import { Alert, Tick, byId, counted, entry, html, useApp, useEffect, useKept, useState } from "./ui.js";

const PAUSE_MS = 400;
const NEW_COLUMN = "description";
const KINDS = { text: "text", label: "category", number: "number", date: "date", image: "picture", audio: "sound", video: "video", vector: "vector", series: "series" };

// A new tab goes on with the choice that was last used.
function firstChoice(sheet, state) {
  const model = byId(state.models, state.model)?.about;
  const [last] = [state.jobs.instruct, state.jobs.inspect].filter((job) => job?.request.sheet === sheet.id).sort((a, b) => b.id - a.id);
  const { targets, inputs = null, strip_html = true } = last?.request ?? (state.review ? model : { targets: [sheet.likely_target || NEW_COLUMN] });
  const withKind = (word) => word.match(`^([^]*):(${Object.keys(KINDS).join("|")})$`)?.slice(1) ?? [word, ""];
  return { targets, inputs: inputs?.map(withKind) ?? null, strip_html, prompt: last?.request.prompt || model?.prompt || state.prompt };
}

// `choice.inputs` is null until the user changes what graftlm proposes. It then holds each input's kind, or "" to have it guessed.
export function useChoice(sheet) {
  const [choice, setChoice] = useKept(`choice ${sheet.id}`, firstChoice(sheet, useApp().state));
  const targets = choice.targets.map((name) => name.trim()).filter(Boolean);
  const request = { sheet: sheet.id, targets, strip_html: choice.strip_html, prompt: choice.prompt.trim() };
  request.inputs = choice.inputs && choice.inputs.map(([name, kind]) => (kind ? `${name}:${kind}` : name));
  const missing = !targets.length ? "Tick the column to write, or name a new one." : choice.inputs?.length === 0 && "Tick at least one column to write from.";
  return { sheet, ...choice, request, missing, change: (changes) => setChoice({ ...choice, ...changes }) };
}

function Inputs({ choice, found }) {
  const inputs = new Map(choice.inputs ?? Object.keys(found.inputs).map((name) => [name, ""]));
  const all = [...choice.sheet.columns, ...Object.keys(found.inputs), ...Object.keys(found.left_out), ...inputs.keys()];
  const names = [...new Set(all)].filter((name) => !choice.targets.includes(name));
  function change(name, kind) {
    kind === null ? inputs.delete(name) : inputs.set(name, kind);
    choice.change({ inputs: [...inputs] });
  }
  const line = (name) => html`
    <li key=${name}>
      <${Tick} checked=${inputs.has(name)} onChange=${(on) => change(name, on ? "" : null)}>
        <span dir="auto">${name}</span> ${!inputs.has(name) && entry(found.left_out, name) && html`<small>Left out: ${found.left_out[name]}</small>`}
      <//>
      ${inputs.has(name) && html`
        <select aria-label="What ${name} holds" value=${inputs.get(name) || entry(found.inputs, name) || ""} onChange=${(event) => change(name, event.target.value)}>
          <option value="">let graftlm decide</option>
          ${Object.entries(KINDS).map(([kind, label]) => html`<option value=${kind}>${label}</option>`)}
        </select>`}
    </li>`;
  const others = names.length > 12 ? names.filter((name) => !inputs.has(name) && !entry(found.inputs, name)) : [];
  return html`
    <details>
      <summary>From ${counted(inputs.size, "column")} <span class="hint" dir="auto">${[...inputs.keys()].join(", ")}</span></summary>
      <ul class="columns">${names.filter((name) => !others.includes(name)).map(line)}</ul>
      ${others.length > 0 && html`<details><summary>${counted(others.length, "column")} left out</summary><ul class="columns">${others.map(line)}</ul></details>`}
      ${found.notes.length > 0 && html`<ul class="hint">${found.notes.map((note) => html`<li>${note}</li>`)}</ul>`}
      <${Tick} checked=${choice.strip_html} onChange=${(on) => choice.change({ strip_html: on })}>Write plain text, even if the sheet's texts hold HTML<//>
    </details>`;
}

// With `several`, more than one column can be written.
export function Columns({ choice, several }) {
  const { sheet, targets, missing } = choice;
  const [answer, setAnswer] = useState({});
  const asked = { ...choice.request, prompt: "" };
  useEffect(() => {
    if (missing) return;
    let isCurrent = true;
    const failed = (error) => isCurrent && setAnswer((last) => ({ found: last.found ?? { inputs: {}, left_out: {}, notes: [] }, error }));
    const timer = setTimeout(() => post("columns", asked).then((found) => isCurrent && setAnswer({ found }), failed), answer.found ? PAUSE_MS : 0);
    return () => (clearTimeout(timer), (isCurrent = false));
  }, [JSON.stringify(asked)]);
  const [own, added] = [targets.filter((name) => sheet.columns.includes(name)), targets.find((name) => !sheet.columns.includes(name))];
  const [typed, setTyped] = useState(added ?? "");
  const tick = (name, on) => (setTyped(""), choice.change({ inputs: null, targets: [...own.filter((other) => several && other !== name), ...(on ? [name] : [])] }));
  const name = (text) => (setTyped(text), choice.change({ inputs: own.length ? null : choice.inputs, targets: [text] }));
  return html`
    <fieldset>
      <legend>Which column${several && "s"}?</legend>
      <div class="chips scrolls">
        ${[...new Set([sheet.likely_target, ...sheet.columns])].filter(Boolean).map((column) => html`
          <${Tick} checked=${targets.includes(column)} onChange=${(on) => tick(column, on)}>${column}<//>`)}
      </div>
      <label class="inline">Or a new one, called <input dir="auto" value=${typed} onInput=${(event) => name(event.target.value)} /></label>
    </fieldset>
    ${answer.found && html`<${Inputs} choice=${choice} found=${answer.found} />`}
    ${missing ? html`<p class="warning">${missing}</p>` : html`<${Alert} error=${answer.error} />`}`;
}

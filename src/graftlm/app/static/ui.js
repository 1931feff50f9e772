// The parts that the screens share.
import { post, remove, session } from "./api.js";
import { Alert, Problems, entry, html, marked, submitting, useContext, useLayoutEffect, useRef, useState } from "./parts.js";

export * from "./parts.js";

const LISTED_CELLS = 8; // More than these are run together, to keep a row short.
const SEEN_MS = 400; // Nobody has read a text that came into view less than this long ago.

// It holds the server's `state`, `refresh()` to fetch that again, `say(message)` for a short notice, and the `drafts`.
export const AppContext = preact.createContext();
export const useApp = () => useContext(AppContext);

export const number = (count) => count.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const isRunning = (job) => ["waiting", "running"].includes(job?.status);
export const byId = (items, id) => items.find((item) => item.id === id);
export const go = (screen) => (location.hash = screen);

export function duration(seconds) {
  if (seconds < 50) return "under a minute";
  const minutes = Math.round(seconds / 60);
  return `about ${minutes < 120 ? counted(minutes, "minute") : counted(Math.round(minutes / 60), "hour")}`;
}

// Like useState, but the value outlives a reload of this tab.
export function useKept(name, initial) {
  const key = `${useApp().state.token} ${name}`;
  const [value, setValue] = useState(() => session.get(key) ?? initial);
  function keep(next) {
    session.set(key, next);
    setValue(next ?? initial);
  }
  return [value, keep];
}

// `run(work)` does one thing at a time, keeps its error to be shown, and returns whether it succeeded.
export function useAction() {
  const { refresh } = useApp();
  const [status, setStatus] = useState({ busy: false, error: null });
  const busy = useRef(false);
  async function run(work) {
    if (busy.current) return false;
    busy.current = true;
    setStatus({ busy: true, error: null });
    const error = await work().then(() => null, (thrown) => thrown);
    busy.current = false;
    setStatus({ busy: false, error });
    refresh();
    return !error;
  }
  return { ...status, run, clear: () => setStatus({ busy: false, error: null }) };
}

// Like useKept, for an edit that is not saved yet. It also outlives the tab, and the app tells of it while it is hidden.
export function useDraft(name) {
  const { drafts } = useApp();
  const draft = entry(drafts.all, name);
  useLayoutEffect(() => draft && drafts.showing(name), [name, !draft]);
  return [draft, (next) => drafts.set(name, next)];
}

let movedAt = 0;
export const moved = () => (movedAt = performance.now());

// Returns whether the user can have seen what `identity` stands for. A second press comes before that.
export function useSeen(identity) {
  const since = useRef({}).current;
  if (since.identity !== identity) Object.assign(since, { identity, time: performance.now() });
  return () => performance.now() - Math.max(movedAt, since.time) > SEEN_MS;
}

// A shortcut is a single key, so it must not fire while the user types. Only moving goes on while a key is held.
export function useKeys(actions) {
  useLayoutEffect(() => {
    function press(event) {
      const isTyping = event.target.closest("input:not([type=checkbox], [type=radio]), textarea, select, audio, video");
      const key = event.key?.toLowerCase();
      const action = entry(actions, key);
      if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (!event.repeat || "jk".includes(key)) action(event, key);
    }
    document.addEventListener("keydown", press);
    return () => document.removeEventListener("keydown", press);
  });
}

export const Key = ({ children }) => html` <kbd class="keys" aria-hidden="true">${children}</kbd>`;

export const Tick = ({ checked, onChange, children, type = "checkbox", ...rest }) => html`
  <label class="tick">
    <input type=${type} checked=${checked} onChange=${(event) => onChange(event.target.checked)} ...${rest} />
    <span>${children}</span>
  </label>`;

export function Progress({ job, title }) {
  const { done, total, seconds_left: left, title: doing } = job.progress;
  const isCounting = doing && done < total;
  const label = isCounting ? `${doing}: ${doing === "Training" ? "step " : ""}${number(done)} of ${number(total)}` : title;
  return html`
    <p>${label}${isCounting && left !== null && html`<span class="hint">, ${duration(left)} left${doing === "Training" && " at most"}</span>`}</p>
    ${isCounting ? html`<progress key="counted" aria-label=${doing} value=${done} max=${total} />` : html`<progress key="open" aria-label=${title} />`}`;
}

export function Cell({ name, cell }) {
  if (typeof cell === "string") return cell;
  return cell.files.map((id) => {
    const src = `api/media/${id}${cell.part ?? ""}`;
    if (cell.kind === "image") return html`<a href=${src} target="_blank" tabindex="-1"><img src=${src} loading="lazy" alt=${`${name}: ${cell.name}`} /></a>`;
    return html`<${cell.kind} src=${src} controls preload="none" aria-label=${`${name}: ${cell.name}`} />`;
  });
}

// The cells that a problem is about are marked too.
export function Inputs({ cells, problems = [] }) {
  const isDoubted = (name) => typeof cells[name] === "string" && problems.some(({ column }) => column === name);
  return html`<dl class=${Object.keys(cells).length > LISTED_CELLS ? "many" : ""}>${Object.entries(cells).map(([name, cell]) => html`
    <div>
      <dt dir="auto">${name}</dt>
      <dd dir="auto">${isDoubted(name) ? html`<mark>${cell}</mark>` : html`<${Cell} name=${name} cell=${cell} />`}</dd>
    </div>`)}</dl>`;
}

export const closest = (problem) => problem.sentence && html`
  <span class="closest">${problem.closest
    ? html`Closest in the row, under <span dir="auto">${problem.closest.column}</span>: <q dir="auto">${problem.closest.text}</q>`
    : "No cell has any of these words."}</span>`;

// A row's texts, by target, with each problem marked where it is and then listed.
export function Texts({ texts, problems = [], more = closest }) {
  const entries = Object.entries(texts ?? {});
  return html`
    ${entries.map(([name, text]) => html`
      ${entries.length > 1 && html`<p class="hint" dir="auto">${name}</p>`}
      <p class="text" dir="auto">${text ? marked(text, problems.filter(({ field }) => (field ?? name) === name)) : html`<small>(empty)</small>`}</p>`)}
    <${Problems} problems=${problems} more=${more} />`;
}

// A name that can be changed in place, with what else can be done, and a removal that asks first.
export function Named({ name, route, badge, about, warning, children }) {
  const [typed, setTyped] = useState(null);
  const [isAsking, setAsking] = useState(false);
  const field = useRef();
  const action = useAction();
  useLayoutEffect(() => field.current?.select(), [typed === null]);
  useLayoutEffect(() => field.current?.focus(), [typed === null]);
  const save = () => action.run(() => post(`${route}/name`, { name: typed }).then(() => setTyped(null)));
  return html`
    <li>
      <div>
        ${typed === null ? html`<b dir="auto">${name}</b> ${badge && html`<span class="badge approved">${badge}</span>`}` : html`
          <form class="inline" onSubmit=${submitting(save)}>
            <input ref=${field} aria-label="New name" required maxlength="200" dir="auto" value=${typed} onInput=${(event) => setTyped(event.target.value)} />
            <button>Save the name</button><button type="button" onClick=${() => setTyped(null)}>Cancel</button>
          </form>`}
        <p class="hint">${about}</p>
        ${isAsking && html`
          <div class="warning" role="alert">${warning}
            <div class="actions"><button onClick=${() => action.run(() => remove(route))}>Yes, remove it</button><button onClick=${() => setAsking(false)}>Keep it</button></div>
          </div>`}
        <${Alert} error=${action.error} />
      </div>
      ${typed === null && !isAsking && html`
        <div class="actions">
          ${children}
          <button aria-label="Rename ${name}" onClick=${() => setTyped(name)}>Rename</button>
          <button aria-label="Remove ${name}" onClick=${() => setAsking(true)}>Remove</button>
        </div>`}
    </li>`;
}

// What a screen shows in place of itself until the sheet and the model have a review.
export function Unready() {
  const { state } = useApp();
  const job = state.jobs.prepare;
  if (!state.sheet) return html`<div class="card"><p>There is no sheet yet.</p><a class="button main" href="#data">Bring a sheet</a></div>`;
  if (!state.model) return html`<div class="card"><p>There is no model to write with yet.</p><a class="button main" href="#try">Say what to write</a> <a class="button" href="#models">Open a model</a></div>`;
  if (job?.status !== "failed") return html`<div class="card"><${Progress} job=${job ?? { progress: {} }} title="Opening the model and reading the sheet…" /></div>`;
  return html`
    <div class="card">
      <p>The model cannot write this sheet.</p>
      <${Alert} error=${job.error} />
      <div class="actions"><a class="button" href="#data">Choose another sheet</a><a class="button" href="#models">Choose another model</a></div>
    </div>`;
}

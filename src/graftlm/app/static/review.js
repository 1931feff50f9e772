// Step 3: write a whole sheet, and review it.
import { get, post } from "./api.js";
import { List, SHORTCUTS } from "./list.js";
import { Rules } from "./rules.js";
import { Sample, Trust } from "./trust.js";
import { Alert, Key, PROBLEMS, Unready, byId, counted, html, isRunning, number, useAction, useApp, useKept, useKeys, useLayoutEffect, useRef, useState } from "./ui.js";

const PAGE_ROWS = 25;
const MOST_SEEN = 5000; // An address has room for no more ids.
const FILTERS = { All: [], "Needs a look": ["failed", "look", "flagged"], Passed: ["pass"], Approved: ["approved"], "No text yet": ["empty", "waiting"], "Own text": ["flagged", "kept"] };

// The page of rows. Until the user takes up a row, it follows the server's order. From then on it is held: its rows change
// in place and new ones join at the end, so that nothing moves under the user's hand. The next page is the first of the
// rows that no earlier page has shown.
function usePage(filter) {
  const polled = useApp().state;
  const { review, version } = polled;
  const [page, setPage] = useState({ rows: null, total: 0, more: false, turn: 0 });
  const live = useRef({ page, held: null, earlier: [], turn: 0, isLoading: false, isDue: false }).current;
  const show = (next) => setPage((live.page = next));
  const idsOf = (rows) => rows.map(({ id }) => id);
  const newest = (row) => {
    const own = byId(live.page.rows ?? [], row.id);
    return own?.revision > row.revision ? own : row;
  };
  live.query = [...FILTERS[filter.show].map((name) => ["state", name]), ["search", filter.search], ["kind", filter.kind]];
  async function load() {
    if (live.isLoading) return void (live.isDue = true);
    Object.assign(live, { isLoading: true, isDue: false });
    const { held, turn } = live;
    try {
      const seen = [...live.earlier.flat(), ...(held ?? [])].slice(-MOST_SEEN).join();
      const [found, own] = await Promise.all([get(`reviews/${review.id}/rows`, [...live.query, ["seen", seen]]), held && get("rows", held.map((id) => ["id", id]))]);
      const all = [...(held ?? []).map((id) => byId(own.rows, id)), ...found.rows];
      const rows = all.slice(0, PAGE_ROWS).map(newest);
      if (held === live.held && turn === live.turn) {
        live.held &&= idsOf(rows);
        show({ rows, total: found.total, more: found.more || all.length > PAGE_ROWS, turn });
      } else live.isDue = true;
    } catch (error) {
      show({ ...live.page, error });
    }
    live.isLoading = false;
    if (live.isDue) load();
  }
  function open(earlier, held = null) {
    Object.assign(live, { earlier, held, turn: live.turn + 1 });
    load();
  }
  useLayoutEffect(() => open([]), [JSON.stringify(live.query)]);
  useLayoutEffect(() => {
    if (live.version !== undefined) load();
    live.version = version;
  }, [page.error ? polled : version]);
  const isSettled = () => live.page.turn === live.turn;
  return {
    ...page,
    hasEarlier: live.earlier.length > 0,
    hold: () => isSettled() && (live.held ??= idsOf(live.page.rows)),
    release: () => open([]),
    next: () => isSettled() && open([...live.earlier, idsOf(live.page.rows)]),
    previous: () => isSettled() && open(live.earlier.slice(0, -1), live.earlier.at(-1)),
    replace: (row) => show({ ...live.page, rows: live.page.rows.map((old) => (old.id === row.id ? row : old)) }),
  };
}

function Summary({ counts }) {
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0) - counts.kept - counts.flagged;
  const written = total - counts.waiting - counts.empty - counts.failed;
  return total > 0 && html`
    <div class="meter" aria-hidden="true">${["approved", "pass", "look"].map((name) => html`<span class=${name} style=${{ width: `${(100 * counts[name]) / total}%` }} />`)}</div>
    <p class="hint">${number(written)} of ${counted(total, "text")} written, and ${number(counts.approved)} approved.
      ${counts.failed > 0 && ` ${counted(counts.failed, "row")} got no text.`}
      ${counts.waiting > 0 && ` ${counted(counts.waiting, "is", "are")} on the way, and you can start now.`}${counts.checking > 0 && ` Checking ${number(counts.checking)}…`}</p>`;
}

function Toolbar({ onSweep, onRead, undo, action, showsRules, setShowsRules }) {
  const { state, say } = useApp();
  const { id, counts, rules, trust, notes, newer } = state.review;
  const sweep = (route, body, message) => action.run(async () => {
    say(message((await post(`reviews/${id}/${route}`, body))?.count));
    onSweep();
  });
  const write = (scope) => sweep("write", { scope }, (count) => (count ? `Writing ${counted(count, "row")}.` : "There is no such row. Texts that you edited or approved are left alone."));
  const waitsForTraining = state.jobs.prepare?.status === "waiting" && [state.jobs.train, state.jobs.learn].some(isRunning);
  const ruleCount = Object.values(rules).flatMap(Object.values).flat().length;
  const rewrites = [["look", counts.failed + counts.look + counts.flagged, "those that need a look"], ["unapproved", counts.look + counts.pass, "all that are not approved"],
    ["kept", counts.kept + counts.flagged, "those with the sheet's own text"]];
  return html`
    <div class="card">
      <${Summary} counts=${counts} />
      ${newer && html`<p class="warning">There is a newer copy of this sheet, which does not get what you do here. Open it under <a href="#data">Data</a>.</p>`}
      ${notes.map((note) => html`<p class="hint">${note}</p>`)}
      ${counts.kept > 0 && Object.values(counts).filter(Boolean).length === 1 && html`
        <p>Every row has a text already. <a href="#data">Bring a sheet with new rows</a>, or have these written anew. The sheet's texts stay until you approve new ones.</p>`}
      ${isRunning(state.jobs.prepare) && html`<p class="hint" role="status">${waitsForTraining ? "Writing and checking wait until training has ended." : "The model and the sheet are being read."} You can review meanwhile.</p>`}
      ${state.jobs.prepare?.result?.warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      ${state.jobs.prepare?.error && html`
        <${Alert} error=${state.jobs.prepare.error} />
        <button onClick=${() => action.run(() => post("reopen"))}>Load the model again</button>`}
      <div class="actions">
        ${counts.waiting > 0 ? html`<button key="write" onClick=${() => sweep("stop", {}, () => "Stopped writing. The texts so far are saved.")}>Stop writing</button>`
          : counts.empty > 0 && html`<button key="write" class="main" onClick=${() => write("empty")}>Write ${counted(counts.empty, "text")}</button>`}
        <button class=${trust.approvable && !counts.empty && (trust.threshold || !trust.next) ? "main" : ""} disabled=${!trust.approvable}
          onClick=${() => sweep("approve-passed", { count: trust.approvable, threshold: trust.threshold }, (count) => `${counted(count, "text is", "texts are")} approved and saved.`)}
          >Approve all ${trust.approvable ? number(trust.approvable) : ""} that pass</button>
        <button aria-expanded=${showsRules} onClick=${() => setShowsRules(!showsRules)}>Rules${ruleCount > 0 && ` (${ruleCount})`}</button>
        <button disabled=${!state.review.undo} title=${state.review.undo && `Undo ${state.review.undo}`} onClick=${undo}>Undo<${Key}>U<//></button>
      </div>
      <${Trust} onRead=${onRead} />
      <div class="extras">
        ${rewrites.some(([, count]) => count) && html`
          <details><summary>Write many again</summary>
            <p class="hint">Texts that you edited or approved are left alone.</p>
            <div class="actions">${rewrites.map(([scope, count, label]) => count > 0 && html`<button onClick=${() => write(scope)}>Write ${label}</button>`)}</div>
          </details>`}
        <details class="keys"><summary>Keyboard</summary><dl>${SHORTCUTS.map(([keys, does]) => html`<dt><kbd>${keys}</kbd></dt><dd>${does}</dd>`)}</dl></details>
      </div>
      <${Alert} error=${action.error} />
    </div>`;
}

function Filters({ filter, setFilter }) {
  const { counts } = useApp().state.review;
  const countOf = (states) => (states.length ? states : Object.keys(counts)).reduce((sum, name) => sum + counts[name], 0);
  return html`
    <div class="filters" role="search">
      <div class="tabs" role="group" aria-label="Show">${Object.entries(FILTERS).map(([label, states], index) => (index < 4 || countOf(states) > 0 || filter.show === label) && html`
        <button key=${label} aria-pressed=${filter.show === label} onClick=${() => setFilter({ show: label })}>${label} <small>${number(countOf(states))}</small></button>`)}
      </div>
      <input id="search" type="search" aria-label="Search" placeholder="Search, or #row" value=${filter.search} onInput=${(event) => setFilter({ search: event.target.value })}
        onKeyDown=${(event) => event.key === "Enter" && document.querySelector(".row")?.focus()} />
      <select aria-label="Problem" value=${filter.kind} onChange=${(event) => setFilter({ kind: event.target.value })}>
        <option value="">Any problem</option>${Object.entries(PROBLEMS).map(([kind, label]) => html`<option value=${kind}>${label}</option>`)}
      </select>
    </div>`;
}

function Rows({ action, undo, onRead }) {
  const { state, sought, setSought } = useApp();
  const { id } = state.review;
  const [filter, keepFilter] = useKept(`filter ${id}`, { show: "All", search: "", kind: "" });
  const [showsRules, setShowsRules] = useKept(`shows rules ${id}`, false);
  const page = usePage(filter);
  function setFilter(changes) {
    keepFilter({ ...filter, ...changes });
    if (Object.keys(changes).every((key) => changes[key] === filter[key])) page.release();
  }
  useLayoutEffect(() => {
    if (sought) setFilter({ show: "All", kind: "", search: `#${sought}` });
    setSought(null);
  }, [sought]);
  useKeys({ "/": () => document.getElementById("search").focus() });
  return html`
    <${Toolbar} action=${action} undo=${undo} onRead=${onRead} onSweep=${() => setFilter({})} showsRules=${showsRules} setShowsRules=${setShowsRules} />
    ${showsRules && html`<${Rules} onClose=${() => setShowsRules(false)} />`}
    <${Filters} filter=${filter} setFilter=${setFilter} />
    ${page.error?.status > 0 && html`<${Alert} error=${page.error} />`}
    <p class="hint" id="found" role=${filter.search ? "status" : undefined}>${page.rows && (page.total || page.rows.length
      ? `${counted(page.total, "row")}${page.total > 1 ? ", the riskiest first" : ""}` : "No row fits. Choose another filter, or clear the search.")}</p>
    <${List} page=${page} undo=${undo} />`;
}

function Sheet() {
  const { state, say } = useApp();
  const { id } = state.review;
  const [isReading, setReading] = useKept(`reading ${id}`, false);
  const action = useAction();
  const undo = () => action.run(async () => {
    const { message, row } = await post(`reviews/${id}/undo`);
    say(message);
    document.getElementById(`row-${row}`)?.focus();
  });
  return isReading ? html`<${Sample} onClose=${() => setReading(null)} />` : html`<${Rows} action=${action} undo=${undo} onRead=${() => setReading(true)} />`;
}

export function Review() {
  const { state } = useApp();
  const [sheet, model] = [byId(state.sheets, state.sheet), byId(state.models, state.model)];
  return html`
    <div class="heading">
      <h1 tabindex="-1">Write and review</h1>
      ${sheet && model && html`<span class="hint"><span dir="auto">${sheet.name}</span>, with <span dir="auto">${model.name}</span></span>`}
    </div>
    ${state.review ? html`<${Sheet} key=${state.review.id} />` : html`<${Unready} />`}`;
}

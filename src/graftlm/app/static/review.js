// Step 3: write a whole sheet, and review it.
import { get, post } from "./api.js";
import { Row } from "./row.js";
import { Rules } from "./rules.js";
import { Alert, Key, PROBLEMS, Unready, byId, counted, html, isRunning, number, percent, useAction, useApp, useEffect, useKept, useKeys, useLayoutEffect, useRef, useState } from "./ui.js";

const PAGE_ROWS = 25;
const FIRST_ROWS = 6; // These fill a screen, so they are painted before the others are laid out.
const MOST_SEEN = 5000; // An address has room for no more ids.
const FILTERS = { All: [], "Needs a look": ["look"], Passed: ["pass"], Approved: ["approved"], "No text yet": ["empty", "waiting"], "Own text": ["kept"] };
const SHORTCUTS = [["J, K", "Next row, previous row"], ["A", "Approve, and go to the next"], ["E", "Edit; then Ctrl+Enter saves and approves"], ["W", "Write again"],
  ["C", "Other candidates; then 1, 2 or 3 takes one"], ["O", "Reopen an approved row"], ["U", "Undo"], ["/", "Search"]];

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
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0) - counts.kept;
  const written = total - counts.waiting - counts.empty;
  return total > 0 && html`
    <div class="meter" aria-hidden="true">${["approved", "pass", "look"].map((name) => html`<span class=${name} style=${{ width: `${(100 * counts[name]) / total}%` }} />`)}</div>
    <p class="hint">${number(written)} of ${counted(total, "text")} written, and ${number(counts.approved)} approved.
      ${counts.waiting > 0 && " The others are on their way, and you can start now."}${counts.checking > 0 && ` Checking ${number(counts.checking)}…`}</p>`;
}

function Toolbar({ onSweep, undo, action, showsRules, setShowsRules }) {
  const { state, say } = useApp();
  const { id, counts, rules, trust } = state.review;
  const sweep = (route, body, message) => action.run(async () => {
    say(message((await post(`reviews/${id}/${route}`, body)).count));
    onSweep();
  });
  const write = (scope) => sweep("write", { scope }, (count) => (count ? `Writing ${counted(count, "row")}.` : "There is no such row. Texts that you edited or approved are left alone."));
  const waitsForTraining = state.jobs.prepare?.status === "waiting" && [state.jobs.train, state.jobs.learn].some(isRunning);
  const ruleCount = Object.values(rules).flatMap(Object.values).flat().length;
  const rewrites = [["look", counts.look, "those that need a look"], ["unapproved", counts.look + counts.pass, "all that are not approved"], ["kept", counts.kept, "those with the sheet's own text"]];
  return html`
    <div class="card">
      <${Summary} counts=${counts} />
      ${counts.kept > 0 && Object.values(counts).filter(Boolean).length === 1 && html`
        <p>Every row has a text already. <a href="#data">Bring a sheet with new rows</a>, or have these written anew. The sheet's texts stay until you approve new ones.</p>`}
      ${isRunning(state.jobs.prepare) && html`<p class="hint" role="status">${waitsForTraining ? "Writing and checking wait until training has ended." : "The model is being loaded."} You can review meanwhile.</p>`}
      ${state.jobs.prepare?.result?.warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      <${Alert} error=${state.jobs.prepare?.error} />
      <div class="actions">
        ${counts.waiting > 0 ? html`<button key="write" onClick=${() => sweep("stop", {}, () => "Stopped writing. The texts so far are saved.")}>Stop writing</button>`
          : counts.empty > 0 && html`<button key="write" class="main" onClick=${() => write("empty")}>Write ${counted(counts.empty, "text")}</button>`}
        <button class=${counts.pass && !counts.empty ? "main" : ""} disabled=${!counts.pass}
          onClick=${() => sweep("approve-passed", {}, (count) => `${counted(count, "text is", "texts are")} approved and saved.`)}>Approve all ${counts.pass ? number(counts.pass) : ""} that pass</button>
        <button aria-expanded=${showsRules} onClick=${() => setShowsRules(!showsRules)}>Rules${ruleCount > 0 && ` (${ruleCount})`}</button>
        <button disabled=${!state.review.undo} title=${state.review.undo && `Undo ${state.review.undo}`} onClick=${undo}>Undo<${Key}>U<//></button>
      </div>
      ${state.review.pass_means.map((meaning) => html`<p class="hint">${meaning}</p>`)}
      ${trust.passed > 0 && html`
        <p class="hint">${trust.read ? `By your sample, ${percent(trust.interval[0])} to ${percent(trust.interval[1])} of the passes are right. ` : "A pass is no proof. "}
          <a href="#learn">${trust.read ? "Read more of them" : "See how far you can trust one"}</a>.</p>`}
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

function Sheet() {
  const { state, say } = useApp();
  const { id } = state.review;
  const [filter, keepFilter] = useKept(`filter ${id}`, { show: "All", search: "", kind: "" });
  const [showsRules, setShowsRules] = useKept(`shows rules ${id}`, false);
  const [currentId, setCurrentId] = useState(null);
  const landing = useRef(null); // The end of the next page that gets the focus.
  const action = useAction();
  const page = usePage(filter);
  const rows = page.rows ?? [];
  const [isPainted, setPainted] = useState(false);
  useEffect(() => setPainted(page.rows !== null), [page.rows === null]);
  const current = byId(rows, currentId) ?? rows[0];

  function focusOn(row) {
    const element = row && document.getElementById(`row-${row.id}`);
    element?.focus({ preventScroll: true });
    element?.scrollIntoView({ block: "nearest" });
  }
  function setFilter(changes) {
    keepFilter({ ...filter, ...changes });
    if (Object.keys(changes).every((key) => changes[key] === filter[key])) page.release();
  }
  function turn(step) {
    if (step > 0 ? !page.more : !page.hasEarlier) return;
    landing.current = step > 0 ? 0 : -1;
    step > 0 ? page.next() : page.previous();
  }
  useLayoutEffect(() => {
    if (landing.current !== null) focusOn(rows.at(landing.current));
    landing.current = null;
  }, [page.turn]);
  function move(step, from = current) {
    const row = rows[rows.findIndex((each) => each.id === from?.id) + step];
    row ? focusOn(row) : turn(step);
  }
  const undo = () => action.run(async () => {
    const { message, row } = await post(`reviews/${id}/undo`);
    say(message);
    focusOn(byId(rows, row));
  });
  // The first key only shows which row the keys will act on.
  const inRow = (act) => (event) => (event.target.closest(".row") ? act(event) : focusOn(current));
  const press = inRow((event) => event.target.closest(".row").querySelector(`[data-key="${event.key}"]`)?.click());
  const step = (by) => inRow((event) => move(by, rows.find((row) => event.target.closest(".row").id === `row-${row.id}`)));
  useKeys({ j: step(1), k: step(-1), u: undo, "/": () => document.getElementById("search").focus(), ...Object.fromEntries([..."aewco123"].map((key) => [key, press])) });
  function takeUp(event) {
    const element = event.target.closest(".row");
    if (!element) return;
    page.hold();
    setCurrentId(Number(element.id.slice("row-".length)));
  }
  return html`
    <${Toolbar} action=${action} undo=${undo} onSweep=${() => setFilter({})} showsRules=${showsRules} setShowsRules=${setShowsRules} />
    ${showsRules && html`<${Rules} onClose=${() => setShowsRules(false)} />`}
    <${Filters} filter=${filter} setFilter=${setFilter} />
    ${page.error?.status > 0 && html`<${Alert} error=${page.error} />`}
    <p class="hint" id="found" role=${filter.search ? "status" : undefined}>${page.rows && (page.total || rows.length ? counted(page.total, "row") : "No row fits. Choose another filter, or clear the search.")}</p>
    <div onFocusIn=${takeUp} onPointerDown=${takeUp}>${(isPainted ? rows : rows.slice(0, FIRST_ROWS)).map((row) => html`
      <${Row} key=${row.id} row=${row} isCurrent=${row === current} onChange=${page.replace} onDone=${() => move(1, row)} />`)}
    </div>
    ${(page.more || page.hasEarlier) && html`
      <div class="actions">
        <button disabled=${!page.hasEarlier} onClick=${() => turn(-1)}>Previous rows</button>
        <button disabled=${!page.more} onClick=${() => turn(1)}>Next rows</button>
      </div>`}`;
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

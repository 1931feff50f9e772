// One row of the review: its inputs beside its text, and all that can be done with it.
import { post } from "./api.js";
import { Cells, useCells } from "./cells.js";
import { Alert, Inputs, Key, Problems, Texts, closest, entry, html, number, submitting, useAction, useApp, useDraft, useKept, useLayoutEffect, useRef, useSeen } from "./ui.js";

export const STATES = {
  failed: "Got no text", look: "Needs a look", flagged: "The sheet's own text needs a look", checking: "Being checked", pass: "Passed",
  waiting: "Being written", empty: "No text yet", approved: "Approved", kept: "The sheet's own text",
};

// The draft is kept with the revision that it began from, so a change from elsewhere shows as a conflict.
function Editor({ row, draft, setDraft, save, close, isBusy }) {
  const { fields, rules } = useApp().state.review;
  const form = useRef();
  const hasConflict = draft.revision !== row.revision && !isBusy;
  function press(event) {
    if (event.key === "Escape") close();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !hasConflict) save(true);
  }
  useLayoutEffect(() => {
    for (const area of form.current.querySelectorAll("textarea")) area.style.minHeight = `${area.scrollHeight + 2}px`;
  }, [draft.texts]);
  return html`
    <form ref=${form} onKeyDown=${press} onSubmit=${submitting(() => hasConflict || save(true))}>
      ${fields.map(({ name, kind, values }, index) => {
        const text = entry(draft.texts, name) ?? "";
        const onInput = (event) => setDraft({ ...draft, texts: { ...draft.texts, [name]: event.target.value } });
        const [length, most] = [Array.from(text).length, entry(rules, name)?.max_chars];
        return html`
          <label><span class="hint" dir="auto">${name}</span>
            ${kind === "label" || kind === "number"
              ? html`<input value=${text} onInput=${onInput} list="values-${row.id}-${index}" />
                  <datalist id="values-${row.id}-${index}">${values.map((value) => html`<option value=${value} />`)}</datalist>`
              : html`<textarea dir="auto" rows="3" value=${text} onInput=${onInput} />`}
          </label>
          ${most && html`<p class="hint ${length > most ? "warning" : ""}">${number(length)} of ${number(most)} characters</p>`}`;
      })}
      <${Problems} problems=${hasConflict ? [] : row.problems} more=${closest} />
      ${hasConflict ? html`
        <div class="warning" role="alert">
          <b>This row was changed while you edited it, so your text is not saved yet.</b> It is now ${row.state === "approved" ? "approved, and reads" : "as follows"}:
          <${Texts} texts=${row.texts ?? row.original} />
          <div class="actions">
            <button type="button" onClick=${() => save(row.state === "approved", row.revision)}>Replace it with mine</button>
            <button type="button" onClick=${close}>Keep it, and discard mine</button>
          </div>
        </div>` : html`
        <div class="actions">
          <button class="main">Save and approve<${Key}>Ctrl+Enter<//></button>
          ${row.state !== "approved" && html`<button type="button" onClick=${() => save(false)}>Save</button>`}
          <button type="button" onClick=${close}>Cancel<${Key}>Esc<//></button>
          <span class="hint">Not saved yet</span>
        </div>`}
    </form>`;
}

const Candidates = ({ row, choose }) => html`
  <div class="candidates" role="group" aria-label="Other candidates" aria-live="polite">
    ${row.wanted === "candidates" ? html`<p class="hint">${row.sentence ? "Writing that sentence again…" : "Looking for other candidates…"}</p>`
      : row.candidates.length === 0 ? html`<p class="hint">The model has no other text for this row. Edit this one instead.</p>`
      : row.candidates.map(({ texts, problems }, index) => html`
        <div class="candidate">
          <div><${Texts} texts=${texts} problems=${problems} />${problems.length === 0 && html`<span class="badge pass">Passed</span>`}</div>
          ${texts && html`<button data-key=${index + 1} aria-label="Use candidate ${index + 1}" onClick=${() => choose(texts)}>Use<${Key}>${index + 1}<//></button>`}
        </div>`)}
  </div>`;

// A button's `data-key` is its shortcut, which the list presses for the current row.
export function Row({ row, place, isCurrent, onChange, onDone }) {
  const { state, say } = useApp();
  const [draft, setDraft] = useDraft(`text ${row.id}`);
  const cells = useCells(state.sheet, row.number);
  const isSeen = useSeen(`${row.revision} ${place}`);
  const [showsOthers, setShowsOthers] = useKept(`others ${row.id}`, false);
  const element = useRef();
  const wantsFocus = useRef(false);
  const action = useAction();
  const { revision } = row;
  const isApproved = row.state === "approved";
  const texts = row.texts ?? (Object.keys(row.original).length ? row.original : null);
  const hasText = row.texts || ["kept", "flagged"].includes(row.state);
  const full = (some) => Object.fromEntries(state.review.fields.map(({ name }) => [name, entry(some, name) ?? ""]));

  const send = (route, body, then) => action.run(async () => {
    try {
      onChange((await post(`rows/${row.id}/${route}`, body)).row);
    } catch (error) {
      if (error.body?.error.row) onChange(error.body.error.row);
      throw error;
    }
    then?.();
  });
  const onceSeen = (act) => () => isSeen() && act();
  function close() {
    setDraft(null);
    action.clear();
    element.current.focus({ preventScroll: true });
  }
  function saved(approved) {
    say(`Row ${row.number} is saved${approved ? " and approved" : ""}.`);
    setShowsOthers(null);
    close();
    if (approved) onDone();
  }
  function edit() {
    wantsFocus.current = true;
    setDraft({ sheet: state.sheet, number: row.number, revision, texts: full(texts) });
  }
  function seeOthers() {
    const opens = !showsOthers || Boolean(row.sentence);
    setShowsOthers(opens || null);
    if (opens && (!row.candidates || row.sentence)) send("candidates", { revision });
  }
  const more = (problem, index) => html`
    ${closest(problem)}
    ${problem.sentence && !isApproved && row.problems.findIndex((other) => other.field === problem.field && other.sentence?.[0] === problem.sentence[0]) === index && html`
      <button class="small" data-key="s" onClick=${() => send("candidates", { revision, problem: index }, () => setShowsOthers(true))}>Write that sentence again<${Key}>S<//></button>`}`;
  useLayoutEffect(() => {
    const field = wantsFocus.current && element.current.querySelector("textarea, input");
    wantsFocus.current = false;
    if (field) field.focus();
  });
  const save = (approve, seen = draft.revision) => send("edit", { revision: seen, texts: draft.texts, approve }, () => saved(approve));
  const choose = (chosen) => send("edit", { revision, texts: full(chosen), approve: false }, () => saved(false));
  const approve = onceSeen(() => send("approve", { revision }, () => saved(true)));
  const reopen = onceSeen(() => send("approve", { revision, approved: false }, () => (say(`Row ${row.number} is open again.`), element.current.focus())));
  const reject = onceSeen(() => send("reject", { revision }, () => (say(`Row ${row.number} is marked as wrong.`), element.current.focus())));
  const writeAgain = onceSeen(() => send("write", { revision }, () => element.current.focus({ preventScroll: true })));
  const isWaiting = row.state === "waiting";
  return html`
    <article ref=${element} id="row-${row.id}" class="row ${row.state} ${isCurrent ? "current" : ""}" tabindex=${isCurrent ? 0 : -1}
      aria-labelledby="head-${row.id}" aria-describedby="text-${row.id}" aria-busy=${isWaiting}>
      <h2 class="row-head" id="head-${row.id}">
        Row ${row.number} <span class="badge ${row.state}">${STATES[isWaiting && row.stale ? "checking" : row.state]}</span>
        ${row.edited === 1 && html`<span class="badge">Edited by you</span>`}
      </h2>
      <div class="beside">
        <div>
          ${cells.draft ? html`<${Cells} cells=${cells} first=${Object.keys(row.cells)} />` : html`
            <${Inputs} cells=${row.cells} problems=${row.problems} />
            ${state.review.has_sheet_rows && html`<button class="small" data-key="i" onClick=${cells.open}>Correct a cell<${Key}>I<//></button>`}
            <${Alert} error=${cells.action.error} />`}
        </div>
        <div>
          ${draft ? html`<${Editor} row=${row} draft=${draft} setDraft=${setDraft} save=${save} close=${close} isBusy=${action.busy} />` : html`
            <div id="text-${row.id}" class="written"><${Texts} texts=${texts} problems=${isWaiting ? [] : row.problems} more=${more} /></div>
            <div class="actions">
              ${isApproved ? html`<button key="reopen" data-key="o" onClick=${reopen}>Reopen<${Key}>O<//></button>`
                : hasText && !isWaiting && html`<button key="approve" class="approve" data-key="a" onClick=${approve}>Approve<${Key}>A<//></button>`}
              <button data-key="e" onClick=${edit}>${hasText ? "Edit" : "Type a text"}<${Key}>E<//></button>
              ${!isApproved && !isWaiting && html`
                ${row.texts && !row.problems.some(({ kind }) => kind === "rejected") && html`<button key="reject" data-key="x" onClick=${reject}>Wrong<${Key}>X<//></button>`}
                <button data-key="w" onClick=${writeAgain}>${row.texts ? "Write again" : hasText ? "Write anew" : "Write"}<${Key}>W<//></button>
                ${hasText && html`<button data-key="c" aria-expanded=${showsOthers} onClick=${seeOthers}>Others<${Key}>C<//></button>`}`}
            </div>
            ${showsOthers && !isApproved && (row.candidates || row.wanted === "candidates") && html`<${Candidates} row=${row} choose=${choose} />`}`}
          ${!(draft && action.error?.status === 409) && html`<${Alert} error=${action.error} />`}
          ${row.texts && Object.keys(row.original).some((name) => row.original[name] !== row.texts[name]) && html`
            <details><summary>The sheet's own text</summary><${Texts} texts=${row.original} /></details>`}
        </div>
      </div>
    </article>`;
}

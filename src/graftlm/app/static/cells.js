// The form in which the cells of one of the sheet's rows are corrected.
import { get, post } from "./api.js";
import { Alert, byId, counted, entry, html, submitting, useAction, useApp, useDraft, useLayoutEffect, useRef } from "./ui.js";

const asText = (cell) => cell?.name ?? cell ?? "";

// The draft has the cells as they were `seen`, and the `texts` of those that the user has changed.
export function useCells(sheet, number) {
  const [draft, setDraft] = useDraft(`cells ${sheet} ${number}`);
  const action = useAction();
  const open = () => action.run(async () => {
    const [{ cells }] = (await get(`sheets/${sheet}/rows`, { start: number - 1 })).rows;
    setDraft({ sheet, number, seen: cells, texts: {} });
  });
  return { draft, setDraft, action, open };
}

// The columns that are named `first` are in view, and the others are folded away.
export function Cells({ cells: { draft, setDraft, action }, first }) {
  const { state, say } = useApp();
  const { sheet, number, seen, texts } = draft;
  const { columns } = byId(state.sheets, sheet);
  const form = useRef();
  useLayoutEffect(() => void (Object.keys(texts).length || form.current.querySelector("textarea")?.focus()), []);
  const save = () => action.run(async () => {
    const changed = Object.entries(texts).filter(([name, text]) => text !== asText(entry(seen, name)));
    const body = { cells: Object.fromEntries(changed), seen: Object.fromEntries(changed.map(([name]) => [name, entry(seen, name) ?? ""])) };
    try {
      if (changed.length) say([`Row ${number} is corrected in the sheet.`, ...(await post(`sheets/${sheet}/rows/${number}`, body)).notes].join(" "));
    } catch (error) {
      if (error.body?.error.cells) setDraft({ ...draft, seen: error.body.error.cells });
      throw error;
    }
    setDraft(null);
  });
  const cancel = () => (action.clear(), setDraft(null));
  const field = (name) => html`
    <label key=${name}><span class="hint" dir="auto">${name}</span>
      <textarea dir="auto" rows=${asText(entry(seen, name)).length > 60 ? 4 : 1} value=${entry(texts, name) ?? asText(entry(seen, name))}
        onInput=${(event) => setDraft({ ...draft, texts: { ...texts, [name]: event.target.value } })} />
      ${Object.hasOwn(texts, name) && html`<span class="hint" dir="auto">The sheet has: ${asText(entry(seen, name)).slice(0, 200) || "nothing"}</span>`}
    </label>`;
  const others = columns.some((name) => first?.includes(name)) ? columns.filter((name) => !first.includes(name)) : [];
  return html`
    <form ref=${form} class="cells" aria-label="The cells of row ${number}" onSubmit=${submitting(save)} onKeyDown=${(event) => event.key === "Escape" && cancel()}>
      ${columns.filter((name) => !others.includes(name)).map(field)}
      ${others.length > 0 && html`<details><summary>${counted(others.length, "other column")}</summary>${others.map(field)}</details>`}
      <p class="hint">If the row's text was written from such a cell, it then needs a look again.</p>
      <${Alert} error=${action.error} />
      <div class="actions">
        <button class="main" aria-disabled=${action.busy}>${action.busy ? "Saving…" : "Save the cells"}</button>
        <button type="button" onClick=${cancel}>Cancel</button>
      </div>
    </form>`;
}

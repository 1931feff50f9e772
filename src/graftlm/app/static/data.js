// Step 1: bring a sheet, see its rows and correct them, and say what to write.
import { get, post } from "./api.js";
import { Cells, useCells } from "./cells.js";
import { Instruction } from "./try.js";
import { Alert, Cell, Named, byId, counted, entry, html, number, useAction, useApp, useEffect, useKept, useState } from "./ui.js";
import { Upload } from "./upload.js";

const PAGE_ROWS = 10;

function Correction({ sheet, number }) {
  const cells = useCells(sheet, number);
  return cells.draft && html`<article><h3>Row ${number}</h3><${Cells} cells=${cells} /></article>`;
}

function Rows({ sheet }) {
  const { state, drafts } = useApp();
  const [start, setStart] = useState(0);
  const [page, setPage] = useState({ rows: [] });
  useEffect(() => {
    let isCurrent = true;
    get(`sheets/${sheet.id}/rows`, { start }).catch((error) => ({ rows: [], error })).then((found) => isCurrent && setPage(found));
    return () => (isCurrent = false);
  }, [start, state.version]);
  const open = Object.entries(drafts.all).filter(([name, draft]) => name.startsWith("cells") && draft.sheet === sheet.id);
  function correct(number, seen) {
    const name = `cells ${sheet.id} ${number}`;
    drafts.set(name, entry(drafts.all, name) ?? { sheet: sheet.id, number, seen, texts: {} });
  }
  return html`
    <div class="wide sheet" tabindex="0" role="region" aria-label="The sheet's rows"><table>
      <thead><tr><th scope="col">Row</th>${sheet.columns.map((name) => html`<th scope="col" dir="auto">${name}</th>`)}</tr></thead>
      <tbody>${page.rows.map(({ number, cells }) => html`
        <tr key=${number}>
          <th scope="row">${number} <button class="small" aria-label="Correct row ${number}" onClick=${() => correct(number, cells)}>Correct</button></th>
          ${sheet.columns.map((name) => {
            const cell = entry(cells, name) ?? "";
            return html`<td dir="auto"><div title=${cell.length > 60 ? cell : undefined}><${Cell} name=${name} cell=${cell} /></div></td>`;
          })}
        </tr>`)}
      </tbody>
    </table></div>
    <${Alert} error=${page.error} />
    <div class="actions">
      <button class="paging" disabled=${!start} onClick=${() => setStart(start - PAGE_ROWS)}>Earlier</button>
      <button class="paging" disabled=${start + PAGE_ROWS >= sheet.length} onClick=${() => setStart(start + PAGE_ROWS)}>Later</button>
      <span class="hint">Rows ${number(start + 1)} to ${number(Math.min(start + PAGE_ROWS, sheet.length))} of ${number(sheet.length)}</span>
    </div>
    ${open.map(([name, draft]) => html`<${Correction} key=${name} sheet=${sheet.id} number=${draft.number} />`)}`;
}

function Sheet({ sheet }) {
  const { state } = useApp();
  const [wantsNew, setWantsNew] = useKept(`new model ${sheet.id}`, false);
  const model = byId(state.models, state.model);
  const fails = state.jobs.prepare?.status === "failed";
  return html`
    <section class="card" aria-labelledby="sheet">
      <h2 id="sheet"><span dir="auto">${sheet.name}</span> <small class="hint">${counted(sheet.length, "row")}, ${counted(sheet.columns.length, "column")}</small></h2>
      ${[...sheet.notes, ...(state.review?.notes ?? [])].map((note) => html`<p class="notice">${note}</p>`)}
      <${Rows} sheet=${sheet} />
    </section>
    ${model && !fails && html`
      <div class="card">
        <p><b dir="auto">${model.name}</b> writes ${model.about.targets.join(", ")} from ${model.about.inputs.join(", ")}.</p>
        <div class="actions">
          <a class="button main" href="#review">Write and review this sheet</a>
          ${!wantsNew && html`<button onClick=${() => setWantsNew(true)}>Write something else</button>`}
        </div>
      </div>`}
    ${(!model || fails || wantsNew) && html`
      <${Instruction} sheet=${sheet}>
        <span class="hint">Or <a href="#train">train a model</a> on the sheet's texts, or <a href="#models">open one</a>.</span>
      <//>`}`;
}

function Sheets() {
  const { state } = useApp();
  const action = useAction();
  return html`
    <section class="card" aria-labelledby="sheets">
      <h2 id="sheets">Your sheets</h2>
      <ul class="named">${state.sheets.toReversed().map(({ id, name, length, approved }) => html`
        <${Named} key=${id} name=${name} route="sheets/${id}" badge=${id === state.sheet && "Open"} about="Sheet ${id}, with ${counted(length, "row")} and ${counted(approved, "approved text")}."
          warning="This deletes the app's copy of the sheet, its corrected cells and its review, with ${counted(approved, "approved text")}. It cannot be undone, so download what you need first.">
          ${id !== state.sheet && html`<button aria-label="Open ${name}" onClick=${() => action.run(() => post(`sheets/${id}/use`))}>Open</button>`}
        <//>`)}
      </ul>
      <${Alert} error=${action.error} />
    </section>`;
}

export function Data() {
  const { state } = useApp();
  const [isAdding, setAdding] = useState(false);
  const sheet = byId(state.sheets, state.sheet);
  return html`
    <div class="heading">
      <h1 tabindex="-1">${sheet ? "Your data" : "From a sheet to approved texts"}</h1>
      ${sheet && html`<button aria-expanded=${isAdding} onClick=${() => setAdding(!isAdding)}>Bring another sheet, or a newer copy</button>`}
    </div>
    ${!sheet && html`<p>Bring a sheet, and say what to write for each row. graftlm writes it, and shows you which texts need a look.</p>`}
    ${(!sheet || isAdding) && html`
      <div class="card">
        ${sheet && html`<p>A newer copy of a sheet keeps the texts and approvals of the rows that did not change, and marks those that did.</p>`}
        <${Upload} onLoaded=${() => setAdding(false)} />
      </div>`}
    ${sheet && html`<${Sheet} key=${sheet.id} sheet=${sheet} /><${Sheets} />`}`;
}

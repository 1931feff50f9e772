// Step 5: the sheet in its own format, with the texts in it.
import { post } from "./api.js";
import { Alert, Tick, Unready, byId, counted, html, number, submitting, useAction, useApp, useKept, useState } from "./ui.js";

function Form() {
  const { state } = useApp();
  const { id, counts, fields, breaking } = state.review;
  const [options, setOptions] = useKept("download", { unapproved: false, new_column: false });
  const [made, setMade] = useState(null);
  const action = useAction();
  const open = counts.look + counts.pass + counts.checking;
  const names = fields.map(({ name }) => `“${name}”`).join(", ");
  const option = (key, value, label) => html`
    <${Tick} type="radio" name=${key} checked=${options[key] === value} onChange=${() => setOptions({ ...options, [key]: value })}>${label}<//>`;
  const download = () => action.run(async () => {
    setMade(null);
    const file = await post(`reviews/${id}/download`, options);
    setMade(file);
    Object.assign(document.createElement("a"), { href: `api/downloads/${file.id}`, download: file.name }).click();
  });
  return html`
    <form class="card" onSubmit=${submitting(download)}>
      <div class="sides counts">
        <p><span class="figure">${number(counts.approved)}</span> approved</p>
        <p><span class="figure">${number(open)}</span> not approved yet</p>
        <p><span class="figure">${number(counts.failed + counts.empty + counts.waiting)}</span> still to be written</p>
      </div>
      ${breaking > 0 && html`<p class="warning">${counted(breaking, "approved text breaks", "approved texts break")} one of your rules. Under <a href="#review">Review</a>, choose the problem “Breaks a rule”.</p>`}
      <p>You get <b dir="auto">${byId(state.sheets, state.sheet).name}</b> in its own format. Only the cells that get a text change, and those that you corrected.</p>
      <fieldset>
        <legend>Which texts?</legend>
        ${option("unapproved", false, "Only the approved ones")}
        ${option("unapproved", true, "All, with a new column that says approved, pass or review")}
      </fieldset>
      <fieldset>
        <legend>Where?</legend>
        ${option("new_column", false, `In ${names}. Only an approved text takes the place of one that the sheet has.`)}
        ${option("new_column", true, "In a new column at the end")}
      </fieldset>
      <${Alert} error=${action.error} />
      <button class="main" disabled=${action.busy}>${action.busy ? "Making the file…" : "Download the sheet"}</button>
      <div role="status">${made && html`
        <p class="notice"><a href="api/downloads/${made.id}" download=${made.name} dir="auto">${made.name}</a> has ${counted(made.texts, "text")} of your review. Look in your downloads folder.</p>
        ${made.notes.map((note) => html`<p class="warning">${note}</p>`)}`}
      </div>
    </form>`;
}

export function Download() {
  const { state } = useApp();
  return html`<h1 tabindex="-1">Download</h1>${state.review ? html`<${Form} />` : html`<${Unready} />`}`;
}

// What tells whether a training has helped: the candidates that it tried, and the new model beside the one in use.
import { post } from "./api.js";
import { Alert, Inputs, Texts, Verdict, byId, counted, html, percent, useAction, useApp } from "./ui.js";

const ROUTES = { small: "A small model, trained", examples: "A large model with examples", tuned: "A large model, lightly trained" };
const PARTS = { verdict: "Check's score", facts: "Facts stated", style: "Like your texts", length: "Right length", overall: "Overall" };

export const Candidates = ({ comparison }) => Object.keys(comparison?.routes ?? {}).length > 0 && html`
  <div class="wide" tabindex="0" role="region" aria-label="The candidates"><table>
    <caption class="hint">The candidates that training tried, on ${counted(comparison.rows, "row")} that none of them learned from</caption>
    <thead><tr><td />${Object.values(PARTS).map((label) => html`<th scope="col">${label}</th>`)}<th scope="col">Seconds a text</th></tr></thead>
    <tbody>${Object.entries(comparison.routes).map(([name, figures]) => html`
      <tr>
        <th scope="row">${ROUTES[name]} ${name === comparison.chosen && html`<span class="badge approved">Chosen</span>`}</th>
        ${Object.keys(PARTS).map((part) => html`<td>${percent(figures[part])}</td>`)}<td>${figures.seconds_a_text.toFixed(1)}</td>
      </tr>`)}
    </tbody>
  </table></div>`;

export function origin({ parent, about: { instructed, rows, stopped } }) {
  const texts = rows && counted(rows, parent ? "approved text" : "row");
  if (stopped) return `Its training on ${texts} was stopped, and it has the weights of step ${stopped.step} of ${stopped.steps}.`;
  return rows ? `It has learned from ${texts}.` : instructed ? "It follows your instruction, and is not trained." : "It is not trained.";
}

const Side = ({ title, outcome }) => html`
  <div>
    <h4 class="row-head">${title} ${outcome && html`<${Verdict} problems=${outcome.problems} />`}</h4>
    ${outcome ? html`<${Texts} texts=${outcome.texts} problems=${outcome.problems} />` : html`<p class="hint">Being written…</p>`}
  </div>`;

export function Comparison({ comparison: { rows, ...ids } }) {
  const { state, say } = useApp();
  const action = useAction();
  const models = { old: byId(state.models, ids.old), new: byId(state.models, ids.new) };
  const { outcome } = models.new.about;
  const done = rows.filter((row) => row.new);
  const keep = (side) => action.run(async () => {
    await post(`models/${ids.new}/choose`, { keeps_new: side === "new" });
    say(`${models[side].name} writes from now on. The other stays under Models.`);
  });
  const choice = (side, title) => html`
    <div>
      <p><b>${title}:</b> <span dir="auto">${models[side].name}</span></p>
      <p class="hint">${origin(models[side])}</p>
      ${done.length > 0 && html`<p><span class="figure">${done.filter((row) => !row[side].problems.length).length} of ${done.length}</span> pass the check</p>`}
      ${typeof outcome?.[side].style === "number" && html`<p><span class="figure">${percent(outcome[side].style)}</span> like your corrections in their words</p>`}
      <button class=${side === outcome?.better ? "main" : ""} onClick=${() => keep(side)}>Keep the ${title.toLowerCase()} model</button>
    </div>`;
  return html`
    <section aria-label="${models.old.name} beside ${models.new.name}">
      <div class="card">
        <h2>Which model do you keep?</h2>
        ${outcome && html`
          <p class="lead" role="status">On ${counted(outcome.rows, "row")} that neither has seen, ${{ new: "training has helped", old: "training has made the texts worse" }[outcome.better] ?? "neither is clearly better"}.</p>`}
        <p>${rows.length ? "So few rows are only a hint, so read them below before you choose."
          : "There is no row that neither model has seen, so they cannot be compared fairly. Bring a sheet with new rows to try them on."}</p>
        ${done.length < rows.length && html`<progress aria-label="Writing with both models" value=${done.length} max=${rows.length} />`}
        <div class="sides">${choice("old", "Old")}${choice("new", "New")}</div>
        <${Alert} error=${action.error} />
      </div>
      ${rows.map((row) => html`
        <article key=${row.number} class="compared">
          <h3 class="row-head">Row ${row.number}</h3>
          <div class="sides">
            <${Inputs} cells=${row.cells} />
            <${Side} title="Old" outcome=${row.old} />
            <${Side} title="New" outcome=${row.new} />
          </div>
          ${Object.keys(row.texts).length > 0 && html`<details><summary>Your own text</summary><${Texts} texts=${row.texts} /></details>`}
        </article>`)}
    </section>`;
}

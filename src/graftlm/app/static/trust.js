// The random sample: what it has shown, how much more of it is to be read, and the reading itself.
import { post } from "./api.js";
import { Alert, Inputs, Key, Texts, counted, html, number, percent, useAction, useApp, useKeys, useLayoutEffect, useRef, useSeen, useState } from "./ui.js";

function Finding() {
  const { trust, counts } = useApp().state.review;
  const { read, right, threshold, approvable, next, open, risk } = trust;
  const promise = `with at most ${percent(risk)} wrong`;
  const hopeless = read > right ? "That is too many wrong, or too few texts are left, for more reading to spare you the others."
    : `With ${counted(counts.pass, "pass", "passes")}, a random sample would spare you no reading.`;
  return html`
    <p role="status">
      ${read > 0 && `You found ${number(right)} of ${counted(read, "random text")} right. `}
      ${threshold && html`<b>You can approve ${counted(approvable, "row")} ${promise}</b>, with 90% confidence. They score ${threshold} or more. `}
      ${next ? (threshold ? `Read ${number(next.more)} more, and that may grow to about ${number(next.rows)}.`
          : html`<b>Read ${number(next.more)} ${read ? "more" : "texts at random"}, and you can approve about ${counted(next.rows, "row")} ${promise}</b>, if they are ${read ? "like these" : "as good as they seem"}.`)
        : !threshold && open > 0 && `${hopeless} Read the list${risk < trust.risks.at(-1) ? ", or accept more wrong ones" : ""}.`}
      ${!read && counts.waiting > 0 && " A sample speaks only for the texts that are written when it begins."}
    </p>`;
}

function Risk() {
  const { id, trust } = useApp().state.review;
  const action = useAction();
  return html`
    <label class="inline">Accept
      <select value=${trust.risk} onChange=${(event) => action.run(() => post(`reviews/${id}/risk`, { risk: Number(event.target.value) }))}>
        ${trust.risks.map((risk) => html`<option value=${risk}>${percent(risk)} wrong</option>`)}
      </select>
    </label>
    <${Alert} error=${action.error} />`;
}

export function Trust({ onRead }) {
  const { id, trust, pass_means: meanings } = useApp().state.review;
  const { open, later, read, earlier } = trust;
  const action = useAction();
  const begin = (anew) => action.run(() => post(`reviews/${id}/sample`, { anew }).then(onRead));
  return (open > 0 || later > 0 || read > 0 || earlier.read > 0) && html`
    <section class="trust" aria-label="How far a pass can be trusted">
      <${Finding} />
      ${later > 0 && html`<p class="hint">The sample does not speak for ${counted(later, "text")} that came after it began.</p>`}
      <div class="actions">
        ${open > 0 && html`<button class=${trust.next && !trust.threshold ? "approve" : ""} onClick=${() => begin(later > 0 && !read)}>${read ? "Read on" : "Read a random sample"}</button>`}
        ${later > 0 && (read > 0 || !open) && html`<button onClick=${() => begin(true)}>Begin a new sample</button>`}
        <${Risk} />
      </div>
      ${!trust.threshold && html`<p class="hint">Without a sample, a pass is no proof. ${meanings.join(" ")}</p>`}
      ${earlier.read > 0 && html`<p class="hint">In earlier samples, you found ${number(earlier.right)} of ${number(earlier.read)} right.</p>`}
      <${Alert} error=${action.error} />
    </section>`;
}

// A text is shown without its verdict, which would sway the answer.
export function Sample({ onClose }) {
  const { state } = useApp();
  const { id, trust } = state.review;
  const [said, say] = useState(""); // A notice would cover the next text on a phone.
  const [sample, setSample] = useState(undefined);
  const element = useRef();
  const action = useAction();
  const isSeen = useSeen(sample?.id);
  const draw = async () => setSample((await post(`reviews/${id}/sample`)).sample);
  const answer = (isRight) => sample && isSeen() && action.run(async () => {
    say((await post(`samples/${sample.id}`, { is_right: isRight }).catch((error) => (error.status === 409 ? error : Promise.reject(error)))).message);
    await draw();
  });
  const canUndo = state.review.undo?.startsWith("the answer");
  const undo = () => canUndo && action.run(() => post(`reviews/${id}/undo`).then(({ message }) => say(message)).then(draw));
  useKeys({ y: () => answer(true), n: () => answer(false), u: undo });
  useLayoutEffect(() => void action.run(draw), []);
  useLayoutEffect(() => element.current?.focus(), [sample?.id]);
  return html`
    <section class="card" aria-labelledby="trust">
      <h2 id="trust">A random sample</h2>
      <${Finding} />
      ${trust.next && html`<progress aria-label="Texts read" value=${trust.read} max=${trust.read + trust.next.more} />`}
      <div class="actions">
        <button class=${trust.threshold || sample === null ? "main" : ""} onClick=${onClose}>Back to the list</button>
        ${canUndo && html`<button onClick=${undo}>Undo ${state.review.undo}<${Key}>U<//></button>`}
        <${Risk} />
      </div>
      <${Alert} error=${action.error} />
    </section>
    ${sample === null && html`<p class="card">No text of this sample is left to read.</p>`}
    ${sample && html`
      <article ref=${element} tabindex="-1" aria-labelledby="sample" aria-describedby="sample-text">
        <h3 class="row-head" id="sample">Row ${sample.number}: could this text be used as it is?</h3>
        <div class="beside">
          <${Inputs} cells=${sample.cells} />
          <div>
            <div id="sample-text"><${Texts} texts=${sample.texts} /></div>
            <div class="actions">
              <button class="approve" onClick=${() => answer(true)}>Yes, it is right<${Key}>Y<//></button>
              <button onClick=${() => answer(false)}>No, it is wrong<${Key}>N<//></button>
            </div>
            <p class="hint">A right text is approved. A wrong one goes back to those that need a look.</p>
            <p class="hint" role="status">${said}</p>
          </div>
        </div>
      </article>`}`;
}

// The workspace's models, and a teacher or a judge behind an API.
import { get, post, remove } from "./api.js";
import { origin } from "./comparison.js";
import { Alert, Named, byId, go, html, submitting, useAction, useApp, useEffect, useKept, useState } from "./ui.js";

const ROLES = {
  judge: ["A judge behind an API", "It checks the texts in place of the small model on this machine.",
    "Every text that is checked goes there with its row's cells. That begins at once, with all texts of the open sheet that are not approved. Pictures are never sent."],
  teacher: ["A teacher behind an API", "When you train, it writes the texts from which a small model learns, so you need none of your own.",
    "Each training sends it up to 1,000 rows, your instruction and a few of your texts. Nothing is sent before you train."],
};

function described(model, state) {
  const { targets, lm, prompt, made } = model.about;
  const [parent, sheet] = [byId(state.models, model.parent), byId(state.sheets, model.sheet)];
  const from = parent ? ` from ${parent.name}` : sheet ? ` for ${sheet.name}` : "";
  const when = made && `${model.parent || model.sheet ? "Made" : "Opened"}${from} on ${new Date(1000 * made).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" })}.`;
  const folder = `${model.folder.startsWith("models/") ? `${state.workspace}/` : ""}${model.folder}`;
  return html`Writes ${targets.join(", ")}${lm && ` with ${lm}`}. ${origin(model)} ${prompt && html`<q dir="auto">${prompt.slice(0, 200)}</q>`} ${when} Its folder is ${folder}`;
}

function Own() {
  const { state, say } = useApp();
  const action = useAction();
  const use = (model) => action.run(() => post(`models/${model.id}/use`).then(() => say(`${model.name} writes from now on.`)));
  return html`
    <section class="card" aria-labelledby="models">
      <h2 id="models">Your models</h2>
      <ul class="named">${state.models.toReversed().map((model) => html`
        <${Named} key=${model.id} name=${model.name} route="models/${model.id}" badge=${model.id === state.model && "In use"} about=${described(model, state)}
          warning="${model.folder.startsWith("models/") ? "This deletes the model from the disk, and cannot be undone." : "This takes the model off the list, and leaves its folder alone."} Your texts stay.">
          ${model.id !== state.model && html`<button aria-label="Use ${model.name}" onClick=${() => use(model)}>Use</button>`}
        <//>`)}
      </ul>
      <${Alert} error=${action.error} />
    </section>`;
}

function Open() {
  const { state } = useApp();
  const [folder, setFolder] = useKept("folder", "");
  const [nearby, setNearby] = useState([]);
  const action = useAction();
  useEffect(() => void get("models/nearby").then(({ folders }) => setNearby(folders), () => {}), []);
  const open = () => action.run(async () => {
    await post("models", { folder });
    setFolder(null);
    go(state.sheet ? "review" : "data");
  });
  return html`
    <form class="card" onSubmit=${submitting(open)}>
      <h2>Open a model that exists</h2>
      <label>Its folder
        <input list="nearby" spellcheck=${false} autocapitalize="off" value=${folder} onInput=${(event) => setFolder(event.target.value)} />
        <span class="hint">A path on the machine that runs this app, or a name on the Hugging Face Hub.</span>
      </label>
      <datalist id="nearby">${nearby.map((path) => html`<option value=${path} />`)}</datalist>
      <${Alert} error=${action.error} />
      <button aria-disabled=${action.busy}>Open the model</button>
    </form>`;
}

// The key is in no state that is kept, and the server never sends it back.
function Service({ role }) {
  const { state, say } = useApp();
  const [title, does, sends] = ROLES[role];
  const stored = state.services[role];
  const [typed, setTyped] = useState({ model: stored?.model ?? "", url: stored?.url ?? "", key: "" });
  const action = useAction();
  const bound = (name) => ({ value: typed[name], spellcheck: false, autocapitalize: "off", onInput: (event) => setTyped({ ...typed, [name]: event.target.value }) });
  const connect = () => action.run(async () => {
    await post(`services/${role}`, typed);
    setTyped({ ...typed, key: "" });
    say(`The ${role} is connected.`);
  });
  const isOpen = /^\s*http:\/\/(?!(localhost|127\.0\.0\.1|\[::1\])([:/]|$))/i.test(typed.url);
  return html`
    <form class="card" id=${role} aria-label=${title} onSubmit=${submitting(connect)}>
      <h2>${title} ${stored?.connected && html`<span class="badge approved">Connected</span>`}</h2>
      <p>${does}</p>
      ${stored?.connected ? html`<p><b dir="auto">${stored.model}</b> at ${stored.url}</p>` : html`
        <label>Address <input required placeholder="https://HOST/v1" ...${bound("url")} /><span class="hint">Of an API that is compatible with OpenAI's.</span></label>
        <label>Model <input required ...${bound("model")} /></label>
        <label>Key <input type="password" autocomplete="off" ...${bound("key")} /><span class="hint">It is never shown or saved, so you type it again when the app restarts.</span></label>`}
      <p class="warning"><b>What leaves this machine:</b> ${sends}${isOpen && " This address has no encryption, so others on the way could read them, and the key."}</p>
      <${Alert} error=${action.error} />
      <div class="actions">
        ${!stored?.connected && html`<button key="connect" aria-disabled=${action.busy}>${action.busy ? "Asking it for one word…" : `Connect the ${role}`}</button>`}
        ${stored && html`<button key="remove" type="button" onClick=${() => action.run(() => remove(`services/${role}`))}>Remove the ${role}</button>`}
      </div>
    </form>`;
}

export function Models() {
  const { state } = useApp();
  return html`
    <h1 tabindex="-1">Models</h1>
    ${state.models.length > 0 && html`<${Own} />`}
    <div class="sides two">${Object.keys(ROLES).map((role) => html`<${Service} role=${role} />`)}</div>
    <${Open} />`;
}

// The form at /, which writes a text for one row with one model, or with two side by side.
import { Answer, eventsOf, withEvent } from "./answers.js";
import { CellField, SETTINGS, SettingField } from "./fields.js";
import { Alert, entry, html, remembered, request, submitting, useEffect, useLayoutEffect, useRef, useState } from "./parts.js";

const session = remembered("sessionStorage");
const authorised = (key) => (key ? { Authorization: `Bearer ${key}` } : {});
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// A model's inputs, each with what the form holds for it. Two models share the field of a column that both have.
function inputsOf(model, cells, files) {
  return Object.entries(model.inputs).map(([name, input]) => {
    const key = JSON.stringify([name, input.kind]);
    const [kept, own] = [entry(cells, key) ?? "", files[key] ?? []];
    const text = input.schema.contentMediaType ? "" : kept; // Of files, `cells` keeps only the names.
    return { ...input, name, key, kept, text, files: own, isEmpty: !text.trim() && !own.length };
  });
}

// Returns the warning for a form from which the model would have to make things up, if it is one.
function gaps(inputs) {
  const missing = [...new Set(inputs.filter(({ isEmpty, optional }) => isEmpty && !optional).map(({ name }) => name))];
  const them = missing.length > 1 ? "them" : "it";
  if (missing.length) {
    return `Fill in ${missing.join(", ")}. Every training row had ${them}, so the model may make ${them} up.`;
  }
  return inputs.every(({ isEmpty }) => isEmpty)
    ? "Fill in at least one input, or the model makes everything up."
    : "";
}

// Returns a request as JSON, and as the parts of a form.
// In JSON, files would grow by a third, and pass the server's limit sooner.
function requestFor(model, inputs, settings) {
  const cells = Object.fromEntries(
    inputs.filter(({ files }) => !files.length).map(({ name, text }) => [name, text]));
  const json = { model: model.id, inputs: cells, ...settings };
  const uploads = inputs.flatMap(({ name, files }) =>
    files.map((file) => [`inputs.${encodeURIComponent(name)}`, file]));
  return { json, plain: Object.entries({ ...json, inputs: JSON.stringify(cells) }), uploads };
}

function curlFor({ json, plain, uploads }, hasKey) {
  const words = [`curl ${quoted(new URL("v1/generate", location).href)}`];
  if (hasKey) words.push('-H "Authorization: Bearer $GRAFTLM_API_KEY"');
  if (uploads.length) {
    words.push(...plain.map(([key, value]) => `--form-string ${quoted(`${key}=${value}`)}`));
    words.push(...uploads.map(([key, file]) =>
      `-F ${quoted(`${key}=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`));
  } else {
    words.push("-H 'Content-Type: application/json'", `-d ${quoted(JSON.stringify(json))}`);
  }
  return words.join(" \\\n  ");
}

// `run` is the last writing: its `answers` grow as their events come, and it has its `seconds` once it has ended.
function useWriting(key) {
  const [run, setRun] = useState(null);
  async function write(models, requests, asked) {
    run?.controller.abort();
    const [controller, start] = [new AbortController(), performance.now()];
    const answers = models.map((model) => ({ model, candidates: [] }));
    const show = (more) => setRun((now) => (now.controller === controller ? { ...now, ...more } : now));
    setRun({ controller, answers, asked });
    await Promise.all(answers.map(async (answer, index) => {
      const body = new FormData();
      const { plain, uploads } = requests[index];
      for (const part of [...plain, ["logprobs", true], ["stream", true], ...uploads]) body.append(...part);
      try {
        const response = await request("v1/generate",
          { method: "POST", body, signal: controller.signal, headers: authorised(key) });
        for await (const event of eventsOf(response)) {
          answer.candidates[event.index] = withEvent(answer.candidates[event.index], event);
          show();
        }
      } catch (error) {
        answer.error = !controller.signal.aborted && error;
      }
    }));
    if (document.activeElement.id === "stop") document.getElementById("write").focus();
    show({ seconds: ((performance.now() - start) / 1000).toFixed(1) });
  }
  useLayoutEffect(() => {
    if (run) document.getElementById(run.seconds ? "outputs" : "status").scrollIntoView({ block: "nearest" });
  }, [run?.controller, run?.seconds]);
  return [run, write];
}

function statusOf({ controller, answers, seconds }) {
  if (!seconds) return "Writing…";
  if (controller.signal.aborted) return "Stopped.";
  const hasMarks = answers.some(({ candidates }) =>
    candidates.some(({ problems }) => problems?.some(({ span }) => span)));
  const legend = hasMarks ? "" : "Yellow marks a token under 50% confidence, and dotted red one under 10%.";
  return answers.every(({ error }) => error) ? "" : `Written in ${seconds} s. ${legend}`;
}

function Form({ models, apiKey }) {
  const [form, setForm] = useState(session.get("form") ?? { cells: {}, settings: {} });
  const [files, setFiles] = useState({});
  const [warnedOf, setWarnedOf] = useState(null);
  const [run, write] = useWriting(apiKey);
  const first = useRef();
  useLayoutEffect(() => void session.set("form", form), [form]);
  useLayoutEffect(() => void (apiKey && first.current.focus()), []);
  const set = (part, key, value) => setForm((now) => ({ ...now, [part]: { ...now[part], [key]: value } }));
  const named = (name) => models.find(({ id }) => id === name);
  const chosen = [named(form.model) ?? models[0], named(form.other)].filter(Boolean);
  const inputs = chosen.map((model) => inputsOf(model, form.cells, files));
  const shown = inputs.flat()
    .filter((input, index, all) => all.findIndex(({ key }) => key === input.key) === index);
  const filled = Object.entries(form.settings).filter(([, value]) => value && String(value).trim());
  const settings = Object.fromEntries(
    filled.map(([name, value]) => [name, value === true || Number(value.replace(",", "."))]));
  const requests = chosen.map((model, index) => requestFor(model, inputs[index], settings));
  // The curl line also tells whether the form has changed.
  const curl = requests.map((each) => curlFor(each, apiKey)).join("\n\n");
  const isStale = run && run.asked !== curl;

  function writeAnyway() {
    document.getElementById("write").focus();
    start();
  }
  function start() {
    setWarnedOf(null);
    write(chosen, requests, curl);
  }
  function press(event) {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    event.currentTarget.requestSubmit();
  }
  function copy() {
    // The clipboard is closed to a page that is not secure.
    getSelection().selectAllChildren(document.getElementById("curl"));
    navigator.clipboard?.writeText(curl).catch(() => {});
  }
  const choosing = (part, model) =>
    ({ value: model?.id ?? "", onChange: (event) => setForm({ ...form, [part]: event.target.value }) });
  const options = () => models.map(({ id }) => html`<option value=${id}>${id}</option>`);
  return html`
    <div id="work">
      <form id="row" class="card" onKeyDown=${press}
        onSubmit=${submitting(() => (gaps(inputs.flat()) ? setWarnedOf(curl) : start()))}>
        <div class="pair">
          <label>Model <select ref=${first} ...${choosing("model", chosen[0])}>${options()}</select></label>
          ${models.length > 1 && html`
            <label>Compare with <select ...${choosing("other", chosen[1])}>
              <option value="">(none)</option>${options()}
            </select></label>`}
        </div>
        <fieldset>
          <legend>Inputs</legend>
          ${shown.map((input, index) => html`
            <${CellField} key=${input.key} id="input-${index}" input=${input}
              set=${(text) => set("cells", input.key, text)}
              setFiles=${(own) => setFiles({ ...files, [input.key]: own })} />`)}
        </fieldset>
        <details onInvalidCapture=${(event) => (event.currentTarget.open = true)}>
          <summary>Decoding</summary>
          <p class="hint">An empty field keeps the model's own setting.</p>
          <div class="pair">${Object.keys(SETTINGS).map((name) => html`
            <${SettingField} name=${name} value=${form.settings[name]}
              stored=${chosen[0]?.decoding[name]}
              set=${(value) => set("settings", name, value)} />`)}
          </div>
        </details>
        ${warnedOf === curl && html`
          <div id="gaps" class="warning" role="alert">
            <p>${gaps(inputs.flat())}</p>
            <button type="button"
              onClick=${writeAnyway}>Write anyway</button>
          </div>`}
        <div class="actions">
          <button id="write" class="main">Write</button>
          <button id="stop" type="button" disabled=${!run || Boolean(run.seconds)}
            onClick=${() => run.controller.abort()}>Stop</button>
          <span class="hint keys">Ctrl+Enter writes</span>
        </div>
      </form>
      <div>
        <p id="stale" class="warning" role="status">
          ${isStale && "The form has changed since this was written. Write again to bring it up to date."}
        </p>
        <div id="outputs" class=${isStale ? "stale" : ""}>
          ${run?.answers.map((answer) => html`<${Answer} ...${answer} />`)}
        </div>
        <p id="status" class="hint" role="status">${run && statusOf(run)}</p>
        <section class="card" aria-labelledby="curl-title">
          <div class="actions">
            <h2 id="curl-title">The same with curl</h2>
            <button onClick=${copy}>Copy</button>
          </div>
          <pre id="curl" tabindex="0">${curl}</pre>
        </section>
      </div>
    </div>`;
}

function Page() {
  const [{ models, key, error }, setAnswer] = useState({});
  const open = (key) => request("v1/models", { headers: authorised(key) })
    .then(async (response) => setAnswer({ key, models: (await response.json()).data }))
    .catch((error) => setAnswer({ key, error }));
  const isLocked = error?.status === 401;
  useEffect(() => void open(""), []);
  return html`
    <header class="top"><h1 class="brand">graftlm</h1><a href="docs">API</a></header>
    <main>
      <${Alert} error=${isLocked ? key && "That is not the key." : error} />
      ${models ? html`<${Form} models=${models} apiKey=${key} />` : (isLocked || key) && html`
        <form class="card narrow"
          onSubmit=${submitting(() => open(document.getElementById("key").value))}>
          <label>API key <input id="key" type="password" autocomplete="off" required
            ref=${(input) => input?.focus()} /></label>
          <button class="main">Open</button>
        </form>`}
    </main>`;
}

preact.render(html`<${Page} />`, document.getElementById("app"));

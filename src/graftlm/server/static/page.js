// The page at /. Names and texts from the server are only ever set as text, never as markup.
import { PROBLEMS, UNREACHABLE, piecesOf, remembered, request } from "./parts.js";

const byId = (id) => document.getElementById(id);
const SURE = 0.5;
const UNSURE = 0.1;
const models = new Map();
const fields = new Map(); // by kind and column, so that a value outlives a change of model
const session = remembered("sessionStorage");
let writing = null;
let answered = null; // The request that the texts on the page were written for.

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// ---- The form

function choice(schema, id) {
  const known = schema.examples.map((value) => new Option(value));
  const select = make("select", { id }, new Option("(none)"), ...known, new Option("Another value…"));
  const typed = make("input", { hidden: true, ariaLabel: "Another value" });
  const other = () => select.selectedIndex === select.length - 1;
  select.addEventListener("input", () => (typed.hidden = !other()));
  function restore(value) {
    select.selectedIndex = schema.examples.indexOf(value) + 1 || (value ? select.length - 1 : 0);
    Object.assign(typed, { value: other() ? value : "", hidden: !other() });
  }
  return { parts: [select, typed], restore, value: () => (other() ? typed.value : (schema.examples[select.selectedIndex - 1] ?? "")) };
}

function dataOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

function upload(schema, id) {
  const sort = schema.contentMediaType.split("/")[0];
  const input = make("input", { id, type: "file", accept: schema.contentMediaType, multiple: schema.maxItems > 1 });
  const shown = make("div");
  const clear = make("button", { type: "button", hidden: true }, "Remove");
  const zone = make("div", { className: "drop" }, make("p", { className: "hint" }, `Drop ${sort} here, or`), input, shown, clear);
  const files = () => [...input.files];
  async function show() {
    clear.hidden = !files().length;
    onChange();
    const previews = files().map(async (file) => {
      const src = await dataOf(file);
      return sort === "image" ? make("img", { src, alt: file.name }) : sort === "audio" ? make("audio", { src, controls: true }) : "";
    });
    shown.replaceChildren(...(await Promise.all(previews)));
  }
  input.addEventListener("change", show);
  clear.addEventListener("click", () => {
    input.value = "";
    input.focus();
    show();
  });
  for (const name of ["dragover", "dragleave", "drop"]) {
    zone.addEventListener(name, (event) => {
      event.preventDefault();
      zone.classList.toggle("over", name === "dragover");
      if (name === "drop" && event.dataTransfer.files.length) {
        input.files = event.dataTransfer.files;
        show();
      }
    });
  }
  // A browser lets no page choose a file, so after a reload it can only say which one it was.
  const restore = (names) => names && shown.append(make("p", { className: "hint" }, `Choose ${names} again.`));
  return { parts: [zone], files, restore, value: () => "" };
}

// A number goes to the server as it was typed. The browser's own number field would drop a comma, or the whole value.
function typed(schema, id) {
  const input = [schema.type].flat().includes("number") && ![schema.type].flat().includes("array")
    ? make("input", { id, autocomplete: "off", placeholder: "A number" })
    : make("textarea", { id, rows: 2, dir: "auto", placeholder: schema.description ?? "" });
  return { parts: [input], restore: (value) => (input.value = value), value: () => input.value };
}

function fieldOf(name, { kind, schema }) {
  const key = JSON.stringify([name, kind, schema.examples]);
  if (!fields.has(key)) {
    const id = `input-${fields.size}`;
    const field = (schema.contentMediaType ? upload : schema.examples ? choice : typed)(schema, id);
    const element = make("div", { className: "field" }, make("label", { htmlFor: id, dir: "auto" }, name), ...field.parts);
    fields.set(key, { files: () => [], ...field, element, key: `input ${JSON.stringify([name, kind])}` });
    field.restore(session.get(fields.get(key).key) ?? "");
  }
  return fields.get(key);
}

function chosen() {
  const names = [...models.keys()];
  return [names[byId("model").selectedIndex], names[byId("other").selectedIndex - 1]].filter(Boolean).map((name) => models.get(name));
}

// Two models share the field of a column that both have.
function inputsOf(model) {
  const [first] = chosen();
  const shared = (name, input) => (Object.hasOwn(first.inputs, name) && first.inputs[name].kind === input.kind ? first.inputs[name] : input);
  return Object.entries(model.inputs).map(([name, input]) => [name, fieldOf(name, shared(name, input))]);
}

function showForm() {
  const elements = chosen().flatMap((model) => inputsOf(model).map(([, field]) => field.element));
  byId("inputs").replaceChildren(...new Set(elements));
  for (const input of byId("settings").querySelectorAll("[inputmode]")) input.placeholder = chosen()[0].decoding[input.name] ?? "random";
  onChange();
}

const settingFields = () => [...byId("settings").querySelectorAll("input")];
const cellOf = (field) => field.value() || field.files().map(({ name }) => name).join(", ");
const asked = () => JSON.stringify([settings(), chosen().map((model) => [model.id, inputsOf(model).map(([, field]) => cellOf(field))])]);

function onChange() {
  for (const input of settingFields().filter(({ inputMode }) => inputMode)) {
    const [pattern, advice] = input.inputMode === "decimal" ? [/^(\d+([.,]\d*)?|[.,]\d+)?$/, "Type a number, such as 0.7."] : [/^\d*$/, "Type a whole number."];
    input.setCustomValidity(pattern.test(input.value.trim()) ? "" : advice);
  }
  for (const field of fields.values()) session.set(field.key, cellOf(field));
  session.set("settings", Object.fromEntries(settingFields().map((input) => [input.name, input.type === "checkbox" ? input.checked : input.value])));
  session.set("models", chosen().map(({ id }) => id));
  const isStale = answered !== null && answered !== asked();
  byId("outputs").classList.toggle("stale", isStale);
  byId("stale").textContent = isStale ? "The form has changed since this was written. Write again to bring it up to date." : "";
  byId("gaps").hidden = true;
  showCurl();
}

// Returns the warning for a form from which the model would have to make things up, if it is one.
function gaps() {
  const inputs = chosen().flatMap((model) => inputsOf(model).map(([name, field]) => ({ name, isEmpty: !cellOf(field).trim(), ...model.inputs[name] })));
  const missing = [...new Set(inputs.filter(({ isEmpty, optional }) => isEmpty && !optional).map(({ name }) => name))];
  if (missing.length) return `Fill in ${missing.join(", ")}. Every training row had ${missing.length > 1 ? "them" : "it"}, so the model may make ${missing.length > 1 ? "them" : "it"} up.`;
  return inputs.every(({ isEmpty }) => isEmpty) ? "Fill in at least one input, or the model makes everything up." : "";
}

function settings() {
  const filled = settingFields().filter((input) => (input.type === "checkbox" ? input.checked : input.value.trim()));
  return Object.fromEntries(filled.map((input) => [input.name, input.type === "checkbox" || Number(input.value.replace(",", "."))]));
}

// ---- The curl line

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curlFor(model) {
  const words = [`curl ${quoted(new URL("v1/generate", location).href)}`];
  if (byId("key").value) words.push('-H "Authorization: Bearer $GRAFTLM_API_KEY"');
  const uploads = inputsOf(model).flatMap(([name, field]) => field.files().map((file) => [name, file]));
  const cells = inputsOf(model).filter(([, field]) => !field.files().length);
  const inputs = Object.fromEntries(cells.map(([name, field]) => [name, field.value()]));
  if (uploads.length) {
    const plain = { model: model.id, inputs: JSON.stringify(inputs), ...settings() };
    words.push(...Object.entries(plain).map(([key, value]) => `--form-string ${quoted(`${key}=${value}`)}`));
    for (const [name, file] of uploads) words.push(`-F ${quoted(`inputs.${encodeURIComponent(name)}=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
  } else {
    words.push("-H 'Content-Type: application/json'", `-d ${quoted(JSON.stringify({ model: model.id, inputs, ...settings() }))}`);
  }
  return words.join(" \\\n  ");
}

function showCurl() {
  byId("curl").textContent = chosen().map(curlFor).join("\n\n");
}

// ---- Answers

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(Math.exp(logprob) < 0.01 ? 2 : 0)}%`;

// The text's pieces, each with its log-probability. Tokens that are parts of one character are joined.
function aligned(text, tokens, logprobs) {
  const pieces = [];
  let at = 0;
  let held = null;
  tokens.forEach((token, index) => {
    if (token.includes("\ufffd")) {
      held = (held ?? 0) + logprobs[index];
      return;
    }
    const shown = at || held !== null ? token : token.trimStart();
    const start = held === null ? at : text.indexOf(shown, at + 1);
    if (start < 0 || !text.startsWith(shown, start)) return; // the end token, or a stop string
    if (held !== null) pieces.push([text.slice(at, start), held]);
    pieces.push([shown, logprobs[index]]);
    [at, held] = [start + shown.length, null];
  });
  return at < text.length ? [...pieces, [text.slice(at), held]] : pieces;
}

function fieldLines(fields, probabilities = {}) {
  const shown = (value) => (typeof value === "string" ? value : value === null ? "" : JSON.stringify(value));
  const sure = (name) => (Object.hasOwn(probabilities, name) ? ` (${percent(Math.log(probabilities[name]))})` : "");
  return Object.entries(fields).map(([name, value]) => `${name}: ${shown(value)}${sure(name)}`).join("\n");
}

function finish(card, last) {
  const paragraph = card.firstChild;
  const marked = aligned(paragraph.textContent, last.tokens, last.token_logprobs).map(([text, logprob]) => {
    const className = Math.exp(logprob) >= SURE ? "" : Math.exp(logprob) >= UNSURE ? "unsure" : "doubtful";
    return logprob === null ? text : make("span", { className, title: percent(logprob) }, text);
  });
  paragraph.replaceChildren(...marked);
  if (last.fields) paragraph.textContent = fieldLines(last.fields, last.probabilities);
  const problems = last.problems ?? [];
  if (!last.fields && problems.some(({ span }) => span)) {
    paragraph.replaceChildren(...piecesOf(paragraph.textContent, problems).map(([text, about]) => (about.length ? make("mark", {}, text) : text)));
  }
  if (last.verdict) card.append(make("span", { className: `badge ${problems.length ? "look" : "pass"}` }, problems.length ? "Needs a look" : "Passed"));
  if (last.pass_means) card.append(make("p", { className: "hint" }, `Score ${(Math.floor(100 * last.score) / 100).toFixed(2)}. ${last.pass_means}`));
  const items = problems.map(({ kind, message }) => make("li", {}, make("b", {}, `${PROBLEMS[kind]}.`), ` ${message}`));
  if (items.length) card.append(make("ul", { className: "problems" }, ...items));
  const notes = [...(last.warnings ?? [])];
  if (last.finish_reason === "length") notes.push("The text reached the length limit.");
  const row = (tag, ...cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const rows = last.tokens.map((token, index) => row("td", token, percent(last.token_logprobs[index])));
  const summary = make("summary", {}, `${rows.length} tokens, mean confidence ${percent(last.logprob / rows.length)}`);
  card.append(...notes.map((text) => make("p", { className: "warning" }, text)));
  card.append(make("details", {}, summary, make("table", {}, row("th", "Token", "Confidence"), ...rows)));
}

function ask(path, options = {}) {
  const key = byId("key").value;
  return request(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

// Files go as they are. In JSON they would grow by a third, and pass the server's limit sooner.
function formFor(model) {
  const form = new FormData();
  const cells = inputsOf(model).filter(([, field]) => !field.files().length).map(([name, field]) => [name, field.value()]);
  const plain = { model: model.id, inputs: JSON.stringify(Object.fromEntries(cells)), ...settings(), logprobs: true, stream: true };
  for (const [key, value] of Object.entries(plain)) form.append(key, value);
  for (const [name, field] of inputsOf(model)) for (const file of field.files()) form.append(`inputs.${encodeURIComponent(name)}`, file);
  return form;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(UNREACHABLE);
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function writeWith(model, section, signal) {
  const cards = [];
  function show(event) {
    while (cards.length <= event.index) cards.push(section.appendChild(make("article", {}, make("p", { className: "text", dir: "auto" }))));
    const card = cards[event.index];
    for (const [name, piece] of Object.entries(event.pieces ?? {})) card.fields = { ...card.fields, [name]: (card.fields?.[name] ?? "") + piece };
    if (card.fields) card.firstChild.textContent = fieldLines(card.fields);
    else card.firstChild.append(event.text);
    if (event.finish_reason) finish(cards[event.index], event);
  }
  try {
    const response = await ask("v1/generate", { method: "POST", body: formFor(model), signal });
    for await (const event of eventsOf(response)) show(event);
    return true;
  } catch (error) {
    if (!signal.aborted) section.append(make("p", { className: "error", role: "alert" }, error.message));
    return false;
  }
}

async function write() {
  byId("gaps").hidden = true;
  answered = asked();
  onChange();
  writing?.abort();
  const controller = (writing = new AbortController());
  const sections = chosen().map((model) => make("section", { ariaLabel: model.id }, make("h2", { dir: "auto" }, `${model.id}: ${model.targets ? Object.keys(model.targets).join(", ") : model.target}`)));
  byId("outputs").replaceChildren(...sections);
  byId("status").textContent = "Writing…";
  byId("stop").disabled = false;
  byId("status").scrollIntoView({ block: "nearest" });
  const start = performance.now();
  const written = await Promise.all(chosen().map((model, index) => writeWith(model, sections[index], controller.signal)));
  if (writing !== controller) return;
  if (document.activeElement === byId("stop")) byId("write").focus();
  byId("stop").disabled = true;
  const legend = byId("outputs").querySelector("mark") ? "" : `Yellow marks a token under ${100 * SURE}% confidence, and dotted red one under ${100 * UNSURE}%.`;
  const seconds = ((performance.now() - start) / 1000).toFixed(1);
  byId("status").textContent = controller.signal.aborted ? "Stopped." : written.includes(true) ? `Written in ${seconds} s. ${legend}` : "";
  byId("outputs").scrollIntoView({ block: "nearest" });
}

async function open() {
  try {
    for (const model of (await (await ask("v1/models")).json()).data) models.set(model.id, model);
  } catch (error) {
    byId("problem").textContent = error.status !== 401 ? error.message : byId("key").value && "That is not the key.";
    byId("unlock").hidden = error.status !== 401 && !byId("key").value;
    byId("key").focus();
    return;
  }
  const options = () => [...models.keys()].map((name) => new Option(name));
  byId("model").replaceChildren(...options());
  byId("other").replaceChildren(new Option("(none)"), ...options());
  byId("other-label").hidden = models.size < 2;
  byId("problem").textContent = "";
  byId("unlock").hidden = true;
  byId("work").hidden = false;
  const [first, second] = (session.get("models") ?? []).map((name) => [...models.keys()].indexOf(name));
  byId("model").selectedIndex = Math.max(first ?? 0, 0);
  byId("other").selectedIndex = (second ?? -1) + 1;
  const kept = session.get("settings") ?? {};
  for (const input of settingFields()) input[input.type === "checkbox" ? "checked" : "value"] = kept[input.name] ?? "";
  showForm();
  if (byId("key").value) byId("model").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  open();
});
byId("row").addEventListener("submit", (event) => {
  event.preventDefault();
  const warning = (byId("gaps").firstElementChild.textContent = gaps());
  byId("gaps").hidden = !warning;
  if (!warning) write();
});
byId("anyway").addEventListener("click", () => {
  byId("write").focus();
  write();
});
byId("row").addEventListener("input", (event) => (["model", "other"].includes(event.target.id) ? showForm() : onChange()));
byId("row").addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
byId("row").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  byId("row").requestSubmit();
});
byId("stop").addEventListener("click", () => writing.abort());
byId("copy").addEventListener("click", () => {
  getSelection().selectAllChildren(byId("curl")); // the clipboard is closed to a page that is not secure
  navigator.clipboard?.writeText(byId("curl").textContent).catch(() => {});
});
open();

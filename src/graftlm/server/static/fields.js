// The fields of the form: one for each input column, and one for each decoding setting.
import { html, useEffect, useRef, useState } from "./parts.js";

const OTHER = " "; // No label is blank.
const WHOLE = ["numeric", /^\d*$/, "Type a whole number."];
const DECIMAL = ["decimal", /^(\d+([.,]\d*)?|[.,]\d+)?$/, "Type a number, such as 0.7."];
export const SETTINGS = {
  n: ["Candidates", "How many texts to write.", WHOLE],
  beams: ["Beams", "Drafts kept while it searches. More is slower, and often better.", WHOLE],
  temperature: ["Temperature", "0 writes the likeliest text, and 0.7 varies it.", DECIMAL],
  guidance: ["Guidance", "Above 1, it follows the inputs more strongly.", DECIMAL],
  top_k: ["Top-k", "Vary only among this many likeliest tokens. 0 is all.", WHOLE],
  top_p: ["Top-p", "Or among those that make up this share, such as 0.9.", DECIMAL],
  max_new_tokens: ["Most tokens", "The length limit. A word is one or two tokens.", WHOLE],
  seed: ["Seed", "The same number varies a text in the same way.", WHOLE],
  check: ["Check the facts", "Marks what disagrees with the inputs."],
};

export function SettingField({ name, value = "", stored, set }) {
  const [label, hint, [mode, pattern, advice] = []] = SETTINGS[name];
  const validate = (input) => input?.setCustomValidity(pattern.test(value.trim()) ? "" : advice);
  return html`
    <div class="field">
      ${mode ? html`<label>${label} <input ref=${validate} inputmode=${mode}
        placeholder=${stored ?? "random"}
        aria-describedby="about-${name}"
          value=${value} onInput=${(event) => set(event.target.value)} /></label>`
        : html`<label class="tick"><input type="checkbox" aria-describedby="about-${name}"
          checked=${value} onChange=${(event) => set(event.target.checked)}
          /> ${label}</label>`}
      <p class="hint" id="about-${name}">${hint}</p>
    </div>`;
}

function Choice({ id, input: { schema, text }, set }) {
  const [wantsOther, setWantsOther] = useState(false);
  const isOther = wantsOther || (text !== "" && !schema.examples.includes(text));
  function change(value, other) {
    setWantsOther(other);
    set(value);
  }
  return html`
    <select id=${id} value=${isOther ? OTHER : text}
      onChange=${({ target }) => (target.value === OTHER ? change("", true) : change(target.value, false))}>
      <option value="">(none)</option>
      ${schema.examples.map((value) => html`<option value=${value}>${value}</option>`)}
      <option value=${OTHER}>Another value…</option>
    </select>
    ${isOther && html`<input aria-label="Another value" value=${text}
      onInput=${({ target }) => change(target.value, true)} />`}`;
}

function Preview({ file, sort }) {
  const [src, setSrc] = useState(null);
  useEffect(() => {
    const reader = new FileReader();
    reader.onload = () => setSrc(reader.result);
    reader.readAsDataURL(file);
  }, [file]);
  return src && (sort === "image"
    ? html`<img src=${src} alt=${file.name} />`
    : html`<audio src=${src} controls />`);
}

// A browser lets no page choose a file, so after a reload it can only say which one it was.
function Upload({ id, input: { schema, files, kept }, set, setFiles }) {
  const sort = schema.contentMediaType.split("/")[0];
  const [isOver, setOver] = useState(false);
  const picker = useRef();
  function choose(chosen) {
    setFiles([...chosen]);
    set([...chosen].map(({ name }) => name).join(", "));
  }
  function clear() {
    choose([]);
    picker.current.focus();
  }
  function drag(event) {
    event.preventDefault();
    setOver(event.type === "dragover");
    if (event.type === "drop" && event.dataTransfer.files.length) choose(event.dataTransfer.files);
  }
  useEffect(() => {
    const list = new DataTransfer();
    for (const file of files) list.items.add(file);
    picker.current.files = list.files;
  }, [kept]);
  return html`
    <div class="drop ${isOver ? "over" : ""}" onDragOver=${drag} onDragLeave=${drag} onDrop=${drag}>
      <p class="hint">Drop ${sort} here, or</p>
      <input ref=${picker} id=${id} type="file" accept=${schema.contentMediaType}
        multiple=${schema.maxItems > 1}
        onChange=${({ target }) => choose(target.files)} />
      <div>${sort !== "video" && files.map((file) => html`<${Preview} file=${file} sort=${sort} />`)}</div>
      ${files.length ? html`<button type="button" onClick=${clear}>Remove</button>`
        : kept && html`<p class="hint">Choose ${kept} again.</p>`}
    </div>`;
}

// A number goes to the server as it was typed. The browser's own number field would drop a comma, or the whole value.
function Typed({ id, input: { schema, text }, set }) {
  const types = [schema.type].flat();
  const bound = { id, value: text, onInput: (event) => set(event.target.value) };
  if (types.includes("number") && !types.includes("array")) {
    return html`<input autocomplete="off" placeholder="A number" ...${bound} />`;
  }
  return html`<textarea rows="2" dir="auto" placeholder=${schema.description} ...${bound} />`;
}

export function CellField(props) {
  const { name, schema } = props.input;
  const Control = schema.contentMediaType ? Upload : schema.examples ? Choice : Typed;
  return html`
    <div class="field">
      <label for=${props.id} dir="auto">${name}</label>
      <${Control} ...${props} />
    </div>`;
}

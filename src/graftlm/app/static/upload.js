// The form that takes a sheet with its pictures or sounds.
import { post, remove } from "./api.js";
import { Alert, counted, html, number, request, submitting, useAction, useApp, useKept, useRef, useState } from "./ui.js";

const AT_ONCE = 4;
const READING = {
  sheet: ["Tab", "Which tab of a workbook to read."],
  separator: ["Separator", "What stands between a CSV file's cells, such as ; or tab."],
  encoding: ["Encoding", "If letters look wrong, such as cp1252."],
  column: ["A column's name", "If the wrong row is taken as the header, type a name from the right one."],
  header: ["Column names", "For a file without a header, with commas between them."],
};

const size = (bytes) => (bytes >= 1e9 ? `${+(bytes / 1e9).toFixed(1)} GB` : bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.ceil(bytes / 1e3)} kB`);
const sizeOf = (files) => files.reduce((sum, [, file]) => sum + file.size, 0);

// Returns each file of a dropped file or folder, with its path.
async function filesOf(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const reader = entry.createReader();
  const children = [];
  for (let some; (some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) children.push(...some);
  return (await Promise.all(children.map(filesOf))).flat();
}

async function send(files, onProgress) {
  const { id } = await post("uploads");
  const waiting = [...files];
  let sent = 0;
  async function sendSome() {
    while (waiting.length) {
      const [name, file] = waiting.pop();
      await request(`api/uploads/${id}?${new URLSearchParams({ name })}`, { method: "PUT", body: file });
      onProgress(++sent);
    }
  }
  try {
    await Promise.all(Array.from({ length: AT_ONCE }, sendSome));
  } catch (error) {
    waiting.length = 0;
    remove(`uploads/${id}`).catch(() => {});
    throw error;
  }
  return id;
}

export function Upload({ onLoaded }) {
  const { state, say } = useApp();
  const { limits } = state;
  const [files, setFiles] = useState([]);
  const [sent, setSent] = useState(0);
  const [isOver, setOver] = useState(false);
  const [reading, setReading] = useKept("reading", {});
  const uploaded = useRef(null); // The files stay on the server while other options are tried.
  const action = useAction();

  function choose(chosen) {
    if (uploaded.current) remove(`uploads/${uploaded.current}`).catch(() => {});
    uploaded.current = null;
    action.clear();
    setFiles([...new Map(chosen)]);
  }
  function pick(event) {
    choose([...files, ...[...event.target.files].map((file) => [file.webkitRelativePath || file.name, file])]);
    event.target.value = "";
  }
  async function drop(event) {
    event.preventDefault();
    setOver(false);
    const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
    const found = await Promise.all(items.map(([entry, file]) => (entry ? filesOf(entry) : [[file.name, file]])));
    choose([...files, ...found.flat()]);
  }
  const load = (file) => action.run(async () => {
    if (!files.length) throw new Error("Choose a sheet first.");
    if (sizeOf(files) > limits.bytes || files.length > limits.files) {
      throw new Error(`That is ${size(sizeOf(files))} in ${counted(files.length, "file")}, which is over the limit. Split the sheet into parts.`);
    }
    setSent(uploaded.current ? files.length : 0);
    uploaded.current ??= await send(files, setSent);
    try {
      await post(`uploads/${uploaded.current}/load`, { file, reading });
    } catch (error) {
      if (!error.body?.error.kept) uploaded.current = null;
      throw error;
    }
    uploaded.current = null;
    setFiles([]);
    setReading(null);
    say("The sheet is loaded and saved.");
    onLoaded?.();
  });

  const tops = new Map();
  for (const [name, file] of files) {
    const top = name.includes("/") ? `${name.split("/")[0]}/` : name;
    tops.get(top)?.push([name, file]) ?? tops.set(top, [[name, file]]);
  }
  return html`
    <form onSubmit=${submitting(() => load())}>
      <div class="drop big ${isOver ? "over" : ""}" onDrop=${drop} onDragLeave=${() => setOver(false)}
        onDragOver=${(event) => (event.preventDefault(), setOver(true))}>
        <p class="lead">Drop a sheet here, with its pictures or sounds</p>
        <p class="hint">An xlsx, CSV, JSON or Parquet file. Pictures and sounds can come as a folder or a zip.</p>
        <div class="actions">
          <label class="button">Choose a sheet or a zip<input class="unseen" type="file" multiple onChange=${pick} /></label>
          <label class="button">Add a folder<input class="unseen" type="file" webkitdirectory onChange=${pick} /></label>
        </div>
      </div>
      ${files.length > 0 && html`
        <ul class="files">
          ${[...tops].slice(0, 8).map(([name, own]) => html`
            <li><span dir="auto">${name}</span> <small>${name.endsWith("/") && `${counted(own.length, "file")}, `}${size(sizeOf(own))}</small></li>`)}
          ${tops.size > 8 && html`<li>and ${number(tops.size - 8)} more</li>`}
        </ul>`}
      <details open=${Object.keys(reading).length > 0 || Object.hasOwn(READING, action.error?.body?.error.code) || undefined}>
        <summary>Reading options</summary>
        <p class="hint">Leave these empty unless the sheet is read wrongly.</p>
        <div class="sides">${Object.entries(READING).map(([name, [label, help]]) => html`
          <label>${label}
            <input value=${reading[name] ?? ""} onInput=${(event) => setReading({ ...reading, [name]: event.target.value })} />
            <span class="hint">${help}</span>
          </label>`)}
        </div>
      </details>
      <${Alert} error=${action.error} />
      <div class="actions">
        ${action.error?.body?.error.sheets?.map((name) => html`<button type="button" onClick=${() => load(name)}>${name}</button>`)}
      </div>
      ${action.busy && html`<p role="status">${sent < files.length ? `Sending ${counted(files.length, "file")}…` : "Reading the sheet…"}</p>
        ${sent < files.length && files.length > AT_ONCE ? html`<progress key="counted" aria-label="Sending" value=${sent} max=${files.length} />` : html`<progress key="open" aria-label="Loading" />`}`}
      <div class="actions">
        <button class="main" aria-disabled=${action.busy}>Load the sheet</button>
        ${files.length > 0 && html`<button type="button" disabled=${action.busy} onClick=${() => choose([])}>Clear</button>`}
      </div>
      <p class="hint">${Object.keys(state.services).length ? "Rows go only to the teacher or the judge that you have set." : "Nothing leaves the machine that runs this app."} A sheet may have ${size(limits.sheet_bytes)} and ${number(limits.rows)} rows,
        and an upload ${size(limits.bytes)} in ${number(limits.files)} files, also when unpacked.</p>
    </form>`;
}

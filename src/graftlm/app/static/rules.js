// The form for the rules that every text must obey.
import { post } from "./api.js";
import { Alert, byId, entry, html, isRunning, submitting, useAction, useApp, useEffect, useKept } from "./ui.js";

const LABELS = { ban: "Never say", require: "Always say", max_chars: "Most characters", pattern: "Pattern" };
const lines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);
const asTyped = (rules = {}) => ({ max_chars: String(rules.max_chars ?? ""), ban: (rules.ban ?? []).join("\n"), require: (rules.require ?? []).join("\n"), pattern: rules.pattern ?? "" });

function asRules({ max_chars: most, ban, require, pattern }) {
  if (!/^\s*([1-9]\d{0,8})?\s*$/.test(most)) throw new Error("Type the most characters as a whole number, such as 160, or leave it empty.");
  return { max_chars: Number(most) || null, ban: lines(ban), require: lines(require), pattern };
}

export function Rules({ onClose }) {
  const { state, say } = useApp();
  const { id, fields, rules } = state.review;
  const names = fields.filter(({ kind }) => kind === "text").map(({ name }) => name);
  const [typed, setTyped] = useKept(`rules ${id}`, Object.fromEntries(names.map((name) => [name, asTyped(entry(rules, name))])));
  const [seen, setSeen] = useKept(`rules seen ${id}`, rules); // Those that the user began from.
  const hasConflict = JSON.stringify(seen) !== JSON.stringify(rules);
  const [asked, setAsked] = useKept(`rules job ${id}`, null);
  const action = useAction();
  const job = state.jobs.rules?.id === asked ? state.jobs.rules : null;
  useEffect(() => {
    if (job?.status !== "done") return;
    say("The rules are saved. New texts obey them, and the others are checked against them.");
    close();
  }, [job?.status]);
  function close() {
    [setTyped, setSeen, setAsked].forEach((forget) => forget(null));
    onClose();
  }
  const save = () => action.run(async () => {
    const mine = Object.fromEntries(names.map((name) => [name, asRules(typed[name])]));
    setAsked((await post(`reviews/${id}/rules`, { rules: mine, seen: hasConflict ? rules : seen })).job);
  });
  const example = byId(state.models, state.model)?.about.inputs.find((name) => /name|title/i.test(name)) ?? "name";
  return html`
    <form class="card" aria-labelledby="rules" onSubmit=${submitting(save)}>
      <h2 id="rules">Rules</h2>
      <p class="hint">The model obeys them as it writes. A text that is there already, the sheet's own too, is flagged if it breaks one, and is never changed.</p>
      ${names.length === 0 && html`<p>Rules are for texts, and this model writes none.</p>`}
      ${names.map((name) => {
        const bound = (key) => ({ value: typed[name][key], onInput: (event) => (setSeen(seen), setTyped({ ...typed, [name]: { ...typed[name], [key]: event.target.value } })) });
        return html`
          <fieldset>
            <legend class=${names.length > 1 ? "" : "unseen"} dir="auto">${name}</legend>
            <div class="sides two">
              <label>Never say <textarea rows="2" dir="auto" ...${bound("ban")} /><span class="hint">One word or phrase on each line.</span></label>
              <label>Always say <textarea rows="2" dir="auto" ...${bound("require")} /><span class="hint">One on each line. ${`{${example}}`} stands for that cell of the row.</span></label>
              <label>Most characters <input inputmode="numeric" ...${bound("max_chars")} /><span class="hint">The text still ends on a whole sentence.</span></label>
              <label>Pattern <input spellcheck=${false} ...${bound("pattern")} /><span class="hint">For experts: a regular expression that the whole text must match.</span></label>
            </div>
          </fieldset>`;
      })}
      ${hasConflict && job?.status !== "done" && html`
        <div class="warning" role="alert">
          <b>Another tab has changed the rules since you began.</b> ${Object.keys(rules).length ? "They are now:" : "There are none now."}
          ${Object.entries(rules).flatMap(([name, own]) => Object.entries(own).map(([key, value]) => html`
            <p dir="auto">${names.length > 1 && `${name}, `}${LABELS[key]}: ${[value].flat().join("; ")}</p>`))}
        </div>`}
      <${Alert} error=${action.error ?? job?.error} />
      <div class="actions">
        <button class="main" disabled=${isRunning(job)}>${isRunning(job) ? "Checking the rules…" : hasConflict ? "Replace them with mine" : "Save the rules"}</button>
        <button type="button" onClick=${close}>Cancel</button>
      </div>
    </form>`;
}

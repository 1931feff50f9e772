// A model's answer to the form: its events, and its texts with how sure it was of each token.
import { Alert, Problems, UNREACHABLE, Verdict, entry, html, marked } from "./parts.js";

const SURE = 0.5;
const UNSURE = 0.1;
const percent = (share) => `${(100 * share).toFixed(share < 0.01 ? 2 : 0)}%`;

export async function* eventsOf(response) {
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

// Adds an event to a candidate. Until its last event brings the `fields`, those grow by their `pieces`.
export function withEvent({ text, fields } = { text: "" }, event) {
  for (const [name, piece] of Object.entries(event.pieces ?? {})) {
    fields = { ...fields, [name]: (entry(fields, name) ?? "") + piece };
  }
  return { fields, ...event, text: text + event.text };
}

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

function shownText({ text, fields, probabilities, tokens, token_logprobs: logprobs, problems = [] }) {
  const shown = (value) => (typeof value === "string" ? value : value === null ? "" : JSON.stringify(value));
  const sure = (name) => (entry(probabilities, name) === undefined ? "" : ` (${percent(probabilities[name])})`);
  if (fields) return Object.entries(fields).map(([name, value]) => `${name}: ${shown(value)}${sure(name)}`).join("\n");
  if (!tokens || problems.some(({ span }) => span)) return marked(text, problems);
  return aligned(text, tokens, logprobs).map(([piece, logprob]) => {
    const share = Math.exp(logprob);
    const look = share >= SURE ? "" : share >= UNSURE ? "unsure" : "doubtful";
    return logprob === null ? piece : html`<span class=${look} title=${percent(share)}>${piece}</span>`;
  });
}

function Candidate({ candidate }) {
  const { tokens, token_logprobs: logprobs, problems = [], warnings = [] } = candidate;
  return html`
    <article>
      <p class="text" dir="auto">${shownText(candidate)}</p>
      ${candidate.verdict && html`<${Verdict} problems=${problems} />`}
      ${candidate.pass_means && html`
        <p class="hint">Score ${(Math.floor(100 * candidate.score) / 100).toFixed(2)}. ${candidate.pass_means}</p>`}
      <${Problems} problems=${problems} />
      ${warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      ${candidate.finish_reason === "length" && html`<p class="warning">The text reached the length limit.</p>`}
      ${tokens && html`
        <details>
          <summary>${tokens.length} tokens, mean confidence ${percent(Math.exp(candidate.logprob / tokens.length))}</summary>
          <table>
            <tr><th>Token</th><th>Confidence</th></tr>
            ${tokens.map((token, index) => html`
              <tr><td>${token}</td><td>${percent(Math.exp(logprobs[index]))}</td></tr>`)}
          </table>
        </details>`}
    </article>`;
}

export const Answer = ({ model, candidates, error }) => html`
  <section aria-label=${model.id}>
    <h2 dir="auto">${model.id}: ${model.targets ? Object.keys(model.targets).join(", ") : model.target}</h2>
    ${candidates.map((candidate) => html`<${Candidate} candidate=${candidate} />`)}
    <${Alert} error=${error} />
  </section>`;

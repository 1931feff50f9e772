// What the serving form and the app have in common. The reports make the same markup in web/page.html.
// Preact sets every value as text, so nothing from a table or a model can become markup.

export const html = htm.bind(preact.h);
export const { useContext, useEffect, useLayoutEffect, useRef, useState } = preactHooks;
export const entry = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);

export const PROBLEMS = {
  ...Object.fromEntries(JSON.parse(document.getElementById("app").dataset.problems)), // The reports' words, from pages.py.
  broken: "Row unreadable",
  rejected: "Marked wrong",
  changed: "Row changed",
  doubted: "Low score",
};

export const Alert = ({ error }) => error && html`<p class="error" role="alert">${error.message ?? error}</p>`;
export const Verdict = ({ problems }) => html`
  <span class="badge ${problems.length ? "look" : "pass"}">${problems.length ? "Needs a look" : "Passed"}</span>`;
export const Problems = ({ problems, more }) => problems.length > 0 && html`
  <ul class="problems">${problems.map((problem, index) => html`
    <li><b>${PROBLEMS[problem.kind] ?? problem.kind}.</b> ${problem.message}${more?.(problem, index)}</li>`)}
  </ul>`;

export const submitting = (action) => (event) => {
  event.preventDefault();
  action();
};

// Returns a text with each problem marked where it is. Spans count code points, as Python does.
export function marked(text, problems) {
  const characters = Array.from(text);
  const placed = problems.filter(({ span }) => span);
  const ends = placed.flatMap(({ span }) => span).filter((end) => end < characters.length);
  const bounds = [...new Set([0, characters.length, ...ends])].sort((a, b) => a - b);
  return bounds.slice(1).map((end, index) => {
    const [start, piece] = [bounds[index], characters.slice(bounds[index], end).join("")];
    const about = placed.filter(({ span }) => span[0] <= start && start < span[1]);
    return about.length ? html`<mark title=${about.map(({ message }) => message).join(" ")}>${piece}</mark>` : piece;
  });
}

export const UNREACHABLE = "The server does not answer. Start it again if it has stopped, and then try again. What you typed is still here.";

// Like fetch, but a failure throws an error whose message says what to do. It has the `status` and the answer's `body`.
export async function request(path, options = {}) {
  const response = await fetch(path, options).catch((error) => {
    throw options.signal?.aborted ? error : Object.assign(new Error(UNREACHABLE), { status: 0 });
  });
  if (response.ok) return response;
  const [status, body] = [response.status, await response.json().catch(() => null)];
  throw Object.assign(new Error(body?.error?.message ?? `The server answered ${status}. Try again.`), { status, body });
}

// What was typed outlives a reload. A browser may refuse storage, and the page then works without it.
export function remembered(storage) {
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    get: (key) => attempt((store) => JSON.parse(store.getItem(key))),
    set: (key, value) => attempt((store) => (value == null ? store.removeItem(key) : store.setItem(key, JSON.stringify(value)))),
  };
}

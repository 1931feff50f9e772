// The frame of the app: the steps at the top, the state that it polls, and notices.
import { get, post, unlock } from "./api.js";
import { Review } from "./review.js";
import { Alert, AppContext, entry, go, html, isRunning, remembered, submitting, useAction, useApp, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

const SCREENS = { data: "Data", try: "Try", review: "Review", train: "Train", download: "Download", models: "Models" };
const LATER_MS = 1000;
const BUSY_MS = 400;
const IDLE_MS = 1500;
const NOTICE_MS = 5000;

// The second half of a double click, or a key that is held, would press whatever button has come there meanwhile.
function ignoreRepeats() {
  const ignore = (event) => (event.preventDefault(), event.stopPropagation());
  addEventListener("click", (event) => event.detail > 1 && event.target.closest("button:not(.paging)") && ignore(event), true);
  addEventListener("keydown", (event) => event.repeat && ["Enter", " "].includes(event.key) && event.target.closest("button") && ignore(event), true);
}

// When the element with the focus goes or is disabled, the focus stays in the part of the page that held it.
function keepFocus() {
  let trail = [];
  addEventListener("focusin", (event) => (trail = event.composedPath().filter((each) => each instanceof Element)));
  new MutationObserver(() => {
    const [last, ...around] = trail;
    if (!last || (last.isConnected && !last.disabled) || ![document.body, last].includes(document.activeElement)) return;
    const home = around.find((each) => each.isConnected && each.matches("article, .card")) ?? document.querySelector("h1");
    if (home && !home.hasAttribute("tabindex")) home.tabIndex = -1;
    home?.focus({ preventScroll: true });
  }).observe(document.body, { subtree: true, childList: true, attributeFilter: ["disabled"] });
}

// The edits that are not saved yet, by name. Each has its `sheet`, its row's `number` and its `texts`.
function useDrafts(token) {
  const [local, key] = [remembered("localStorage"), `drafts ${token}`];
  const [, redraw] = useState();
  const live = useRef({ shown: new Set() }).current;
  if (live.key !== key) Object.assign(live, { key, all: local.get(key) ?? {} });
  useEffect(() => addEventListener("storage", (event) => event.key === live.key && redraw((live.all = local.get(live.key) ?? {}))), []);
  function set(name, draft) {
    const { [name]: _, ...others } = live.all;
    redraw((live.all = draft ? { ...others, [name]: draft } : others));
    local.set(key, Object.keys(live.all).length ? live.all : null);
  }
  function showing(name) {
    redraw([live.shown.add(name)]);
    return () => redraw([live.shown.delete(name)]);
  }
  return { all: live.all, set, showing, hidden: Object.entries(live.all).filter(([name]) => !live.shown.has(name)) };
}

function Unsaved({ name, draft }) {
  const { state, drafts, setSought } = useApp();
  const action = useAction();
  const show = () => action.run(async () => {
    if (state.sheet !== draft.sheet) await post(`sheets/${draft.sheet}/use`);
    setSought(name.startsWith("cells") ? null : draft.number);
    go(name.startsWith("cells") ? "data" : "review");
  });
  return html`
    <div class="warning" role="status">
      Your edit of row ${draft.number} is not saved yet.
      <details><summary>What you typed</summary>${Object.values(draft.texts).map((text) => html`<p class="text" dir="auto">${text}</p>`)}</details>
      <div class="actions">
        ${state.sheets.some(({ id }) => id === draft.sheet) && html`<button onClick=${show}>Show the edit</button>`}
        <button onClick=${() => drafts.set(name, null)}>Discard it</button>
      </div>
    </div>`;
}

function isBusy(state) {
  const counts = state?.review?.counts;
  return Object.values(state?.jobs ?? {}).some(isRunning) || counts?.waiting > 0 || counts?.checking > 0 || state?.review?.seeking;
}

function usePolledState() {
  const [answer, setAnswer] = useState({ state: null, error: null });
  const poll = useRef({ timer: 0, turn: 0 }).current;
  async function refresh() {
    clearTimeout(poll.timer);
    const turn = ++poll.turn;
    const next = await get("state").then((state) => ({ state, error: null }), (error) => ({ error }));
    if (turn !== poll.turn) return;
    setAnswer((last) => ({ ...last, ...next }));
    poll.timer = setTimeout(refresh, isBusy(next.state) && !document.hidden ? BUSY_MS : IDLE_MS);
  }
  useLayoutEffect(() => {
    const key = new URLSearchParams(location.hash.slice(1)).get("key");
    if (key) history.replaceState(null, "", location.pathname);
    (key ? unlock(key) : Promise.resolve()).then(refresh, refresh);
  }, []);
  return { ...answer, refresh };
}

function Unlock() {
  const [key, setKey] = useState("");
  const action = useAction();
  return html`
    <form class="card narrow" onSubmit=${submitting(() => action.run(() => unlock(key)))}>
      <h1>This app needs its key</h1>
      <p>Ask whoever started it. The key is in the address that it printed, or in GRAFTLM_API_KEY.</p>
      <label>Key <input type="password" autocomplete="off" required value=${key} onInput=${(event) => setKey(event.target.value)} /></label>
      <${Alert} error=${action.error?.status === 401 ? "That is not the key. Check it, and try again." : action.error} />
      <button class="main">Open</button>
    </form>`;
}

function Troubles({ state, error }) {
  const action = useAction();
  return html`
    <div class="troubles">
      <${Alert} error=${error?.status === 0 ? "The app does not answer. All that was shown as saved is safe. Start it again with the same command, and this page will go on by itself." : error} />
      ${state?.low_disk && html`<p class="warning" role="alert">The workspace's disk is full, or nearly. Free some space, or new work cannot be saved.</p>`}
      ${state?.worker_died && !error && html`
        <div class="error" role="alert">
          The part that writes has stopped, as when memory runs out. Your work is saved. Close other programs, and then:
          <div class="actions"><button onClick=${() => action.run(() => post("worker/restart"))}>Start it again</button></div>
        </div>`}
      ${state?.services.judge?.connected === false && html`
        <p class="warning" role="alert">Writing and checking wait for your judge, whose key the app does not keep. <a href="#models">Connect it again, or remove it</a>.</p>`}
      <${Alert} error=${action.error} />
    </div>`;
}

function firstScreen(state) {
  if (isRunning(state.jobs.instruct)) return "try";
  if (isRunning(state.jobs.train) || (state.jobs.train?.status === "failed" && !state.model)) return "train";
  return state.sheet && state.model ? "review" : "data";
}

// The review is what a large sheet opens on, so the other screens load after it, unless one of them is wanted now.
function useScreens(screen) {
  const [screens, setScreens] = useState({ Review });
  useEffect(() => {
    if (!screen || screens.Data) return;
    const load = async () => setScreens(Object.assign({}, ...(await Promise.all(Object.keys(SCREENS).map((name) => import(`./${name}.js`))))));
    const timer = setTimeout(load, screen === "review" ? LATER_MS : 0);
    return () => clearTimeout(timer);
  }, [screen]);
  return screens;
}

function App() {
  const { state, error, refresh } = usePolledState();
  const [hash, setHash] = useState(location.hash.slice(1));
  const [notice, setNotice] = useState(null);
  const [sought, setSought] = useState(null); // The number of a row that the review is to show.
  const drafts = useDrafts(state?.token);
  const first = useRef(null);
  if (state) first.current ??= firstScreen(state);
  const screen = entry(SCREENS, hash) ? hash : first.current;
  const title = SCREENS[screen];
  const Screen = useScreens(screen)[title];
  useEffect(() => addEventListener("hashchange", () => setHash(location.hash.slice(1))), []);
  useEffect(() => {
    if (!Screen || !state) return;
    document.title = `${title} – graftlm`;
    scrollTo(0, 0);
    document.querySelector("h1")?.focus({ preventScroll: true });
  }, [Screen, !state]);
  useEffect(() => {
    const timer = setTimeout(() => setNotice(null), NOTICE_MS);
    return () => clearTimeout(timer);
  }, [notice]);
  const isLocked = error?.status === 401;
  return html`
    <${AppContext.Provider} value=${{ state, refresh, drafts, sought, setSought, say: (text) => setNotice({ text }) }}>
      <header class="top">
        <span class="brand">graftlm</span>
        ${state && !isLocked && html`
          <nav aria-label="Steps">${Object.entries(SCREENS).map(([name, label], index) => html`
            <a href="#${name}" aria-current=${name === screen ? "step" : undefined}><span aria-hidden="true">${name === "models" ? "…" : index + 1}</span>${label}</a>`)}
          </nav>`}
      </header>
      <main>
        ${isLocked ? html`<${Unlock} />` : html`
          <${Troubles} state=${state} error=${error} />
          ${state && Screen && html`
            <div>${drafts.hidden.map(([name, draft]) => html`<${Unsaved} key=${name} name=${name} draft=${draft} />`)}</div>
            <${Screen} key=${state.token} />`}`}
      </main>
      <div class="said" role="status">${notice && html`<span>${notice.text}</span>`}</div>
    <//>`;
}

ignoreRepeats();
keepFocus();
preact.render(html`<${App} />`, document.getElementById("app"));

// The frame of the app: the steps at the top, the state that it polls, and notices.
import { get, post, unlock } from "./api.js";
import { Review } from "./review.js";
import { Alert, AppContext, entry, html, isRunning, submitting, useAction, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

const SCREENS = { data: "Data", train: "Train", review: "Review", learn: "Learn", download: "Download" };
const LATER_MS = 1000;
const BUSY_MS = 400;
const IDLE_MS = 1500;
const NOTICE_MS = 5000;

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
      <${Alert} error=${action.error} />
    </div>`;
}

function firstScreen(state) {
  if (isRunning(state.jobs.train)) return "train";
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
    <${AppContext.Provider} value=${{ state, refresh, say: (text) => setNotice({ text }) }}>
      <header class="top">
        <span class="brand">graftlm</span>
        ${state && !isLocked && html`
          <nav aria-label="Steps">${Object.entries(SCREENS).map(([name, label], index) => html`
            <a href="#${name}" aria-current=${name === screen ? "step" : undefined}><span aria-hidden="true">${index + 1}</span>${label}</a>`)}
          </nav>`}
      </header>
      <main>
        ${isLocked ? html`<${Unlock} />` : html`<${Troubles} state=${state} error=${error} />${state && html`<${Screen} key=${state.workspace} />`}`}
      </main>
      <div class="said" role="status">${notice && html`<span>${notice.text}</span>`}</div>
    <//>`;
}

preact.render(html`<${App} />`, document.getElementById("app"));

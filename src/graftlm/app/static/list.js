// A page of rows, and the keys that move through it and act on its current row.
import { Row } from "./row.js";
import { byId, html, moved, useEffect, useKeys, useLayoutEffect, useRef, useState } from "./ui.js";

const FIRST_ROWS = 4; // These fill a screen, so they are painted before the others are laid out.
export const SHORTCUTS = [["J, K", "Next row, previous row"], ["A", "Approve, and go to the next"], ["E", "Edit; then Ctrl+Enter saves and approves"],
  ["X", "Mark as wrong"], ["W", "Write again"], ["S", "Write a doubted sentence again"], ["C", "Other texts; then 1, 2 or 3 takes one"],
  ["I", "Correct a cell"], ["O", "Reopen an approved row"], ["U", "Undo"], ["/", "Search"]];

// `page` has the `rows` and `replace(row)`. If it is one of several, it has what `usePage` adds.
export function List({ page, undo }) {
  const rows = page.rows ?? [];
  const [currentId, setCurrentId] = useState(null);
  const [isPainted, setPainted] = useState(false);
  const landing = useRef(null); // The end of the next page that gets the focus.
  const current = byId(rows, currentId) ?? rows[0];
  useEffect(() => setPainted(page.rows !== null), [page.rows === null]);

  function focusOn(row) {
    const element = row && document.getElementById(`row-${row.id}`);
    moved();
    element?.focus({ preventScroll: true });
    element?.scrollIntoView({ block: "nearest" });
  }
  function turn(step) {
    if (step > 0 ? !page.more : !page.hasEarlier) return;
    landing.current = step > 0 ? 0 : -1;
    step > 0 ? page.next() : page.previous();
  }
  useLayoutEffect(() => {
    if (landing.current !== null) focusOn(rows.at(landing.current));
    landing.current = null;
  }, [page.turn]);
  function move(step, from = current) {
    const row = rows[rows.findIndex((each) => each.id === from?.id) + step];
    row ? focusOn(row) : turn(step);
  }
  // The first key only shows which row the keys will act on.
  const inRow = (act) => (event, key) => (event.target.closest(".row") ? act(event.target.closest(".row"), key) : focusOn(current));
  const press = inRow((element, key) => element.querySelector(`[data-key="${key}"]`)?.click());
  const step = (by) => inRow((element) => move(by, rows.find((row) => element.id === `row-${row.id}`)));
  useKeys({ j: step(1), k: step(-1), u: undo, ...Object.fromEntries([..."aexwscio123"].map((key) => [key, press])) });
  function takeUp(event) {
    const element = event.target.closest(".row");
    if (!element) return;
    page.hold?.();
    setCurrentId(Number(element.id.slice("row-".length)));
  }
  return html`
    <div onFocusIn=${takeUp} onPointerDown=${takeUp}>${(isPainted ? rows : rows.slice(0, FIRST_ROWS)).map((row, place) => html`
      <${Row} key=${row.id} row=${row} place=${place} isCurrent=${row === current} onChange=${page.replace} onDone=${() => move(1, row)} />`)}
    </div>
    ${(page.more || page.hasEarlier) && html`
      <div class="actions">
        <button disabled=${!page.hasEarlier} onClick=${() => turn(-1)}>Previous rows</button>
        <button disabled=${!page.more} onClick=${() => turn(1)}>Next rows</button>
      </div>`}`;
}

"""Measures `graftlm app`: python benchmarks/app.py DATA speed|products

`speed` times the page in Chromium, on a sheet of 50,000 rows. `products` corrects 30 texts to the shop's real ones,
has the app learn from them, and scores both models on other products. Both drive the real command.
"""

import argparse
import csv
import json
import lzma
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from corpora import Rows, attributes, e2e, sample, write_csv
from harness import RESULTS, write_record
from playwright.sync_api import sync_playwright
from provenance import models_in
from sacrebleu import sentence_chrf

import graftlm
from graftlm.app.rows import with_problems, with_texts
from graftlm.app.workspace import Workspace
from graftlm.tables.values.texts import strip_html

ROWS, STILL_TO_WRITE, TRIES, FIRST_TEXT_TRIES = 50_000, 5_000, 9, 5
COLUMNS = ("name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near")
# It does something in the page, and gives the milliseconds until the frame that shows the outcome has been painted.
TIMED = """async ([action, outcome, fromStart]) => {
  const start = fromStart ? 0 : performance.now();
  action();
  while (!outcome()) await new Promise(requestAnimationFrame);
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}"""


class App:
    def __init__(self, address: str) -> None:
        self.address, self.client = address, httpx.Client(base_url=f"{address}/api", trust_env=False, timeout=600)

    def post(self, path: str, **body: Any) -> Any:
        return self.client.post(path, json=body).raise_for_status().json()

    def until(self, condition: Callable[[Any], Any]) -> Any:
        while not condition(state := self.client.get("state").json()):
            assert not any(job and job["error"] for job in state["jobs"].values()), state["jobs"]
            time.sleep(1)
        return state

    def ready(self) -> str:
        """Waits for the model, and returns the review's route."""
        state = self.until(lambda state: state["review"] and state["jobs"]["prepare"]["status"] == "done")
        return f"reviews/{state['review']['id']}"

    def load(self, file: Path) -> int:
        upload = f"uploads/{self.post('uploads')['id']}"
        self.client.put(upload, params={"name": file.name}, content=file.read_bytes()).raise_for_status()
        return self.post(f"{upload}/load")["sheet"]

    def rows(self) -> Rows:
        review, rows = self.ready(), []
        while page := self.client.get(
            f"{review}/rows", params={"seen": ",".join(str(row["id"]) for row in rows)}
        ).json()["rows"]:
            rows += page
        return sorted(rows, key=lambda row: row["number"])

    def write(self) -> Rows:
        self.post(f"{self.ready()}/write", scope="unapproved")
        self.until(lambda state: not state["review"]["counts"]["waiting"])
        return self.rows()


@contextmanager
def running(workspace: Path, *words: Any) -> Iterator[App]:
    command = [sys.executable, "-m", "graftlm", "app", "--port", "0", "--workspace", workspace, *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield App(next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line))))
        finally:
            server.terminate()


def in_columns(row: dict[str, str], text: str) -> dict[str, str]:
    return dict.fromkeys(COLUMNS, "") | attributes(row["mr"]) | {"ref": text}


def timed(page: Any, action: str, outcome: str, from_start: bool = False) -> float:
    return page.evaluate(f"({TIMED})([() => {{ {action} }}, () => {outcome}, {json.dumps(from_start)}])")


def button(label: str) -> str:
    return f"[...document.querySelectorAll('button')].find((button) => button.textContent.startsWith('{label}'))"


def spread(values: list[float]) -> dict[str, int]:
    return {"median": round(statistics.median(values)), "most": round(max(values))}


def time_the_page(browser: Any, address: str) -> dict[str, Any]:
    times: dict[str, list[float]] = {"first_screen": [], "filter": [], "search": [], "saved_edit": []}
    for turn, word in zip(range(TRIES), cycle(("riverside", "sushi", "Zizzi"))):
        page = browser.new_page()  # It has nothing in its cache.
        page.goto("data:text/html,")
        page.wait_for_timeout(500)  # The browser starts a process for each new page.
        page.goto(address, wait_until="commit")
        times["first_screen"].append(timed(page, "", "document.querySelector('.row .text')", from_start=True))
        page.wait_for_timeout(2000)  # Someone reads the screen, and the rest of the page loads.
        times["filter"].append(timed(page, f"{button('Passed')}.click()", "document.querySelector('.row.pass')"))
        before = json.dumps(page.text_content("#found"))
        typing = f"search.value = '{word}'; search.dispatchEvent(new Event('input'))"
        times["search"].append(timed(page, typing, f"found.textContent !== {before}"))
        page.click(".row button[data-key=e]")
        page.fill(".row textarea", f"Edit number {turn}.")
        saved = "document.querySelector('.row.approved .text')"
        times["saved_edit"].append(timed(page, f"{button('Save and approve')}.click()", saved))
        page.close()
    return {name: spread(values) for name, values in times.items()}


def speed(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    """E2E has fewer rows, so some come twice. Writing all would take a day, so most get their real text."""
    source = list(islice(cycle(sample(every := e2e(args.data, "train"), len(every))), ROWS))
    if not (model := args.model):
        known = write_csv([in_columns(row, row["ref"]) for row in sample(every, 300)], work / "known.csv")
        graftlm.train(known, "ref", model := work / "model", summary_rows=0)  # The app trains in this way.
    record: dict[str, Any] = {"rows": ROWS}
    with running(work / "workspace", "--model", model) as app, sync_playwright() as playwright:
        start = time.monotonic()
        app.load(write_csv([in_columns(row, "") for row in source], work / "sheet.csv"))
        review, record["seconds_to_load"] = app.ready(), round(time.monotonic() - start, 1)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        (page := browser.new_page()).goto(app.address)
        firsts = []
        for _ in range(FIRST_TEXT_TRIES):  # Each try goes on with the rows that are left, and so writes another text.
            page.get_by_role("button", name=re.compile(r"^Write \d")).wait_for()
            count = "document.querySelectorAll('.row .text').length"
            firsts.append(
                timed(page, "document.querySelector('button.main').click()", f"{count} > {page.evaluate(count)}")
            )
            app.post(f"{review}/stop")
            time.sleep(12)  # The batch that had begun ends meanwhile.
        page.close()
        record["first_text_ms"] = spread(firsts)
        problem = {"kind": "unsupported", "column": None, "span": [0, 3], "message": "It stands for a problem."}
        with Workspace(work / "workspace").writing() as database:
            for number, row in enumerate(source[: ROWS - STILL_TO_WRITE], 1):
                changes = with_texts({"ref": row["ref"]}) | with_problems([problem] * (number % 10 == 0))
                database.update("rows", number, **changes, written=changes["texts"], model=1, passed=number % 10 > 0)
        record["idle_ms"] = time_the_page(browser, app.address)
        app.post(f"{review}/write")
        record["while_writing_ms"] = time_the_page(browser, app.address)
    return record | {"cores": len(os.sched_getaffinity(0)), "load": round(os.getloadavg()[0], 1)}


def products(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    """The pictures are left out. The first model is trained in the app, unless `--model` is one from these rows."""
    with lzma.open(args.data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
        whole = [row for row in csv.DictReader(file) if row["product_type"] == "configurable"]
    names = ("name", "categories", "additional_attributes", "description")
    rows = sample([{name: row[name] for name in names} for row in whole], len(whole))
    held, corrected, first = rows[:20] if args.split == "test" else rows[20:40], rows[40:70], rows[70:]

    def load_without_texts(some: Rows, name: str) -> int:
        return app.load(write_csv([row | {"description": ""} for row in some], work / name))

    with running(work / "workspace", *(["--model", args.model] if args.model else [])) as app:
        if not args.model:
            app.post("train", sheet=app.load(write_csv(first, work / "first.csv")), targets=["description"])
            app.until(lambda state: state["model"])
        later = load_without_texts(held, "later.csv")
        written = {"before": app.write()}
        load_without_texts(corrected, "corrected.csv")
        for row, real in zip(app.rows(), corrected, strict=True):
            texts = {"description": strip_html(real["description"])}
            app.post(f"rows/{row['id']}/edit", revision=row["revision"], texts=texts, approve=True)
        app.until(lambda state: not state["review"]["counts"]["checking"])
        start = time.monotonic()
        app.post(f"{app.ready()}/learn")
        comparison, seconds = app.until(lambda state: state["comparison"])["comparison"], time.monotonic() - start
        app.post(f"models/{comparison['new']}/use")
        app.post(f"sheets/{later}/use")
        written["after"] = app.write()
    record = {"split": args.split, "products": len(held), "corrections": len(corrected)}
    return record | {"learned": comparison["learned"], "seconds_to_learn": round(seconds)} | closeness(held, written)


def closeness(held: Rows, written: dict[str, Rows]) -> dict[str, Any]:
    """Another product's real text shows what length and house style alone are worth."""
    real = [strip_html(row["description"]) for row in held]
    texts = {name: [row["texts"]["description"] for row in some] for name, some in written.items()}
    texts["another_products_text"] = real[1:] + real[:1]
    record: dict[str, Any] = {}
    for name, own in texts.items():
        pairs = [{"real": text, "written": ours} for text, ours in zip(real, own, strict=True)]
        record[name] = graftlm.measure(pairs, "real", "written", metric=["chrf", "rougeL", "bleu"], quiet=True)[
            "metrics"
        ]
        record[name]["words"] = statistics.mean(len(text.split()) for text in own)
        record[name] |= {"passed": sum(row["state"] == "pass" for row in written[name])} if name in written else {}
    chrf = {
        name: np.array([sentence_chrf(a, [b]).score for a, b in zip(texts[name], real, strict=True)])
        for name in written
    }
    gains = chrf["after"] - chrf["before"]
    means = np.random.default_rng(0).choice(gains, (10_000, len(gains))).mean(1)
    record["chrf_gain"] = {"mean": gains.mean(), "interval": np.percentile(means, [2.5, 97.5]).tolist()}
    record |= {"closer": int((gains > 0).sum())}
    return record | {"samples": list(zip(texts["before"], texts["after"], strict=True))[:5]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=("speed", "products"))
    parser.add_argument("--model", type=Path, help="the part's first model, if an earlier run has trained it")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--work", type=Path, help="a new folder, in which the workspace is kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := args.work or Path(scratch)).mkdir(exist_ok=True)
        record = {"speed": speed, "products": products}[args.part](args, work)
        name = f"app-{args.part}" if args.split == "test" else f"app-{args.part}-validation"
        write_record(record, RESULTS / f"{name}.json", models_in(work))


if __name__ == "__main__":
    main()

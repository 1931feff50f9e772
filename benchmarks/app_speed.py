"""Times the app's page in Chromium: its first texts from an instruction, and its review of 50,000 rows."""

import argparse
import json
import lzma
import os
import random
import re
import shutil
import statistics
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from app_driver import button, running, timed
from app_style import INSTRUCTION
from corpora import attributes, e2e, sample, write_csv
from playwright.sync_api import sync_playwright

import graftlm
from graftlm.app.rows import with_texts, with_verdict
from graftlm.app.workspace import Workspace

ROWS, STILL_TO_WRITE, TRIES, FIRST_TEXT_TRIES = 50_000, 5_000, 9, 5
COLUMNS = ("name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near")
STARTS = 3
SECOND_INSTRUCTION = "Write one short sentence that says what this product is made of."


def in_columns(row: dict[str, str], text: str) -> dict[str, str]:
    return dict.fromkeys(COLUMNS, "") | attributes(row["mr"]) | {"ref": text}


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
        graftlm.train(known, "ref", model := work / "model", summary_rows=0)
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
        rng = random.Random(0)
        problem = {"kind": "unsupported", "column": None, "span": [0, 3], "message": "It stands for a problem."}
        with Workspace(work / "workspace").writing() as database:
            for number, row in enumerate(source[: ROWS - STILL_TO_WRITE], 1):
                is_wrong = number % 10 == 0
                score = (rng.random() + (not is_wrong)) / 2
                changes = with_texts({"ref": row["ref"]}) | with_verdict([problem] * is_wrong, score)
                database.update("rows", number, **changes, written=changes["texts"], model=1)
        record["idle_ms"] = time_the_page(browser, app.address)
        app.post(f"{review}/write")
        record["while_writing_ms"] = time_the_page(browser, app.address)
    return record | {"cores": len(os.sched_getaffinity(0)), "load": round(os.getloadavg()[0], 1)}


def first_texts(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    """Drops the shop's whole export into an app that has just started, and waits for five texts with their verdicts."""
    (sheet := work / "export.csv").write_bytes(lzma.decompress((args.data / "products" / "export.csv.xz").read_bytes()))
    seconds: dict[str, list[float]] = {"first_text": [], "five_texts": [], "another_instruction": []}
    for start in range(STARTS):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_default_timeout(600_000)
            with running(work / f"workspace-{start}") as app:
                page.goto(app.address)
                began = time.monotonic()
                page.locator("input[type=file]").first.set_input_files(sheet)
                page.get_by_role("button", name="Load the sheet").click()
                page.get_by_label("Instruction", exact=True).fill(INSTRUCTION)
                page.get_by_role("button", name="Try it on five rows").click()
                page.locator(".row details").first.wait_for()  # The sheet's own text folds away under a new one.
                seconds["first_text"].append(time.monotonic() - began)
                page.locator(".row:is(.pass, .look)").nth(4).wait_for()
                seconds["five_texts"].append(time.monotonic() - began)
                texts = [page.locator(".row .written > .text").all_inner_texts()]
                began = time.monotonic()
                page.get_by_label("Instruction", exact=True).fill(SECOND_INSTRUCTION)
                page.get_by_role("button", name="Try again").click()
                page.locator(".row.waiting").first.wait_for()
                page.locator(".row:is(.pass, .look)").nth(4).wait_for()
                seconds["another_instruction"].append(time.monotonic() - began)
                texts.append(page.locator(".row .written > .text").all_inner_texts())
    record = {"seconds": {name: spread(values) for name, values in seconds.items()}}
    return record | {"texts": texts, "cores": len(os.sched_getaffinity(0))}

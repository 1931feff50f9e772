"""Blind ratings of several systems' texts by people: the texts, the file of ratings, the page and the summary."""

import json
import os
import random
import secrets
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from starlette.concurrency import run_in_threadpool

from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Inputs, Origin, fingerprint
from graftlm.core.listening import listen
from graftlm.core.messages import GraftError, note, warn
from graftlm.data.recipe import PLAIN
from graftlm.data.schema import choose_schema, wanted_columns
from graftlm.data.shaping import open_table
from graftlm.data.targets import target_texts
from graftlm.evaluation.metrics import percentage
from graftlm.evaluation.pages.render import render, shown_inputs
from graftlm.evaluation.report import Report
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_rows, report_broken
from graftlm.training.dataset import column_specs

RATINGS_VERSION, MAX_FORM_BYTES, MAX_NAME_LENGTH = 1, 4096, 60
QUESTIONS = {
    "grammaticality": "Is the text grammatical?",
    "non_redundancy": "Is it free of needless repetition?",
    "consistency": "Is it consistent with itself, and with what was given?",
    "typicality": "Is it typical of what a person would write here?",
}


@dataclass(frozen=True)
class Item:
    key: str  # The fingerprint of the inputs and the text. Systems that wrote the same text share one rating.
    inputs: Inputs
    text: str
    systems: Counter[str]  # For each system, the number of rows in which it wrote this text.


def read_items(data: Any, outputs: Sequence[str], settings: TrainSettings) -> tuple[list[Item], Columns]:
    """Returns the texts to rate, and the columns to show beside them. If a cell has several texts, the first counts."""
    # Stored ratings know an item by its cells, so those are read as they are. Only named fields are reached for.
    reading = settings.replace(as_is=[*settings.as_is, *(name for name in PLAIN.as_is if name != "nested")])
    wanted = wanted_columns(settings.replace(target=outputs[0], ignore=list(outputs[1:])), trains=False)
    table = open_table(data, reading, outputs, wanted, split="test")
    systems = list(dict.fromkeys(map(table.find, outputs)))
    named = settings.replace(target=systems[0], ignore=systems[1:])
    columns = Columns(column_specs(table, choose_schema(table, named), named) if settings.input else [])
    texts = {system: target_texts(table, system, strip=False) for system in systems}
    filled = [index for index in range(len(table.rows)) if not table.is_blank(index)]
    rows, broken = parse_rows(table, columns, Origin(table.folder, settings.download), filled)
    report_broken(broken, settings.skip_broken)
    complete = {index: row for index, row in rows.items() if all(texts[system][index] for system in systems)}
    if partial := [index for index in rows if index not in complete]:
        note(f"Left out {len(partial)} row(s) that lack some system's text; the first is {table.where(partial[0])}.")
    if not complete:
        raise GraftError(f"No row of {table.name} has a text in each of {', '.join(systems)}. Check --output.")
    items: dict[str, Item] = {}
    for index, row in complete.items():
        for system in systems:
            text = texts[system][index][0]
            key = fingerprint([row, text])
            items.setdefault(key, Item(key, row, text, Counter())).systems[system] += 1
    return list(items.values()), columns


def order_for(rater: str, items: Sequence[Item]) -> list[Item]:
    """Each rater gets the items in a random order that depends only on the name."""
    return random.Random(rater).sample(sorted(items, key=lambda item: item.key), len(items))


def read_ratings(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")
    except OSError as error:
        raise GraftError(f"Cannot read {path}: {error.strerror}. Check --ratings.") from None
    ratings = []
    for number, line in enumerate(lines, 1):
        try:
            rating = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            if line.startswith(b'{"format_version"'[: len(line)]):
                warn(f"{path}, line {number}: this rating was cut short, as by a crash, and is left out.")
                continue
            rating = {}
        if rating is None:
            continue
        version = rating.get("format_version") if isinstance(rating, dict) else None
        if isinstance(version, int) and version > RATINGS_VERSION:
            raise GraftError(f"{path}, line {number} is of a newer format. Upgrade graftlm.")
        if not (isinstance(rating, dict) and rating.keys() >= {"rater", "item", "systems", *QUESTIONS}):
            raise GraftError(f"{path}, line {number} is no rating. Give --ratings a file of its own.")
        ratings.append(rating)
    return ratings


class Store:
    """The JSON Lines file of ratings. Each is on the disk before the next text is shown, and is never rewritten."""

    def __init__(self, path: Path, items: Sequence[Item]) -> None:
        self.path, self._lock = path, threading.Lock()
        stored, systems = read_ratings(path) if path.exists() else [], {item.key: item.systems for item in items}
        if other := [rating for rating in stored if systems.get(rating["item"]) != rating["systems"]]:
            raise GraftError(
                f"{path} has {len(other)} rating(s) of other texts, inputs or systems than these. "
                "Give the table and flags that it was started with, or a new --ratings file."
            )
        self.rated = {(rating["rater"], rating["item"]) for rating in stored}
        self._append(b"")  # A file that cannot be written is then refused before anyone has rated.

    def add(self, rater: str, item: Item, answers: dict[str, bool]) -> None:
        """A second answer, as after the browser's Back, replaces the first when the file is read."""
        rating = {"format_version": RATINGS_VERSION, "rater": rater, "item": item.key, "systems": item.systems}
        rating |= answers | {"text": item.text, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        with self._lock:
            self._append(json.dumps(rating).encode() + b"\n")
            self.rated.add((rater, item.key))

    def _append(self, line: bytes) -> None:
        """If a crash left the last line unfinished, it is ended first."""
        try:
            with self.path.open("a+b") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise GraftError(f"Cannot write to {self.path}: {error.strerror}. Choose another --ratings.") from None


def _page(status: int = 200, **values: Any) -> HTMLResponse:
    page = render("experiments/rating.html", questions=QUESTIONS, max_name_length=MAX_NAME_LENGTH, **values)
    return HTMLResponse(page, status, {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"})


def make_app(items: Sequence[Item], columns: Columns, store: Store, path: str) -> FastAPI:
    """The page is at the secret `path`. It shows one text at a time, with no sign of the system that wrote it."""
    app, by_key = FastAPI(openapi_url=None), {item.key: item for item in items}

    @app.get(path)
    def next_text(rater: str = "") -> Response:
        if not (rater := " ".join(rater.split())[:MAX_NAME_LENGTH]):
            return _page()
        left = [item for item in order_for(rater, items) if (rater, item.key) not in store.rated]
        if not left:
            return _page(message=f"Thank you, {rater}. You have rated all {len(items)} texts.")
        place = f"Text {len(items) - len(left) + 1} of {len(items)}"
        return _page(message=place, rater=rater, item=left[0], cells=shown_inputs(columns, left[0].inputs), path=path)

    @app.post(path)
    async def save(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_FORM_BYTES:
                return _page(413, message="That is too long for a rating.")
        form = dict(parse_qsl(body.decode(errors="replace")))
        item, rater = by_key.get(form.get("item", "")), form.get("rater", "")[:MAX_NAME_LENGTH]
        if not (item and rater and all(form.get(name) in ("yes", "no") for name in QUESTIONS)):
            return _page(422, message="Nothing was saved. Go back, and answer every question.")
        try:
            await run_in_threadpool(store.add, rater, item, {name: form[name] == "yes" for name in QUESTIONS})
        except GraftError as error:
            warn(str(error))
            return _page(507, message="The rating could not be saved. Tell whoever runs this page, then reload.")
        return RedirectResponse(f"{path}?{urlencode({'rater': rater})}", 303)

    return app


def serve_page(items: Sequence[Item], columns: Columns, ratings: Path, host: str, port: int) -> None:
    """Serves the rating page until Ctrl-C."""
    path = f"/{secrets.token_urlsafe(12)}"
    server = uvicorn.Server(uvicorn.Config(make_app(items, columns, Store(ratings, items), path), log_level="warning"))
    listening, address = listen(host, port)
    note(f"{len(items)} texts. Give raters this address, and stop with Ctrl-C: {address}{path}")
    with suppress(KeyboardInterrupt):
        server.run([listening])


def agreement(counts: np.ndarray) -> float | None:
    """Returns Krippendorff's alpha, or None if it is not defined. `counts` has each text's yes and total answers."""
    yes, total = counts[counts[:, 1] > 1].T
    expected = yes.sum() * (total.sum() - yes.sum())
    return float(1 - (total.sum() - 1) * (yes * (total - yes) / (total - 1)).sum() / expected) if expected else None


def summarise_ratings(ratings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Intervals resample texts, since one text's ratings go together. A text counts once for each row that has it."""
    latest = {(rating["rater"], rating["item"]): rating for rating in ratings}
    by_item: dict[str, list[dict[str, Any]]] = {}
    for rating in latest.values():
        by_item.setdefault(rating["item"], []).append(rating)
    groups, systems = list(by_item.values()), {}
    totals = np.array([len(group) for group in groups])
    yes = {name: [sum(bool(rating[name]) for rating in group) for group in groups] for name in QUESTIONS}
    for system in sorted({name for rating in latest.values() for name in rating["systems"]}):
        rows = np.array([group[-1]["systems"].get(system, 0) for group in groups])
        report = Report(int((rows > 0).sum()))
        for name in QUESTIONS:
            report.record("metrics", name, np.c_[rows * yes[name], rows * totals][rows > 0], percentage)
        systems[system] = {"texts": report["examples"], "ratings": int(totals[rows > 0].sum())}
        systems[system] |= {"rates": report["metrics"], "intervals": report["intervals"]["metrics"]}
    alphas = {name: agreement(np.c_[yes[name], totals]) for name in QUESTIONS}
    raters = {rater for rater, _ in latest}
    return {"raters": len(raters), "ratings": len(latest), "systems": systems, "agreement": alphas}


def as_text(summary: dict[str, Any]) -> str:
    lines = [f"{summary['ratings']} rating(s) by {summary['raters']} rater(s); percent yes, with 95% intervals"]
    for system, scores in summary["systems"].items():
        lines.append(f"{system} ({scores['texts']} texts)")
        for name, (low, high) in scores["intervals"].items():
            lines.append(f"  {name:<15} {scores['rates'][name]:5.1f}  [{low:.1f}, {high:.1f}]")
    alphas = summary["agreement"].items()
    shown = ", ".join(f"{name} not defined" if alpha is None else f"{name} {alpha:.2f}" for name, alpha in alphas)
    return "\n".join([*lines, f"Agreement (Krippendorff's alpha): {shown}"])

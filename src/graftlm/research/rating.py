"""Blind ratings of several systems' texts by people: the texts, the file of ratings, the page and the summary."""

import json
import os
import random
import re
import secrets
import threading
import traceback
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from starlette.concurrency import run_in_threadpool

from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Inputs, Origin, fingerprint
from graftlm.core.errors import DataError, OutputError
from graftlm.core.messages import note, warn
from graftlm.evaluation.intervals import wilson
from graftlm.evaluation.metrics import percentage
from graftlm.evaluation.pages.render import shown_inputs
from graftlm.evaluation.report import Report
from graftlm.model.column_specs import column_specs
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_rows, report_broken
from graftlm.tables.io.writers import replace_file
from graftlm.tables.recipe import PLAIN
from graftlm.tables.schema.inputs import choose_schema, wanted_columns
from graftlm.tables.shaping import open_table
from graftlm.tables.values.texts import target_texts
from graftlm.web.errors import HTTPError
from graftlm.web.guard import Guard
from graftlm.web.pages import render
from graftlm.web.startup import WebServer, listen

RATINGS_VERSION, MAX_FORM_MB, MAX_NAME_LENGTH = 1, 0.004, 60
FEWEST_RESAMPLED = 30  # With fewer texts, resampling gives too narrow an interval.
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
        raise DataError(f"No row of {table.name} has a text in each of {', '.join(systems)}.", "Check --output.")
    items: dict[str, Item] = {}
    for index, row in complete.items():
        for system in systems:
            text = texts[system][index][0]
            key = fingerprint([row, text])
            items.setdefault(key, Item(key, row, text, Counter())).systems[system] += 1
    return list(items.values()), columns


def identity(rater: str) -> str:
    """Names that differ only in case or spacing are one rater's."""
    return " ".join(unicodedata.normalize("NFKC", rater).casefold().split())


def order_for(rater: str, items: Sequence[Item]) -> list[Item]:
    """Each rater gets the items in a random order that depends only on the name."""
    return random.Random(identity(rater)).sample(sorted(items, key=lambda item: item.key), len(items))


def read_ratings(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.", "Check --ratings.") from None
    ratings = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            rating = json.loads(line)
        except (ValueError, RecursionError):
            if line.startswith(b'{"format_version"'[: len(line)]):
                warn(f"{path}, line {number}: this rating was cut short, as by a crash, and is left out.")
                continue
            rating = {}
        rating = rating if isinstance(rating, dict) else {}
        if isinstance(version := rating.get("format_version"), int) and version > RATINGS_VERSION:
            raise DataError(f"{path}, line {number} is of a newer format.", "Upgrade graftlm.")
        if not rating.keys() >= {"rater", "item", "systems", *QUESTIONS}:
            raise DataError(f"{path}, line {number} is no rating.", "Give --ratings a file of its own.")
        ratings.append(rating)
    return ratings


class RatingsFile:
    """The JSON Lines file of ratings. Each is on the disk before the next text is shown, and is never rewritten."""

    def __init__(self, path: Path, items: Sequence[Item]) -> None:
        self.path, self._lock = path, threading.Lock()
        stored, systems = read_ratings(path) if path.exists() else [], {item.key: item.systems for item in items}
        if other := [rating for rating in stored if systems.get(rating["item"]) != rating["systems"]]:
            raise DataError(
                f"{path} has {len(other)} rating(s) of other texts, inputs or systems than these.",
                "Give the table and flags that it was started with, or a new --ratings file.",
            )
        # By rater and then by item, in the order in which they were first rated. A name that is only claimed has none.
        self.answers: dict[str, dict[str, dict[str, bool]]] = {}
        for rating in stored:
            own = self.answers.setdefault(identity(rating["rater"]), {})
            own[rating["item"]] = {name: rating[name] for name in QUESTIONS}
        self._append(b"")  # A file that cannot be written is then refused before anyone has rated.

    def add(self, rater: str, item: Item, answers: dict[str, bool]) -> None:
        """A second answer, which corrects a mistake, replaces the first when the file is read."""
        rating = {"format_version": RATINGS_VERSION, "rater": rater, "item": item.key, "systems": item.systems}
        rating |= answers | {"text": item.text, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        with self._lock:
            self._append(json.dumps(rating).encode() + b"\n")
            self.answers.setdefault(identity(rater), {})[item.key] = answers

    def claim(self, rater: str) -> bool:
        """Returns whether nobody has given this name before."""
        with self._lock:
            is_new = identity(rater) not in self.answers
            self.answers.setdefault(identity(rater), {})
        return is_new

    def _append(self, line: bytes) -> None:
        """If a crash left the last line unfinished, it is ended first."""
        try:
            with self.path.open("a+b") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OutputError(f"Cannot write to {self.path}: {error.strerror}.", "Choose another --ratings.") from None


def _page(status: int = 200, **values: Any) -> HTMLResponse:
    page = render("research/rating.html", questions=QUESTIONS, max_name_length=MAX_NAME_LENGTH, **values)
    return HTMLResponse(page, status, {"Referrer-Policy": "no-referrer"})


def _error_page(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPError):
        return _page(error.status, message=str(error))
    traceback.print_exception(error)
    return _page(500, message="Something went wrong. Tell whoever runs this page.")


def make_app(items: Sequence[Item], columns: Columns, store: RatingsFile, path: str) -> FastAPI:
    """The page is at the secret `path`. It shows one text at a time, with no sign of the system that wrote it."""
    app, by_key = FastAPI(openapi_url=None), {item.key: item for item in items}

    def address(rater: str, **more: Any) -> str:
        return f"{path}?{urlencode({'rater': rater, **more})}"

    def text_page(rater: str, item: Item, answers: dict[str, bool], status: int = 200, error: str = "") -> Response:
        done = list(store.answers.get(identity(rater), {}))
        place = done.index(item.key) if item.key in done else len(done)
        values = {"rater": rater, "item": item, "cells": shown_inputs(columns, item.inputs), "answers": answers}
        values |= {"number": place + 1, "total": len(items), "is_rated": item.key in done, "error": error}
        return _page(status, **values, back=place and address(rater, text=place), onward=address(rater))

    @app.get(path)
    def next_text(name: str = "", rater: str = "", text: str = "") -> Response:
        """`name` is what someone has just typed. `text` is the number of one that the rater has rated already."""
        if name := _cleaned(name):
            if store.claim(name):
                return RedirectResponse(address(name), 303)
            return _page(taken=name, rated=len(store.answers[identity(name)]), onward=address(name))
        if not (rater := _cleaned(rater)):
            return _page()
        answers = store.answers.get(identity(rater), {})
        if key := {str(number): key for number, key in enumerate(list(answers), 1)}.get(text):
            return text_page(rater, by_key[key], answers[key])
        if item := next((item for item in order_for(rater, items) if item.key not in answers), None):
            return text_page(rater, item, {})
        message = f"Thank you, {rater}. You have rated all {len(items)} texts."
        return _page(message=message, back=address(rater, text=len(items)))

    @app.post(path)
    async def save(request: Request) -> Response:
        form = dict(parse_qsl((await request.body()).decode(errors="replace")))
        item, rater = by_key.get(form.get("item", "")), _cleaned(form.get("rater", ""))
        if not (item and rater):
            raise HTTPError(422, "Nothing was saved.", "Open the link that you were given, and try again.")
        answers = {name: form[name] == "yes" for name in QUESTIONS if form.get(name) in ("yes", "no")}
        if len(answers) < len(QUESTIONS):
            return text_page(rater, item, answers, 422, "Nothing was saved. Answer every question.")
        try:
            await run_in_threadpool(store.add, rater, item, answers)
        except OutputError as error:
            warn(str(error))
            advice = "The rating could not be saved. Tell whoever runs this page, and then try again."
            return text_page(rater, item, answers, 507, advice)
        return RedirectResponse(address(rater), 303)

    fix = "Check that you have the whole link, or ask whoever runs the page for the right one."
    Guard(answer=_error_page, no_route_fix=fix, key=None, hosts=None, max_body_mb=MAX_FORM_MB).protect(app)
    return app


def _cleaned(name: str) -> str:
    return " ".join(name.split())[:MAX_NAME_LENGTH].strip()


def secret_path(ratings: Path) -> str:
    """Returns the page's random path. It is kept beside the ratings, so that raters' links outlive a restart."""
    file = ratings.with_name(f"{ratings.name}.link")
    with suppress(OSError, UnicodeError):
        if re.fullmatch(r"/[\w-]{16}", path := file.read_text(encoding="ascii").strip()):
            return path
    replace_file(file, (path := f"/{secrets.token_urlsafe(12)}").encode())
    return path


def serve_page(items: Sequence[Item], columns: Columns, ratings: Path, host: str, port: int) -> None:
    """Serves the rating page until Ctrl-C."""
    store, path = RatingsFile(ratings, items), secret_path(ratings)
    listening, address = listen(host, port)
    announcement = f"{len(items)} texts. Give raters this address, and stop with Ctrl-C: {address}{path}"
    WebServer(make_app(items, columns, store, path)).run_until_stopped(listening, announcement)


def agreement(counts: np.ndarray) -> float | None:
    """Returns Krippendorff's alpha, or None if it is not defined. `counts` has each text's yes and total answers."""
    yes, total = counts[counts[:, 1] > 1].T
    expected = yes.sum() * (total.sum() - yes.sum())
    return float(1 - (total.sum() - 1) * (yes * (total - yes) / (total - 1)).sum() / expected) if expected else None


def summarise_ratings(ratings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Intervals resample texts, since one text's ratings go together. A text counts once for each row that has it."""
    latest = {(identity(rating["rater"]), rating["item"]): rating for rating in ratings}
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
            share, (low, high) = report["metrics"][name] / 100, report["intervals"]["metrics"][name]
            if report["examples"] < FEWEST_RESAMPLED or low == high:
                weights = rows * totals  # Texts of unequal weight count as fewer (Kish's effective sample size).
                bounds = wilson(share, weights.sum() ** 2 / (weights**2).sum())
                report["intervals"]["metrics"][name] = [100 * float(bound) for bound in bounds]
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

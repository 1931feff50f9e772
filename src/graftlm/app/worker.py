"""The process that holds the model. It does whatever the database says is wanted, the most urgent thing first.

A row is changed only if it is still as it was when the work on it began, and so an approved text never is.
"""

import time
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from filelock import FileLock

from graftlm.app import jobs
from graftlm.app.cells import shown_cells, with_ids
from graftlm.app.processes import TRAINING_LOCK
from graftlm.app.rows import ALL_IS_STALE, RULES_ARE_STALE, searchable, staleness, with_problems, with_texts
from graftlm.app.sheets import open_sheet
from graftlm.app.trainer import training_arguments
from graftlm.app.wording import findings, worded
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.app.writer import OTHER_CANDIDATES, Writer, broken, shape_of
from graftlm.config.settings import Running
from graftlm.core.errors import GraftError, SettingError
from graftlm.core.hardware import choose_device, release_memory
from graftlm.core.messages import Listener, reporting_to
from graftlm.engine.backend import Runtime
from graftlm.model.new_rows import changed_constants
from graftlm.storage.models import load_model
from graftlm.tables.table import match_column
from graftlm.tables.values.texts import is_only_markup
from graftlm.training.inspect.report import inspect_table
from graftlm.web.errors import HTTPError

IDLE_SECONDS, RETRY_SECONDS = 0.1, 2
# The first batch has one row, so that a text appears soon. Later ones grow until they take about this long.
BATCH_SECONDS, MAX_BATCH = 4, 64
SEARCHED_CHARACTERS = 100
CHECKED_ROWS, RULED_ROWS = 4, 500


class ModelWorker:
    def __init__(self, workspace: Workspace, settings: Record) -> None:
        self.workspace, self.settings = workspace, settings
        self.worded = partial(worded, workspace=workspace.folder)
        self.runtimes: dict[int, Runtime] = {}
        self.writer: Writer | None = None
        self.review = self.model = 0  # Those that `writer` is for.
        self.batch = 1
        self.device = torch.device("cpu")
        # It is held while a model is on a GPU, so that a trainer starts only when that memory is free again.
        self.gpu_lock = FileLock(workspace.folder / TRAINING_LOCK, thread_local=False)
        self.has_given_way = False

    def run(self) -> None:
        while True:
            try:
                time.sleep(0 if self.step() else IDLE_SECONDS)
            except HTTPError:  # The disk is full. What is wanted stays wanted, until there is room again.
                time.sleep(RETRY_SECONDS)

    def step(self) -> bool:
        """Does one piece of work, and returns whether there was any."""
        with self.workspace.reading() as database:
            is_training = jobs.is_training(database)
            self.has_given_way &= is_training
            kinds = "kind = 'inspect'" if self.has_given_way else jobs.OF_WORKER
            job = database.first(f"SELECT * FROM jobs WHERE {kinds} AND {jobs.UNFINISHED} ORDER BY id LIMIT 1")
            is_ready = database.setting("review") == self.review and database.setting("model") == self.model
        if job:
            run = {"inspect": self._inspect, "prepare": self._prepare, "rules": self._set_rules}[job["kind"]]
            with jobs.running(self.workspace, job["id"]) as progress:
                run(job, progress)
            return True
        if is_training and self.gpu_lock.is_locked:
            self._give_way()
        if self.has_given_way:
            return False
        with reporting_to(Listener()):
            writer = self.writer if is_ready else None
            if writer and (self._write_one(writer) or self._check(writer)):
                return True
            return self._compare() or bool(writer and self._write_batch(writer))

    def _give_way(self) -> None:
        """Leaves the GPU to the trainer. The work that needs a model waits until that has ended."""
        with self.workspace.writing() as database:
            jobs.prepare(database)
        self.runtimes, self.writer, self.has_given_way = {}, None, True
        release_memory(self.device)
        self.gpu_lock.release(force=True)

    def _inspect(self, job: Record, progress: jobs.JobProgress) -> None:
        file, settings, options = training_arguments(self.workspace, job["request"], self.settings)
        report = inspect_table(file, None, settings, options)
        inputs = {name: {"kind": facts["kind"], "empty": facts["empty"]} for name, facts in report["inputs"].items()}
        left_out = {name: self.worded(reason) for name, reason in report["left_out"].items()}
        found = findings(report, progress.warnings, self.workspace.folder)
        result = {"inputs": inputs, "left_out": left_out, "findings": found, "notes": progress.notes}
        result |= {"usable_rows": report["usable_rows"], "seconds": (report["estimate"] or {}).get("seconds")}
        self.workspace.update("jobs", job["id"], status="done", result=result)

    def _load(self, model: Record, keep: int = 0) -> Runtime:
        """Returns a model's runtime. Any other but that of `keep` leaves the memory first."""
        self.runtimes = {id: runtime for id, runtime in self.runtimes.items() if id in (model["id"], keep)}
        if model["id"] not in self.runtimes:
            self.device = device = choose_device(self.settings.get("device", "auto"))
            if device.type != "cpu":
                self.gpu_lock.acquire()
            loaded = load_model(self.workspace.folder / model["folder"], device)
            self.runtimes[model["id"]] = Runtime.of(loaded, Running())
        return self.runtimes[model["id"]]

    def _prepare(self, job: Record, progress: jobs.JobProgress) -> None:
        """Loads the model, and makes or renews the review of the sheet."""
        sheet, model = (self.workspace.get(f"{name}s", job["request"][name]) for name in ("sheet", "model"))
        self.writer = None
        runtime = self._load(model)
        shape, targets = shape_of(runtime.model.spec), [field.name for field in runtime.model.spec.fields]
        writer = Writer(runtime, open_sheet(self.workspace, sheet, shape), self.worded)
        with self.workspace.reading() as database:
            review = database.first("SELECT * FROM reviews WHERE sheet = ? AND targets = ?", sheet["id"], targets)
            last = database.first("SELECT * FROM reviews WHERE targets = ? ORDER BY id DESC LIMIT 1", targets)
        rules = (review or last or {"rules": {}})["rules"]  # A new sheet starts with the rules of the last.
        try:
            writer.set_rules(rules)
        except GraftError as error:
            progress.warn(f"The earlier rules do not fit here, so set them again. {error.fault}")
            rules = {}
        for warning in changed_constants(writer.table, runtime.model.spec.constants):
            progress.warn(warning)
        rows = [] if review and _reading_of(review["shape"]) == _reading_of(shape) else self._new_rows(writer, sheet)
        with self.workspace.writing() as database:
            id = review["id"] if review else database.insert("reviews", sheet=sheet["id"], targets=targets, shape=shape)
            meanings = review["shape"]["pass_means"] if review else []  # Its texts keep their verdicts.
            database.update("reviews", id, shape=shape | {"pass_means": meanings}, rules=rules)
            for row in rows:
                _put_row(database, id, row)
            if all(database.setting(name) == job["request"][name] for name in ("sheet", "model")):
                database.set(review=id)
        with reporting_to(Listener()), suppress(Exception):  # A fault shows again when its row is written.
            writer.warm_up()
        self.writer, self.review, self.model = writer, id, model["id"]
        self.workspace.update("jobs", job["id"], status="done", result={"warnings": progress.warnings})

    def _new_rows(self, writer: Writer, sheet: Record) -> list[Record]:
        table, spec = writer.table, writer.model.spec
        columns = list(filter(None, (match_column(column.name, table.columns) for column in spec.columns)))
        needed = {field.name for field in spec.fields if field.blank != "empty"}
        others = [name for name in table.columns if not match_column(name, [*columns, *(f.name for f in spec.fields)])]
        originals = writer.originals()
        # A cell with only a picture has no words once its markup is stripped, and yet is not there to be filled.
        for field in spec.fields:
            column = match_column(field.name, table.columns) or ""
            for row, texts in zip(table.rows, originals, strict=True):
                if is_only_markup(row.get(column)):
                    texts.setdefault(field.name, row[column])
        pairs = zip(shown_cells(self.workspace, sheet, table, columns), originals, strict=True)
        return [
            {
                "number": table.number(index),
                "cells": cells,
                "original": texts,
                "filled": bool(texts and needed <= {*texts}),
                "search": "\n".join([searchable(cells), *_short_cells(table.rows[index], others)]),
            }
            for index, (cells, texts) in enumerate(pairs)
            if not table.is_blank(index)
        ]

    def _set_rules(self, job: Record, _: jobs.JobProgress) -> None:
        review, rules = job["request"]["review"], job["request"]["rules"]
        if self.writer is None or review != self.review:
            raise SettingError("The sheet or the model was changed before the rules were checked.", "Save them again.")
        before = self.writer.decoding
        self.writer.set_rules(rules)
        try:
            with self.workspace.writing() as database:
                stale = staleness(rules, database.get("reviews", review)["rules"])
                database.update("reviews", review, rules=rules)
                query = "UPDATE rows SET stale = max(stale, ?), candidates = NULL WHERE review = ? AND texts NOT NULL"
                database.run(query, stale, review)
                database.update("jobs", job["id"], status="done")
        except HTTPError:
            self.writer.decoding = before
            raise

    def _rows(self, test: str, most: int) -> list[Record]:
        return self.workspace.all(f"SELECT * FROM rows WHERE review = ? AND {test} LIMIT ?", self.review, most)

    def _failed(self, error: Exception) -> Record:
        return broken(jobs.explain(error, self.workspace))

    def _write_one(self, writer: Writer) -> bool:
        """Writes a row again, or finds other candidates for it."""
        if not (rows := self._rows("wanted IN ('again', 'candidates') ORDER BY wanted, number", 1)):
            return False
        row, is_again = rows[0], rows[0]["wanted"] == "again"
        known = [texts for texts in (row["texts"], row["written"]) if texts]
        if is_again:
            known += [old["texts"] for old in self.workspace.all("SELECT texts FROM changes WHERE row = ?", row["id"])]
        known = [texts for place, texts in enumerate(known) if texts and texts not in known[:place]]
        try:
            if is_again and not known:
                found = [writer.write([row["number"]], not row["filled"])[row["number"]]]
            else:
                count = 1 if is_again else OTHER_CANDIDATES
                found = writer.others(row["number"], known, count, not row["filled"], row["revision"])
        except Exception as error:
            found = [self._failed(error)]
        with self.workspace.writing() as database:
            if is_again and found:
                self._save(database, row, found[0])
            elif _is_unchanged(database, row):
                database.update("rows", row["id"], wanted=None, candidates=found)
        return True

    def _write_batch(self, writer: Writer) -> bool:
        if not (rows := self._rows("wanted = 'write' ORDER BY number", self.batch)):
            self.batch = 1
            return False
        start, outcomes = time.monotonic(), dict[int, Record]()
        try:
            for is_filled in (False, True):  # Of a row that has every target, none is kept.
                numbers = [row["number"] for row in rows if row["filled"] == is_filled]
                outcomes |= writer.write(numbers, not is_filled, partial(self._show_drafts, rows))
        except HTTPError:
            raise
        except Exception as error:
            if len(rows) > 1:  # One row at a time, the fault then stays with its row.
                self.batch = 1
                return True
            outcomes = {rows[0]["number"]: self._failed(error)}
        with self.workspace.writing() as database:
            for row in rows:
                self._save(database, row, outcomes[row["number"]])
        fitting = int(len(rows) * BATCH_SECONDS / max(time.monotonic() - start, 1e-3))
        self.batch = min(2 * len(rows), max(fitting, 4), MAX_BATCH)
        return True

    def _show_drafts(self, rows: list[Record], drafts: dict[int, dict[str, str]]) -> None:
        """Checking takes as long as writing, so a row without a text shows its first one meanwhile."""
        with self.workspace.writing() as database:
            for row in rows:
                if row["texts"] is None and (texts := drafts.get(row["number"])) and _is_unchanged(database, row):
                    row |= {"texts": texts, "revision": row["revision"] + 1}
                    changes = with_texts(texts) | {"written": texts, "model": self.model}
                    database.update("rows", row["id"], **changes, stale=ALL_IS_STALE, revision=row["revision"])

    def _save(self, database: Database, row: Record, outcome: Record) -> None:
        if not _is_unchanged(database, row):
            return
        changes = with_problems(outcome["problems"]) | {"wanted": None}
        changes["revision"] = row["revision"] + (outcome["texts"] != row["texts"])
        if texts := outcome["texts"]:  # Otherwise the row is broken, and keeps any text that it has.
            changes |= with_texts(texts) | {"written": texts, "model": self.model, "passed": not outcome["problems"]}
            changes |= {"edited": False, "rejected": False, "candidates": None}
        database.update("rows", row["id"], **changes)
        self._keep_pass_means(database, outcome)

    def _keep_pass_means(self, database: Database, outcome: Record) -> None:
        """The review says each thing that a pass means among its texts."""
        shape = database.get("reviews", self.review)["shape"]
        if (meaning := outcome.get("pass_means")) and meaning not in (known := shape["pass_means"]):
            database.update("reviews", self.review, shape=shape | {"pass_means": [*known, meaning]})

    def _check(self, writer: Writer) -> bool:
        """Checks the texts that were edited, and all texts after a change of the rules."""
        rows = self._rows(f"stale > {RULES_ARE_STALE} AND stale > 0", CHECKED_ROWS)
        if not (rows := rows or self._rows(f"stale = {RULES_ARE_STALE} AND stale > 0", RULED_ROWS)):
            return False
        try:
            outcomes = writer.check(rows, only_rules=rows[0]["stale"] == RULES_ARE_STALE)
        except Exception as error:
            outcomes = dict.fromkeys((row["number"] for row in rows), self._failed(error))
        with self.workspace.writing() as database:
            for row in rows:
                if database.get("rows", row["id"])["texts"] == row["texts"]:
                    found = outcomes[row["number"]]["problems"]
                    self._keep_pass_means(database, outcomes[row["number"]])
                    passed = not found if row["texts"] == row["written"] else row["passed"]
                    database.update("rows", row["id"], **with_problems(found), passed=passed)
        return True

    def _compare(self) -> bool:
        """Has the model on offer and its parent write a row that neither has seen."""
        query = """SELECT comparisons.model, row, number, filled, review, parent FROM comparisons
            JOIN models ON models.id = comparisons.model JOIN rows ON rows.id = row
            WHERE offered AND new IS NULL ORDER BY row LIMIT 2"""
        if not (rows := self.workspace.all(query)):
            return False
        review = self.workspace.get("reviews", rows[0]["review"])
        sheet = self.workspace.get("sheets", review["sheet"])
        old, new = (self.workspace.get("models", rows[0][key]) for key in ("parent", "model"))
        outcomes: dict[str, dict[int, Any]] = {}
        table = self.writer.table if self.writer and self.review == review["id"] else None
        for side, model, other in (("old", old, new), ("new", new, old)):
            try:
                table = table or open_sheet(self.workspace, sheet, review["shape"])
                writer = Writer(self._load(model, keep=other["id"]), table, self.worded)
                writer.set_rules(review["rules"])
                outcomes[side] = writer.write([row["number"] for row in rows], not any(row["filled"] for row in rows))
            except Exception as error:
                outcomes[side] = dict.fromkeys((row["number"] for row in rows), self._failed(error))
        with self.workspace.writing() as database:
            for row in rows:
                pair = (outcomes[side][row["number"]] for side in ("old", "new"))
                query = "UPDATE comparisons SET old = ?, new = ? WHERE model = ? AND row = ?"
                database.run(query, *pair, new["id"], row["row"])
        return True


def _reading_of(shape: Record) -> tuple[Any, ...]:
    """Returns the parts of a model's shape that decide which rows and cells a review has."""
    return shape["inputs"], shape["strip_html"], shape["recipe"]["layouts"]


def _short_cells(row: Record, columns: list[str]) -> list[str]:
    """A row can be found by its SKU or the like, although the model does not read that."""
    cells = (str(cell) for name in columns if isinstance(cell := row.get(name), str | int))
    return [cell.casefold() for cell in cells if len(cell) <= SEARCHED_CHARACTERS and cell.isprintable()]


def _is_unchanged(database: Database, row: Record) -> bool:
    now = database.get("rows", row["id"])
    is_same = all(now[key] == row[key] for key in ("revision", "wanted"))
    return is_same and (now["wanted"] == "candidates" or not now["approved"])


def _put_row(database: Database, review: int, row: Record) -> None:
    """A row that the review has already keeps its texts, and only shows the new model's inputs."""
    database.run(
        """INSERT INTO rows (review, number, filled, original, search_texts, cells, search_cells)
        VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (review, number) DO UPDATE
        SET cells = excluded.cells, search_cells = excluded.search_cells, original = excluded.original""",
        *(review, row["number"], row["filled"], row["original"], searchable(row["original"])),
        *(with_ids(database, row["cells"]), row["search"]),
    )

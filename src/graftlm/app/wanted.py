"""Writes and checks the rows of the open review, as far as that is wanted. Each method says whether there was work.

A row is changed only if it is still as it was when the work on it began, and so an approved text never is.
"""

import time
from dataclasses import dataclass
from functools import partial

from graftlm.app import jobs
from graftlm.app.rows import ALL_IS_STALE, RULES_ARE_STALE, with_texts, with_verdict
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.app.writer import OTHER_CANDIDATES, Writer, broken
from graftlm.web.errors import HTTPError

# The first batch has one row, so that a text appears soon. Later ones grow until they take about this long.
BATCH_SECONDS, LEAST_BATCH, MAX_BATCH = 4, 4, 64
CHECKED_ROWS, RULED_ROWS = 4, 500


@dataclass
class Wanted:
    workspace: Workspace
    writer: Writer
    ids: tuple[int, int]  # Of the review and of the model.
    batch: int = 1
    alone: int = 0  # After a batch has failed, this many rows are written one by one, so the fault stays with its row.

    def _rows(self, test: str, most: int) -> list[Record]:
        return self.workspace.all(f"SELECT * FROM rows WHERE review = ? AND {test} LIMIT ?", self.ids[0], most)

    def _failed(self, error: Exception) -> Record:
        return broken(jobs.explain(error, self.workspace))

    def write_one(self) -> bool:
        """Writes a row again, or finds other candidates for it or for one of its sentences."""
        if not (rows := self._rows("wanted IN ('again', 'candidates') ORDER BY wanted, number", 1)):
            return False
        row, is_again = rows[0], rows[0]["wanted"] == "again"
        known = [row["texts"], row["written"], *row["rejections"]]
        if is_again:
            known += [old["texts"] for old in self.workspace.all("SELECT texts FROM changes WHERE row = ?", row["id"])]
        known = [texts for place, texts in enumerate(known) if texts and texts not in known[:place]]
        try:
            if is_again and not known:
                found = [self.writer.write([row["number"]], not row["filled"])[row["number"]]]
            elif row["sentence"] and not is_again:
                found = self.writer.with_other_sentence(row)
            else:
                count = 1 if is_again else OTHER_CANDIDATES
                found = self.writer.others(row["number"], known, count, not row["filled"], row["revision"])
        except Exception as error:
            found = [self._failed(error)]
        with self.workspace.writing() as database:
            if is_again and found:
                self._save(database, row, found[0])
            elif _is_unchanged(database, row):
                database.update("rows", row["id"], wanted=None, candidates=found)
        return True

    def write_batch(self, wanted: str) -> bool:
        if not (rows := self._rows(f"wanted = '{wanted}' ORDER BY number", 1 if self.alone else self.batch)):
            self.batch = 1 if wanted == "write" else self.batch
            return False
        start, outcomes = time.monotonic(), dict[int, Record]()
        try:
            for is_filled in (False, True):  # Of a row that has every target, none is kept.
                numbers = [row["number"] for row in rows if row["filled"] == is_filled]
                outcomes |= self.writer.write(numbers, not is_filled, partial(self._show_drafts, rows))
            for row in (row for row in rows if outcomes[row["number"]]["texts"] in row["rejections"]):
                others = self.writer.others(row["number"], row["rejections"], 1, not row["filled"], row["revision"])
                outcomes[row["number"]] = next(iter(others), outcomes[row["number"]])
        except HTTPError:
            raise
        except Exception as error:
            if len(rows) > 1:
                self.alone = len(rows)
                return True
            outcomes = {rows[0]["number"]: self._failed(error)}
        with self.workspace.writing() as database:
            for row in rows:
                self._save(database, row, outcomes[row["number"]])
        fitting = int(len(rows) * BATCH_SECONDS / max(time.monotonic() - start, 1e-3))
        self.batch, self.alone = max(min(2 * len(rows), fitting, MAX_BATCH), LEAST_BATCH), max(self.alone - 1, 0)
        return True

    def _show_drafts(self, rows: list[Record], drafts: dict[int, dict[str, str]]) -> None:
        """Checking takes as long as writing, so a row without a text shows its first one meanwhile."""
        with self.workspace.writing() as database:
            for row in rows:
                if row["texts"] is None and (texts := drafts.get(row["number"])) and _is_unchanged(database, row):
                    row |= {"texts": texts, "revision": row["revision"] + 1}
                    changes = with_texts(texts) | {"written": texts, "model": self.ids[1]}
                    database.update("rows", row["id"], **changes, stale=ALL_IS_STALE, revision=row["revision"])

    def _save(self, database: Database, row: Record, outcome: Record) -> None:
        if not _is_unchanged(database, row):
            return
        changes = with_verdict(outcome["problems"], outcome["score"]) | {"wanted": None}
        if texts := outcome["texts"]:  # Otherwise the row is broken, and keeps any text that it has.
            changes |= with_texts(texts) if texts != row["texts"] else {}
            changes |= {"written": texts, "model": self.ids[1], "edited": False, "was": None}
            changes["rejected"] = texts in row["rejections"]
        database.update("rows", row["id"], **changes, revision=row["revision"] + (texts != row["texts"]))
        self._keep_pass_means(database, outcome)

    def _keep_pass_means(self, database: Database, outcome: Record) -> None:
        """The review says each thing that a pass means among its texts."""
        shape = database.get("reviews", self.ids[0])["shape"]
        if (meaning := outcome.get("pass_means")) and meaning not in (known := shape["pass_means"]):
            database.update("reviews", self.ids[0], shape=shape | {"pass_means": [*known, meaning]})

    def check(self) -> bool:
        """Checks the texts that were edited or whose cells have changed, and all texts after a change of the rules."""
        # Without the second test, SQLite would not use the index.
        if not (rows := self._rows(f"stale > {RULES_ARE_STALE} AND stale > 0", CHECKED_ROWS)):
            return self._check_rules()
        try:
            outcomes = self.writer.check(rows)
        except Exception as error:
            outcomes = dict.fromkeys((row["number"] for row in rows), self._failed(error))
        with self.workspace.writing() as database:
            for row in (row for row in rows if database.get("rows", row["id"])["texts"] == row["texts"]):
                self._keep_pass_means(database, outcome := outcomes[row["number"]])
                database.update("rows", row["id"], **with_verdict(outcome["problems"], outcome["score"]))
        return True

    def _check_rules(self) -> bool:
        """A text that broke a rule has no score, so it needs a whole check once it breaks none."""
        if not (rows := self._rows(f"stale = {RULES_ARE_STALE} AND stale > 0", RULED_ROWS)):
            return False
        try:
            found = self.writer.broken_rules([row for row in rows if row["texts"] or row["filled"]])
        except Exception:  # The whole check then says what is wrong.
            found = {}
        with self.workspace.writing() as database:
            for row in (row for row in rows if database.get("rows", row["id"])["texts"] == row["texts"]):
                faults = found.get(row["number"], [])
                others = [problem for problem in row["problems"] if problem["kind"] != "rule"]
                changes = with_verdict(faults + others, 0.0 if faults else row["score"])
                is_mended = not faults and (" rule " in row["kinds"] or " broken " in row["kinds"])
                if row["texts"] and (is_mended or row["number"] not in found):
                    changes["stale"] = ALL_IS_STALE
                database.update("rows", row["id"], **changes)
        return True


def _is_unchanged(database: Database, row: Record) -> bool:
    now = database.get("rows", row["id"])
    is_same = all(now[key] == row[key] for key in ("revision", "wanted", "sentence"))
    return is_same and (now["wanted"] == "candidates" or not now["approved"])

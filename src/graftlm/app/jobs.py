"""Work that takes a while. The server adds a job to the database, and another process runs it and reports there."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from graftlm.app.wording import Notes, worded
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.core.errors import GraftError, first_line
from graftlm.core.messages import reporting_to, shorten
from graftlm.web.errors import HTTPError

KINDS = ("inspect", "instruct", "prepare", "rules", "train", "learn")
OF_WORKER, OF_TRAINER = "kind IN ('inspect', 'instruct', 'prepare', 'rules')", "kind IN ('train', 'learn')"
UNFINISHED = "status IN ('waiting', 'running')"
SAVE_EVERY_SECONDS = 0.3
MAX_SAMPLES, MAX_NOTES = 50, 200


def add(database: Database, kind: str, **request: Any) -> int:
    """A newer job takes the place of a waiting one of its kind."""
    database.run("DELETE FROM jobs WHERE kind = ? AND status = 'waiting'", kind)
    return database.insert("jobs", kind=kind, request=request)


def is_training(database: Database) -> bool:
    return bool(database.value(f"SELECT 1 FROM jobs WHERE {OF_TRAINER} AND {UNFINISHED}"))


def select(database: Database, **ids: int | None) -> None:
    """Opens another sheet or model. The worker then prepares their review."""
    database.set(**ids, review=None)
    prepare(database)


def prepare(database: Database) -> None:
    """Has the worker load the model, and read the sheet that is open if that is new or has changed."""
    database.run("DELETE FROM jobs WHERE kind = 'prepare'")
    if (sheet := database.setting("sheet")) and (model := database.setting("model")):
        add(database, "prepare", sheet=sheet, model=model)


def start_over(database: Database, **ids: int) -> None:
    """Makes ready for a new worker. It does not take up the job that the last one died in, which might kill it too."""
    query = f"UPDATE jobs SET status = 'failed', error = ? WHERE {OF_WORKER} AND status = 'running'"
    database.run(query, "The app stopped in the middle of this. Try again.")
    select(database, **ids)


def explain(error: Exception, workspace: Workspace) -> str:
    """Returns what the page says of an error. One that is unexpected also goes to the terminal."""
    if isinstance(error, GraftError):
        return worded(error, workspace.folder) or str(error)
    traceback.print_exception(error)
    reason = worded(first_line(error), workspace.folder)
    return f"Something unexpected went wrong ({reason}). Try again. The app's terminal has the details."


class JobProgress(Notes):
    """Saves the library's messages as a job's progress."""

    def __init__(self, workspace: Workspace, job: int) -> None:
        super().__init__(workspace.folder)
        self.workspace, self.job = workspace, job
        self.bar: Record = {}
        self.samples: list[Record] = []
        self._saved, self._start = 0.0, (0.0, 0)  # When the bar appeared, and with how much done.

    def note(self, message: str) -> None:
        super().note(message)
        self.save()

    def sample(self, inputs: str, text: str) -> None:
        step = self.bar["done"] + 1 if self.bar.get("title") == "Training" else None
        self.samples.append({"step": step, "inputs": shorten(inputs, 400), "text": text})
        self.save()

    def progress(self, title: str, done: int, total: int) -> None:
        now = time.monotonic()
        if title != self.bar.get("title") or done <= self._start[1] or self.bar["done"] == self.bar["total"]:
            self._start = now, done
        began, first = self._start
        left = round((now - began) * (total - done) / (done - first)) if done > first else None
        self.bar = {"title": title, "done": done, "total": total, "seconds_left": left}
        if now - self._saved > SAVE_EVERY_SECONDS or done == total:
            self.save()

    def as_json(self) -> Record:
        said = {"notes": self.notes[-MAX_NOTES:], "warnings": self.warnings[-MAX_NOTES:]}
        return self.bar | said | {"samples": self.samples[-MAX_SAMPLES:]}

    def save(self) -> None:
        self._saved = time.monotonic()
        with suppress(HTTPError):  # A full disk need not end the work.
            self.workspace.update("jobs", self.job, progress=self.as_json())


@contextmanager
def running(workspace: Workspace, job: int) -> Iterator[JobProgress]:
    """Records the job's progress and any error. The block marks it as done, together with the changes that it made."""
    workspace.update("jobs", job, status="running", progress={}, error=None)
    try:
        with reporting_to(progress := JobProgress(workspace, job)):
            yield progress
    except Exception as error:
        workspace.update("jobs", job, status="failed", error=explain(error, workspace))

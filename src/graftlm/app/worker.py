"""The process that holds the model. It does whatever the database says is wanted, the most urgent thing first."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from graftlm.app import comparing, copies, jobs, lessons, models, reviews, trial, trust
from graftlm.app.instructed import make_instructed
from graftlm.app.loader import Loader
from graftlm.app.rows import ALL_IS_STALE, RULES_ARE_STALE, staleness
from graftlm.app.services import Services, settings_for
from graftlm.app.sheets import open_sheet
from graftlm.app.trainer import training_arguments
from graftlm.app.wanted import Wanted
from graftlm.app.wording import findings, worded
from graftlm.app.workspace import Record, Workspace
from graftlm.app.writer import Writer, broken, shape_of
from graftlm.config.judging import Judging
from graftlm.core.errors import GraftError, SettingError
from graftlm.core.messages import Listener, reporting_to
from graftlm.core.paths import file_digest
from graftlm.engine.backend import Runtime
from graftlm.model.new_rows import changed_constants
from graftlm.training.inspect.report import inspect_table
from graftlm.web.errors import HTTPError

IDLE_SECONDS, RETRY_SECONDS = 0.1, 2


class ModelWorker:
    def __init__(self, workspace: Workspace, settings: Record, services: Services) -> None:
        """`services` are those that the user has connected. Another thread may change them."""
        self.workspace, self.settings, self.services = workspace, settings, services
        self.worded = partial(worded, workspace=workspace.folder)
        self.loader = Loader(workspace, settings.get("device", "auto"))
        self.wanted: Wanted | None = None
        self.judging: Judging | None = Judging()  # It is None while a judge waits to be connected.
        self.has_given_way = False
        self.is_warm = False
        self.seen = -1  # The version of the database at which there was last nothing to do.

    def run(self) -> None:
        while True:
            try:
                time.sleep(0 if self.step() else IDLE_SECONDS)
            except HTTPError:  # The disk is full, or a sheet was removed. What is still wanted stays wanted.
                time.sleep(RETRY_SECONDS)

    def step(self) -> bool:
        """Does one piece of work, and returns whether there was any."""
        with self.workspace.reading() as database:
            is_training, version = jobs.is_training(database), database.setting("version")
            self.has_given_way &= is_training
            kinds = "kind = 'inspect'" if self.has_given_way else jobs.OF_WORKER
            order = "ORDER BY kind = 'inspect', id LIMIT 1"
            job = database.first(f"SELECT * FROM jobs WHERE {kinds} AND {jobs.UNFINISHED} {order}")
            is_open = self.wanted and self.wanted.ids == (database.setting("review"), database.setting("model"))
            self.judging = self._judging(database.first("SELECT * FROM services WHERE role = 'judge'"))
        if job:
            with jobs.running(self.workspace, job["id"]) as progress:
                getattr(self, f"_{job['kind']}")(job, progress)
            return True
        if is_training and self.loader.gpu_lock.is_locked:
            self._give_way()
        if self.has_given_way or self.judging is None or version == self.seen:
            return False
        with reporting_to(Listener()):
            has_worked = self._work(self.wanted if is_open else None)
        self.seen = self.seen if has_worked else version
        return has_worked

    def _work(self, wanted: Wanted | None) -> bool:
        if wanted and (not self._follow(wanted) or wanted.write_one() or wanted.write_batch("try") or wanted.check()):
            return True
        if comparing.compare_some(self.workspace, self._write_compared) or (wanted and wanted.write_batch("write")):
            return True
        if wanted and not self.is_warm:
            self.is_warm = True
            with suppress(Exception):  # A fault shows again when its row is written.
                wanted.writer.warm_up(with_judge=not wanted.writer.runtime.judging.judge_url)
        return False

    def _judging(self, stored: Record | None) -> Judging | None:
        if stored is None:
            return Judging()
        service = self.services.get("judge")
        return Judging.parse(settings_for({"judge": service})) if service and service.is_stored_as(stored) else None

    def _runtime(self, model: Record, corrections: list[Record], keep: int = 0) -> Runtime:
        judging = self.judging or Judging()
        return replace(self.loader.load(model, corrections, judging, keep).runtime, judging=judging)

    def _follow(self, wanted: Wanted) -> bool:
        """Takes up the latest corrections as examples, and the judge that is set. It returns whether it could.

        Another judge's scores are on another scale, so the open texts are then checked again.
        """
        with self.workspace.reading() as database:
            review, model = database.get("reviews", wanted.ids[0]), database.get("models", wanted.ids[1])
            corrections = lessons.corrections(database, review)
        try:
            wanted.writer.use(runtime := self._runtime(model, corrections))
        except Exception as error:
            self.wanted, message = None, jobs.explain(error, self.workspace)
            with self.workspace.writing() as database:
                database.run("UPDATE jobs SET status = 'failed', error = ? WHERE kind = 'prepare'", message)
            return False
        shown, judging = self.loader.loaded[model["id"]].examples, runtime.judging
        judge = f"{judging.judge} at {judging.judge_url}" if judging.judge_url else ""
        if (review["shape"].get("examples"), review["judge"]) == (shown, judge):
            return True
        with self.workspace.writing() as database:
            id, shape = review["id"], database.get("reviews", review["id"])["shape"] | {"examples": shown}
            if review["judge"] != judge:
                trust.end(database, id)
                query = f"SET stale = {ALL_IS_STALE} WHERE texts NOT NULL AND"
                database.run(f"UPDATE rows {query} review = ? AND NOT approved", id)
                database.run(f"UPDATE changes {query} by_action IN (SELECT id FROM actions WHERE review = ?)", id)
                shape["pass_means"] = []
            database.update("reviews", id, shape=shape, judge=judge)
        return True

    def _give_way(self) -> None:
        """Leaves the GPU to the trainer. The work that needs a model waits until that has ended."""
        with self.workspace.writing() as database:
            jobs.prepare(database)
        self.wanted, self.has_given_way = None, True
        self.loader.release()

    def _inspect(self, job: Record, progress: jobs.JobProgress) -> None:
        file, table, settings, options = training_arguments(self.workspace, job["request"], self.settings)
        report = inspect_table(file, None, settings, options, table)
        result = {"findings": findings(report, progress.warnings, self.workspace.folder), "notes": progress.notes}
        result |= {"usable_rows": report["usable_rows"], "seconds": (report["estimate"] or {}).get("seconds")}
        result["compares"] = bool(report["route"] and report["route"]["order"])
        self.workspace.update("jobs", job["id"], status="done", result=result)

    def _instruct(self, job: Record, progress: jobs.JobProgress) -> None:
        """Makes the model for an instruction, and has it tried. It replaces the last try's, unless that is wanted."""
        request = job["request"]
        with self.workspace.reading() as database:
            query = "SELECT * FROM models WHERE id = ? AND sheet = ?"
            last = database.first(query, database.setting("model"), request["sheet"])
            told = last["about"] if last else {}
            is_again = told.get("instructed") and not told.get("named") and told["targets"] == request["targets"]
            last = last if last and is_again and not models.is_needed(database, last["id"]) else None
        folder = self.workspace.folder / (last["folder"] if last else f"models/{job['id']}")
        make = partial(make_instructed, self.workspace, request, self.settings, folder)
        left_out, in_memory = make(), {Path(each.stored.spec.lm).name for each in self.loader.loaded.values()}
        if in_memory and models.about(folder)["lm"] not in in_memory:  # A larger LM may fit once the others are gone.
            self.wanted = None
            self.loader.release()
            left_out = make()
        about = models.about(folder, instructed=True, unread=left_out)
        with self.workspace.writing() as database:
            if last:
                database.update("models", id := last["id"], about=about)
            else:
                id = models.add_model(database, self.workspace, folder, about, sheet=request["sheet"])
            if database.setting("sheet") == request["sheet"]:  # The user may have left it, or removed it.
                database.set(model=id, review=database.setting("review") if database.setting("model") == id else None)
                database.run("DELETE FROM jobs WHERE kind = 'prepare'")
                jobs.add(database, "prepare", sheet=request["sheet"], model=id, tries=True)
            database.update("jobs", job["id"], status="done", result={"warnings": progress.warnings})

    def _prepare(self, job: Record, progress: jobs.JobProgress) -> None:
        """Loads the model, and makes or renews the review of the sheet."""
        workspace, request, self.wanted = self.workspace, job["request"], None
        sheet, model = (workspace.get(f"{name}s", request[name]) for name in ("sheet", "model"))
        runtime, digest = self._runtime(model, []), file_digest(workspace.folder / sheet["file"])
        shape, targets = shape_of(runtime.model.spec), [field.name for field in runtime.model.spec.fields]
        writer = Writer(runtime, open_sheet(workspace, sheet, shape), self.worded)
        with workspace.reading() as database:
            review = database.first("SELECT * FROM reviews WHERE sheet = ? AND targets = ?", sheet["id"], targets)
            last = database.first("SELECT * FROM reviews WHERE targets = ? ORDER BY id DESC LIMIT 1", targets)
        is_corrected = review and review["digest"] != digest
        is_read = review and not is_corrected and reviews.reading_of(review["shape"]) == reviews.reading_of(shape)
        before = review["shape"] if review else shape | {"pass_means": []}  # Its texts keep their verdicts.
        read = sorted({*before.get("ever_read", ()), *before["inputs"], *shape["inputs"]})
        rows = [] if is_read else reviews.read_rows(workspace, writer, sheet, read)
        earlier = [] if review else copies.find_earlier(workspace, writer.table, shape, rows)
        source = review or (workspace.get("reviews", earlier[0].review) if earlier else last)
        try:
            writer.set_rules(source["rules"] if source else {})  # A new sheet starts with the rules of the last.
        except GraftError as error:
            progress.warn(f"The earlier rules do not fit here, so set them again. {error.fault}")
        for warning in changed_constants(writer.table, runtime.model.spec.constants):
            progress.warn(warning)
        with workspace.writing() as database:
            new = {"sheet": database.get("sheets", sheet["id"])["id"], "targets": targets, "shape": shape}
            id = review["id"] if review else database.insert("reviews", **new)
            kept = {"pass_means": before["pass_means"], "ever_read": read}
            database.update("reviews", id, shape=shape | kept, rules=writer.rules, digest=digest)
            if rows:
                reviews.put_rows(database, database.get("reviews", id), rows, before["inputs"] if is_corrected else [])
            if earlier:
                copies.carry_over(database, database.get("reviews", id), earlier)
            if request.get("tries"):
                trial.try_rows(database, id, others=False)
            if all(database.setting(name) == request[name] for name in ("sheet", "model")):
                database.set(review=id)
            database.update("jobs", job["id"], status="done", result={"warnings": progress.warnings})
        self.wanted, self.is_warm = Wanted(workspace, writer, (id, model["id"])), False

    def _rules(self, job: Record, _: jobs.JobProgress) -> None:
        request, wanted = job["request"], self.wanted
        if wanted is None or request["review"] != wanted.ids[0]:
            raise SettingError("The sheet or the model was changed before the rules were checked.", "Save them again.")
        id, before = request["review"], wanted.writer.rules
        wanted.writer.set_rules(request["rules"])
        try:
            with self.workspace.writing() as database:
                stale = staleness(request["rules"], database.get("reviews", id)["rules"])
                database.update("reviews", id, rules=request["rules"])
                query = """UPDATE rows SET stale = max(stale, iif(texts IS NULL, ?, ?)), candidates = NULL
                    WHERE review = ? AND (texts NOT NULL OR filled)"""
                database.run(query, RULES_ARE_STALE, stale, id)
                database.update("jobs", job["id"], status="done")
        except HTTPError:
            wanted.writer.set_rules(before)
            raise

    def _write_compared(
        self, model: Record, rival: Record, review: Record, corrections: list[Record], rows: list[Record]
    ) -> dict[int, Record]:
        numbers, wanted = [row["number"] for row in rows], self.wanted
        try:
            runtime = self._runtime(model, corrections, keep=rival["id"])
            shape, sheet = shape_of(runtime.model.spec), self.workspace.get("sheets", review["sheet"])
            is_open = wanted and wanted.ids[0] == review["id"]
            is_open = is_open and reviews.reading_of(shape) == reviews.reading_of(review["shape"])
            table = wanted.writer.table if wanted and is_open else open_sheet(self.workspace, sheet, shape)
            (writer := Writer(runtime, table, self.worded)).set_rules(review["rules"])
            return writer.write(numbers, not any(row["filled"] for row in rows))
        except Exception as error:
            return dict.fromkeys(numbers, broken(jobs.explain(error, self.workspace)))

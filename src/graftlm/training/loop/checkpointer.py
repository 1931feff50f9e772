"""The checkpoint of an unfinished run. It is saved after each stage, at intervals, and before Ctrl-C is obeyed."""

import json
import shutil
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from torch import Tensor

from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.errors import DataError, GraftError, ModelError, SettingError
from graftlm.core.messages import note, warn
from graftlm.model.graft import Graft
from graftlm.storage.folder import MANIFEST, PREPARED, checkpoint_manifests, commit, open_folder, read_manifest
from graftlm.storage.migrations import migrated_stages
from graftlm.storage.models import load_trainable_state, read_tensors, write_tensors
from graftlm.training.loop.trackers import Trackers

CHECKPOINT_SECONDS = 300
MAX_TIME_SHARE = 0.1  # Checkpoints become rarer if saving would take more than this share of the time.
WEIGHTS, STAGES = "weights.safetensors", "stages.json"
PROGRESS, OPTIMIZER, BEST = "midway.json", "optimizer.safetensors", "best.safetensors"


@dataclass(frozen=True)
class ResumeState:
    """What a checkpoint holds of an unfinished training stage, besides the weights."""

    progress: dict[str, Any]  # The trainer's counters and losses.
    optimizer: dict[str, Tensor]
    best: dict[str, Tensor]  # The weights with the lowest validation loss so far.


class DeferredSignals(AbstractContextManager):
    """Holds back Ctrl-C and SIGTERM from `hold` until `release` or the context's end. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.pending = 0  # The number of the signal that has arrived, or 0.
        self._handlers: dict[int, Any] = {}  # The handlers to put back.

    def hold(self) -> None:
        if not self._handlers and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._defer)

    def _defer(self, number: int, _: Any) -> None:
        if self.pending and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.pending = number

    def release(self, obey: bool = True) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        if self.pending and obey:
            _exit(self.pending)

    def __exit__(self, failure: Any, *_: Any) -> None:
        self.release(obey=not failure)


def _exit(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@dataclass
class Checkpointer:
    """Records a run's progress across its stages. The main process writes a checkpoint, and all processes read it."""

    folder: Path | None  # With None, nothing is kept.
    run: dict[str, Any]  # What must be the same to resume: the settings, and hashes of the rows and starting weights.
    distributed: DistributedContext = ALONE
    every: int | None = None  # The steps between checkpoints. With None, the clock decides.
    resumes: bool = False  # Whether the command has --resume.
    began: float = field(default_factory=time.monotonic)  # When the run would have begun, had it never stopped.
    signals: DeferredSignals = field(default_factory=DeferredSignals)
    trackers: Trackers = field(default_factory=Trackers)
    done: list[dict[str, Any]] = field(default_factory=list)  # What each finished stage measured.
    resume_state: ResumeState | None = None  # Where an earlier run left the next stage.
    stopped_at: int = 0  # After a signal: the step whose weights the model has, if it can be used as it is.
    _due: float = 0.0  # When the clock asks for the next checkpoint.

    def begin_run(self) -> None:
        """Checks that what an earlier run left belongs to this one, or removes it if this one does not resume."""
        on_main = self.distributed.on_main_process
        if not (self.resumes and (folder := self.folder)):
            self.remove()
        elif stored := on_main(lambda: [read_manifest(path.parent) for path in checkpoint_manifests(folder.parent)]):
            require_same_run(stored[0].get("run", {}), self.run, folder.parent)
            self.began -= max(saved.get("seconds", 0) for saved in stored)
        else:
            on_main(lambda: _remove_unless_prepared_for(self.run, folder))

    @property
    def seconds(self) -> float:
        """The time that the run has taken, with its work before any interruption."""
        return time.monotonic() - self.began

    @property
    def measured(self) -> list[dict[str, Any]]:
        """What a model's record keeps of the finished stages. It must hold none of the table's rows."""
        return [{key: value for key, value in result.items() if key != "examples"} for result in self.done]

    def nested(self, name: str) -> Self:
        """Returns a checkpointer for another part of the run, such as a second model."""
        return replace(self, folder=self.folder and self.folder / name, trackers=Trackers(), done=[], resume_state=None)

    def restore(self, model: Graft | None = None) -> None:
        """If there is a checkpoint, it loads the weights into `model`, and sets `done` and `resume_state`."""
        exists = self.folder and (self.folder / MANIFEST).is_file()
        parts = open_folder(self.folder, checked="")[1] if self.folder and exists else None
        fault, fix = f"Not every machine sees {self.folder}.", "Put --out on a disk that they share."
        self.distributed.require_equal(parts and parts.name, fault, fix)
        if parts is None:
            return
        if model is not None:
            load_trainable_state(model, parts / WEIGHTS)
        self.done = migrated_stages(json.loads((parts / STAGES).read_bytes()))
        if (parts / PROGRESS).is_file():
            progress = json.loads((parts / PROGRESS).read_bytes())
            self.resume_state = ResumeState(progress, read_tensors(parts / OPTIMIZER), read_tensors(parts / BEST))

    def begin_stage(self) -> ResumeState | None:
        """Starts the clock, and returns the state to resume from, if an earlier run stopped inside this stage."""
        resume_state, self.resume_state = self.resume_state, None
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        if self.folder:
            self.signals.hold()
        return resume_state

    def log(self, values: Mapping[str, float | None], step: int) -> None:
        self.trackers.log(values, step + sum(stage.get("steps", 0) for stage in self.done))

    def after_step(self, step: int, last: bool, snapshot: Callable[[], tuple[dict[str, Tensor], ResumeState]]) -> bool:
        """Saves when the main process finds that it is time, or when any process has got a signal.

        After a signal it returns True, and the caller must `stop`.
        """
        if not self.folder:
            return False
        due = step % self.every == 0 if self.every else time.monotonic() >= self._due
        dues, pending = zip(*self.distributed.all_gather_numbers(lambda: (due, self.signals.pending), 2), strict=True)
        if number := int(max(pending)):
            note("Saving before stopping. Ctrl-C stops at once.")
        if number or (dues[0] and not last):
            start = time.monotonic()
            saved = self.save(*snapshot())
            self._due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / MAX_TIME_SHARE)
            if number and saved:
                how = "again" if self.resumes else "with --resume"
                note(f"Saved step {step}. Give the same command {how} to go on.")
            self.signals.pending = number or self.signals.pending
        return bool(number)

    def stop(self) -> NoReturn:
        _exit(self.signals.pending)

    def save(self, weights: Mapping[str, Tensor], resume_state: ResumeState | None = None) -> bool:
        """Returns False, with a warning, if it could not save."""

        def fill(parts: Path) -> None:
            write_tensors(weights, parts / WEIGHTS)
            (parts / STAGES).write_bytes(json.dumps(self.done).encode())
            if resume_state:
                (parts / PROGRESS).write_bytes(json.dumps(resume_state.progress).encode())
                write_tensors(resume_state.optimizer, parts / OPTIMIZER)
                write_tensors(resume_state.best, parts / BEST)

        try:
            if folder := self.folder:
                manifest = {"run": self.run, "seconds": self.seconds}
                self.distributed.on_main_process(lambda: commit(folder, manifest, fill))
        except GraftError as error:
            warn(f"{error} The run could not resume from here, but only from an earlier checkpoint.")
            return False
        return True

    def remove(self) -> None:
        if folder := self.folder:
            self.distributed.on_main_process(lambda: _remove(folder))


def _remove(folder: Path) -> None:
    for manifest in sorted(folder.rglob(MANIFEST), reverse=True):  # These go first, so that none names missing files.
        with suppress(OSError):
            manifest.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _remove_unless_prepared_for(run: dict[str, Any], folder: Path) -> None:
    """Another run may have failed before it trained. Its prepared examples are no reason to refuse this one."""
    try:
        require_same_run(read_manifest(folder / PREPARED)["run"], run, folder.parent)
    except GraftError:
        _remove(folder)


def require_same_run(stored: dict[str, Any], run: dict[str, Any], out: Path) -> None:
    """A setting that the stored run lacks was added to graftlm after that run, and is not compared."""
    fix = "To resume, give what it had. To start again, use --overwrite instead of --resume."
    for key, value in stored.get("settings", {}).items():
        if (now := run["settings"].get(key)) != value:
            fault = f"The run in {out} had {key.rstrip('_')}={value!r}, and this one has {now!r}."
            raise SettingError(fault, fix, "other_run")
    if stored.get("data") != run["data"]:
        raise DataError(f"The run in {out} was on other rows than these.", fix, "other_run")
    if "start" in stored and "start" in run and stored["start"] != run["start"]:
        raise ModelError(f"The weights that the run in {out} started from have changed since.", fix, "other_run")

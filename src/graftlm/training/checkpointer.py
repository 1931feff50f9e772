"""When a training stage saves a checkpoint: at intervals, and before it obeys Ctrl-C or SIGTERM."""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

from torch import Tensor

from graftlm.core.console import note
from graftlm.storage.checkpoints import Checkpoint, ResumeState
from graftlm.training.trackers import Trackers

CHECKPOINT_SECONDS = 300
MAX_TIME_SHARE = 0.1  # Checkpoints become rarer if saving would take more than this share of the time.


class DeferredSignals:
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self.release(obey=not failure)


def _exit(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@dataclass
class Checkpointer:
    """Records a run's progress across its stages, in checkpoints and in the trackers' logs."""

    checkpoint: Checkpoint
    every: int | None = None  # The steps between checkpoints. With None, the clock decides.
    signals: DeferredSignals = field(default_factory=DeferredSignals)
    trackers: Trackers = field(default_factory=Trackers)
    resumes: bool = False  # Whether the command has --resume already.
    done: list[dict[str, Any]] = field(default_factory=list)  # What each finished stage measured.
    resume_state: ResumeState | None = None  # Where an earlier run left the next stage.
    _due: float = 0.0

    def nested(self, name: str) -> Self:
        """Returns a checkpointer for another model that the run trains."""
        return replace(self, checkpoint=self.checkpoint.nested(name), trackers=Trackers(), done=[], resume_state=None)

    def begin_stage(self) -> ResumeState | None:
        """Starts the clock, and returns the state to resume from, if an earlier run stopped inside this stage."""
        resume_state, self.resume_state = self.resume_state, None
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        if self.checkpoint.folder:
            self.signals.hold()
        return resume_state

    def log(self, values: Mapping[str, float | None], step: int) -> None:
        self.trackers.log(values, step + sum(stage.get("steps", 0) for stage in self.done))

    def after_step(self, step: int, last: bool, snapshot: Callable[[], tuple[dict[str, Tensor], ResumeState]]) -> None:
        """Saves when the main process finds that it is time, or when any process has got a signal."""
        if not self.checkpoint.folder:
            return
        due = step % self.every == 0 if self.every else time.monotonic() >= self._due
        dues, pending = zip(*self.checkpoint.distributed.all_gather(lambda: (due, self.signals.pending)), strict=True)
        if number := max(pending):
            note("Saving before stopping. Ctrl-C stops at once.")
        if number or (dues[0] and not last):
            start = time.monotonic()
            weights, resume_state = snapshot()
            saved = self.checkpoint.save(weights, self.done, resume_state)
            self._due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / MAX_TIME_SHARE)
            if number and saved:
                how = "again" if self.resumes else "with --resume"
                note(f"Saved step {step}. Give the same command {how} to go on.")
        if number:
            _exit(number)

"""When a training stage saves a checkpoint: at intervals, and before it obeys Ctrl-C or SIGTERM."""

import signal
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

from graftlm.core.console import note
from graftlm.core.distributed import team
from graftlm.storage.checkpoints import Checkpoint, ResumeState
from graftlm.training.state import State
from graftlm.training.trackers import Trackers


class Signals:
    """A context, whose end releases them. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.pending = 0  # the signal's number
        self._before: dict[int, Any] = {}

    def hold(self) -> None:
        if not self._before and threading.current_thread() is threading.main_thread():
            heeded = (
                own for own in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(own) not in (signal.SIG_IGN, None)
            )
            self._before = {number: signal.signal(number, self._note) for number in heeded}

    def _note(self, number: int, _: Any) -> None:
        if self.pending and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.pending = number

    def release(self) -> None:
        self._restore()
        if self.pending:
            stop(self.pending)

    def _restore(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self._restore() if failure else self.release()


def stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


CHECKPOINT_SECONDS = 300
MOST_SHARE = 0.1  # of the time, that saving may take


@dataclass
class Checkpointer:
    checkpoint: Checkpoint
    every: int | None  # steps; by default it goes by the clock
    signals: Signals
    trackers: Trackers
    resumes: bool = False  # whether the same command would go on
    done: list[dict[str, Any]] = field(default_factory=list)  # what the finished stages measured
    resume_state: ResumeState | None = None  # of the stage that comes next
    _due: float = 0.0

    def inner(self, name: str) -> "Checkpointer":
        """For another model that the run trains."""
        return replace(self, checkpoint=self.checkpoint.inner(name), trackers=Trackers(), done=[], resume_state=None)

    def begin(self, state: State) -> None:
        if self.resume_state:
            state.go_on_from(self.resume_state)
            note(f"Resuming after step {state.step}.")
        self.resume_state, self._due = None, time.monotonic() + CHECKPOINT_SECONDS
        if self.checkpoint.folder:
            self.signals.hold()

    def log(self, values: Mapping[str, float | None], step: int) -> None:
        self.trackers.log(values, step + sum(stage.get("steps", 0) for stage in self.done))

    def after_step(self, state: State) -> None:
        if not self.checkpoint.folder:
            return
        due = state.step % self.every == 0 if self.every else time.monotonic() >= self._due
        dues, pending = zip(*team().all_gather(lambda: (due, self.signals.pending)), strict=True)
        if number := max(pending):
            note("Saving before stopping. Ctrl-C stops at once.")
        if number or (dues[0] and not state.course.over):
            start = time.monotonic()
            weights, resume_state = state.snapshot()
            saved = self.checkpoint.save(weights, self.done, resume_state)
            self._due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / MOST_SHARE)
            if number and saved:
                how = "again" if self.resumes else "with --resume"
                note(f"Saved step {state.step}. Give the same command {how} to go on.")
        if number:
            stop(number)

"""When a training stage saves a checkpoint, and where its losses go."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graftlm.core.console import note
from graftlm.core.signals import Signals, stop
from graftlm.core.team import team
from graftlm.storage.checkpoints import Checkpoint, Midway
from graftlm.training.state import State
from graftlm.training.trackers import Trackers

CHECKPOINT_SECONDS = 300
MOST_SHARE = 0.1  # of the time, that saving may take


@dataclass
class Keeper:
    checkpoint: Checkpoint
    every: int | None  # steps; by default it goes by the clock
    signals: Signals
    trackers: Trackers
    resumes: bool = False  # whether the same command would go on
    done: list[dict[str, Any]] = field(default_factory=list)  # what the finished stages measured
    midway: Midway | None = None  # of the stage that comes next
    _due: float = 0.0

    def inner(self, name: str) -> "Keeper":
        """For another model that the run trains."""
        return replace(self, checkpoint=self.checkpoint.inner(name), trackers=Trackers(), done=[], midway=None)

    def begin(self, state: State) -> None:
        if self.midway:
            state.go_on_from(self.midway)
            note(f"Resuming after step {state.step}.")
        self.midway, self._due = None, time.monotonic() + CHECKPOINT_SECONDS
        if self.checkpoint.folder:
            self.signals.hold()

    def log(self, values: Mapping[str, float | None], step: int) -> None:
        self.trackers.log(values, step + sum(stage.get("steps", 0) for stage in self.done))

    def after_step(self, state: State) -> None:
        if not self.checkpoint.folder:
            return
        due = state.step % self.every == 0 if self.every else time.monotonic() >= self._due
        dues, pending = zip(*team().gather(lambda: (due, self.signals.pending)), strict=True)
        if number := max(pending):
            note("Saving before stopping. Ctrl-C stops at once.")
        if number or (dues[0] and not state.course.over):
            start = time.monotonic()
            weights, midway = state.snapshot()
            saved = self.checkpoint.save(weights, self.done, midway)
            self._due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / MOST_SHARE)
            if number and saved:
                how = "again" if self.resumes else "with --resume"
                note(f"Saved step {state.step}. Give the same command {how} to go on.")
        if number:
            stop(number)

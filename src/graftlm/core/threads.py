"""Uses fewer threads while other programs keep the cores busy.

Torch's threads wait for each other many times in a step. If one has to share its core, each wait lasts until the
system next runs it, and the step takes many times longer than it would on one thread.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

INTERVAL = 0.5  # The load is measured over at least this many seconds.
TOLERATED = 0.35  # Other programs may take this much of a core before it counts as theirs.


class Load:
    """Measures how many of this process's cores other programs leave free."""

    def __init__(self) -> None:
        self.free, self._last = os.cpu_count() or 1, self._read()

    @staticmethod
    def _read() -> tuple[float, int, float]:
        """Returns the time, the number of our cores, and the seconds that other programs have had of them."""
        ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        cores = [times for index, times in enumerate(psutil.cpu_times(percpu=True)) if ours is None or index in ours]
        busy = sum(times.user + times.system for times in cores)  # Programs of low priority give way by themselves.
        return time.monotonic(), len(cores), busy - time.process_time()

    def free_cores(self) -> int:
        if time.monotonic() - self._last[0] >= INTERVAL:
            (then, _, before), (now, cores, after) = self._last, (latest := self._read())
            self.free, self._last = max(1, int(cores - (after - before) / (now - then) + TOLERATED)), latest
        return self.free


_load = Load()


@contextmanager
def on_free_cores() -> Iterator[None]:
    """Surrounds a step. A number of threads that the user has fixed with OMP_NUM_THREADS stays."""
    wanted = torch.get_num_threads()
    if wanted == 1 or "OMP_NUM_THREADS" in os.environ or (free := _load.free_cores()) >= wanted:
        yield
        return
    torch.set_num_threads(free)
    try:
        yield
    finally:
        torch.set_num_threads(wanted)

"""Fits a run into `--minutes`. Each part gets a share of the time that is left, and does as much as that allows."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from graftlm.core.distributed import ALONE, DistributedContext

T = TypeVar("T")
PREPARING_SHARE, SUMMARY_SHARE, SAVING_SHARE = 0.3, 0.12, 0.03
FEWEST_VALID = 8  # However short the time is, this many validation rows are used.
OTHER_STAGE = 0.25  # A stage that trains nothing gets this much of a training stage's time.


@dataclass(frozen=True)
class Deadline:
    """A time by which some work should end. The main process's clock counts for all."""

    at: float = math.inf
    distributed: DistributedContext = field(default=ALONE, compare=False)

    @classmethod
    def after(cls, minutes: float | None, distributed: DistributedContext) -> Self:
        return cls(time.monotonic() + 60 * (minutes or math.inf), distributed)

    def __bool__(self) -> bool:
        return self.at < math.inf

    def agreed(self, seconds: float) -> float:
        return self.distributed.all_gather_numbers(lambda: [seconds], 1)[0][0] if self else seconds

    def left(self) -> float:
        return self.agreed(max(0.0, self.at - time.monotonic()))

    def share(self, share: float) -> Self:
        """Returns the deadline of a part that may take this share of the time that is left."""
        return type(self)(time.monotonic() + share * self.left(), self.distributed)

    def chunks(self, items: Sequence[T], first: int) -> Iterator[Sequence[T]]:
        """Yields the items in growing chunks, for as long as the time that earlier ones took allows more.

        The `first` ones always come. Without a deadline, all come at once.
        """
        began, done, size = time.monotonic(), 0, first if self else len(items)
        while chunk := items[done : done + size]:
            yield chunk
            done += len(chunk)
            each = self.agreed(time.monotonic() - began) / done
            size = int(min(4 * done, self.left() / max(each, 1e-9)))

    def most(self, items: Sequence[T], trial: Callable[[Sequence[T]], object], first: int) -> Sequence[T]:
        """Returns as many of the items as there is time for, after timing a `trial` on the `first` ones."""
        if not self or len(items) <= first:
            return items
        began = time.monotonic()
        trial(items[:first])
        each = self.agreed(time.monotonic() - began) / first
        return items[: max(first, int(self.left() / max(each, 1e-9)))]


NEVER = Deadline()

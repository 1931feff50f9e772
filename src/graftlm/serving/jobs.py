"""A request's work, and how news of it passes from the scheduler's thread to the request's task."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.inference.generate import begin_search
from graftlm.serving.models import Served


@dataclass(frozen=True)
class Writing:
    """Work whose result is a list of hypotheses."""

    row: Inputs
    settings: Decoding
    stream: bool


Calls = Sequence[Callable[[], Any]]  # work whose result is the list of theirs; each call takes one turn


class Job:
    """Only the newest news is kept, so a slow client holds nothing up and nothing piles up for it."""

    def __init__(self, served: Served, work: Writing | Calls) -> None:
        self.served, self.work, self.came = served, work, time.monotonic()
        self.started = self.ended = self.cancelled = False
        self.settled: Sequence[Sequence[int]] = ()  # what each of the first candidates is certain to start with
        self.steps = 0
        self._result: list[Any] | Exception = []
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()

    @property
    def rows(self) -> int:
        """Of the batch."""
        return self.served.model.width(self.work.settings) if isinstance(self.work, Writing) else 1

    def alone(self) -> Iterator[None]:
        """Does the work outside any lane, a step for each item."""
        if not isinstance(work := self.work, Writing):
            results = []
            for call in work:
                yield
                results.append(call())
            return self.end(results)
        search = begin_search(self.served.model, [work.row], [0], work.settings)
        while search.live:
            yield
            search.step()
            self.stepped(lambda: [search.settled(0)] if search.live else [])
        return self.end(search.results[0])

    def start(self) -> None:
        self.started = True
        self._tell()

    def stepped(self, settled: Callable[[], Sequence[Sequence[int]]]) -> None:
        self.steps += 1
        if isinstance(self.work, Writing) and self.work.stream:
            self.settled = settled()
            self._tell()

    def end(self, result: list[Any] | Exception) -> None:
        self._result, self.ended = result, True
        self._tell()

    def _tell(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._news.set)

    async def news(self) -> None:
        await self._news.wait()
        self._news.clear()

    async def begun(self) -> None:
        """Raises what kept it from starting, while an answer can still have that status."""
        while not (self.started or self.ended):
            await self.news()
        if not self.started:
            await self.result()
        self._news.set()

    async def result(self) -> list[Any]:
        while not self.ended:
            await self.news()
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

"""Runs the engine on a thread of its own, and passes its news to the routes' tasks."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from graftlm.config.serving import Serving
from graftlm.core.messages import quiet
from graftlm.engine.engine import Engine, Request
from graftlm.server.metrics import Metrics
from graftlm.web.errors import HTTPError

T = TypeVar("T")


def _stopping() -> HTTPError:
    return HTTPError(503, "The server is shutting down.", "Try again later.", "shutting_down", {"Retry-After": "5"})


def client_left() -> HTTPError:
    return HTTPError(499, "The client closed the connection.", code="client_left")


@dataclass(eq=False)
class AsyncRequest(Request):
    """A request that a task can wait for. It has only the newest news, so nothing piles up for a slow client."""

    model_name: str = ""
    cancelled: bool = False
    arrived: float = field(default_factory=time.monotonic)
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    def notify(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._news.set)

    async def news(self) -> None:
        await self._news.wait()
        self._news.clear()

    async def started(self) -> None:
        """Waits for the first step. It raises what kept the request from starting, in time to be the HTTP status."""
        await self._news.wait()
        if not self.steps:
            self.results()


class AsyncEngine:
    """Only its thread runs the models. Other work on them, such as scoring, takes turns with the engine's steps."""

    def __init__(self, settings: Serving, metrics: Metrics) -> None:
        self.engine = Engine(settings.max_batch, serving=True, fills_room="max_batch" in settings.model_fields_set)
        self.metrics = metrics
        self._new: deque[AsyncRequest] = deque()
        self._calls: deque[tuple[Callable[[], Any], Future]] = deque()
        self._unfinished: list[AsyncRequest] = []  # Those that the engine has been given.
        self._changed, self._stopped = threading.Condition(), False
        self.failure: BaseException | None = None  # What ended the thread, if it was not told to stop.
        self.thread = threading.Thread(target=self._run, name="graftlm-engine", daemon=True)
        metrics.waiting.set_function(lambda: len(self._new) + len(self._calls) + len(self.engine.waiting))
        metrics.running.set_function(lambda: len(self.engine.running))

    @property
    def alive(self) -> bool:
        return self.thread.is_alive() and not self._stopped

    def stop(self) -> None:
        """Ends every request with an error, after the step that is under way."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def add_request(self, request: AsyncRequest) -> None:
        self._submit(self._new, request)

    async def call(self, work: Callable[[], T]) -> T:
        """Runs `work` on the engine's thread, between two steps."""
        self._submit(self._calls, (work, future := Future[T]()))
        return await asyncio.wrap_future(future)

    def _submit(self, queue: deque, item: Any) -> None:
        with self._changed:
            if not self.alive:
                raise _stopping()
            queue.append(item)
            self._changed.notify()

    def _run(self) -> None:
        try:
            with quiet():
                while self._wait_for_work():
                    self._turn()
        except BaseException as error:
            self.failure = error
        self.stop()
        for request in (*self._unfinished, *self._new):
            request.outcome = request.outcome or _stopping()
            request.notify()
        for future in (future for _, future in self._calls if future.set_running_or_notify_cancel()):
            future.set_exception(_stopping())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._new or self._calls or self._unfinished or self._stopped)
            return not self._stopped

    def _turn(self) -> None:
        while self._new:
            self._unfinished.append(self._new[0])
            self.engine.add_request(self._new.popleft())
        for request in [request for request in self._unfinished if request.cancelled]:
            self.metrics.cancelled.inc()
            self.engine.abort_request(request, client_left())
            self._report(request)
        if stepped := self.engine.step():
            self.metrics.batch.observe(len(stepped))
        for request in cast(list[AsyncRequest], stepped):
            if request.steps == 1:
                self.metrics.first_token.observe(time.monotonic() - request.arrived)
            self._report(request)
        if self._calls:
            work, future = self._calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

    def _report(self, request: AsyncRequest) -> None:
        if request.outcome is not None:
            self._unfinished.remove(request)
            self.metrics.steps.labels(request.model_name).inc(request.steps)
        if request.outcome is not None or request.stream or request.steps == 1:
            request.notify()

"""Continuous batching. One thread runs every model: jobs join between steps, and leave as they end."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from graftlm.core.console import quiet
from graftlm.core.errors import GraftError
from graftlm.inference.generate import openings
from graftlm.inference.lane import Lane
from graftlm.inference.texts import Texts
from graftlm.model.graft import Graft
from graftlm.serving.jobs import Job, Writing
from graftlm.serving.metrics import Metrics
from graftlm.serving.responses import APIError


def _stopping() -> APIError:
    return APIError(503, "shutting_down", "The server is shutting down. Try again later.", {"Retry-After": "5"})


@dataclass
class _Shared:
    """The jobs that step together on one LM."""

    lane: Lane
    model: Graft  # any of those on the LM
    jobs: dict[Texts, Job] = field(default_factory=dict)


class Scheduler:
    def __init__(self, max_rows: int, metrics: Metrics) -> None:
        self.max_rows, self.metrics = max_rows, metrics
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._lanes: dict[Hashable, _Shared] = {}
        self._alone: dict[Job, Iterator[None]] = {}
        self._changed, self._stopped = threading.Condition(), False
        self.failure: BaseException | None = None  # that ended its thread
        self._thread = threading.Thread(target=self._run, name="graftlm-scheduler", daemon=True)
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: len(self._running))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends every job with an error, after the step that is under way."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def join(self) -> None:
        self._thread.join()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._stopped

    def submit(self, job: Job) -> Job:
        with self._changed:
            if not self.alive:
                raise _stopping()
            self._waiting.append(job)
            self._changed.notify()
        return job

    def _run(self) -> None:
        try:
            with quiet():
                while self._wait():
                    self._turn()
        except BaseException as error:
            self.failure = error
        finally:
            with self._changed:
                self._stopped = True
                for job in (*self._waiting, *self._running):
                    if not job.ended:
                        job.end(_stopping())

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._running or self._stopped)
            return not self._stopped

    def _turn(self) -> None:
        for job in self._newcomers():
            with self._own_fault(job):
                self._admit(job)
        self._sweep()
        for shared in self._lanes.values():
            if shared.jobs:
                self._step(shared)
        for job, steps in self._alone.items():
            with self._own_fault(job), job.served.model.running():
                next(steps, None)
        for job in self._running:
            if job.steps == 1:
                self.metrics.first_token.observe(time.monotonic() - job.came)
        self._sweep()

    def _newcomers(self) -> list[Job]:
        """In the order that they came. A job that is larger than the batch runs alone."""
        new, rows = [], sum(job.rows for job in self._running)
        with self._changed:
            for job in [job for job in self._waiting if job.cancelled]:
                self._waiting.remove(job)
                new.append(job)
            while self._waiting and (not rows or rows + self._waiting[0].rows <= self.max_rows):
                new.append(self._waiting.popleft())
                rows += new[-1].rows
            self._running += new
        return new

    def _admit(self, job: Job) -> None:
        model, work = job.served.model, job.work
        if job.cancelled or self._stopped:
            return
        with model.running():
            if isinstance(work, Writing) and not model.engine.why_alone(work.settings):
                texts = model.engine.texts(work.settings, model.template, model.steps(work.settings))
                shared = self._lane_for(model, texts.rows)
                shared.jobs[texts] = job
                shared.lane.admit(texts, openings(model, [work.row], work.settings))
            else:
                self._alone[job] = job.alone()
                next(self._alone[job], None)
        job.start()

    def _lane_for(self, model: Graft, rows: int) -> _Shared:
        key = model.engine, None if model.engine.any_width else rows
        if key not in self._lanes:
            places = max(2, self.max_rows // rows)  # a guided text takes two
            self._lanes = {other: own for other, own in self._lanes.items() if own.jobs}  # frees the idle ones
            self._lanes[key] = _Shared(Lane(model.engine.stepper(places, rows, serving=True)), model)
        return self._lanes[key]

    def _step(self, shared: _Shared) -> None:
        self.metrics.batch.observe(len(shared.jobs))
        with self._own_fault(*shared.jobs.values()), shared.model.running():
            for texts, logprobs in shared.lane.step().items():
                with self._own_fault(job := shared.jobs[texts]):
                    texts.step(*logprobs)
                    finished = texts.finished()
                    job.stepped(partial(texts.settled, 0))
                    if finished:
                        job.end(texts.results(0))

    @contextmanager
    def _own_fault(self, *jobs: Job) -> Iterator[None]:
        """An error ends these jobs, and no others."""
        try:
            yield
        except Exception as error:
            if isinstance(error, GraftError):  # its frames hold tensors, until a collection that may be far off
                traceback.clear_frames(error.__traceback__)
            for job in jobs:
                job.end(error)

    def _sweep(self) -> None:
        """Frees the places of the jobs that have ended, or whose clients have left."""
        for job in self._running:
            if job.cancelled and not job.ended:
                self.metrics.cancelled.inc()
                job.end(APIError(499, "client_left", "The client closed the connection."))
        if not any(job.ended for job in self._running):
            return
        for key, shared in list(self._lanes.items()):
            whole = False
            with self._own_fault(*(job for job in shared.jobs.values() if not job.ended)), shared.model.running():
                for texts in [texts for texts, job in shared.jobs.items() if job.ended]:
                    shared.lane.drop(texts)
                    del shared.jobs[texts]
                whole = True
            if not (whole and (shared.jobs or shared.model.engine.slow_to_start)):
                del self._lanes[key]
        for job in (job for job in self._running if job.ended):
            self.metrics.steps.labels(job.served.name).inc(job.steps)
            self._alone.pop(job, None)
        self._running = [job for job in self._running if not job.ended]

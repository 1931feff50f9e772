"""What the routes do with a request once they have read it: check it, queue it, and follow it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request

from graftlm.config.decoding import Decoding
from graftlm.config.serving import Serving
from graftlm.core.result import Result
from graftlm.decoding.stopping import TextStreamer
from graftlm.inference.check import Check
from graftlm.inference.generate import with_candidates
from graftlm.inference.score import likeliest, score_texts
from graftlm.serving.async_engine import Scheduler
from graftlm.serving.checks import Row, check_row, check_texts
from graftlm.serving.jobs import Calls, Job, Writing
from graftlm.serving.metrics import Metrics
from graftlm.serving.models import Models, Served

T = TypeVar("T")
READERS = 4  # threads that decode bodies and files; each may hold a large picture


@dataclass
class ServerState:
    models: Models
    settings: Serving
    metrics: Metrics = field(default_factory=Metrics)

    def __post_init__(self) -> None:
        self.scheduler = Scheduler(self.settings.max_batch, self.metrics)
        self.readers = ThreadPoolExecutor(READERS, "graftlm-reader")
        self.encoder = ThreadPoolExecutor(1, "graftlm-encoder")  # so that a large picture holds up no running text

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.readers, work, *arguments)


@dataclass(frozen=True)
class Piece:
    index: int  # of the candidate
    text: str
    whole: Result | None = None  # with a candidate's last piece


class RequestContext:
    """One request's jobs, which are cancelled when its client leaves or its answer ends. Read the body first."""

    def __init__(self, state: ServerState, request: Request, served: Served) -> None:
        self.state, self.served, self.model = state, served, served.model
        self._jobs: list[Job] = []
        self._left = False
        request.state.watcher = asyncio.create_task(self._watch(request))  # the loop holds a task only weakly

    async def _watch(self, request: Request) -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._left = True
            for job in self._jobs:
                job.cancelled = True

    def _submit(self, work: Writing | Calls) -> Job:
        self._jobs.append(job := Job(self.served, work))
        job.cancelled = self._left
        return self.state.scheduler.submit(job)

    async def row(self, cells: Any) -> Row:
        row = await self.state.aside(check_row, self.served, cells, self.state.settings)
        if any(spec.name in row.inputs for spec, _ in self.model.columns.slow):
            await asyncio.get_running_loop().run_in_executor(self.state.encoder, self._encode, row)
        return row

    def _encode(self, row: Row) -> None:
        if not self._left and self.state.scheduler.alive:
            with self.model.running():
                row.inputs.vectors = self.model.columns([row.inputs])

    def begin(self, row: Row, settings: Decoding, stream: bool) -> Job:
        self.state.metrics.input_tokens.labels(self.served.name).inc(row.tokens)
        return self._submit(Writing(row.inputs, settings, stream and not settings.check))  # which needs whole texts

    async def pieces(self, job: Job) -> AsyncIterator[Piece]:
        """Each candidate's pieces join to its text. If the job does not stream, that is one piece."""
        assert isinstance(job.work, Writing)
        settings = job.work.settings
        cutters = [TextStreamer(self.model.template, settings) for _ in range(settings.n)]
        while not job.ended:
            await job.news()
            for index, (cutter, tokens) in enumerate(zip(cutters, job.settled, strict=False)):
                if not job.ended and (text := cutter.next(tokens, finished=False)):
                    yield Piece(index, text)
        result = await self._written(job, settings)
        if settings.check:
            result = await self._checked(job.work, result)
        for index, (cutter, whole) in enumerate(zip(cutters, result.candidates, strict=False)):
            yield Piece(index, whole.text[cutter.sent :], replace(whole, alternatives=[]))

    async def _written(self, job: Job, settings: Decoding) -> Result:
        hypotheses = await job.result()
        self.state.metrics.output_tokens.labels(self.served.name).inc(sum(len(own.tokens) for own in hypotheses))
        return with_candidates(self.model, hypotheses, settings)

    async def _checked(self, work: Writing, result: Result) -> Result:
        check = await self.state.aside(Check, self.model, work.settings)
        found = await self.state.aside(check.candidates, result, work.row)
        if any(own.unsupported for own in found):
            wider = await self._written(self._submit(replace(work, settings=check.wider)), check.wider)
            found += await self.state.aside(check.candidates, wider, work.row, found)
        return check.best(found)

    async def score(self, row: Row, texts: list[Any]) -> list[Result]:
        await self.state.aside(check_texts, self.served, texts, self.state.settings)
        job = self._submit([partial(score_texts, self.model, [row.inputs], [[text]]) for text in texts])
        return [own for [own] in await job.result()]

    async def likeliest(self, row: Row, text: Result, count: int) -> list[list[tuple[str, float]]]:
        return (await self._submit([partial(likeliest, self.model, row.inputs, text._ids, count)]).result())[0]

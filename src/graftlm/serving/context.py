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
from graftlm.core.cells import Inputs
from graftlm.core.result import Result
from graftlm.decoding.stopping import TextStreamer
from graftlm.inference.generate import Check, to_result
from graftlm.inference.score import score_texts, top_logprobs
from graftlm.serving.async_engine import AsyncEngine, AsyncRequest, client_left
from graftlm.serving.checks import Row, check_row, check_texts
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
        self.engine = AsyncEngine(self.settings.max_batch, self.metrics)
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
    """The work of one HTTP request, which is cancelled when its client leaves. Make it after reading the body."""

    def __init__(self, state: ServerState, request: Request, served: Served) -> None:
        self.state, self.served, self.model = state, served, served.model
        self._requests: list[AsyncRequest] = []
        self._left = False
        request.state.watcher = asyncio.create_task(self._watch(request))  # the loop holds a task only weakly

    async def _watch(self, request: Request) -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._left = True
            for submitted in self._requests:
                submitted.cancelled = True

    def _submit(self, row: Inputs, settings: Decoding, stream: bool = False) -> AsyncRequest:
        request = AsyncRequest(self.served.runtime, row, settings, stream=stream, model_name=self.served.name)
        request.cancelled = self._left
        self._requests.append(request)
        self.state.engine.add_request(request)
        return request

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._left:
            raise client_left()
        return await self.state.engine.call(partial(function, self.served.runtime, *arguments))

    async def row(self, cells: Any) -> Row:
        row = await self.state.aside(check_row, self.served, cells, self.state.settings)
        if any(spec.name in row.inputs for spec, _ in self.model.columns.slow):
            await asyncio.get_running_loop().run_in_executor(self.state.encoder, self._encode, row)
        return row

    def _encode(self, row: Row) -> None:
        if not self._left and self.state.engine.alive:
            with self.model.running():
                row.inputs.vectors = self.model.columns([row.inputs])

    def generate(self, row: Row, settings: Decoding, stream: bool) -> AsyncRequest:
        self.state.metrics.input_tokens.labels(self.served.name).inc(row.tokens)
        return self._submit(row.inputs, settings, stream and not settings.check)  # A check needs whole texts.

    async def pieces(self, request: AsyncRequest) -> AsyncIterator[Piece]:
        """Yields pieces that join to each candidate's text. If the request does not stream, there is one each."""
        streamers = [TextStreamer(self.model.template, request.settings) for _ in range(request.settings.n)]
        while request.outcome is None:
            await request.news()
            for index, (streamer, tokens) in enumerate(zip(streamers, request.settled, strict=False)):
                if request.outcome is None and (text := streamer.next(tokens)):
                    yield Piece(index, text)
        result = await self._result(request)
        if request.settings.check:
            result = await self._checked(request, result)
        for index, (streamer, whole) in enumerate(zip(streamers, result.candidates, strict=False)):
            yield Piece(index, streamer.rest(whole.text), replace(whole, alternatives=[]))

    async def _result(self, request: AsyncRequest) -> Result:
        while request.outcome is None:
            await request.news()
        texts = request.results()
        self.state.metrics.output_tokens.labels(self.served.name).inc(sum(len(text.tokens) for text in texts))
        return to_result(self.model, texts, request.settings)

    async def _checked(self, request: AsyncRequest, result: Result) -> Result:
        check = await self.state.aside(Check, self.model, request.settings)
        found = await self.state.aside(check.candidates, result, request.row)
        if check.wants_more(found):
            wider = await self._result(self._submit(request.row, check.wider))
            found += await self.state.aside(check.candidates, wider, request.row, found)
        return check.best(found)

    async def score(self, row: Row, texts: list[Any]) -> list[Result]:
        """Scores one text at a time, so that running requests take their steps in between."""
        await self.state.aside(check_texts, self.served, texts, self.state.settings)
        return [(await self._call(score_texts, [row.inputs], [[text]]))[0] for text in texts]

    async def top_logprobs(self, row: Row, text: Result, count: int) -> list[list[tuple[str, float]]]:
        return await self._call(top_logprobs, row.inputs, text._ids, count)

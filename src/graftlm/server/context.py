"""What the routes do with a request once they have read it: check it, queue it, and follow it."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from graftlm.config.judging import with_check
from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Result
from graftlm.engine.check import Selection, widened
from graftlm.engine.results import Streamer, to_result
from graftlm.engine.score import score_texts
from graftlm.model.preprocessor import TokenizedRow
from graftlm.server.async_engine import AsyncEngine, AsyncRequest, client_left
from graftlm.server.metrics import Metrics
from graftlm.server.models import Models, ServedModel
from graftlm.server.validation import check_decoding, check_row, check_scored_texts, check_vector_count
from graftlm.web.guard import busy

T = TypeVar("T")
PARSING_THREADS = 4  # Each may hold a large picture in memory.


class ServerState:
    """What all requests share."""

    def __init__(self, models: Models, settings: Serving) -> None:
        self.models, self.settings, self.metrics = models, settings, Metrics()
        self.posts = 0  # The POST requests whose bodies have come, and which are waiting or running.
        self.contexts = weakref.WeakSet[RequestContext]()  # Those of the requests that are not over.
        self.engine = AsyncEngine(settings, self.metrics)
        self.parsers = ThreadPoolExecutor(PARSING_THREADS, "graftlm-parser")
        self.encoder = ThreadPoolExecutor(1, "graftlm-encoder")  # A large picture then delays no running text.
        self.compilers = ThreadPoolExecutor(2, "graftlm-rules")  # A slow pattern then delays only other new rules.

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs parsing or checking off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self.parsers, function, *arguments)

    def check_queue(self, scope: Scope) -> None:
        if scope["method"] == "POST" and self.posts >= self.settings.max_queue:
            raise busy(f"already has {self.posts} requests")

    async def queue(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """A middleware behind the guard, which gives a POST request its place once its body is whole."""
        if scope["method"] != "POST":
            return await app(scope, receive, send)
        self.check_queue(scope)
        self.posts += 1
        try:
            await app(scope, receive, send)
        finally:
            self.posts -= 1
            if watcher := scope.get("state", {}).get("watcher"):
                watcher.cancel()


@dataclass(frozen=True)
class Delta:
    """The text that one candidate has gained. A candidate's last delta also has its whole result."""

    index: int
    pieces: dict[str, str]  # What each target has gained.
    result: Result | None = None


class RequestContext:
    """The work of one HTTP request, which is cancelled when its client leaves. Make it after reading the body."""

    def __init__(self, state: ServerState, request: Request, served: ServedModel) -> None:
        self.state, self.served, self.model = state, served, served.model
        self.judging = served.runtime.judging
        self.warnings: list[str] = []
        self.prompt_tokens = 0  # The tokens and vectors of all its rows.
        self._requests: list[AsyncRequest] = []
        self._left = False
        state.contexts.add(self)
        request.state.watcher = asyncio.create_task(self._watch(request))  # The loop holds a task only weakly.

    async def _watch(self, request: Request) -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._left = True
            self.state.contexts.discard(self)
            for submitted in self._requests:
                submitted.cancelled = True

    def _submit(self, row: Inputs, settings: Decoding, stream: bool = False) -> AsyncRequest:
        request = AsyncRequest(self.served.runtime, row, settings, stream=stream, model_name=self.served.name)
        request.cancelled = self._left
        self._requests.append(request)
        self.state.engine.add_request(request)
        return request

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function(runtime, *arguments)` on the engine's thread, between two steps."""
        if self._left:
            raise client_left()
        return await self.state.engine.call(partial(function, self.served.runtime, *arguments))

    async def decoding(self, overrides: dict[str, Any]) -> Decoding:
        """Returns the request's settings, once their rules are checked and compiled."""
        overrides = with_check(overrides)
        self.judging = self.judging.overridden({"threshold": overrides.pop("threshold", None)})
        decoding = check_decoding(self.served, overrides, self.state.settings)
        if self.model.spec.is_constrained(decoding):
            is_slow = decoding.rules != self.model.spec.decoding.rules and (decoding.pattern or decoding.schema)
            threads = self.state.compilers if is_slow else self.state.parsers
            await asyncio.get_running_loop().run_in_executor(threads, lambda: self._left or self.model.quoted(decoding))
        if self._left:
            raise client_left()
        return decoding

    async def parse_row(self, cells: Any, decoding: Decoding | None = None, keep_filled: bool = False) -> TokenizedRow:
        """Checks and tokenizes a row, and encodes its pictures and sounds."""
        row, vectors, warnings = await self.state.in_thread(
            check_row, self.served, cells, self.state.settings, decoding, keep_filled
        )
        self.warnings += warnings
        encoded = 0
        is_slow = any(spec.name in row for spec, _ in (*self.model.columns.slow, *self.model.columns.perceived))
        if is_slow and self.model.device.type != "mps":  # Two threads on MPS can abort the process.
            encoded = await asyncio.get_running_loop().run_in_executor(self.state.encoder, self._encode, row)
        elif is_slow or vectors is None:  # Only running the encoders shows how many vectors they give.
            encoded = await self.call(lambda _: self._encode(row))
        self.prompt_tokens += len(row.ids) + check_vector_count(vectors or encoded, self.state.settings)
        return row

    def _encode(self, row: TokenizedRow) -> int:
        """Gives the row its vectors, and returns their number."""
        if not self._left and self.state.engine.alive:
            with self.model.running():
                source = self.model.encode_rows([row])
            row.vectors, row.percepts = source.vectors, list(source.percepts[0]) if source.percepts else None
        return row.vectors.mask.shape[1] if row.vectors else 0

    def warnings_json(self) -> dict[str, Any]:
        return {"warnings": list(dict.fromkeys(self.warnings))} if self.warnings else {}

    def generate(self, rows: list[TokenizedRow], settings: Decoding, stream: bool) -> list[AsyncRequest]:
        self.state.metrics.input_tokens.labels(self.served.name).inc(self.prompt_tokens)
        return [self._submit(row, settings, stream and not settings.judges) for row in rows]

    async def deltas(self, request: AsyncRequest) -> AsyncIterator[Delta]:
        """Yields deltas that join to each candidate's text. If the request does not stream, there is one each."""
        streamers = [Streamer(self.model, request.row, request.settings) for _ in range(request.settings.n)]

        while request.outcome is None:
            await request.news()
            for index, (streamer, tokens) in enumerate(zip(streamers, request.settled, strict=False)):
                if request.outcome is None and (pieces := streamer.next(tokens)):
                    yield Delta(index, dict(pieces))
        result = await self.result(request)
        for index, (streamer, candidate) in enumerate(zip(streamers, result.candidates, strict=False)):
            yield Delta(index, dict(streamer.rest(candidate)), replace(candidate, alternatives=[]))

    async def result(self, request: AsyncRequest) -> Result:
        """Waits for a request's candidates. With `check`, faulty ones lead to a second and wider search."""
        result = await self._unchecked_result(request)
        if not request.settings.judges:
            return result
        assessor = replace(self.served.runtime, judging=self.judging).assessor(request.settings)
        selection = Selection(assessor, request.row, request.settings)
        while (best := await self.state.in_thread(selection.after, result)) is None:
            result = await self._unchecked_result(self._submit(request.row, widened(request.settings)))
        return best

    async def _unchecked_result(self, request: AsyncRequest) -> Result:
        while request.outcome is None:
            await request.news()
        texts = request.results()
        self.state.metrics.output_tokens.labels(self.served.name).inc(sum(len(text.tokens) for text in texts))
        if request.attempts:  # Checking the rules takes a while.
            return await self.state.in_thread(to_result, self.model, texts, request.settings, 0, request.row)
        return to_result(self.model, texts, request.settings)

    async def score(self, row: Inputs, texts: list[Any]) -> list[Result]:
        """Scores one text at a time, so that running requests take their steps in between."""
        await self.state.in_thread(check_scored_texts, self.served, texts, self.state.settings)
        return [(await self.call(score_texts, [row], [[text]]))[0] for text in texts]

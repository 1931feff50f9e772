"""OpenAI's completions and chat routes."""

import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request, Response

from graftlm.core.result import Result
from graftlm.serving.async_engine import AsyncRequest
from graftlm.serving.bodies import read_json
from graftlm.serving.checks import Row, check_count, check_decoding
from graftlm.serving.context import Piece, RequestContext, ServerState
from graftlm.serving.messages import Cells
from graftlm.serving.openai_shapes import Asked, Chat, Completion, Likeliest, read_asked
from graftlm.serving.responses import answer, events


@dataclass
class Reply:
    context: RequestContext
    asked: Asked
    count: int  # of candidates for each row
    jobs: list[tuple[Row, AsyncRequest]]
    warnings: list[str]
    written: int = 0
    begun: set[int] = field(default_factory=set)

    def head(self) -> dict[str, Any]:
        prefix, whole, chunk = self.asked.names
        own = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": chunk if self.asked.stream else whole}
        warnings = {"warnings": self.warnings} if self.warnings else {}
        return own | {"created": int(time.time()), "model": self.context.served.name} | warnings

    def usage(self) -> dict[str, int]:
        read = sum(row.tokens for row, _ in self.jobs)
        return {"prompt_tokens": read, "completion_tokens": self.written, "total_tokens": read + self.written}

    async def choices(self) -> AsyncIterator[dict[str, Any]]:
        for place, (row, job) in enumerate(self.jobs):
            async for piece in self.context.pieces(job):
                yield await self._choice(place * self.count + piece.index, row, piece)

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head = self.head()
        async for choice in self.choices():
            yield head | {"choices": [choice]}
        if self.asked.stream_options.get("include_usage"):
            yield head | {"choices": [], "usage": self.usage()}

    async def _choice(self, index: int, row: Row, piece: Piece) -> dict[str, Any]:
        choice = {"index": index, **self.asked.spell_text(piece.text, index not in self.begun)}
        self.begun.add(index)
        if (whole := piece.whole) is None:
            return choice | {"logprobs": None, "finish_reason": None}
        self.written += len(whole.tokens)
        choice |= {} if whole.unsupported is None else {"unsupported": whole.unsupported}
        return choice | {"logprobs": await self._logprobs(row, whole), "finish_reason": whole.finish_reason}

    async def _logprobs(self, row: Row, text: Result) -> dict[str, Any] | None:
        if (count := self.asked.rivals()) is None:
            return None
        tokens = list(zip(text.tokens, text.token_logprobs, strict=True))
        spelled = self.context.model.template.text
        while text.finish_reason == "stop" and tokens and spelled(text._ids[: len(tokens) - 1]).startswith(text.text):
            tokens.pop()  # the end token, or part of a stop string
        if tokens:  # the text has lost its first space, and the tokens should join to it
            tokens[0] = tokens[0][0].lstrip(), tokens[0][1]
        rivals: Likeliest = await self.context.top_logprobs(row, text, count) if count else [[] for _ in tokens]
        rivals[:1] = [[(token.lstrip(), logprob) for token, logprob in own] for own in rivals[:1]]
        return self.asked.spell_logprobs(tokens, rivals)


def openai_routes(state: ServerState) -> APIRouter:
    router = APIRouter()

    async def reply_to(request: Request, kind: type[Asked]) -> Response:
        asked, given = read_asked(kind, await state.aside(read_json, await request.body(), state.settings))
        context = RequestContext(state, request, state.models.named(asked.model))
        decoding = check_decoding(context.served, given, state.settings)
        check_count(asked.row_count() * decoding.n if asked.row_count() > 1 else 1, state.settings)
        gathered = await state.aside(asked.rows, lambda: Cells(context.served, asked.inputs, state.settings))
        rows = [await context.row(own.cells) for own in gathered]
        warnings = [text for own, row in zip(gathered, rows, strict=True) for text in own.warnings + row.warnings]
        jobs = [(row, context.generate(row, decoding, asked.stream)) for row in rows]
        reply = Reply(context, asked, decoding.n, jobs, list(dict.fromkeys(warnings)))
        if asked.stream:
            await reply.jobs[0][1].started()
            return events(reply.chunks())
        return answer(reply.head() | {"choices": [own async for own in reply.choices()], "usage": reply.usage()})

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        """OpenAI's completions. The prompt is the model's one input, lines of `name: value`, or a JSON object."""
        return await reply_to(request, Completion)

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        """OpenAI's chat. The last message is read as a prompt is, and its pictures and sounds fill their columns."""
        return await reply_to(request, Chat)

    return router

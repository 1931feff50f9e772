"""graftlm's own routes."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from graftlm.config.base import Settings
from graftlm.config.decoding import Decoding
from graftlm.core.errors import GraftError, choices
from graftlm.core.result import as_json
from graftlm.serving.bodies import is_form, read_form, read_json
from graftlm.serving.checks import Row, check_decoding
from graftlm.serving.context import Piece, RequestContext, ServerState
from graftlm.serving.responses import answer, events


class Answering(Settings):
    stream: bool = False
    """Send the text in pieces, as server-sent events."""
    logprobs: bool = False
    """Add each token and its log-probability."""


GENERATE_KEYS = ("model", "inputs", *Answering.model_fields, *Decoding.model_fields)
SCORE_KEYS = ("model", "inputs", "text", "texts")


def own_routes(state: ServerState) -> APIRouter:
    router = APIRouter()

    async def read(request: Request, keys: tuple[str, ...]) -> tuple[RequestContext, Any, dict[str, Any]]:
        if is_form(request):
            body = await read_form(request, keys, state.settings)
        else:
            body = await state.aside(read_json, await request.body(), state.settings)
        served = state.models.named(body.pop("model", None))
        for key in (key[:200] for key in body if key not in keys):
            advice = 'Inputs go inside "inputs".' if key in served.schemas else choices(key, keys)
            raise GraftError(f"Unknown key {key!r}. {advice}")
        given = {key: value for key, value in body.items() if value is not None}
        return RequestContext(state, request, served), given.pop("inputs", None), given

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> Response:
        """Whether the server can write. It needs no key."""
        return answer({"status": "ok"}) if state.engine.alive else answer({"status": "stopping"}, 503)

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Counts and timings, for Prometheus."""
        return Response(generate_latest(state.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    @router.get("/v1/models")
    async def models() -> Response:
        """Each model, with its inputs and its stored decoding settings."""
        return answer({"object": "list", "data": [served.described() for served in state.models.values()]})

    @router.get("/v1/models/{name}")
    async def model(name: str) -> Response:
        """One of them."""
        return answer(state.models.named(name).described())

    @router.post("/v1/generate")
    async def generate(request: Request) -> Response:
        """Writes a text for one row."""
        context, cells, given = await read(request, GENERATE_KEYS)
        wanted = Answering.parse({key: given.pop(key) for key in Answering.model_fields if key in given})
        decoding = check_decoding(context.served, given, state.settings)
        job = context.generate(row := await context.row(cells), decoding, wanted.stream)
        if wanted.stream:
            await job.started()
            return events(_events(context.pieces(job), row, wanted.logprobs))
        first, *others = [piece.whole async for piece in context.pieces(job) if piece.whole]
        return answer(as_json(replace(first, alternatives=others), wanted.logprobs) | _warnings(row))

    @router.post("/v1/score")
    async def score(request: Request) -> Response:
        """How likely a text is as the whole target of a row."""
        context, cells, given = await read(request, SCORE_KEYS)
        if len(given) != 1 or given.get("texts") == []:
            raise GraftError('Give either "text", or a list of "texts".')
        texts = given["texts"] if isinstance(given.get("texts"), list) else list(given.values())
        row = await context.row(cells)
        scores = [as_json(own, logprobs=True) for own in await context.score(row, texts)]
        return answer((scores[0] if "text" in given else {"scores": scores}) | _warnings(row))

    return router


async def _events(pieces: AsyncIterator[Piece], row: Row, logprobs: bool) -> AsyncIterator[dict[str, Any]]:
    async for piece in pieces:
        last = as_json(piece.whole, logprobs) | _warnings(row) if piece.whole else {}
        yield last | {"index": piece.index, "text": piece.text}


def _warnings(row: Row) -> dict[str, Any]:
    return {"warnings": row.warnings} if row.warnings else {}

"""JSON, events and errors as the server sends them. Every error has OpenAI's shape."""

import json
import math
import traceback
from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

from graftlm.core.errors import GraftError
from graftlm.core.messages import warn
from graftlm.web.errors import HTTPError

IMPOSSIBLE = -9999.0  # JSON has no infinity, so OpenAI sends this as the log-probability of an impossible token.
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def as_http_error(error: Exception, invalid: int = 422) -> HTTPError:
    """A mistake in the request gets the status `invalid`. Any other error is logged, and gets 500."""
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, GraftError):  # Clients know it by this one code, whichever the library gave it.
        return HTTPError(invalid, error.fault, error.fix, "invalid_request")
    warn(f"A request failed.\n{''.join(traceback.format_exception(error))}")
    return HTTPError(500, "The server failed on this request.", "Its log says why.", "internal_error")


def error_body(error: HTTPError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error)[:2000], "type": kind, "param": None, "code": error.code}}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return IMPOSSIBLE if isinstance(value, float) and not math.isfinite(value) else value


def _to_json(value: Any) -> str:
    return json.dumps(_finite(value), separators=(",", ":"))  # It is ASCII, so it holds no Unicode line break.


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_to_json(value), status, headers, "application/json")


def event_stream(values: AsyncIterator[Any]) -> Response:
    """Sends the values as server-sent events. The last event is [DONE], or an error."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for value in values:
                yield f"data: {_to_json(value)}\n\n"
            yield "data: [DONE]\n\n"
        except Exception as error:
            yield f"data: {_to_json(error_body(as_http_error(error)))}\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # Otherwise nginx holds the events back.
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")

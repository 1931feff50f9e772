"""The middleware that checks the API key, limits the queue and the size of bodies, and counts the answers."""

import asyncio
import base64
import hmac
import time
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftlm.server.context import ServerState
from graftlm.server.openai import OPENAI_REQUESTS
from graftlm.server.responses import APIError, as_api_error

BODY_SECONDS, SILENT_SECONDS = 60, 10  # How long a whole body may take, and a pause within it.
SWAGGER_FILES = "/docs-files"
BROWSED = ("/docs", "/openapi.json")  # A browser sends no bearer token, so these take the key as a password.


class GuardMiddleware:
    def __init__(self, app: ASGIApp, state: ServerState, routes: Collection[str], public: Collection[str]) -> None:
        self.public = public  # These routes need no key, since they show nothing of any model.
        self.app, self.settings, self.metrics, self.routes = app, state.settings, state.metrics, routes
        self.state, self.arriving = state, 0  # The bytes of the bodies that are not whole yet.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path, start, status = scope["path"], time.monotonic(), None

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(path, Headers(scope=scope).get("authorization", ""))
            await (self._queued if scope["method"] == "POST" else self.app)(scope, receive, send_and_note_status)
        except ClientDisconnect:
            status = 499
        except Exception as error:
            api_error = as_api_error(error, 400 if path in OPENAI_REQUESTS else 422)
            if status is None:
                await api_error.response()(scope, receive, send_and_note_status)
        finally:
            if watcher := scope.get("state", {}).get("watcher"):
                watcher.cancel()
            route = path if path in self.routes else "other"
            self.metrics.requests.labels(route, status or 499).inc()
            self.metrics.seconds.labels(route).observe(time.monotonic() - start)

    def _check_key(self, path: str, header: str) -> None:
        if not self.settings.api_key or path in self.public or path.startswith(f"{SWAGGER_FILES}/"):
            return
        scheme, _, token = header.partition(" ")
        key = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic" and path in BROWSED:
            with suppress(ValueError):
                key = base64.b64decode(token).partition(b":")[2]
        if not hmac.compare_digest(key, self.settings.api_key.encode()):
            challenge = 'Basic realm="The API key is the password"' if path in BROWSED else "Bearer"
            advice = "Send this server's API key, as the header Authorization: Bearer KEY."
            raise APIError(401, "invalid_api_key", advice, {"WWW-Authenticate": challenge})

    async def _queued(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs a POST request. It joins the queue once its body is whole, so a client that stalls holds no place."""
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        self._check_queue()
        messages: list[Message] = [{"type": "http.request", "body": await self._body(receive)}]

        async def replay() -> Message:
            return messages.pop() if messages else await receive()

        self._check_queue()
        self.state.posts += 1
        try:
            await self.app(scope, replay, send)
        finally:
            self.state.posts -= 1

    async def _body(self, receive: Receive) -> bytes:
        """The bodies on their way may together take as much memory as those of a full queue."""
        pieces, size, deadline = [], 0, time.monotonic() + BODY_SECONDS
        try:
            while True:
                async with asyncio.timeout(min(SILENT_SECONDS, deadline - time.monotonic())):
                    message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                pieces.append(piece := message.get("body", b""))
                size, self.arriving = size + len(piece), self.arriving + len(piece)
                self._check_size(size)
                if not message.get("more_body"):
                    return b"".join(pieces)
                if self.arriving > self.settings.max_queue * self.settings.max_body_mb * 2**20:
                    raise _busy("is already reading too many bodies")
        except TimeoutError:
            advice = f"Send it within {BODY_SECONDS} seconds, with no pause of {SILENT_SECONDS}."
            raise APIError(408, "too_slow", f"The body came too slowly. {advice}", {"Connection": "close"}) from None
        finally:
            self.arriving -= size

    def _check_size(self, size: int) -> None:
        if size > self.settings.max_body_mb * 2**20:
            message = f"The request is larger than {self.settings.max_body_mb:g} MB. Send less, or scale it down."
            raise APIError(413, "request_too_large", message)

    def _check_queue(self) -> None:
        if self.state.posts >= self.settings.max_queue:
            raise _busy(f"already has {self.state.posts} requests")


def _busy(reason: str) -> APIError:
    return APIError(429, "queue_full", f"The server {reason}. Try again in a moment.", {"Retry-After": "1"})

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

from graftlm.serving.context import ServerState
from graftlm.serving.openai import OPENAI_REQUESTS
from graftlm.serving.responses import APIError, as_api_error

BODY_SECONDS = 60
BROWSED = ("/docs", "/openapi.json")  # A browser sends no bearer token, so these take the key as a password.


class GuardMiddleware:
    def __init__(self, app: ASGIApp, state: ServerState, routes: Collection[str], public: Collection[str]) -> None:
        self.public = public  # These routes need no key, since they show nothing of any model.
        self.app, self.settings, self.metrics, self.routes = app, state.settings, state.metrics, routes
        self.active = 0  # The POST requests that are being read, waiting or running.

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
        if not self.settings.api_key or path in self.public:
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
        """Runs a POST request. It joins the queue before its body is read, so bodies cannot fill the memory."""
        most, deadline = self.settings.max_body_mb * 2**20, asyncio.get_running_loop().time() + BODY_SECONDS
        size, reading = 0, True

        def check_size(count: int) -> None:
            if count > most:
                message = f"The request is larger than {self.settings.max_body_mb:g} MB. Send less, or scale it down."
                raise APIError(413, "request_too_large", message)

        async def receive_limited() -> Message:
            nonlocal size, reading
            try:
                async with asyncio.timeout_at(deadline if reading else None):
                    message = await receive()
            except TimeoutError:
                raise APIError(408, "too_slow", f"The body did not arrive within {BODY_SECONDS} seconds.") from None
            size, reading = size + len(message.get("body", b"")), message.get("more_body", False)
            check_size(size)
            return message

        headers = Headers(scope=scope)
        check_size(int(headers.get("content-length", 0)))
        if self.active >= self.settings.max_queue:
            message = f"The server already has {self.active} requests. Try again in a moment."
            raise APIError(429, "queue_full", message, {"Retry-After": "1"})
        self.active += 1
        try:
            await self.app(scope, receive_limited, send)
        finally:
            self.active -= 1

"""The guard through which every request to the server, the app or the rating page passes."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftlm.web.errors import HTTPError
from graftlm.web.key import Key
from graftlm.web.origin import check_origin

BODY_SECONDS, SILENT_SECONDS = 60, 10  # How long a whole body may take, and a pause within it.
POLICY = "frame-ancestors 'none'; base-uri 'none'"
# Every answer gets those of these headers that it lacks.
HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def busy(reason: str) -> HTTPError:
    return HTTPError(429, f"The server {reason}.", "Try again in a moment.", "queue_full", {"Retry-After": "1"})


@dataclass(kw_only=True)
class Guard:
    """Checks a request's key, origin and size, gives its answer the security headers, and answers any error.

    A route gets a request only once its body is whole, so a client that stalls holds nothing but its connection.
    """

    answer: Callable[[Request, Exception], Response]  # It words an error for the site's own reader.
    no_route_fix: str
    key: Key | None
    hosts: Collection[str] | None  # As for `check_origin`. None is for a site with a secret, which no page can know.
    max_body_mb: float
    max_bodies: int = 128  # The bodies on their way may together be as large as this many of the largest.
    streams_uploads: bool = False  # If so, the route of a PUT request reads the body, and limits it.
    admit: Callable[[Scope], None] = lambda _: None  # It may refuse a request before its body is read.
    headers: Mapping[str, str] = field(default_factory=dict)  # These take the place of those in HEADERS.
    _arriving: int = 0  # The bytes of the bodies that are not whole yet.

    def protect(self, app: FastAPI) -> None:
        """Puts the guard in front of the routes, and of the middleware that `app` has so far."""
        app.exception_handler(HTTPException)(self._no_route)
        app.add_middleware(lambda app: partial(self._run, app))

    async def _no_route(self, request: Request, error: HTTPException) -> Response:
        fault = f"{error.detail}: {request.method} {request.scope['path'][:200]}."
        return self.answer(request, HTTPError(error.status_code, fault, self.no_route_fix, "no_route", error.headers))

    async def _run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request, headers, has_begun = Request(scope), {**HEADERS, **self.headers}, False
        body: list[Message] = []

        async def replay() -> Message:
            return body.pop() if body else await receive()

        async def send_with_headers(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun, own = True, MutableHeaders(scope=message)
                for name, value in headers.items():
                    own.setdefault(name, value)
            await send(message)

        try:
            if self.hosts is not None:
                check_origin(request, self.hosts)
            if self.key:
                headers |= self.key.check(request)
            if not (self.streams_uploads and request.method == "PUT"):
                self._check_size(int(request.headers.get("content-length", 0)))
                self.admit(scope)
                body.append({"type": "http.request", "body": await self._read_body(receive)})
            await app(scope, replay, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            answer = self.answer(request, error)  # That also logs an error which comes too late to be sent.
            if not has_begun:
                await answer(scope, receive, send_with_headers)

    async def _read_body(self, receive: Receive) -> bytes:
        pieces, size, deadline = [], 0, time.monotonic() + BODY_SECONDS
        try:
            while True:
                async with asyncio.timeout(min(SILENT_SECONDS, deadline - time.monotonic())):
                    message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                pieces.append(piece := message.get("body", b""))
                size, self._arriving = size + len(piece), self._arriving + len(piece)
                self._check_size(size)
                if not message.get("more_body"):
                    return b"".join(pieces)
                if self._arriving > self.max_bodies * self.max_body_mb * 2**20:
                    raise busy("is already reading too many bodies")
        except TimeoutError:
            fix = f"Send it within {BODY_SECONDS} seconds, with no pause of {SILENT_SECONDS}."
            raise HTTPError(408, "The body came too slowly.", fix, "too_slow", {"Connection": "close"}) from None
        finally:
            self._arriving -= size

    def _check_size(self, size: int) -> None:
        if size > self.max_body_mb * 2**20:
            fault = f"The request is larger than {self.max_body_mb:g} MB."
            raise HTTPError(413, fault, "Send less, or scale it down.", "request_too_large")

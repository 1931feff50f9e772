"""The middleware on both sides of the guard: one counts all answers, and one gives a request its place in the queue."""

import time
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftlm.server.context import ServerState
from graftlm.server.metrics import Metrics
from graftlm.web.guard import busy


def counting(app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> ASGIApp:
    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.monotonic(), 499  # That stays if the client leaves without an answer.

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, send_and_note_status)
        finally:
            route = scope["path"] if scope["path"] in routes else "other"
            metrics.requests.labels(route, status).inc()
            metrics.seconds.labels(route).observe(time.monotonic() - start)

    return run


def check_queue(state: ServerState, scope: Scope) -> None:
    if scope["method"] == "POST" and state.posts >= state.settings.max_queue:
        raise busy(f"already has {state.posts} requests")


def queueing(app: ASGIApp, state: ServerState) -> ASGIApp:
    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await app(scope, receive, send)
        check_queue(state, scope)
        state.posts += 1
        try:
            await app(scope, receive, send)
        finally:
            state.posts -= 1
            if watcher := scope.get("state", {}).get("watcher"):
                watcher.cancel()

    return run

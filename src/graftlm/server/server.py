"""Puts the routes together, and runs them until the server is told to stop."""

import asyncio
import contextvars
import copy
import os
import signal
import socket
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response, Security
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from graftlm.config.serving import Serving
from graftlm.config.settings import Running
from graftlm.core.errors import GraftError
from graftlm.core.messages import note, warn
from graftlm.server.context import ServerState
from graftlm.server.middleware import SWAGGER_FILES, GuardMiddleware
from graftlm.server.models import Folder, Models, load_models, name_folders
from graftlm.server.openai import OPENAI_REQUESTS, openai_routes
from graftlm.server.openapi import add_request_bodies, error_docs
from graftlm.server.page import page_files
from graftlm.server.responses import APIError, json_response
from graftlm.server.routes import graftlm_routes
from graftlm.server.watcher import Watcher, models_in, watched_roots
from graftlm.web.listening import is_loopback, listen
from graftlm.web.origin import OriginMiddleware
from graftlm.web.protocol import DeadlineProtocol

PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; media-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
LAST_SECONDS = 5  # After the grace period, this long is left to send errors to the requests that were cut off.


def make_app(state: ServerState) -> FastAPI:
    app = FastAPIOffline(title="graftlm", version=version("graftlm"), redoc_url=None, static_url=SWAGGER_FILES)
    guarded = APIRouter()
    if state.settings.api_key:  # The middleware checks the key. This only makes FastAPI describe it.
        bearer = HTTPBearer(scheme_name="key", auto_error=False)
        guarded = APIRouter(dependencies=[Security(bearer)], responses=error_docs(401))
    guarded.include_router(graftlm_routes(state))
    guarded.include_router(openai_routes(state))
    app.include_router(guarded)
    for path, (content, kind) in (pages := page_files()).items():
        page: Any = Response(content, headers=PAGE_HEADERS, media_type=kind)  # A response is an ASGI app.
        app.add_route(path, page, ["GET"], include_in_schema=False)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """Whether the server can write, and whether its queue has room. It needs no key."""
        if not state.engine.alive:
            return json_response({"status": "stopping"}, 503)
        return json_response({"status": "ok" if state.posts < state.settings.max_queue else "busy"})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. The routes are listed at /docs."
        return APIError(error.status_code, "no_route", message, error.headers).response()

    spec = app.openapi()
    described = weakref.WeakKeyDictionary[Models, dict[str, Any]]()

    def describe() -> dict[str, Any]:
        if (models := state.models) not in described:
            add_request_bodies(described.setdefault(models, copy.deepcopy(spec)), state, OPENAI_REQUESTS)
        return described[models]

    describe()
    app.openapi = describe  # type: ignore[method-assign]
    if not state.settings.api_key:  # Another site's page cannot know a key.
        app.add_middleware(OriginMiddleware, hosts=[state.settings.host, *state.settings.allow_host])
    app.add_middleware(GuardMiddleware, state=state, routes={*spec["paths"], *pages}, public={"/health", *pages})
    return app


class Server(uvicorn.Server):
    def __init__(self, state: ServerState, watcher: Watcher | None = None) -> None:
        last = round(state.settings.grace_seconds) + LAST_SECONDS
        # Without a log_config, uvicorn leaves the caller's logging alone.
        options: dict = {"log_config": None, "access_log": False, "lifespan": "off", "timeout_graceful_shutdown": last}
        super().__init__(uvicorn.Config(make_app(state), http=DeadlineProtocol, ws="none", **options))
        self.state, self.watcher = state, watcher

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self.state.engine.thread.start()
        watching = self.watcher and asyncio.create_task(self.watcher.run(self.state))
        try:
            await super().serve(sockets)
        finally:
            if watching:
                watching.cancel()
            self.state.engine.stop()
            self.state.engine.thread.join()
            for threads in (self.state.parsers, self.state.encoder, self.state.compilers):
                threads.shutdown(cancel_futures=True)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.state.engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self.state.settings.grace_seconds, self.state.engine.stop)
        await super().shutdown(sockets)


def open_server(folders: Sequence[Folder], settings: Serving, running: Running) -> tuple[Server, socket.socket, str]:
    """Loads the models, and returns the server, the socket to run it on, and its address."""
    key = os.environ.get("GRAFTLM_API_KEY") if settings.api_key is None else settings.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise GraftError("The API key is empty, or has spaces or characters beyond ASCII. Choose another, or none.")
    if not folders:
        raise GraftError("Name at least one model folder to serve.")
    watcher = Watcher(watched_roots(folders), running) if settings.watch else None
    named = name_folders(models_in(watcher.roots) if watcher else folders)
    listening, address = listen(settings.host, settings.port)
    try:
        if not (key or is_loopback(listening)):
            warn(f"Anyone who can reach {address} may use these models. Set GRAFTLM_API_KEY to require a key.")
        state = ServerState(load_models(named, running), settings.replace(api_key=key))
        return Server(state, watcher), listening, address
    except BaseException:
        listening.close()
        raise


def run_server(folders: Sequence[Folder], settings: Serving, running: Running) -> None:
    server, listening, address = open_server(folders, settings, running)
    # uvicorn gets a thread of its own, since the caller's may already run an event loop, as in a notebook.
    with listening, _stopping_on_signals(server), ThreadPoolExecutor(1, "graftlm-server") as thread:
        note(f"Serving {', '.join(server.state.models) or 'no model yet'} at {address}. Stop with Ctrl-C.")
        run = thread.submit(contextvars.copy_context().run, server.run, [listening])  # It carries `quiet`.
        while not wait([run], timeout=0.2).done:  # On Windows, no signal interrupts a wait without a timeout.
            pass
        run.result()
    if failure := server.state.engine.failure:  # The process then fails, so that a supervisor restarts it.
        raise failure
    note("The server has stopped.")


@contextmanager
def _stopping_on_signals(server: Server) -> Iterator[None]:
    """Makes Ctrl-C and SIGTERM shut the server down. Only the main thread may set signal handlers."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, server.handle_exit) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

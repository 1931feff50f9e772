"""Puts the routes together, and runs them until the server is told to stop."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.resources import files

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from graftlm.config.running import Running
from graftlm.config.serving import Serving
from graftlm.core.console import note, warn
from graftlm.core.errors import GraftError
from graftlm.core.listening import is_loopback, listen
from graftlm.serving.context import ServerState
from graftlm.serving.middleware import GuardMiddleware
from graftlm.serving.models import Folder, load_models, name_folders
from graftlm.serving.openai import openai_routes
from graftlm.serving.openapi import describe
from graftlm.serving.responses import APIError
from graftlm.serving.routes import own_routes

PAGE = {"/": ("index.html", "html"), "/page.js": ("page.js", "javascript"), "/page.css": ("page.css", "css")}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; media-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
LAST_SECONDS = 5  # after the grace, for the answers of the requests that it cut off


def make_app(state: ServerState) -> FastAPI:
    app = FastAPI(title="graftlm", version=version("graftlm"), redoc_url=None)
    app.include_router(own_routes(state))
    app.include_router(openai_routes(state))
    for path, (name, sort) in PAGE.items():
        app.add_route(path, _file(name, sort), ["GET"], include_in_schema=False)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. The routes are listed at /docs."
        return APIError(error.status_code, "no_route", message, error.headers).response()

    describe(spec := app.openapi(), state)
    app.openapi = lambda: spec  # type: ignore[method-assign]
    app.add_middleware(GuardMiddleware, state=state, routes={*spec["paths"], *PAGE})
    return app


def _file(name: str, sort: str) -> Callable:
    content = files(__package__).joinpath("page", name).read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=f"text/{sort}")

    return send


class Server(uvicorn.Server):
    def __init__(self, state: ServerState) -> None:
        last = round(state.settings.grace_seconds) + LAST_SECONDS
        # Without a log_config, uvicorn leaves the caller's logging alone.
        options: dict = {"log_config": None, "access_log": False, "lifespan": "off", "timeout_graceful_shutdown": last}
        super().__init__(uvicorn.Config(make_app(state), **options))
        self.state = state

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self.state.engine.thread.start()
        try:
            await super().serve(sockets)
        finally:
            self.state.engine.stop()
            self.state.engine.thread.join()
            for threads in (self.state.readers, self.state.encoder):
                threads.shutdown(cancel_futures=True)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.state.engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self.state.settings.grace_seconds, self.state.engine.stop)
        await super().shutdown(sockets)


def open_server(folders: Sequence[Folder], settings: Serving, running: Running) -> tuple[Server, socket.socket, str]:
    """A server to run on the socket, and its address."""
    key = os.environ.get("GRAFTLM_API_KEY") if settings.api_key is None else settings.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise GraftError("The API key is empty, or has spaces or characters beyond ASCII. Choose another, or none.")
    named = name_folders(folders)
    listening, address = listen(settings.host, settings.port)
    try:
        if not (key or is_loopback(listening)):
            warn(f"Anyone who can reach {address} may use these models. Set GRAFTLM_API_KEY to require a key.")
        return Server(ServerState(load_models(named, running), settings.replace(api_key=key))), listening, address
    except BaseException:
        listening.close()
        raise


def run_server(folders: Sequence[Folder], settings: Serving, running: Running) -> None:
    server, listening, address = open_server(folders, settings, running)
    with listening, _ending_quietly(server):
        note(f"Serving {', '.join(server.state.models)} at {address}. Stop with Ctrl-C.")
        if _in_a_loop():  # as in a notebook
            (thread := threading.Thread(target=server.run, args=([listening],))).start()
            while thread.is_alive():
                thread.join(0.2)
        else:
            server.run([listening])
    if failure := server.state.engine.failure:  # so that whatever watches the process starts it again
        raise failure
    note("The server has stopped.")


def _in_a_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is not None
    return False


@contextmanager
def _ending_quietly(server: Server) -> Iterator[None]:
    """Once it has shut down, uvicorn raises the signal again, which would end the process as a failure."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, server.handle_exit) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Puts the routes together, and runs them until the server is told to stop."""

import asyncio
import copy
import socket
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from graftlm.config.serving import Serving
from graftlm.config.settings import Running
from graftlm.core.errors import SettingError
from graftlm.core.messages import note, warn
from graftlm.server.context import ServerState
from graftlm.server.models import Folder, load_models, name_folders
from graftlm.server.openai import OPENAI_REQUESTS, openai_routes
from graftlm.server.openapi import add_request_bodies, error_docs
from graftlm.server.responses import as_http_error, error_body, json_response
from graftlm.server.routes import graftlm_routes
from graftlm.server.watcher import Watcher, models_in
from graftlm.web.guard import POLICY, Guard
from graftlm.web.key import Key, chosen_key
from graftlm.web.pages import page_files, serve_files
from graftlm.web.startup import WebServer, is_loopback, listen

PAGE_HEADERS = {"Content-Security-Policy": f"default-src 'self'; img-src data:; media-src data:; {POLICY}"}
SWAGGER_FILES = "/docs-files"


def make_app(state: ServerState) -> FastAPI:
    app = FastAPIOffline(title="graftlm", version=version("graftlm"), redoc_url=None, static_url=SWAGGER_FILES)
    # The guard checks the key. This only makes FastAPI describe it.
    bearer = [Security(HTTPBearer(scheme_name="key", auto_error=False))] if state.settings.api_key else []
    for routes in (graftlm_routes(state), openai_routes(state)):
        app.include_router(routes, dependencies=bearer, responses=error_docs(401) if bearer else {})
    serve_files(app, pages := page_files("server/static"), PAGE_HEADERS)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """Whether the server can write, and whether its queue has room. It needs no key."""
        if not state.engine.alive:
            return json_response({"status": "stopping"}, 503)
        return json_response({"status": "ok" if state.posts < state.settings.max_queue else "busy"})

    spec = app.openapi()

    def describe() -> dict[str, Any]:
        if (models := state.models).described is None:
            models.described = copy.deepcopy(spec)
            add_request_bodies(models.described, state, OPENAI_REQUESTS)
        return models.described

    describe()
    app.openapi = describe  # type: ignore[method-assign]
    app.add_middleware(lambda app: partial(state.queue, app))
    _guard(state, {"/health", *pages}).protect(app)
    app.add_middleware(lambda app: partial(state.metrics.count, {*spec["paths"], *pages}, app))
    return app


def _guard(state: ServerState, public: set[str]) -> Guard:
    """The `public` routes need no key, since they show nothing of any model."""
    settings = state.settings

    def is_public(path: str) -> bool:
        return path in public or path.startswith(f"{SWAGGER_FILES}/")

    def answer(request: Request, error: Exception) -> Response:
        refusal = as_http_error(error, 400 if request.scope["path"] in OPENAI_REQUESTS else 422)
        return json_response(error_body(refusal), refusal.status, refusal.headers)

    return Guard(
        answer=answer,
        no_route_fix="The routes are listed at /docs.",
        key=Key(settings.api_key, is_public, browsed=("/docs", "/openapi.json")) if settings.api_key else None,
        hosts=None if settings.api_key else [settings.host, *settings.allow_host],
        max_body_mb=settings.max_body_mb,
        max_bodies=settings.max_queue,
        admit=state.check_queue,
    )


class ModelServer(WebServer):
    def __init__(self, state: ServerState, watcher: Watcher | None) -> None:
        super().__init__(make_app(state), state.settings.grace_seconds)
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


def open_server(
    folders: Sequence[Folder], settings: Serving, running: Running
) -> tuple[ModelServer, socket.socket, str]:
    """Loads the models, and returns the server, the socket to run it on, and its address."""
    key = chosen_key(settings.api_key)
    if not folders:
        raise SettingError("There is no model to serve.", "Name at least one model folder.")
    watcher = Watcher(folders, running) if settings.watch else None
    named = name_folders(models_in(watcher.roots) if watcher else folders)
    listening, address = listen(settings.host, settings.port)
    try:
        if not (key or is_loopback(listening)):
            warn(f"Anyone who can reach {address} may use these models. Set GRAFTLM_API_KEY to require a key.")
        state = ServerState(load_models(named, running), settings.replace(api_key=key))
        return ModelServer(state, watcher), listening, address
    except BaseException:
        listening.close()
        raise


def run_server(folders: Sequence[Folder], settings: Serving, running: Running) -> None:
    server, listening, address = open_server(folders, settings, running)
    names = ", ".join(server.state.models) or "no model yet"
    server.run_until_stopped(listening, f"Serving {names} at {address}. Stop with Ctrl-C.")
    if failure := server.state.engine.failure:  # The process then fails, so that a supervisor restarts it.
        raise failure
    note("The server has stopped.")

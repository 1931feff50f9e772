"""Puts the app together, and runs it until Ctrl-C."""

import os
import secrets
import signal
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from graftlm.app import jobs, models, routes
from graftlm.app.guard import Guard, error_response
from graftlm.app.processes import Processes
from graftlm.app.sheets import copy_sheet
from graftlm.app.uploads import remove_unfinished
from graftlm.app.workspace import AppError, Record, Workspace
from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.core.messages import note
from graftlm.server.page import SHARED_FILES, read_files
from graftlm.web.listening import is_loopback, listen
from graftlm.web.origin import OriginMiddleware
from graftlm.web.protocol import DeadlineProtocol

GRACE_SECONDS = 5
# Each request delays the first screen, so files that are always needed together go as one.
JOINED = {
    "/": ["/index.html"],
    "/style.css": ["/look.css", "/app.css"],
    "/vendor.js": ["/vendor/preact.js", "/vendor/hooks.js", "/vendor/htm.js"],
}
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def _page_files() -> dict[str, tuple[bytes, str]]:
    """They are held in memory, which serves the first screen sooner than reading each one in a thread."""
    static = Path(__file__).parent / "static"
    own = {
        f"/{path.relative_to(static).as_posix()}": (path.read_bytes(), MEDIA_TYPES[path.suffix])
        for path in static.rglob("*")
        if path.suffix in MEDIA_TYPES
    }
    own |= read_files(SHARED_FILES)
    return own | {
        path: (b"\n".join(own[part][0] for part in parts), own[parts[0]][1]) for path, parts in JOINED.items()
    }


def make_app(workspace: Workspace, processes: Processes, key: str | None = None, hosts: Sequence[str] = ()) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for path, (content, kind) in _page_files().items():

        async def page_file(_: Request, content: bytes = content, kind: str = kind) -> Response:
            return Response(content, media_type=kind)

        app.add_route(path, page_file)

    @app.get("/api/state")
    def state(tab: routes.Tab = "") -> Any:
        return routes.state_of(workspace, processes, tab)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return error_response(GraftError(f"“{first['loc'][-1]}” cannot be used: {first['msg']}. Correct it."))

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return error_response(AppError(error.status_code, f"{error.detail}. Reload the app's page, which is at /."))

    for router in (
        routes.data_routes(workspace),
        routes.model_routes(workspace, processes),
        routes.review_routes(workspace),
    ):
        app.include_router(router, prefix="/api")
    app.add_middleware(Guard, key=key)
    app.add_middleware(OriginMiddleware, hosts=hosts)
    return app


def begin(workspace: Workspace, data: Path | None, model: str | None, reading: Record) -> None:
    """Opens what the command names, and otherwise what was open last time."""
    remove_unfinished(workspace)
    ids = {"model": models.open_model(workspace, model)} if model else {}
    ids |= {"sheet": copy_sheet(workspace, data, reading)} if data else {}
    with workspace.writing() as database:
        review = database.setting("review")
        # The same command again must not undo the choice of a model that has learned from the review since.
        if "model" in ids and ids["model"] in (
            each["id"] for each in models.family_of(database, database.setting("model"))
        ):
            del ids["model"]
        is_same = all(database.setting(name) == id for name, id in ids.items())
        jobs.start_over(database, **ids)
        database.set(review=review if is_same else None)  # Its rows can be read while the model loads.


def run_app(
    data: Path | None,
    model: str | None,
    folder: Path,
    address: tuple[str, int],
    key: str | None,
    hosts: Sequence[str],
    settings: Record,
    opens_browser: bool = False,
) -> None:
    """`settings` are for training, except those that say how `data` is read."""
    key = os.environ.get("GRAFTLM_API_KEY") if key is None else key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise GraftError("The key is empty, or has spaces or characters beyond ASCII. Choose another, or none.")
    reading: Record = {
        name: settings.pop(name) for name in ("sheet", "encoding", "separator", "header", "media") if name in settings
    }
    Reading.parse(reading)
    workspace, (listening, url) = Workspace(folder), listen(*address)
    with listening, workspace.opened():
        begin(workspace, data, model, reading)
        if not is_loopback(listening):
            note("Other devices can open the app at this machine's address, with the same port and the key.")
            url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        if not (key or is_loopback(listening)):
            key = secrets.token_urlsafe(18)
            url += f"/#key={key}"
            note("The key is a new one, at the end of the address. To keep one, set GRAFTLM_API_KEY.")
        processes = Processes(workspace, settings)
        options: Record = {
            "log_config": None,
            "lifespan": "off",
            "ws": "none",
            "http": DeadlineProtocol,
            "timeout_graceful_shutdown": GRACE_SECONDS,
        }
        server = uvicorn.Server(uvicorn.Config(make_app(workspace, processes, key, [address[0], *hosts]), **options))
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it stops.
        try:
            processes.start_worker()
            note(f"The app is at {url} and saves its work in {folder}. Stop with Ctrl-C.")
            if opens_browser:
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            with suppress(KeyboardInterrupt):
                server.run([listening])
        finally:
            if processes.trainer and processes.trainer.is_alive:
                note("Stopping the training, and saving its best weights.")
            processes.close()
            signal.signal(signal.SIGTERM, before)

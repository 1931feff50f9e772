"""Puts the app together, and runs it until Ctrl-C."""

import secrets
import sqlite3
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from graftlm.app import jobs, models
from graftlm.app.processes import Processes
from graftlm.app.routes.models import model_routes
from graftlm.app.routes.parameters import Tab
from graftlm.app.routes.review import review_routes
from graftlm.app.routes.sheets import sheet_routes
from graftlm.app.routes.state import state_of
from graftlm.app.sheets import copy_sheet
from graftlm.app.uploads import remove_unfinished
from graftlm.app.workspace import Record, Workspace
from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError, SettingError
from graftlm.core.messages import note
from graftlm.web.errors import HTTPError
from graftlm.web.guard import POLICY, Guard
from graftlm.web.key import Key, chosen_key
from graftlm.web.pages import page_files, serve_files
from graftlm.web.startup import WebServer, is_loopback, listen

READING = ("sheet", "encoding", "separator", "header", "media")


def make_app(workspace: Workspace, processes: Processes, key: str | None = None, hosts: Sequence[str] = ()) -> FastAPI:
    app, files = FastAPI(openapi_url=None), page_files("app/static")
    serve_files(app, files | {"/style.css": files["/look.css"] + files["/app.css"]})

    @app.get("/api/state")
    def state(tab: Tab = "") -> Response:
        return JSONResponse(state_of(workspace, processes, tab))

    @app.exception_handler(RequestValidationError)
    def answer(_: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            first = error.errors()[0]
            error = SettingError(f"“{first['loc'][-1]}” cannot be used: {first['msg']}.", "Correct it.")
        elif isinstance(error, sqlite3.DatabaseError):
            fix = "Check its disk, and start the app again."
            error = HTTPError(500, f"The workspace cannot be read ({error}).", fix)
        said = {"message": jobs.explain(error, workspace)}
        if not isinstance(error, GraftError):
            return JSONResponse({"error": said}, 500)
        said |= {"code": error.code, **getattr(error, "details", {})}
        return JSONResponse({"error": said}, getattr(error, "status", 422), getattr(error, "headers", None))

    app.include_router(sheet_routes(workspace, processes.settings), prefix="/api")
    app.include_router(model_routes(workspace, processes), prefix="/api")
    app.include_router(review_routes(workspace), prefix="/api")
    Guard(
        answer=answer,
        no_route_fix="Reload the app's page, which is at /.",
        key=Key(key, lambda path: not path.startswith("/api/"), gives_cookie=True) if key else None,
        hosts=hosts,
        max_body_mb=1,
        streams_uploads=True,
        headers={"Content-Security-Policy": f"default-src 'self'; img-src 'self' data:; {POLICY}"},
    ).protect(app)
    return app


def begin(workspace: Workspace, data: Path | None, model: str | None, reading: Record) -> None:
    """Opens what the command names, and otherwise what was open last time."""
    remove_unfinished(workspace)
    ids = {"model": models.open_model(workspace, model)} if model else {}
    ids |= {"sheet": copy_sheet(workspace, data, reading)} if data else {}
    with workspace.writing() as database:
        review = database.setting("review")
        # The same command again must not undo the choice of a model that has learned from the review since.
        if any(each["id"] == ids.get("model") for each in models.family_of(database, database.setting("model"))):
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
    key = chosen_key(key)
    reading: Record = {name: settings.pop(name) for name in READING if name in settings}
    Reading.parse(reading)
    workspace, (listening, url) = Workspace(folder), listen(*address)
    with listening, workspace.opened():
        begin(workspace, data, model, reading)
        if not is_loopback(listening):
            note("Other devices can open the app at this machine's address, with the same port and the key.")
            url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
            if not key:
                key = secrets.token_urlsafe(18)
                url += f"/#key={key}"
                note("The key is a new one, at the end of the address. To keep one, set GRAFTLM_API_KEY.")
        with closing(Processes(workspace, settings)) as processes:
            server = WebServer(make_app(workspace, processes, key, [address[0], *hosts]))
            processes.start_worker()
            if opens_browser:
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            announcement = f"The app is at {url} and saves its work in {folder}. Stop with Ctrl-C."
            server.run_until_stopped(listening, announcement)

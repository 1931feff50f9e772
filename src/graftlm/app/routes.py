"""The routes that the app's page calls. They check a request and save it, and leave slow work to other processes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Body, Header, Path, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from graftlm.app import jobs, models, rows, sheets, trust, uploads
from graftlm.app.cells import preview
from graftlm.app.download import make_download
from graftlm.app.processes import Processes
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.config.rules import Rules
from graftlm.core.errors import GraftError
from graftlm.web.errors import HTTPError

LOW_DISK_BYTES, SHEET_PAGE_ROWS = 20 * 2**20, 10
T = TypeVar("T")
Posted = Annotated[T, Body(embed=True)]  # A key of the request's JSON body.
Id = Annotated[int, Path(ge=0, lt=2**53)]
Number = Annotated[int, Field(ge=-1, lt=2**53)]
Tab = Annotated[str, Header(alias="X-Tab", max_length=64)]
ReadingOptions = dict[Literal["sheet", "separator", "encoding", "header", "column"], str]
Scope = Literal["empty", "look", "unapproved", "kept"]
State = Literal["look", "checking", "pass", "waiting", "empty", "approved", "kept"]


class ColumnChoice(BaseModel, extra="forbid", allow_inf_nan=False):
    sheet: Number
    targets: list[str] = Field(min_length=1)
    inputs: list[str] | None = Field(default=None, min_length=1)  # Each is COL or COL:KIND.
    strip_html: bool = True
    minutes: float | None = Field(default=None, gt=0)


class TargetRules(BaseModel, extra="forbid"):
    max_chars: int | None = Field(default=None, ge=1)
    require: list[str] = []
    ban: list[str] = []
    pattern: str = ""


def state_of(workspace: Workspace, processes: Processes, tab: str) -> Record:
    """Returns all that the page shows, except rows."""
    state = processes.status()
    state["workspace"] = str(workspace.folder)
    state["low_disk"] = shutil.disk_usage(workspace.folder).free < LOW_DISK_BYTES
    state["limits"] = {"bytes": uploads.MAX_BYTES, "files": uploads.MAX_FILES, "rows": sheets.MAX_ROWS}
    state["limits"] |= {"sheet_bytes": sheets.MAX_SHEET_BYTES}
    with workspace.reading() as database:
        state |= {name: database.setting(name) for name in ("version", "sheet", "model", "review")}
        state["sheets"] = database.all("SELECT id, name, columns, likely_target, length, notes FROM sheets")
        state["models"] = database.all("SELECT * FROM models WHERE folder != ''")
        latest = "SELECT * FROM jobs WHERE kind = ? ORDER BY id DESC LIMIT 1"
        state["jobs"] = {kind: database.first(latest, kind) for kind in jobs.KINDS}
        state["comparison"] = models.comparison(database)
        if id := state["review"]:
            review, action = database.get("reviews", id), rows.last_action(database, id, tab)
            state["review"] = {"id": id, "fields": review["shape"]["fields"], "rules": review["rules"]}
            state["review"] |= {
                "pass_means": review["shape"]["pass_means"],
                "counts": rows.counts(database, id),
                "undo": action and action["label"],
                "seeking": database.value("SELECT 1 FROM rows WHERE review = ? AND wanted = 'candidates'", id),
                "lesson": models.lesson(database, review),
                "trust": trust.summary(database, id, state["model"]),
            }
    return state


def data_routes(workspace: Workspace) -> APIRouter:
    router, open_uploads = APIRouter(), dict[str, uploads.Upload]()

    def upload_of(id: str) -> uploads.Upload:
        if id not in open_uploads:
            raise HTTPError(404, "The upload was lost, as when the app restarts.", "Load the files again.")
        return open_uploads[id]

    @router.post("/uploads")
    def begin_upload() -> Any:
        upload = uploads.Upload(workspace)
        open_uploads[upload.id] = upload
        return {"id": upload.id}

    @router.put("/uploads/{id}")
    async def upload_file(id: str, name: Annotated[str, Query(max_length=1000)], request: Request) -> None:
        upload = upload_of(id)
        uploads.Allowance().take(int(request.headers.get("content-length", 0)))
        upload.allowance.take(files=1)
        with upload.new_file(name) as file:
            async for block in request.stream():
                upload.allowance.take(len(block))
                file.write(block)

    @router.delete("/uploads/{id}")
    def discard_upload(id: str) -> None:
        if upload := open_uploads.pop(id, None):
            upload.discard()

    @router.post("/uploads/{id}/load")
    def load_sheet(id: str, file: Posted[str | None] = None, reading: Posted[ReadingOptions | None] = None) -> Any:
        """After an error in the sheet, the files stay, so that other reading options can be tried on them."""
        upload = upload_of(id)
        del open_uploads[id]  # No file may join or leave while it is read.
        try:
            upload.unpack_archives()
        except GraftError:
            upload.discard()
            raise
        try:
            given: Record = {key: value for key, value in (reading or {}).items() if value}
            sheet = sheets.add_sheet(workspace, uploads.find_sheet(upload.folder, file), given)
        except GraftError as error:
            open_uploads[id] = upload
            status, details = getattr(error, "status", 422), getattr(error, "details", {})
            raise HTTPError(status, error.fault, error.fix, error.code, kept=True, **details) from None
        return use_sheet(sheet)

    @router.post("/sheets/{id}/use")
    def use_sheet(id: Id) -> Any:
        with workspace.writing() as database:
            jobs.select(database, sheet=database.get("sheets", id)["id"])
        return {"sheet": id}

    @router.get("/sheets/{id}/rows")
    def sheet_rows(id: Id, start: Number = 0) -> Any:
        query = "SELECT number, cells FROM sheet_rows WHERE sheet = ? AND number > ? ORDER BY number LIMIT ?"
        return {"rows": workspace.all(query, id, start, SHEET_PAGE_ROWS)}

    @router.get("/media/{id}")
    def media(id: Id) -> Response:
        content, kind = preview(workspace, id)
        if isinstance(content, bytes):
            return Response(content, media_type=kind)
        return FileResponse(content, media_type=kind)

    @router.post("/reviews/{id}/download")
    def prepare_download(id: Id, unapproved: Posted[bool] = False, new_column: Posted[bool] = False) -> Any:
        return make_download(workspace, id, unapproved, new_column)

    @router.get("/downloads/{id}")
    def download(id: Annotated[str, Path(pattern="^[0-9a-f]{16}$")]) -> Response:
        if (file := next(workspace.folder.glob(f"downloads/{id}/*"), None)) is None:
            raise HTTPError(404, "That download has expired.", "Go back, and download the sheet again.")
        return FileResponse(file, media_type="application/octet-stream", filename=file.name)

    return router


def model_routes(workspace: Workspace, processes: Processes) -> APIRouter:
    router = APIRouter()

    def start_training(add: Callable[[Database], int]) -> Record:
        with processes.lock:
            processes.status()
            with workspace.writing() as database:
                if jobs.is_training(database):
                    raise HTTPError(409, "A model is being trained already.", "Wait for it, or stop it.")
                job = add(database)
            processes.start_training(job)
        return {"job": job}

    @router.post("/inspect")
    def inspect(body: ColumnChoice) -> Any:
        with workspace.writing() as database:
            database.get("sheets", body.sheet)
            return {"job": jobs.add(database, "inspect", **body.model_dump())}

    @router.post("/train")
    def train(body: ColumnChoice) -> Any:
        return start_training(lambda database: jobs.add(database, "train", **body.model_dump()))

    @router.post("/reviews/{id}/learn")
    def learn(id: Id) -> Any:
        def add(database: Database) -> int:
            if database.setting("review") != id:
                raise HTTPError(409, "Another tab has opened another sheet or model.", "Reload the page.")
            plan = models.plan_round(database, database.get("reviews", id), database.setting("model"))
            return jobs.add(database, "learn", **plan)

        return start_training(add)

    @router.post("/training/{id}/retry")
    def retry_training(id: Id) -> Any:
        def renew(database: Database) -> int:
            query = f"UPDATE jobs SET status = 'waiting' WHERE id = ? AND {jobs.OF_TRAINER} AND status = 'failed'"
            if not database.run(query, id).rowcount:
                raise HTTPError(409, "That training has not failed, so there is nothing to try again.")
            return id

        return start_training(renew)

    @router.post("/training/stop")
    def stop_training() -> None:
        processes.stop_training()

    @router.post("/worker/restart")
    def restart_worker() -> None:
        with workspace.writing() as database:
            jobs.start_over(database)
        processes.start_worker()

    @router.get("/models/nearby")
    def nearby_models() -> Any:
        return {"folders": models.nearby_models()}

    @router.post("/models")
    def open_model(folder: Posted[Annotated[str, Field(max_length=4096)]]) -> Any:
        return use_model(models.open_model(workspace, folder))

    @router.post("/models/{id}/use")
    def use_model(id: Id) -> Any:
        with workspace.writing() as database:
            models.use(database, id)
        return {"model": id}

    @router.delete("/models/{id}")
    def remove_model(id: Id) -> None:
        models.remove(workspace, id)

    return router


def review_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter()

    @contextmanager
    def reviewing(review: int, tab: str) -> Iterator[rows.Reviewer]:
        with workspace.writing() as database:
            yield rows.Reviewer(database, database.get("reviews", review), tab)

    def change_row(id: int, tab: str, change: Callable[[rows.Reviewer], Any]) -> Record:
        with reviewing(workspace.get("rows", id)["review"], tab) as reviewer:
            change(reviewer)
            return {"row": rows.shown(reviewer.database.get("rows", id))}

    @router.get("/reviews/{id}/rows")
    def find_rows(
        id: Id,
        state: Annotated[list[State], Query()] = [],  # noqa: B006 (FastAPI copies it.)
        kind: str = "",
        search: str = "",
        seen: Annotated[str, Query(pattern=r"^(\d{1,12}(,\d{1,12})*)?$")] = "",
    ) -> Any:
        with workspace.reading() as database:
            return rows.find(database, id, state, kind, search, [int(each) for each in seen.split(",") if each])

    @router.get("/rows")
    def rows_by_ids(id: Annotated[list[Number], Query(max_length=200)]) -> Any:
        found = workspace.all("SELECT * FROM rows WHERE id IN (SELECT value FROM json_each(?))", id)
        return {"rows": list(map(rows.shown, found))}

    @router.post("/rows/{id}/edit")
    def edit(
        id: Id, revision: Posted[Number], texts: Posted[dict[str, str]], approve: Posted[bool] = False, tab: Tab = ""
    ) -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.edit(id, revision, texts, approve))

    @router.post("/rows/{id}/approve")
    def approve(id: Id, revision: Posted[Number], approved: Posted[bool] = True, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.approve(id, revision, approved))

    @router.post("/rows/{id}/write")
    def write_again(id: Id, revision: Posted[Number], tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.write_again(id, revision))

    @router.post("/rows/{id}/candidates")
    def candidates(id: Id, tab: Tab = "") -> Any:
        query = "UPDATE rows SET wanted = 'candidates', candidates = NULL WHERE id = ? AND wanted IS NULL"
        return change_row(id, tab, lambda reviewer: reviewer.database.run(query, id))

    @router.post("/reviews/{id}/write")
    def write(id: Id, scope: Posted[Scope] = "empty", tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            return {"count": reviewer.write(scope)}

    @router.post("/reviews/{id}/stop")
    def stop_writing(id: Id) -> None:
        with workspace.writing() as database:
            database.run("UPDATE rows SET wanted = NULL WHERE review = ? AND wanted IS NOT NULL", id)

    @router.post("/reviews/{id}/approve-passed")
    def approve_passed(id: Id, tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            return {"count": reviewer.approve_passed()}

    @router.post("/reviews/{id}/undo")
    def undo(id: Id, tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            return reviewer.undo()

    @router.post("/reviews/{id}/rules")
    def set_rules(id: Id, body: dict[str, TargetRules]) -> Any:
        """The worker takes them up if the model can obey them."""
        rules = {target: own.model_dump(exclude_defaults=True) for target, own in body.items()}
        for own in rules.values():
            Rules.parse(own)
        rules = {target: own for target, own in rules.items() if own}
        with workspace.writing() as database:
            return {"job": jobs.add(database, "rules", review=id, rules=rules)}

    @router.post("/reviews/{id}/sample")
    def draw_sample(id: Id) -> Any:
        with workspace.writing() as database:
            return {"sample": trust.draw(database, id, database.setting("model"))}

    @router.post("/samples/{id}")
    def answer_sample(id: Id, is_right: Posted[bool], tab: Tab = "") -> None:
        with reviewing(workspace.get("samples", id)["review"], tab) as reviewer:
            trust.answer(reviewer, id, is_right)

    return router

"""The routes that the app's page calls. They check a request and save it, and leave slow work to other processes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field

from graftlm.app import jobs, models, rows, sheets, trust, uploads
from graftlm.app.cells import preview
from graftlm.app.download import make_download
from graftlm.app.processes import Processes
from graftlm.app.workspace import AppError, Database, Record, Workspace
from graftlm.config.rules import Rules
from graftlm.core.errors import GraftError

LOW_DISK_BYTES = 20 * 2**20
Id = Annotated[int, Path(ge=0, lt=2**53)]
Number = Annotated[int, Field(ge=-1, lt=2**53)]
Tab = Annotated[str, Header(alias="X-Tab", max_length=64)]
State = Literal["look", "checking", "pass", "waiting", "empty", "approved", "kept"]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Loading(Body):
    file: str | None = None
    reading: dict[Literal["sheet", "separator", "encoding", "header", "column"], str] = {}


class Choice(Body):
    sheet: Number
    targets: list[str] = Field(min_length=1)
    inputs: list[str] | None = Field(default=None, min_length=1)  # Each is COL or COL:KIND.
    strip_html: bool = True
    minutes: float | None = Field(default=None, gt=0)


class Folder(Body):
    folder: str = Field(max_length=4096)


class Seen(Body):
    revision: Number


class Edit(Seen):
    texts: dict[str, str]
    approve: bool = False


class Approval(Seen):
    approved: bool = True


class Scope(Body):
    scope: Literal["empty", "look", "unapproved", "kept"] = "empty"


class TargetRules(Body):
    max_chars: int | None = Field(default=None, ge=1)
    require: list[str] = []
    ban: list[str] = []
    pattern: str = ""


class Answer(Body):
    is_right: bool


class Download(Body):
    unapproved: bool = False
    new_column: bool = False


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
        state["jobs"] = {
            kind: jobs.latest(database, kind) for kind in ("inspect", "prepare", "rules", "train", "learn")
        }
        state["comparison"] = models.comparison(database)
        if id := state["review"]:
            review, action = database.get("reviews", id), rows.last_action(database, id, tab)
            state["review"] = {"id": id, "fields": review["shape"]["fields"], "rules": review["rules"]}
            state["review"]["pass_means"] = review["shape"].get("pass_means", [])
            state["review"] |= {"counts": rows.counts(database, id), "undo": action and action["label"]}
            state["review"]["seeking"] = database.value(
                "SELECT 1 FROM rows WHERE review = ? AND wanted = 'candidates'", id
            )
            state["review"] |= {"lesson": models.lesson(database, review)}
            state["review"] |= {"trust": trust.summary(database, id, state["model"])}
    return state


def data_routes(workspace: Workspace) -> APIRouter:
    router, open_uploads = APIRouter(), dict[str, uploads.Upload]()

    def upload_of(id: str) -> uploads.Upload:
        if id not in open_uploads:
            raise AppError(404, "The upload was lost, as when the app restarts. Load the files again.")
        return open_uploads[id]

    @router.post("/uploads")
    def begin_upload() -> Any:
        upload = uploads.Upload(workspace)
        open_uploads[upload.id] = upload
        return {"id": upload.id}

    @router.put("/uploads/{id}")
    async def upload_file(id: str, name: Annotated[str, Query(max_length=1000)], request: Request) -> Any:
        upload = upload_of(id)
        uploads.Allowance().take(int(request.headers.get("content-length", 0)))
        upload.allowance.take(files=1)
        with upload.new_file(name) as file:
            async for block in request.stream():
                upload.allowance.take(len(block))
                file.write(block)
        return {}

    @router.delete("/uploads/{id}")
    def discard_upload(id: str) -> Any:
        if upload := open_uploads.pop(id, None):
            upload.discard()
        return {}

    @router.post("/uploads/{id}/load")
    def load_sheet(id: str, body: Loading) -> Any:
        """After an error in the sheet, the files stay, so that other reading options can be tried on them."""
        upload = upload_of(id)
        del open_uploads[id]  # No file may join or leave while it is read.
        try:
            upload.unpack_archives()
        except GraftError:
            upload.discard()
            raise
        try:
            reading: Record = {key: value for key, value in body.reading.items() if value}
            sheet = sheets.add_sheet(workspace, uploads.find_sheet(upload.folder, body.file), reading)
        except GraftError as error:
            open_uploads[id] = upload
            raise AppError(
                getattr(error, "status", 422), str(error), kept=True, **getattr(error, "details", {})
            ) from None
        return use_sheet(sheet)

    @router.post("/sheets/{id}/use")
    def use_sheet(id: Id) -> Any:
        with workspace.writing() as database:
            jobs.select(database, sheet=database.get("sheets", id)["id"])
        return {"sheet": id}

    @router.get("/sheets/{id}/rows")
    def sheet_rows(id: Id, start: Number = 0) -> Any:
        with workspace.reading() as database:
            return {"rows": sheets.page_of(database, id, start)}

    @router.get("/media/{id}")
    def media(id: Id) -> Response:
        content, kind = preview(workspace, id)
        return (
            Response(content, media_type=kind) if isinstance(content, bytes) else FileResponse(content, media_type=kind)
        )

    @router.post("/reviews/{id}/download")
    def prepare_download(id: Id, body: Download) -> Any:
        return make_download(workspace, id, body.unapproved, body.new_column)

    @router.get("/downloads/{id}")
    def download(id: Annotated[str, Path(pattern="^[0-9a-f]{16}$")]) -> Response:
        if (file := next(workspace.folder.glob(f"downloads/{id}/*"), None)) is None:
            raise AppError(404, "That download has expired. Go back, and download the sheet again.")
        return FileResponse(file, media_type="application/octet-stream", filename=file.name)

    return router


def model_routes(workspace: Workspace, processes: Processes) -> APIRouter:
    router = APIRouter()

    def start_training(add: Callable[[Database], int]) -> Record:
        with processes.lock:
            processes.status()
            with workspace.writing() as database:
                if database.value(f"SELECT count(*) FROM jobs WHERE {jobs.OF_TRAINER} AND {jobs.UNFINISHED}"):
                    raise AppError(409, "A model is being trained already. Wait for it, or stop it.")
                job = add(database)
            processes.start_training(job)
        return {"job": job}

    @router.post("/inspect")
    def inspect(body: Choice) -> Any:
        with workspace.writing() as database:
            database.get("sheets", body.sheet)
            return {"job": jobs.add(database, "inspect", **body.model_dump())}

    @router.post("/train")
    def train(body: Choice) -> Any:
        return start_training(lambda database: jobs.add(database, "train", **body.model_dump()))

    @router.post("/reviews/{id}/learn")
    def learn(id: Id) -> Any:
        def add(database: Database) -> int:
            if database.setting("review") != id:
                raise AppError(409, "Another tab has opened another sheet or model. Reload the page.")
            plan = models.plan_round(database, database.get("reviews", id), database.setting("model"))
            return jobs.add(database, "learn", **plan)

        return start_training(add)

    @router.post("/training/{id}/retry")
    def retry_training(id: Id) -> Any:
        def renew(database: Database) -> int:
            query = f"UPDATE jobs SET status = 'waiting' WHERE id = ? AND {jobs.OF_TRAINER} AND status = 'failed'"
            if not database.run(query, id).rowcount:
                raise AppError(409, "That training has not failed, so there is nothing to try again.")
            return id

        return start_training(renew)

    @router.post("/training/stop")
    def stop_training() -> Any:
        processes.stop_training()
        return {}

    @router.post("/worker/restart")
    def restart_worker() -> Any:
        with workspace.writing() as database:
            jobs.start_over(database)
        processes.start_worker()
        return {}

    @router.get("/models/nearby")
    def nearby_models() -> Any:
        return {"folders": models.nearby_models()}

    @router.post("/models")
    def open_model(body: Folder) -> Any:
        return use_model(models.open_model(workspace, body.folder))

    @router.post("/models/{id}/use")
    def use_model(id: Id) -> Any:
        with workspace.writing() as database:
            models.use(database, id)
        return {"model": id}

    @router.delete("/models/{id}")
    def remove_model(id: Id) -> Any:
        models.remove(workspace, id)
        return {}

    return router


def review_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter()

    @contextmanager
    def reviewing(review: int, tab: str) -> Iterator[rows.Reviewer]:
        with workspace.writing() as database:
            yield rows.Reviewer(database, database.get("reviews", review), tab)

    def change_row(id: int, tab: str, change: Callable[[rows.Reviewer], None]) -> Record:
        with workspace.writing() as database:
            change(rows.Reviewer(database, database.get("reviews", database.get("rows", id)["review"]), tab))
            return {"row": rows.shown(database.get("rows", id))}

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
        with workspace.reading() as database:
            return {"rows": rows.by_ids(database, id)}

    @router.post("/rows/{id}/edit")
    def edit(id: Id, body: Edit, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.edit(id, body.revision, body.texts, body.approve))

    @router.post("/rows/{id}/approve")
    def approve(id: Id, body: Approval, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.approve(id, body.revision, body.approved))

    @router.post("/rows/{id}/write")
    def write_again(id: Id, body: Seen, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.write_again(id, body.revision))

    @router.post("/rows/{id}/candidates")
    def candidates(id: Id, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.ask_for_candidates(id))

    @router.post("/reviews/{id}/write")
    def write(id: Id, body: Scope, tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            return {"count": reviewer.write(body.scope)}

    @router.post("/reviews/{id}/stop")
    def stop_writing(id: Id, tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            reviewer.stop_writing()
        return {}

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
        with workspace.writing() as database:
            return {
                "job": jobs.add(database, "rules", review=id, rules={key: own for key, own in rules.items() if own})
            }

    @router.post("/reviews/{id}/sample")
    def draw_sample(id: Id) -> Any:
        with workspace.writing() as database:
            return {"sample": trust.draw(database, id, database.setting("model"))}

    @router.post("/samples/{id}")
    def answer_sample(id: Id, body: Answer, tab: Tab = "") -> Any:
        with workspace.writing() as database:
            review = database.get("reviews", database.get("samples", id)["review"])
            trust.answer(rows.Reviewer(database, review, tab), id, body.is_right)
        return {}

    return router

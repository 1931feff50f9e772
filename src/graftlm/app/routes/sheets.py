"""Bringing a sheet in, correcting it, and getting it back."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import FileResponse

from graftlm.app import jobs, sheets, uploads
from graftlm.app.cells import preview
from graftlm.app.choice import proposed_columns
from graftlm.app.corrections import correct
from graftlm.app.download import make_download
from graftlm.app.routes.parameters import ColumnChoice, Id, Name, Number, Posted
from graftlm.app.workspace import Record, Workspace
from graftlm.core.errors import GraftError
from graftlm.web.errors import HTTPError

SHEET_PAGE_ROWS = 10
ReadingOptions = dict[Literal["sheet", "separator", "encoding", "header", "column"], str]


def sheet_routes(workspace: Workspace, settings: Record) -> APIRouter:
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

    @router.post("/sheets/{id}/rows/{number}")
    def correct_cells(id: Id, number: Id, cells: Posted[dict[str, str]], seen: Posted[dict[str, Any]]) -> Any:
        return correct(workspace, id, number, cells, seen)

    @router.post("/sheets/{id}/name")
    def name_sheet(id: Id, name: Posted[Name]) -> None:
        workspace.update("sheets", workspace.get("sheets", id)["id"], name=name)

    @router.delete("/sheets/{id}")
    def remove_sheet(id: Id) -> None:
        sheets.remove_sheet(workspace, id)

    @router.post("/columns")
    def propose_columns(body: ColumnChoice) -> Any:
        return proposed_columns(workspace, body.model_dump(), settings)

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

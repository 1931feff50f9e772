"""A table's cells as the page shows them: text, or the pictures, sounds and videos that they name or hold."""

import io
import mimetypes
from contextlib import suppress
from pathlib import Path
from typing import Any

from graftlm.app.uploads import upload_folder
from graftlm.app.workspace import CannotSave, Database, Record, Workspace
from graftlm.core.cells import Origin, TimeSpan, digest_of, is_empty, to_text
from graftlm.core.errors import DataError, GraftError
from graftlm.media.files import decode_uri, find_file, is_data_uri, split_names, unwrap
from graftlm.media.kinds import kind_by_extension
from graftlm.media.pictures import parse_pictures
from graftlm.media.sounds import seconds_of
from graftlm.tables.io.media_finder import located_cells
from graftlm.tables.schema.kinds import media_kind
from graftlm.tables.table import Table
from graftlm.tables.values.texts import decode_entities
from graftlm.web.errors import HTTPError

MEDIA = ("image", "audio", "video")
SHOWN_CHARACTERS, MAX_FILES, PREVIEW_PIXELS = 20_000, 16, 640


def shown_cells(workspace: Workspace, sheet: Record, table: Table, columns: list[str]) -> list[dict[str, Any]]:
    """Returns the filled cells of each row. One with media is a dict, whose `files` are paths until `with_ids`."""
    rows: list[dict[str, Any]] = [{} for _ in table.rows]
    home = upload_folder(workspace, sheet)
    for column in columns:
        filled = [index for index, row in enumerate(table.rows) if not is_empty(row.get(column))]
        kind = None
        with suppress(GraftError):  # Training says what is wrong with such a column. Here it is shown as text.
            kind = (found := media_kind(table, column, filled)) and found.kind
        if kind not in MEDIA:
            for index in filled:
                rows[index][column] = shown_text(table.rows[index][column])
            continue
        for index, cell in zip(filled, located_cells(table, column, filled, is_media=True), strict=True):
            # An uploaded sheet may show only the files that came with it.
            paths = [path for path in _files(cell, table.folder, home) if sheet["media"] or path.is_relative_to(home)]
            text, files = shown_text(table.rows[index][column]), list(map(workspace.stored, paths[:MAX_FILES]))
            rows[index][column] = {"kind": kind, "files": files, "name": text[:200], **_part(cell)} if files else text
    return rows


def _part(cell: Any) -> dict[str, str]:
    """Returns the fragment of an address with which a browser plays only the cell's part of a recording."""
    with suppress(ValueError):
        if isinstance(cell, TimeSpan):
            start = 0.0 if is_empty(cell.start) else seconds_of(cell.start, cell.units[0])
            offset = start if cell.is_duration else 0.0
            end = "" if is_empty(cell.end) else f",{offset + seconds_of(cell.end, cell.units[1]):f}"
            return {"part": f"#t={start:f}{end}"}
    return {}


def whole_text(cell: Any) -> str:
    if isinstance(cell, TimeSpan):
        return f"{whole_text(cell.recording)}, from {cell.start or 0}"
    cell = unwrap(cell) if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"} else cell
    if isinstance(cell, bytes) or (isinstance(cell, str) and is_data_uri(cell) and ";base64," in cell[:100]):
        return "(a file in the cell)"
    try:
        return decode_entities(to_text(cell))
    except ValueError:
        return str(cell).encode(errors="replace").decode()


def shown_text(cell: Any) -> str:
    rest = len(text := whole_text(cell)) - SHOWN_CHARACTERS
    return text if rest <= 0 else f"{text[:SHOWN_CHARACTERS]}… ({rest:,} more characters are not shown)"


def _files(cell: Any, folder: Path, home: Path) -> list[Path]:
    cell = unwrap(cell.recording if isinstance(cell, TimeSpan) else cell)
    if isinstance(cell, list | tuple):
        return [path for item in cell for path in _files(item, folder, home)]
    if isinstance(cell, str) and is_data_uri(cell):
        with suppress(ValueError):
            cell = decode_uri(cell)
    if isinstance(cell, bytes):
        try:
            (path := home / "embedded" / digest_of(cell)).parent.mkdir(exist_ok=True)
            if not (path.exists() and path.stat().st_size == len(cell)):
                path.write_bytes(cell)
        except OSError as error:
            raise CannotSave(error.strerror) from error
        return [path]
    found = (find_file(name, folder) for name in split_names(cell, folder)) if isinstance(cell, str) else ()
    return [path.resolve() for path in found if path and kind_by_extension(path.name) in MEDIA]


def with_ids(database: Database, cells: dict[str, Any]) -> dict[str, Any]:
    """The page asks for a file by its number, so that it can ask for no other."""

    def id_of(kind: str, file: str) -> int:
        known = database.value("SELECT id FROM media WHERE file = ?", file)
        return known or database.insert("media", kind=kind, file=file)

    return {
        name: cell if isinstance(cell, str) else cell | {"files": [id_of(cell["kind"], file) for file in cell["files"]]}
        for name, cell in cells.items()
    }


def preview(workspace: Workspace, id: int) -> tuple[bytes | Path, str]:
    """Returns a picture as a small JPEG, or the path of a sound or a video, with its media type."""
    media = workspace.get("media", id)
    if not (path := workspace.folder / media["file"]).is_file():
        raise HTTPError(404, f"{path.name} is no longer there.", "Put it back, or load the sheet again with its files.")
    if media["kind"] != "image":
        guess = mimetypes.guess_type(path.name)[0] or ""
        return path, guess if guess.startswith(("audio/", "video/")) else "application/octet-stream"
    try:
        image = parse_pictures(path, Origin()).items[0].load()
    except ValueError as error:
        raise DataError(f"{str(error).rstrip('.')}.") from None
    image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue(), "image/jpeg"

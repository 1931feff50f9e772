"""A folder of pictures or sounds, each with its text in a file of the same name."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from graftlm.core.errors import SettingError
from graftlm.media.kinds import kind_by_extension
from graftlm.tables.io.formats.csv import MAX_LINE
from graftlm.tables.io.sources.base import RowSource
from graftlm.tables.io.table_file import ReadRequest, TableFile
from graftlm.tables.table import NumberedRow, Table

TEXT_SUFFIXES = ("txt", "caption", "lab")
COLUMNS = ["file_name", "text"]


def find_pairs(names: Sequence[str]) -> dict[str, str | None]:
    """Returns each picture or sound with the name of its text, if it has one."""
    texts = {name.lower(): name for name in names if name.rpartition(".")[2].lower() in TEXT_SUFFIXES}
    pairs = {}
    for name in names:
        if kind_by_extension(name) in ("image", "audio", "video"):
            stems = name.rpartition(".")[0], name
            beside = (f"{stem}.{suffix}".lower() for stem in stems for suffix in TEXT_SUFFIXES)
            pairs[name] = next((texts[text] for text in beside if text in texts), None)
    if not any(pairs.values()):  # The texts may have a folder of their own, if no two have the same name.
        by_stem = {PurePosixPath(name).stem: name for name in texts.values()}
        if len(by_stem) == len(texts):
            return {name: by_stem.get(PurePosixPath(name).stem) for name in pairs}
    return pairs


def pairs_source(folder: Path, names: Sequence[str], request: ReadRequest) -> RowSource:
    pairs, columns = find_pairs(names), request.reading.header or (request.headers or [COLUMNS])[0]
    if len(columns) > 2:
        fault = f"The rows of {folder} have two columns, a file and its text."
        raise SettingError(fault, "Give --header two names.", "header")

    def read(table: Table) -> Iterator[NumberedRow]:
        for name, beside in pairs.items():
            text = TableFile(folder / beside, request).text if beside else None
            table.notes += text.notes if text and len(table.notes) < 10 else []
            yield 0, dict(zip(columns, [name, "".join(text.lines(MAX_LINE)) if text else ""], strict=False))

    used = set(pairs.values())
    notes = [f"{folder}: read each picture or sound as {columns[0]!r}, with the text in the file of the same name."]
    if alone := [name for name in names if name.rpartition(".")[2].lower() in TEXT_SUFFIXES and name not in used]:
        notes.append(f"{folder}: skipped {len(alone)} text file(s) with no picture or sound, such as {alone[0]}.")
    return RowSource(str(folder), folder, read, notes=notes)

"""Finds the table in a folder: a metadata file, a saved data set, splits, shards, parallel text or pairs of files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from graftlm.core.errors import DataError, SettingError, reworded
from graftlm.media.kinds import kind_by_extension
from graftlm.tables.io.formats.base import named_format, supported
from graftlm.tables.io.formats.csv import MAX_LINE
from graftlm.tables.io.sources.base import RowSource, files_below, natural_order
from graftlm.tables.io.sources.file import file_source, shards_source
from graftlm.tables.io.sources.parallel import are_parallel, parallel_source, side_of
from graftlm.tables.io.splits import by_split, choose_split
from graftlm.tables.io.table_file import ReadRequest, TableFile
from graftlm.tables.table import NumberedRow, Table, match_column, most

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
SAVED_SPLITS = "dataset_dict.json"
DEPTH, MAX_ENTRIES = 4, 2_000_000
_NO_DATA = re.compile(r"(.*/)?(dataset_infos?|dataset_dict|state|config|graftlm|_.*|~\$.*)\.\w+")
TEXT_SUFFIXES = ("txt", "caption", "lab")
PAIR_COLUMNS = ["file_name", "text"]


def folder_source(folder: Path, request: ReadRequest) -> RowSource:
    if present := [folder / name for name in METADATA_FILES if (folder / name).is_file()]:
        if len(present) > 1:
            raise DataError(f"{folder} holds {' and '.join(path.name for path in present)}.", "Name the file to read.")
        return file_source(present[0], request)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _saved_source(folder, request)
    if (folder / SAVED_SPLITS).is_file():
        chosen = choose_split(str(folder), saved := _saved_names(folder / SAVED_SPLITS, "splits"), request)
        return _saved_source(folder / chosen, request).as_split(str(folder), chosen, saved)
    names = list(files_below(folder, DEPTH, MAX_ENTRIES))
    pairs = _find_pairs(names)
    described = {f"{name.rpartition('.')[0]}.json" for name, text in pairs.items() if text}  # As by img2dataset.
    tables = table_files([name for name in names if name not in described])
    has_own_table = any("/" not in name and named_format(Path(name)) for name in tables)
    tables = [] if most(pairs.values()) and not has_own_table else tables
    # Pictures or sounds without texts will do for a model that is to write them.
    wants_files = request.reading.header or request.headers or match_column(PAIR_COLUMNS[0], request.expect)
    if not tables and not any(pairs.values()) and not (pairs and wants_files):
        raise DataError(
            f"{folder} is a folder without metadata.csv or another table, and without pictures or sounds with a .txt "
            "file of the same name.",
            f"Add a table with a file_name column that lists its files, or name one: {supported()}.",
        )
    splits = by_split(tables) if tables else _by_first_folder(names)
    chosen = choose_split(str(folder), splits, request) if splits else ""
    if not tables:
        return _pairs_source(folder, splits.get(chosen, names), request).as_split(str(folder), chosen, splits)
    check_one_table(str(folder), files := sorted(splits.get(chosen, tables), key=natural_order))
    source = files_source([folder / name for name in files], request, str(folder))
    if splits and (others := sorted(set(tables).difference(*splits.values()))):
        source.notes.append(
            f"{folder}: read {files[0]} as the split {chosen!r}, and skipped {len(others)} table(s) of no split, such "
            f"as {others[0]}. To read those too, name the files."
        )
    return source.as_split(str(folder), chosen, splits)


def files_source(paths: Sequence[Path], request: ReadRequest, name: str) -> RowSource:
    """Files of plain text are columns side by side, and tables follow one another."""
    is_plain = all(path.suffix == ".txt" for path in paths) and len(request.reading.header) == len(paths)
    return parallel_source(paths, request) if are_parallel(paths) or is_plain else shards_source(paths, request, name)


def table_files(names: Sequence[str]) -> list[str]:
    """Returns those of a folder's files that may hold rows."""
    tables = [name for name in names if named_format(Path(name)) and not _NO_DATA.fullmatch(name)]
    sides = {name: side[1] for name in names if (side := side_of(PurePosixPath(name).name))}
    has_partners = len(set(sides.values())) < len(sides)  # A JSON file beside parallel text only describes it.
    return list(sides) if not tables or (has_partners and all(name.endswith(".json") for name in tables)) else tables


def check_one_table(name: str, files: Sequence[str]) -> None:
    """The files of one table have names that differ only in their numbers, or in the side of a parallel text."""
    sides = {file: side_of(PurePosixPath(file).name) for file in files}
    families = {
        f"{PurePosixPath(file).parent}/{side[1]}" if side else re.sub(r"[0-9a-f]{8,}|\d+", "0", file): file
        for file, side in sides.items()
    }
    if len(families) > 1:
        some = ", ".join(list(families.values())[:8]) + (", ..." if len(families) > 8 else "")
        pattern = f"{name}/*{PurePosixPath(files[0]).suffix}"
        fix = f"Name the file or the subfolder to read, or give a pattern in quotes, such as '{pattern}'."
        raise DataError(f"{name} holds several tables ({some}).", fix)


def _by_first_folder(names: Sequence[str]) -> dict[str, list[str]]:
    """A picture's own name says nothing of a split, and neither does a folder "train" beside a folder "car"."""
    tops = by_split(sorted({name.partition("/")[0] for name in _find_pairs(names) if "/" in name}))
    splits = {split: [name for name in names if name.partition("/")[0] in some] for split, some in tops.items()}
    return splits if len(splits) > 1 else {}


def _saved_source(folder: Path, request: ReadRequest) -> RowSource:
    """Reads what `save_to_disk` of Datasets wrote. The caches of `map` lie there too, so only listed files count."""
    files = [folder / name for name in _saved_names(folder / "state.json", "_data_files")]
    return shards_source(files, request, str(folder))


def _saved_names(path: Path, key: str) -> list[str]:
    errors = OSError, ValueError, KeyError, TypeError
    with reworded(DataError, f"{path} is damaged", "Save the data set again.", *errors):
        if not (items := json.loads(path.read_bytes())[key]):
            raise ValueError("it lists nothing")
        return [Path(item if isinstance(item, str) else item["filename"]).name for item in items]


def _find_pairs(names: Sequence[str]) -> dict[str, str | None]:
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


def _pairs_source(folder: Path, names: Sequence[str], request: ReadRequest) -> RowSource:
    """Reads pictures or sounds, each with its text in a file of the same name."""
    pairs = _find_pairs(names)
    columns = request.reading.header or (request.headers or [PAIR_COLUMNS])[0]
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

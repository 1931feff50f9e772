"""Plain text files whose lines belong together, such as train.src and train.tgt. Each file is a column."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress, zip_longest
from pathlib import Path

from graftlm.core.errors import DataError, SettingError
from graftlm.tables.io.formats.csv import MAX_LINE
from graftlm.tables.io.sources.base import RowSource
from graftlm.tables.io.sources.file import binary_format
from graftlm.tables.io.table_file import ReadRequest, TableFile
from graftlm.tables.table import NumberedRow, Table, fold

_SOURCES = ("src", "source", "input", "article", "document", "question", "complex")
_TARGETS = ("tgt", "trg", "target", "output", "title", "summary", "answer", "simple")
_ROLE = "src|source|tgt|trg|target"
# Any two letters may be a language. Three are mostly a file type, so only the codes of widely used languages count.
_CODES = "ara|ben|ces|dan|deu|ell|eng|fas|fin|fra|heb|hin|hun|ind|ita|jpn|kor|nld|nor|pol|por|ron|rus|spa|swa|swe|tha"
_LANGUAGE = (
    rf"(?:(?!gz|xz|md|py|sh|db|js|rb)[a-z]{{2}}|{_CODES}|tur|ukr|urd|vie|zho)(?:[_-][A-Z]{{2}})?"
    r"|[a-z]{3}_[A-Z][a-z]{3}"
)
_SIDES = (
    re.compile(rf".+[._-](?P<side>{_ROLE})(\.txt)?(\.gz|\.xz)?"),
    re.compile(rf"(?P<side>{_ROLE})([._-].+)?\.txt(\.gz|\.xz)?"),
    re.compile(rf".+\.(?P<side>{_LANGUAGE})(\.txt)?(\.gz|\.xz)?|(?P<bare>{_LANGUAGE})\.txt"),
    re.compile(rf".+\.(?P<side>{'|'.join(_SOURCES + _TARGETS)})(\.txt)?(\.gz|\.xz)?"),
)


def side_of(name: str) -> tuple[str, str] | None:
    """Returns the column that a file's name stands for, and what the names of its partners have in common."""
    if (match := next(filter(None, (pattern.fullmatch(name) for pattern in _SIDES)), None)) is None:
        return None
    group = "side" if match["side"] else "bare"
    return match[group], f"{name[: match.start(group)]}*{name[match.end(group) :]}"


def are_parallel(paths: Sequence[Path]) -> bool:
    sides = [side_of(path.name) for path in paths]
    return all(sides) and len({side[0] for side in sides if side}) == len(paths)


def partners_of(path: Path, request: ReadRequest) -> list[Path]:
    """Returns the files that `path` is one side of, or none if it is a table of its own."""
    side = side_of(path.name) or (("", "?") if request.recipe.sides and path.suffix == ".txt" else None)
    if side is None or not path.is_file():
        return []
    first_line = TableFile(path, request).start.split(b"\n", 1)[0].decode(errors="replace")
    cells = {fold(cell.strip('\ufeff"\r ')) for cell in re.split("[\t;,|]", first_line)}
    if not cells.isdisjoint(map(fold, request.expect)):
        return []
    others = [other for other in sorted(path.parent.iterdir()) if (side_of(other.name) or ("", ""))[1] == side[1]]
    paths = [path, *(other for other in others if other.name != path.name)]
    is_wanted = fold(side[0]) in map(fold, request.expect) or 1 in map(len, [request.reading.header, *request.headers])
    return paths if len(paths) > 1 or is_wanted else []


def parallel_source(paths: Sequence[Path], request: ReadRequest) -> RowSource:
    """Sources come first and targets last, which is the order of the names in --header."""
    sides = {path: (side_of(path.name) or (f"column {at}",))[0] for at, path in enumerate(paths, 1)}
    paths = sorted(paths, key=lambda path: (sides[path] in _TARGETS) - (sides[path] in _SOURCES))
    files = [TableFile(path, request) for path in paths]
    own = [sides[path] for path in paths]
    name = " and ".join(file.name for file in files)
    if binary := next((file for file in files if binary_format(file)), None):
        raise DataError(f"{binary.name} is not plain text.", "Give it its own extension.")
    given = [request.reading.header] if request.reading.header else [*request.headers, own]
    if not request.reading.header and request.recipe.sides.keys() >= set(own):
        given = [[request.recipe.sides[side] for side in own]]
    names = next((names for names in given if len(names) == len(paths)), None)
    if names is None:
        fault = f"{len(given[0])} name(s) were given, but each of {name} is a column."
        raise SettingError(fault, "Give --header one for each.", "header")
    names = own if set(names) == set(own) and not request.recipe.sides else names

    def read(table: Table) -> Iterator[NumberedRow]:
        table.columns = list(names)
        table.sides = dict(zip(own, names, strict=True))
        for line, texts in enumerate(zip_longest(*map(lines_of, files)), 1):
            if None not in texts:
                yield line, dict(zip(names, texts, strict=True))
            elif any(text and text.strip() for text in texts):
                short = files[texts.index(None)]
                long = next(compress(files, texts))
                fix = "Lines are paired by their numbers, so give each file the same number of lines."
                raise DataError(f"{short.name} has fewer lines than {long.name}, which goes on at line {line}.", fix)

    columns = ", ".join(f"{file.path.name} as {column!r}" for file, column in zip(files, names, strict=True))
    notes = [note for file in files for note in file.text.notes]
    notes.append(f"Read the lines of {columns}. --header renames them.")
    return RowSource(name, paths[0].parent, read, notes=notes)


def lines_of(file: TableFile) -> Iterator[str]:
    """A carriage return within a line does not end it, since that would shift one file against the other."""
    start = ""
    for line in file.text.lines(MAX_LINE):
        if line.endswith("\r"):
            start += line
        else:
            yield (start + line).rstrip("\r\n")
            start = ""
    if start:
        yield start.rstrip("\r")

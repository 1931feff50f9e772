"""Plain text files whose lines belong together, such as train.src and train.tgt. Each file is a column."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from graftlm.core.errors import GraftError
from graftlm.tables.io.formats.csv import MAX_LINE
from graftlm.tables.io.sources.base import Source
from graftlm.tables.io.sources.file import binary_format
from graftlm.tables.io.table_file import Request, TableFile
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


def partners_of(path: Path, request: Request) -> list[Path]:
    """Returns the files that `path` is one side of, or none if it is a table of its own."""
    side = side_of(path.name) or (("", "?") if request.sides and path.suffix == ".txt" else None)
    if side is None or not path.is_file():
        return []
    first_line = TableFile(path, request).start.split(b"\n", 1)[0].decode(errors="replace")
    if {fold(name) for name in request.expect} & {
        fold(cell.strip('\ufeff"\r ')) for cell in re.split("[\t;,|]", first_line)
    }:
        return []
    others = [other for other in sorted(path.parent.iterdir()) if (side_of(other.name) or ("", ""))[1] == side[1]]
    paths = [path, *(other for other in others if other.name != path.name)]
    is_wanted = fold(side[0]) in map(fold, request.expect) or 1 in map(len, [request.reading.header, *request.headers])
    return paths if len(paths) > 1 or is_wanted else []


def parallel_source(paths: Sequence[Path], request: Request) -> Source:
    """Sources come first and targets last, which is the order of the names in --header."""
    sides = {path: (side_of(path.name) or (f"column {at}",))[0] for at, path in enumerate(paths, 1)}
    paths = sorted(paths, key=lambda path: (sides[path] in _TARGETS) - (sides[path] in _SOURCES))
    files, own = [TableFile(path, request) for path in paths], [sides[path] for path in paths]
    name = " and ".join(file.name for file in files)
    if binary := next((file for file in files if binary_format(file)), None):
        raise GraftError(f"{binary.name} is not plain text. Give it its own extension.")
    given = [request.reading.header] if request.reading.header else [*request.headers, own]
    if not request.reading.header and request.sides.keys() >= set(own):
        given = [[request.sides[side] for side in own]]
    names = next((names for names in given if len(names) == len(paths)), None)
    if names is None:
        raise GraftError(f"--header has {len(given[0])} name(s), but each of {name} is a column. Give one for each.")
    names = own if set(names) == set(own) and not request.sides else names

    def read(table: Table) -> Iterator[NumberedRow]:
        table.columns, table.sides = list(names), dict(zip(own, names, strict=True))
        for line, texts in enumerate(zip_longest(*map(lines_of, files)), 1):
            if None in texts and any(text and text.strip() for text in texts):
                short, long = files[texts.index(None)], next(f for f, text in zip(files, texts, strict=True) if text)
                raise GraftError(
                    f"{short.name} has fewer lines than {long.name}, which goes on at line {line}. "
                    "Lines are paired by their numbers, so give each file the same number of lines."
                )
            if None not in texts:
                yield line, dict(zip(names, texts, strict=True))

    columns = ", ".join(f"{file.path.name} as {column!r}" for file, column in zip(files, names, strict=True))
    notes = [note for file in files for note in file.text.notes]
    return Source(name, paths[0].parent, read, notes=[*notes, f"Read the lines of {columns}. --header renames them."])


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

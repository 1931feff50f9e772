"""Copies a text file with some stretches replaced. All else keeps its bytes."""

import io
import shutil
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import IO, NamedTuple

from graftlm.core.errors import OutputError
from graftlm.tables.io.table_file import Text


class Splice(NamedTuple):
    """Its offsets count the characters of `Text.lines`, so a writer can find them with its reader's own parser."""

    start: int
    end: int
    text: str


def write_spliced(text: Text, splices: Iterable[Splice], file: IO[bytes], to_utf8: bool = False) -> None:
    """The splices come in order. With `to_utf8`, the whole text is written in UTF-8 with a byte-order mark."""
    if to_utf8:
        file.write("\ufeff".encode())
        file.writelines((old if new is None else new).encode() for old, new in _pieces(text, splices))
        return
    with text.source.open() as source:
        # The bytes are copied and not encoded anew, since some code pages spell a character in two ways.
        for old, new in _pieces(text, splices):
            own = source.read(len(old.encode(text.codec)))
            file.write(own if new is None else new.encode(text.codec))
        shutil.copyfileobj(source, file)


def _pieces(text: Text, splices: Iterable[Splice]) -> Iterator[tuple[str, str | None]]:
    """Yields the file's text in pieces, each with its replacement if it has one."""
    with text.source.open() as source:
        typed_lines = io.TextIOWrapper(source, text.codec, newline=text.newline or "")
        # A line that was read differs from the typed one in its end, a byte-order mark, or a fence that was skipped.
        pairs = zip_longest(text.lines(), typed_lines, fillvalue="")
        read, typed, line_start, mark, done = "", "", 0, 0, 0

        def up_to(offset: int) -> Iterator[str]:
            nonlocal read, typed, line_start, mark, done
            while offset - line_start >= len(read) + (bool(read) and read[-1] not in "\r\n"):
                yield typed[done:]
                line_start += len(read)
                read, typed = next(pairs)
                mark = 0 if line_start else len(typed) - len(typed.lstrip("\ufeff"))
                done = 0
            if not done and not typed.startswith(read.rstrip("\r\n"), mark):
                fault = f"{text.source.name} mixes several kinds of line ends."
                raise OutputError(fault, "Save it again with one kind.")
            start = done
            done = mark + offset - line_start
            yield typed[start:done]

        for start, end, new in splices:
            yield from ((piece, None) for piece in up_to(start))
            yield "".join(up_to(end)), new
        yield typed[done:], None
        yield from ((line, None) for _, line in pairs)

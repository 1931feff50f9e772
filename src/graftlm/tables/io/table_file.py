"""A table's file as bytes or as lines of text, which a row iterator can go through as often as it needs."""

import codecs
import io
import lzma
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO

import chardet
from fsspec.compression import compr

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError, first_line

START_BYTES = 2**20
# A file may unpack to this many bytes in any case, and beyond that to this many times its size.
FREE_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 128 * 2**20, 100
# By suffix: fsspec's name, a file's first bytes, and the options that keep the date and name out of a written file.
COMPRESSIONS: dict[str, tuple[str, bytes, dict]] = {
    ".gz": ("gzip", b"\x1f\x8b", {"mtime": 0, "filename": ""}),
    ".xz": ("xz", b"\xfd7zXZ\0", {}),
}
# The names that chardet gives to text which needs no guess, since it is valid UTF-8 or has a byte-order mark.
_CERTAIN = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"]
_GUESSES = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", *(f"cp{number}" for number in range(1250, 1258))]
_GUESSES += ["cp874", "cp932", "cp949", "gb18030", "big5hkscs"]
# chardet weighs all pairs of bytes alike, so in a whole table the ASCII would outvote the few other cells.
FIRST_CELLS, MORE_CELLS = 4, 8
# A few accents or signs fit many code pages about as well, and the Western one is by far the commonest.
_PRIOR = {"cp1252": 2}
MIN_CONFIDENCE = 0.002
_FIX = "Save the file as UTF-8, or name its encoding with --encoding"
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n|\Z)|\r\n?|\n")
_LINE_TO_LF = re.compile(r"[^\n]+\n?|\n")
_FENCE = re.compile(r"\s*```\w*(?=\r?\n)")


def suffix_of(path: Path) -> str:
    """Returns the suffix that names the format, also in a name such as "shoes.csv.gz"."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def unreadable(path: Path, error: OSError) -> GraftError:
    return GraftError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.")


def check_unpacked(name: str, packed: int, unpacked: int, fix: str) -> None:
    if unpacked > FREE_UNPACKED_BYTES + MAX_UNPACKED_RATIO * packed:
        raise GraftError(
            f"{name} unpacks to more than the limit, which is {FREE_UNPACKED_BYTES // 2**20} MB plus "
            f"{MAX_UNPACKED_RATIO} times its size. If it is sound, {fix}."
        )


@dataclass(frozen=True)
class Request:
    """What a command wants of a table."""

    reading: Reading = field(default_factory=Reading)
    # Columns that the caller will look for. They help to find the header, and need not exist.
    expect: Sequence[str] = ()
    split: str = "train"  # The split to read unless the user names one.
    # If a model's training file had no header: the names that a new such file may have, and that file's separator.
    headers: Sequence[list[str]] = ()
    separator: str | None = None
    sides: dict[str, str] = field(default_factory=dict)  # As in `Recipe`.


class TableFile:
    """What a format's reader is given: `open` yields the file's bytes, and `text.lines` its decoded lines."""

    def __init__(self, path: Path, request: Request, name: str = "") -> None:
        self.path, self.name, self.suffix = path.absolute(), name or str(path), suffix_of(path)
        self.request, self.reading, self.expect = request, request.reading, request.expect
        self.compression: str | None = None
        try:
            self.stamp = stamp_of(path)
            # A small file is held in memory, and so is a pipe, which can be read only once.
            self._held = path.read_bytes() if self.stamp[0] <= START_BYTES else None
        except OSError as error:
            raise unreadable(path, error) from error
        # The content decides, since browsers unpack downloads without renaming them.
        start = self.read(START_BYTES)
        self.compressed_as = next((suffix for suffix, kind in COMPRESSIONS.items() if start.startswith(kind[1])), "")
        self.compression = COMPRESSIONS[self.compressed_as][0] if self.compressed_as else None
        self.start = self.read(START_BYTES) if self.compression else start
        if self.compression:
            self._check_unpacked()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._open_packed() as file:
            yield compr[self.compression](file, mode="rb")

    def _check_unpacked(self) -> None:
        """The limit holds for each part from the start, so that a file far beyond it is refused early."""
        with self._open_packed() as packed:
            file, size = compr[self.compression](packed, mode="rb"), 0
            while block := file.read(START_BYTES):
                size += len(block)
                check_unpacked(self.name, packed.tell(), size, "unpack it and give the unpacked file")

    @contextmanager
    def _open_packed(self) -> Iterator[IO[bytes]]:
        try:
            self._check_unchanged()
            with self.path.open("rb") if self._held is None else io.BytesIO(self._held) as file:
                yield file
            self._check_unchanged()
        except GeneratorExit:  # When Python shuts down, the names below are gone.
            raise
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise unreadable(Path(self.name), error) from error
            raise GraftError(
                f"{self.name} cannot be unpacked: it is damaged or cut short ({first_line(error)}). "
                "Copy or download it again."
            ) from error

    def read(self, size: int = -1) -> bytes:
        with self.open() as file:
            return file.read(size)

    @cached_property
    def text(self) -> "Text":
        return Text(self)

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def is_at(self, path: Path) -> bool:
        return path.resolve() == self.path.resolve() or (
            path.exists() and self.path.exists() and path.samefile(self.path)
        )

    def has_changed(self) -> bool:
        """A held file is compared whole, since some disks keep a file's time only to two seconds."""
        try:
            return stamp_of(self.path) != self.stamp or (self.is_held and self.path.read_bytes() != self._held)
        except FileNotFoundError:
            return True

    def _check_unchanged(self) -> None:
        if not self.is_held and self.has_changed():
            raise GraftError(f"{self.name} was changed while it was in use. Run again, with --resume if it applies.")


class Text:
    """A source's text. `head` is its start, and `notes` say what was guessed or skipped."""

    def __init__(self, source: TableFile) -> None:
        self.source, self.notes = source, list[str]()
        self.encoding = _named_encoding(source) if source.reading.encoding else _detect_encoding(source)
        self.is_guessed = not source.reading.encoding and self.encoding in _GUESSES
        start = source.start.decode(self.encoding, "ignore").lstrip("\ufeff")
        if re.match(r"[^\r\n\0]*\0", start):
            raise GraftError(f"{source.name} holds binary data, or text in an unknown encoding. {_FIX}.")
        # Old Macs end a line with CR alone, and Python's csv module doubles the CR on Windows.
        self._doubled_cr = bool(re.match(r"[^\r\n]*\r\r\n", start))
        self._newline = "\n" if self._doubled_cr else None if "\r" in start and "\n" not in start else ""
        start = io.StringIO(start.replace("\r\r\n", "\r\n") if self._doubled_cr else start, self._newline).read()
        if self.is_guessed:
            self._note_guess()
        self._fences = self._find_fences(start)
        self.head = _FENCE.sub("", start, 1) if self._fences else start

    @cached_property
    def codec(self) -> str:
        """The name under which a byte-order mark is a character like any other."""
        name = codecs.lookup(self.encoding).name
        if name in ("utf-16", "utf-32"):
            return f"{name}-le" if self.source.start.startswith(codecs.BOM_LE) else f"{name}-be"
        return "utf-8" if name in ("ascii", "utf-8-sig") else name

    @property
    def line_end(self) -> str:
        """The `newline` with which `open` would find the same lines, and leave their ends as they are."""
        return self._newline or ""

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Yields the lines with their ends. A line of `longest` characters or more is an error."""
        if not self._fences:
            return self._decode(longest)
        # The line numbers stay those of the file.
        return chain("\n" * self._fences[0], islice(self._decode(longest), *self._fences))

    def blocks_of_lines(self, longest: int) -> Iterator[list[str]]:
        """Yields the same lines, many at a time."""
        return ([line] for line in self.lines(longest)) if self._fences else map(self._split, self._blocks(longest))

    def _decode(self, longest: int = -1) -> Iterator[str]:
        return chain.from_iterable(map(self._split, self._blocks(longest)))

    def _split(self, block: str) -> list[str]:
        if self._newline is None:
            block = block.replace("\r\n", "\n").replace("\r", "\n")
        if self._doubled_cr:
            return _LINE_TO_LF.findall(block.replace("\r\r\n", "\r\n"))
        # StringIO is much faster, but takes four bytes for a character.
        return io.StringIO(block, "").readlines() if len(block) < START_BYTES else _LINE.findall(block)

    def _blocks(self, longest: int) -> Iterator[str]:
        """Yields the text in pieces that each end with a line."""
        decoder, name = codecs.getincrementaldecoder(self.encoding)(), self.source.name
        end, number, waiting, length = "\r" if self._newline is None else "\n", 1, list[str](), 0
        with self.source.open() as file:
            for index, data in enumerate(chain(iter(partial(file.read, 2**16), b""), [b""])):
                try:
                    text = decoder.decode(data, final=not data)
                except UnicodeDecodeError as error:
                    number += error.object[: error.start].decode(error.encoding, "replace").count(end)
                    problem = f"byte 0x{error.object[error.start]:02x} is not valid {self.encoding}"
                    raise GraftError(f"{name}, line {number}: {problem}. {_FIX}.") from error
                lines, found, rest = (text if index else text.lstrip("\ufeff")).rpartition(end)
                if found:
                    yield "".join([*waiting, lines, found])
                    number, waiting, length = number + text.count(end), [], 0
                waiting.append(rest)
                if 0 < longest <= (length := length + len(rest)):
                    raise GraftError(
                        f"{name}, line {number} has over {longest:,} characters, which is the limit. "
                        "Put each row on a line, and shorten the longest cell."
                    )
        yield "".join(waiting).removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z.

    def _note_guess(self) -> None:
        """Quotes the first text beyond ASCII, which is where a wrong guess would show."""
        advice = "If that is wrong"
        for number, line in enumerate(self._decode(), 1):
            if found := re.search(r".{0,15}[^\0-\x7f][^\r\n]{0,14}", line):
                advice = f"If {found[0]!r} (line {number}) looks wrong"
                break
        self.notes.append(f"{self.source.name}: not UTF-8, so read as {self.encoding}. {advice}, pass --encoding.")

    def _find_fences(self, start: str) -> tuple[int, int] | None:
        """Returns the range of the lines inside a Markdown code fence, if one encloses the whole text."""
        if not (opening := _FENCE.match(start)):
            return None
        last, line = deque((pair for pair in enumerate(self._decode()) if pair[1].strip()), maxlen=1)[0]
        if line.rstrip() != "```" or last == opening[0].count("\n"):
            return None
        self.notes.append(f"{self.source.name}: skipped the Markdown code fence around the table.")
        return opening[0].count("\n") + 1, last


def _named_encoding(source: TableFile) -> str:
    name = source.reading.encoding or ""
    try:
        mark = "".encode(name, "ignore")
    except (LookupError, UnicodeError) as error:
        raise GraftError(f"--encoding {name!r} is unknown. Try utf-8, utf-16, cp1252 or shift_jis.") from error
    # Python reads a stream of UTF-16 or UTF-32 that lacks a byte-order mark only if the name gives the order.
    lacks_mark = len(mark) in (2, 4) and not source.start.startswith((mark, mark[::-1]))
    return f"utf-{8 * len(mark)}-le" if lacks_mark else name


def _detect_encoding(source: TableFile) -> str:
    """Asks chardet about the file's first cells and the next ones that are not ASCII, which may lie near the end.

    Where it is unsure, the file is read as UTF-8, and the error names the first byte that does not fit.
    """
    with source.open() as file:
        blocks = (block + file.readline(2**16) for block in iter(partial(file.read, 2**16), b""))
        start = next(blocks, b"")
        start += next(dropwhile(bytes.isascii, blocks), b"") if start.isascii() else b""
    cells = re.split(rb'[\r\n\t,;"]', start)
    more = [cell for cell in cells[FIRST_CELLS:] if not cell.isascii()][:MORE_CELLS]
    sample, candidates = b" ".join(cells[:FIRST_CELLS] + more), _CERTAIN + _GUESSES
    guesses = chardet.detect_all(sample, True, include_encodings=candidates, compat_names=False, no_match_encoding=None)
    best = max(guesses, key=lambda guess: guess["confidence"] * _PRIOR.get(guess["encoding"] or "", 1))
    return best["encoding"] if best["encoding"] and best["confidence"] >= MIN_CONFIDENCE else "utf-8"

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
from graftlm.core.errors import DataError, Remark, SettingError, first_line
from graftlm.core.paths import stamp_of
from graftlm.tables.recipe import Recipe
from graftlm.tables.table import fold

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
_CODE_PAGES = [*(f"cp{number}" for number in range(1250, 1258)), "cp874", "cp932", "cp949", "gb18030", "big5hkscs"]
_GUESSES = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", *_CODE_PAGES]
# chardet weighs all pairs of bytes alike, so in a whole table the ASCII would outvote the few other cells.
FIRST_CELLS, MORE_CELLS = 4, 8
# A few accents or signs fit many code pages about as well, and the Western one is by far the commonest.
_PRIOR = {"cp1252": 2}
MIN_CONFIDENCE = 0.002
_FIX = "Save the file as UTF-8, or name its encoding with --encoding."
_FENCE = re.compile(r"\s*```\w*(?=\r?\n)")


def suffix_of(path: Path) -> str:
    """Returns the suffix that names the format, also in a name such as "shoes.csv.gz"."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def unreadable(path: Path | str, error: OSError) -> DataError:
    return DataError(f"{path} cannot be read: {error.strerror}.", "Check the path and its permissions.")


def empty_file(name: str) -> DataError:
    return DataError(f"{name} is empty.", "Give a table with a header and a row for each example.")


def changed_in_use(name: Path | str) -> DataError:
    return DataError(f"{name} was changed while it was in use.", "Run again, with --resume if it applies.")


def check_unpacked(name: str, packed: int, unpacked: int, fix: str) -> None:
    if unpacked > FREE_UNPACKED_BYTES + MAX_UNPACKED_RATIO * packed:
        limit = f"{FREE_UNPACKED_BYTES // 2**20} MB plus {MAX_UNPACKED_RATIO} times its size"
        raise DataError(f"{name} unpacks to more than the limit, which is {limit}.", f"If it is sound, {fix}.")


@dataclass(frozen=True)
class ReadRequest:
    """What a command wants of a table."""

    reading: Reading
    expect: Sequence[str] = ()  # Columns that the caller will look for. They help to find the header.
    split: str = "train"  # The split to read unless the user names one.
    recipe: Recipe = field(default_factory=Recipe)  # How a model's training file was read.

    @property
    def headers(self) -> list[list[str]]:
        """If that file had no header: the names that a new such file may have, with the targets and without."""
        header, targets = self.recipe.header, [self.recipe.target, *self.recipe.more_targets]
        return [header, [name for name in header if fold(name) not in map(fold, targets)]] if header else []


class TableFile:
    """What a format's reader is given: `open` yields the file's bytes, and `text.lines` its decoded lines."""

    def __init__(self, path: Path, request: ReadRequest, name: str = "") -> None:
        self.path = path.absolute()
        self.name = name or str(path)
        self.suffix = suffix_of(path)
        self.request = request
        self.reading = request.reading
        self.expect = request.expect
        self.compressed_as = ""  # The suffix of its compression.
        self.stamp = stamp_of(path) or (0, 0)  # Without one, reading it will say what is wrong.
        try:
            # A small file is held in memory, and so is a pipe, which can be read only once.
            self._held = path.read_bytes() if self.stamp[0] <= START_BYTES else None
        except OSError as error:
            raise unreadable(path, error) from error
        # The content decides, since browsers unpack downloads without renaming them.
        self.start = self.read(START_BYTES)
        self.compressed_as = next((end for end, kind in COMPRESSIONS.items() if self.start.startswith(kind[1])), "")
        if self.compressed_as:
            self.start = self.read(START_BYTES)
            self._check_unpacked()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._open_packed() as file:
            yield self._unpacking(file)

    def _unpacking(self, file: IO[bytes]) -> IO[bytes]:
        return compr[COMPRESSIONS[self.compressed_as][0]](file, mode="rb") if self.compressed_as else file

    def _check_unpacked(self) -> None:
        """The limit holds for each part from the start, so that a file far beyond it is refused early."""
        with self._open_packed() as packed:
            file = self._unpacking(packed)
            while file.read(START_BYTES):
                check_unpacked(self.name, packed.tell(), file.tell(), "unpack it and give the unpacked file")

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
                raise unreadable(self.name, error) from error
            fault = f"{self.name} cannot be unpacked: it is damaged or cut short ({first_line(error)})."
            raise DataError(fault, "Copy or download it again.") from error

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
        both_exist = path.exists() and self.path.exists()
        return path.samefile(self.path) if both_exist else path.resolve() == self.path.resolve()

    def has_changed(self) -> bool:
        """A held file is compared whole, since some disks keep a file's time only to two seconds."""
        return stamp_of(self.path) != self.stamp or (self.is_held and self.path.read_bytes() != self._held)

    def _check_unchanged(self) -> None:
        if not self.is_held and self.has_changed():
            raise changed_in_use(self.name)


class Text:
    """A source's text. `head` is its start, and `notes` say what was guessed or skipped."""

    def __init__(self, source: TableFile) -> None:
        self.source = source
        self.notes = list[str]()
        self.encoding = _named_encoding(source) if source.reading.encoding else _detect_encoding(source)
        self.is_guessed = not source.reading.encoding and self.encoding in _GUESSES
        start = source.start.decode(self.encoding, "ignore").lstrip("\ufeff")
        if re.match(r"[^\r\n\0]*\0", start):
            raise DataError(f"{source.name} holds binary data, or text in an unknown encoding.", _FIX, "encoding")
        # Old Macs end a line with CR alone, and Python's csv module doubles the CR on Windows.
        self._doubled_cr = bool(re.match(r"[^\r\n]*\r\r\n", start))
        self.newline = "\n" if self._doubled_cr else None if "\r" in start and "\n" not in start else ""
        start = io.StringIO(start.replace("\r\r\n", "\r\n") if self._doubled_cr else start, self.newline).read()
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

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Yields the lines with their ends. A line of `longest` characters or more is an error."""
        if not self._fences:
            return self._decode(longest)
        # The line numbers stay those of the file.
        return chain("\n" * self._fences[0], islice(self._decode(longest), *self._fences))

    def _decode(self, longest: int = -1) -> Iterator[str]:
        name = self.source.name
        number = 0
        with self.source.open() as file:
            read_line = partial(io.TextIOWrapper(file, self.encoding, newline=self.newline).readline, longest)
            try:
                for number, line in enumerate(iter(read_line, ""), 1):
                    if len(line) == longest:
                        fault = f"{name}, line {number} has over {longest:,} characters, which is the limit."
                        raise DataError(fault, "Put each row on a line, and shorten the longest cell.")
                    if number == 1:
                        line = line.lstrip("\ufeff")
                    if self._doubled_cr:
                        line = line.replace("\r\r\n", "\r\n")
                    if line := line.removesuffix("\x1a"):  # DOS programs end a file with Ctrl-Z.
                        yield line
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, "replace")
                number += 1 + before.count("\r" if self.newline is None else "\n")
                fault = f"{name}, line {number}: byte 0x{error.object[error.start]:02x} is not valid {self.encoding}."
                raise DataError(fault, _FIX, "encoding") from error

    def _note_guess(self) -> None:
        """Quotes the first text beyond ASCII, which is where a wrong guess would show."""
        advice = "If that is wrong"
        for number, line in enumerate(self._decode(), 1):
            if found := re.search(r".{0,15}[^\0-\x7f][^\r\n]{0,14}", line):
                advice = f"If {found[0]!r} (line {number}) looks wrong"
                break
        guess = f"{self.source.name}: not UTF-8, so read as {self.encoding}."
        self.notes.append(Remark(guess, f"{advice}, pass --encoding.", "encoding"))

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
        fix = "Try utf-8, utf-16, cp1252 or shift_jis with --encoding."
        raise SettingError(f"The encoding {name!r} is unknown.", fix, "encoding") from error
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
    sample = b" ".join(cells[:FIRST_CELLS] + more)
    # A first line of plain ASCII rules out two or four bytes to a character, whatever zero bytes follow it.
    candidates = _CERTAIN + (_CODE_PAGES if re.match(rb"[ -~\t]{8,}\r?\n", start) else _GUESSES)
    guesses = chardet.detect_all(sample, True, include_encodings=candidates, compat_names=False, no_match_encoding=None)
    best = max(guesses, key=lambda guess: guess["confidence"] * _PRIOR.get(guess["encoding"] or "", 1))
    return best["encoding"] if best["encoding"] and best["confidence"] >= MIN_CONFIDENCE else "utf-8"

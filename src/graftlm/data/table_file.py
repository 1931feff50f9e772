"""A table's file as bytes or as lines of text, which a row iterator can go through as often as it needs."""

import io
import lzma
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO

import chardet
from fsspec.compression import compr

from graftlm.config.settings import Reading
from graftlm.core.messages import GraftError, first_line

START_BYTES = 2**20
# By suffix: fsspec's name, a file's first bytes, and the options that keep the date and name out of a written file.
COMPRESSIONS: dict[str, tuple[str, bytes, dict]] = {
    ".gz": ("gzip", b"\x1f\x8b", {"mtime": 0, "filename": ""}),
    ".xz": ("xz", b"\xfd7zXZ\0", {}),
}
# The names that chardet gives to text which needs no guess, since it is valid UTF-8 or has a byte-order mark.
_CERTAIN = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"]
# With a second one-byte code page among these, Western files that have few accents are misread.
_GUESSES = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252", "cp932", "cp949", "gb18030"]
_FIX = "Save the file as UTF-8, or name its encoding with --encoding"
_FENCE = re.compile(r"\s*```\w*(?=\r?\n)")


def suffix_of(path: Path) -> str:
    """Returns the suffix that names the format, also in a name such as "shoes.csv.gz"."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def unreadable(path: Path, error: OSError) -> GraftError:
    return GraftError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.")


class TableFile:
    """What a format's reader is given: `open` yields the file's bytes, and `text.lines` its decoded lines.

    `expect` names columns that the caller will look for. They help to find the header, and need not exist.
    """

    def __init__(self, path: Path, reading: Reading, expect: Sequence[str] = ()) -> None:
        self.path, self.name, self.suffix = path.absolute(), str(path), suffix_of(path)
        self.reading, self.expect = reading, expect
        self.compression: str | None = None
        try:
            self._stamp = self._current_stamp()
            # A small file is held in memory, and so is a pipe, which can be read only once.
            self._held = path.read_bytes() if self._stamp[0] <= START_BYTES else None
        except OSError as error:
            raise unreadable(path, error) from error
        # The content decides, since browsers unpack downloads without renaming them.
        start = self.read(START_BYTES)
        self.compression = next((name for name, magic, _ in COMPRESSIONS.values() if start.startswith(magic)), None)
        self.start = self.read(START_BYTES) if self.compression else start

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            self._check_unchanged()
            with self.path.open("rb") if self._held is None else io.BytesIO(self._held) as file:
                yield compr[self.compression](file, mode="rb")
            self._check_unchanged()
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

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._held is None and self._current_stamp() != self._stamp:
            raise GraftError(f"{self.name} was changed while it was in use. Run again, with --resume if it applies.")


class Text:
    """A source's text. `head` is its start, and `notes` say what was guessed or skipped."""

    def __init__(self, source: TableFile) -> None:
        self.source, self.notes = source, list[str]()
        self.encoding = _named_encoding(source) if source.reading.encoding else _detect_encoding(source)
        guessed = not source.reading.encoding and self.encoding in _GUESSES
        start = source.start.decode(self.encoding, "ignore").lstrip("\ufeff")
        if re.match(r"[^\r\n\0]*\0", start):
            raise GraftError(f"{source.name} holds binary data, or text in an unknown encoding. {_FIX}.")
        self.plain_utf8 = not guessed and source.start.startswith(start[:4096].encode("utf-8", "replace"))
        # Old Macs end a line with CR alone, and Python's csv module doubles the CR on Windows.
        self._doubled_cr = bool(re.match(r"[^\r\n]*\r\r\n", start))
        self._newline = "\n" if self._doubled_cr else None if "\r" in start and "\n" not in start else ""
        start = io.StringIO(start.replace("\r\r\n", "\r\n") if self._doubled_cr else start, self._newline).read()
        if guessed:
            self._note_guess()
        self._fences = self._find_fences(start)
        self.head = _FENCE.sub("", start, 1) if self._fences else start

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Yields the lines with their ends. A line of `longest` characters or more is an error."""
        if not self._fences:
            yield from self._decode(longest)
            return
        yield from "\n" * self._fences[0]  # The line numbers stay those of the file.
        yield from islice(self._decode(longest), *self._fences)

    def _decode(self, longest: int = -1) -> Iterator[str]:
        name, number = self.source.name, 0
        try:
            with self.source.open() as binary, io.TextIOWrapper(binary, self.encoding, newline=self._newline) as file:
                for number, line in enumerate(iter(partial(file.readline, longest), ""), 1):
                    if len(line) == longest:
                        raise GraftError(
                            f"{name}, line {number} has over {longest:,} characters. Put each row on a line."
                        )
                    line = line.lstrip("\ufeff") if number == 1 else line
                    line = line.replace("\r\r\n", "\r\n") if self._doubled_cr else line
                    if line != "\x1a":  # DOS programs end a file with Ctrl-Z.
                        yield line.removesuffix("\x1a")
        except UnicodeDecodeError as error:
            number += error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
            problem = f"byte 0x{error.object[error.start]:02x} is not valid {self.encoding}"
            raise GraftError(f"{name}, line {number}: {problem}. {_FIX}.") from error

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
    """Asks chardet about the first part of the file that is not ASCII, which may lie near the end."""
    with source.open() as file:
        blocks = dropwhile(bytes.isascii, iter(partial(file.read, 2**16), b""))
        sample = b"".join(islice(blocks, 2)) or source.start
    return chardet.detect(sample, include_encodings=_CERTAIN + _GUESSES, compat_names=False)["encoding"] or "utf-8"

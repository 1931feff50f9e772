"""Turns a file's bytes into text, finding the encoding."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path

from graftlm.core.errors import GraftError
from graftlm.core.paths import user_path
from graftlm.data.readers.formats import binary_format, decompress
from graftlm.data.table import Table

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_FIX = "Save the file as UTF-8, or name its encoding with --encoding"


@dataclass
class Text:
    content: str
    plain_utf8: bool  # and without a byte-order mark
    notes: list[str] = field(default_factory=list)


def marked_encoding(raw: bytes) -> str | None:
    return next((known for mark, known in _MARKS.items() if raw.startswith(mark)), None)


def decode(raw: bytes, name: str, encoding: str | None) -> Text:
    notes = []
    encoding = encoding or marked_encoding(raw)
    if encoding is None and (encoding := _wide_encoding(raw[:4096])):
        notes.append(f"{name}: read as {encoding}. If that is wrong, pass --encoding.")
    try:
        content = raw.decode(encoding or "utf-8")
    except LookupError as error:
        raise GraftError(f"--encoding {encoding!r} is unknown. Try utf-8, utf-16, cp1252 or shift_jis.") from error
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        problem = f"{name}, line {line}: byte 0x{raw[error.start]:02x} is not valid {encoding or 'utf-8'}"
        if encoding:
            raise GraftError(f"{problem}. {_FIX}.") from error
        content = _decode_western(raw, problem)
        sample = content[max(0, error.start - 15) : error.start + 15]
        notes.append(f"{name}: not UTF-8, so read as cp1252. If {sample!r} (line {line}) looks wrong, pass --encoding.")
    if re.match(r"[^\n\0]*\0", content):
        raise GraftError(f"{name} holds binary data, or text in an unknown encoding. {_FIX}.")
    plain = raw.startswith(content[:4096].encode("utf-8", "replace")) and not notes and not content.startswith("\ufeff")
    # DOS programs end a file with Ctrl-Z.
    content = _mend_line_ends(content.lstrip("\ufeff").removesuffix("\x1a"))
    if (fence := re.match(r"\s*```\w*(?=\r?\n)", content)) and content.rstrip().endswith("\n```"):
        content = "\n" * fence[0].count("\n") + content.rstrip()[fence.end() : -3]  # line numbers hold
        notes.append(f"{name}: skipped the Markdown code fence around the table.")
    return Text(content, plain, notes)


def read_lines(path: Path, column: str, encoding: str | None) -> Table:
    """A file with no header and a text on each line, as a table of one column."""
    try:
        raw = decompress(user_path(path).read_bytes(), str(path))
    except OSError as error:
        raise GraftError(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    if other := binary_format(raw, str(path)):
        raise GraftError(f"{path} is a {other} file, not plain text. Give it its own extension.")
    text = decode(raw, str(path), encoding)
    rows = [{column: line} for line in text.content.removesuffix("\n").split("\n")]
    return Table(str(path), [column], rows, list(range(1, len(rows) + 1)), notes=text.notes)


def _wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark: in any script, separators and line ends are ASCII padded with zeros."""
    if b"\0" not in start:
        return None
    first = re.split(rb"[\r\n]", start, maxsplit=1)[0].decode("utf-8", "replace")
    if first and not re.search(r"[\0\ufffd]", first):
        return None  # UTF-8, with a stray zero in some cell
    shares = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = start.decode(encoding, "replace")
        if "\0" not in text and re.search(r"[\r\n{]", text):
            shares[encoding] = sum(character.isascii() for character in text) / len(text)
    return max(shares, key=shares.__getitem__, default=None)


def _decode_western(raw: bytes, problem: str) -> str:
    """One character for each byte. Any bytes decode as something, so this refuses what does not look Western."""
    lenient = raw.decode("utf-8", "replace")
    broken = lenient.count("\ufffd")
    if len(re.findall(r"[^\0-\x7f\ufffd]", lenient)) >= broken:
        raise GraftError(f"{problem}, though the rest is. Retype that character, or export the file again.")
    # Accented letters stand alone or in pairs; other scripts fill whole words with high bytes.
    # The bytes listed are unused or all but unused in cp1252, and common in Shift JIS.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", raw)]
    if sum(run for run in runs if run > 3) < 0.3 * sum(runs) and not re.search(rb"[\x81\x83\x8d\x8f\x90\x9d]", raw):
        return raw.decode("cp1252")
    from charset_normalizer import from_bytes

    best = from_bytes(raw[:200_000]).best()
    raise GraftError(f"{problem}. {_FIX}" + (f" (it may be {best.encoding})." if best else "."))


def _mend_line_ends(text: str) -> str:
    if "\n" not in text:
        return text.replace("\r", "\n")
    # Python's csv module doubles the CR on Windows, which would read as a blank row after every row.
    return text.replace("\r\r\n", "\r\n") if re.match(r"[^\r\n]*\r\r\n", text) else text

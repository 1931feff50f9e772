"""Which format a file has, by its name or by its content, and its compression."""

import gzip
import lzma
import re
import zlib
from pathlib import Path

from graftlm.core.errors import GraftError, first_line

FORMATS = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".parquet": "Parquet",
    ".xlsx": "xlsx",
}
COMPRESSIONS = (".gz", ".xz")
GZIP, XZ = b"\x1f\x8b", b"\xfd7zXZ\0"  # how such files start
SUPPORTED = ".csv, .tsv, .json, .jsonl (each also with .gz or .xz), .parquet or .xlsx"

_UNREADABLE = {
    rb"\xd0\xcf\x11\xe0": "an old Excel file (.xls) or a workbook with a password",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
    rb"RIFF....WAVE|fLaC|OggS": "a recording",
    rb"BZh\d1AY": "compressed with bzip2",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"ARROW1": "an Arrow file",
    rb"SQLite format 3": "an SQLite database",
    rb"\x93NUMPY": "a NumPy array",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "a web page or an XML document",
    rb"version https://git-lfs": "a Git LFS pointer, whose file was not fetched",
}


def named_format(path: Path) -> str | None:
    """The format that the extension promises, under any compression."""
    inner = Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(inner.suffix.lower())


def decompress(raw: bytes, name: str) -> bytes:
    """Goes by content, since browsers unpack downloads without renaming them."""
    try:
        if raw.startswith(GZIP):
            return gzip.decompress(raw)
        if raw.startswith(XZ):
            return lzma.decompress(raw)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise GraftError(
            f"{name} cannot be unpacked: it is damaged or cut short ({first_line(error)}). Copy or download it again."
        ) from error
    return raw


def binary_format(raw: bytes, name: str) -> str | None:
    """The format that the first bytes announce, or None for text."""
    if raw.startswith(b"PAR1") and (raw.endswith(b"PAR1") or b"\0" in raw[:256]):
        return "Parquet"
    if raw.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "xlsx"
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, raw[:64], re.DOTALL):
            raise GraftError(f"{name} is {what}. Give a table saved as {SUPPORTED}.")
    return None


def is_json(text: str, named: str | None) -> bool:
    # A CSV header may start with a bracket, so it takes more to overrule an extension than to confirm one.
    if named in ("JSON", "JSON Lines"):
        return bool(re.match(r"\s*[\[{]", text)) or not re.match(r'\s*[^"/#\n]*[,;\t|]|\s*"[^"\n]*"[,;\t|]', text)
    return bool(re.match(r'\s*(\[\s*)?\{\s*["}]', text))

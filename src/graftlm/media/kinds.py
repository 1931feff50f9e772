"""Tells from a few cells whether a column holds images, audio, video, vectors or series."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.core.cells import TimeSpan
from graftlm.media.arrays import as_array, read_numbers
from graftlm.media.containers import is_sound_alone
from graftlm.media.files import BYTES, find_file, is_data_uri, is_url, split_names, unwrap
from graftlm.media.sounds import with_rate

MAX_CHANNELS = 32  # A wider 2-D array is a set of vectors.
MIN_BARE_NUMBERS = 4  # Without brackets, fewer may be a decimal comma, a date or a phone number.
MIN_BARE_INTEGERS = 12  # Fewer may be a list of sizes or years, which the LM should read.
MAX_NAMES_CHARACTERS = 100_000  # A longer cell is no list of files.
MAX_NAME_WORDS = 4  # If no such file exists, more words are a sentence that ends with a file's name.

_EXTENSIONS = {
    "image": re.compile(r"\.(jpe?g|jfif|png|gif|bmp|webp|tiff?|avif|hei[cf]|p[pgb]m|jp2)$", re.IGNORECASE),
    "audio": re.compile(r"\.(wav|flac|mp3|og[ga]|opus|aiff?|au|caf|m4a|aac|wma)$", re.IGNORECASE),
    "video": re.compile(r"\.(mp4|m4v|mov|webm|mkv|avi|ogv|mpe?g|wmv|flv|3gp)$", re.IGNORECASE),
    "array": re.compile(r"\.npy$", re.IGNORECASE),
}
_SIGNATURES = {
    "image": re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0|II\*\0|MM\0\*|RIFF....WEBP|....ftypavif", re.S),
    "audio": re.compile(
        rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|\xff[\xfb\xf3\xf2\xe3]|FORM....AIF|....ftypM4[AB]", re.S
    ),
    "video": re.compile(rb"....ftyp(?!hei|mif)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.S),
    "array": re.compile(rb"\x93NUMPY"),
}
_COLUMN_NAMES = {
    "image": re.compile("image|img|photo|picture|thumb", re.IGNORECASE),
    "audio": re.compile("audio|sound|recording", re.IGNORECASE),
}
_GROUPED_DIGITS = re.compile(r"[-+]?\d{1,3}([, ]\d{3})+([.,]\d+)?")
_NUMBERS_START = re.compile(r"([\w.]+\()?[\[(\s]*([-+.\d]|(?i:nan?|null|none|np\.))")
_LEADING_ZERO = re.compile(r"(^|\s)0\d|^\+\d+ ")  # Phone and account numbers start this way.


@dataclass(frozen=True)
class _Clue:
    kind: str  # "image", "audio", "video" or "array"
    form: str = ""
    shape: tuple[int, ...] = ()
    gaps: bool = False


def guess_kind(cells: Sequence[Any], folder: Path, column: str = "") -> tuple[str, str] | None:
    """Returns the kind of most of a column's non-empty `cells` and the reason, or None if they are not media."""
    clues = [clue for cell in cells if (clue := _clue(cell, folder))]
    if not clues:
        links = cells and all(isinstance(cell, str) and is_url(cell.strip()) for cell in cells)
        return (named, "URLs, by the column's name") if links and (named := kind_by_column(column)) else None
    kind, count = Counter(clue.kind for clue in clues).most_common(1)[0]
    if 2 * count <= len(cells):
        return None
    clues = [clue for clue in clues if clue.kind == kind]
    return _array_kind(clues) if kind == "array" else (kind, f"{kind} {clues[0].form}")


def _array_kind(clues: Sequence[_Clue]) -> tuple[str, str]:
    shapes = [clue.shape for clue in clues if clue.shape]
    if not shapes:
        return "vector", ".npy files"
    tables = [shape[1] for shape in shapes if len(shape) == 2]
    if 2 * len(tables) > len(shapes):
        width = Counter(tables).most_common(1)[0][0]
        if all(shape[0] == 1 for shape in shapes):
            return "vector", f"{width} numbers in each cell"
        if width > MAX_CHANNELS:
            return "vector", f"sets of vectors of {width} numbers"
        return "series", f"arrays of steps with {width} {'channel' if width == 1 else 'channels'}"
    lengths = [shape[-1] for shape in shapes]
    length, count = Counter(lengths).most_common(1)[0]
    # A stray length or NaN among vectors is a mistake, which parsing then names.
    if count < 0.9 * len(lengths):
        return "series", f"lists of {min(lengths)} to {max(lengths)} numbers"
    if sum(clue.gaps for clue in clues) > 0.1 * len(clues):
        return "series", "lists of numbers with gaps"
    return "vector", f"{length} numbers in each cell"


def _clue(cell: Any, folder: Path) -> _Clue | None:
    is_dataset_sound = isinstance(cell, Mapping) and "array" in cell and "sampling_rate" in cell
    if is_dataset_sound or (isinstance(cell, tuple) and with_rate(cell)):
        return _Clue("audio", "samples with their rate")
    if isinstance(cell, TimeSpan):
        return _Clue("audio", "spans of recordings")
    cell = unwrap(cell)
    if isinstance(cell, BYTES):
        clue = _by_signature(bytes(cell[:16]), "bytes")
        return _Clue("audio", "bytes") if clue and clue.kind == "video" and is_sound_alone(bytes(cell)) else clue
    if isinstance(cell, str | os.PathLike):
        text = os.fsdecode(cell).strip()
        if len(text) > MAX_NAMES_CHARACTERS and not (is_data_uri(text) or _NUMBERS_START.match(text)):
            return None
        return _inline(text) or _named(text, folder)
    if hasattr(cell, "getbands"):
        return _Clue("image", "objects")
    if not isinstance(cell, list | tuple) and getattr(cell, "ndim", 0) == 0:
        return None
    try:
        return _of_array(as_array(cell))
    except ValueError:
        first = _clue(next(iter(cell)), folder)
        return first if first and first.kind != "array" else None


def _of_array(array: np.ndarray) -> _Clue | None:
    coloured = array.ndim in (3, 4) and (array.shape[-1] in (1, 3, 4) or array.shape[-3] in (1, 3, 4))
    if coloured or (array.ndim == 2 and array.dtype == np.uint8 and min(array.shape) >= 8):
        return _Clue("image", "arrays")
    if array.ndim not in (1, 2) or not array.size:
        return None
    return _Clue("array", shape=array.shape, gaps=bool(np.isnan(array).any()))


def _inline(text: str) -> _Clue | None:
    try:
        array = read_numbers(text.replace("...,", "").replace("...", ""))  # Parsing explains a shortened array.
    except ValueError:
        return None
    least = MIN_BARE_INTEGERS if (array == array.round()).all() and "." not in text else MIN_BARE_NUMBERS
    if not text.endswith(("]", ")")) and (
        array.size < least or _GROUPED_DIGITS.fullmatch(text) or _LEADING_ZERO.search(text)
    ):
        return None
    return _of_array(array) if array.ndim < 3 and array.size > 1 else None  # "[1]" is a footnote.


def _named(text: str, folder: Path) -> _Clue | None:
    if is_data_uri(text):
        kind = text[5:10].lower()
        return _Clue(kind, "data: URIs") if kind in ("image", "audio", "video") else None
    names = split_names(text, folder)
    if not names or ("\n" in text and not all(_by_extension(re.split(r"[?#]", name)[0], "") for name in names)):
        return None
    name = names[0]
    if is_url(name):
        return _by_extension(re.split(r"[?#]", name)[0], "URLs")
    if (path := find_file(name, folder)) is None:
        return _by_extension(name, "files") if len(re.split(r"[/\\]", name)[-1].split()) <= MAX_NAME_WORDS else None
    clue = _by_extension(name, "files")
    with suppress(OSError, ValueError, EOFError, AttributeError):  # Parsing names a broken file.
        if clue is None:
            with path.open("rb") as file:
                clue = _by_signature(file.read(16), "files")
        if clue and clue.kind == "array":
            return _Clue("array", shape=np.load(path, mmap_mode="r", allow_pickle=False).shape)
        if clue and clue.kind == "video" and is_sound_alone(path):
            return _Clue("audio", "files")
    return clue


def kind_by_extension(name: str) -> str | None:
    """Returns "image", "audio", "video" or "array"."""
    return next((kind for kind, pattern in _EXTENSIONS.items() if pattern.search(name[-6:])), None)


def kind_by_column(name: str) -> str | None:
    return next((kind for kind, pattern in _COLUMN_NAMES.items() if pattern.search(name)), None)


def _by_extension(name: str, form: str) -> _Clue | None:
    return _Clue(kind, form) if (kind := kind_by_extension(name)) else None


def _by_signature(head: bytes, form: str) -> _Clue | None:
    return next((_Clue(kind, form) for kind, pattern in _SIGNATURES.items() if pattern.match(head)), None)

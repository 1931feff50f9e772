"""Table cells: how much one may hold, when it is empty, its text form, and when two values are the same."""

import ast
import datetime
import hashlib
import json
import math
import pickle
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.core.views import View

MAX_DEPTH = 32  # Lists and objects may be nested this deep.


@dataclass(frozen=True)
class Limits:
    """How much one cell may hold. These defaults, for tables, lie well above real data. The server has lower ones."""

    characters: int = 10_000_000  # in a text
    numbers: int = 50_000_000  # in an array
    pixels: int = 150_000_000  # in an image
    seconds: float = 4 * 3600  # in a recording


def check_length(text: str, limit: int = Limits.characters) -> str:
    if len(text) > limit:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {limit:,}. Shorten it")
    return text


def too_deep(value: Any) -> bool:
    """Whether lists and dicts are nested beyond `MAX_DEPTH`."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, list | tuple | dict)]):
            return False
        level = [item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent)]
    return True


# An example's parsed inputs by column. An empty cell has no entry, so {} is the null source.
Inputs = Mapping[str, Any]
# The key that marks inputs as back-translated. No column has an empty name.
SYNTHETIC = ""

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}[\s,]*+)*+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Formatted(str):
    """A number or a date as people see it, such as 13% or 5 March 2024, with the value that it stands for."""

    value: Any
    number_format: str  # The sheet's format, if a sheet showed it so.

    def __new__(cls, text: str, value: Any = None, number_format: str = "") -> "Formatted":
        shown = super().__new__(cls, text)
        shown.value, shown.number_format = value, number_format
        return shown

    def __float__(self) -> float:
        return float(self.value)

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, int | float)


@dataclass(frozen=True)
class TimeSpan:
    """A cell that names a part of a recording. The times are cells too, and an empty one means the very edge."""

    recording: Any
    start: Any
    end: Any
    is_duration: bool = False  # Whether `end` counts from `start`.
    units: tuple[float, float] = (1.0, 1.0)  # Those of `start` and `end`, in seconds.


@dataclass(frozen=True)
class Origin:
    """Where cells came from: the folder that their paths are relative to, and whether URLs may be fetched."""

    base: Path | None = Path()  # It is None in the server, where a cell may name no file and leave nothing on the disk.
    download: bool = False
    limits: Limits = field(default_factory=Limits)

    @property
    def folder(self) -> Path:
        if self.base is None:
            raise ValueError("the server opens no path or URL. Send the file itself, as an upload or in base64")
        return self.base


def is_empty(cell: Any) -> bool:
    """None, NaN, blank text and an empty list are empty. The words "NA", "null" and "None" are values."""
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float | np.floating):
        return bool(np.isnan(cell))
    if isinstance(cell, np.ndarray):
        return not cell.size
    return cell is None or (isinstance(cell, list | tuple) and not cell)


def to_text(cell: Any) -> str:
    """Returns a cell as text. Text stays as typed, and the numbers 7 and 7.0 agree with the text "7"."""
    if isinstance(cell, str):
        text = cell.strip().replace("\r\n", "\n")
        # macOS splits accents.
        return text if text.isascii() else unicodedata.normalize("NFC", _without_surrogates(text))
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time() and cell.tzinfo is None:
        return cell.date().isoformat()  # Spreadsheets store a date as its midnight.
    if isinstance(cell, np.ndarray):
        return to_text(cell.tolist())
    if isinstance(cell, list | tuple | dict):
        return _without_surrogates(json.dumps(cell, ensure_ascii=False, default=str))
    if isinstance(cell, bytes) or (type(cell).__str__ is object.__str__ and not isinstance(cell, int | np.number)):
        raise ValueError(f"a {type(cell).__name__} object is not text. Give the column its kind with --kind COL:KIND")
    return str(cell)


def _without_surrogates(text: str) -> str:
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError("it holds half of a character (a lone surrogate). Export the text again as UTF-8")
    return text


def listed_texts(text: str) -> list[str] | None:
    """Parses a list of strings as JSON, Python or numpy prints it. It returns None if `text` is no such list."""
    if not (text := text.strip()).startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        return items if all(isinstance(item, str) for item in items) else None
    # numpy prints no commas, and Python would join such strings into one.
    if _PRINTED_LIST.fullmatch(text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return None


def is_number(text: str) -> bool:
    """Only plain finite decimals count. float() would also take "nan", "1_000" and other scripts' digits."""
    return _NUMBER.fullmatch(text) is not None and math.isfinite(float(text))


@dataclass(frozen=True)
class Digest:
    """Stands in for the value that has this fingerprint."""

    digest: str


def fingerprint(value: Any) -> str:
    """Returns a digest that is equal for equal parsed values. An object may supply its own as `digest`.

    Stored runs and ratings are identified by it, so its results must never change.
    """
    if isinstance(digest := getattr(value, "digest", None), str):
        return digest
    if isinstance(value, View):  # It gets the digest of the same list, without being held in memory.
        whole = hashlib.blake2b(b"[", digest_size=16)
        for index, item in enumerate(value):
            whole.update(f"{', ' if index else ''}{fingerprint(item)!r}".encode())
        whole.update(b"]")
        return whole.hexdigest()
    if isinstance(value, str | int | float):
        data = repr(value).encode()
    elif isinstance(value, Mapping):
        data = repr([(key, fingerprint(value[key])) for key in sorted(value)]).encode()
    elif isinstance(value, list | tuple):
        data = repr([fingerprint(item) for item in value]).encode()
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        data = f"{array.shape}{array.dtype}".encode() + array.tobytes()
    else:
        data = pickle.dumps(value)
    return digest_of(data)


def digest_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()

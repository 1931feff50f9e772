"""Which of a folder's files are which split. It goes by names alone, which are known before a download."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from graftlm.core.errors import DataError, SettingError, choices
from graftlm.tables.io.table_file import ReadRequest

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words}
_SHARD = re.compile(r"([\w.]+)-\d{5}-of-\d{5}")  # This is how the Hub names the files of a split with any name.


def split_of(path: str) -> str | None:
    """Returns the split that a file's name, or else one of its folders, stands for."""
    for part in reversed(PurePosixPath(path).parts):
        words = re.findall(r"[a-z]+?(?=sets?\b|[^a-z]|$)", part.lower())
        if (shard := _SHARD.match(part)) and shard[1] not in ("data", "part", "shard"):
            return _SPLITS.get(shard[1], shard[1])
        if split := next((_SPLITS[word] for word in words if word in _SPLITS), None):
            return split
    return None


def by_split(paths: Sequence[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for path in paths:
        if split := split_of(path):
            splits.setdefault(split, []).append(path)
    return splits


def choose_split(name: str, splits: Collection[str], request: ReadRequest) -> str:
    known = {_SPLITS.get(split.lower(), split): split for split in splits}
    if asked := request.reading.split:
        if (found := known.get(_SPLITS.get(asked.lower(), asked))) is None:
            raise SettingError(f"{name} has no split {asked!r}.", choices(asked, splits))
        return found
    usual = ["test", "validation"] if request.split == "test" else [request.split]
    usual += known if len(known) == 1 else []
    if (found := next((known[split] for split in usual if split in known), None)) is None:
        raise DataError(f"{name} has no {request.split} split.", f"Name one with --split: {', '.join(splits)}.")
    return found


def other_splits(chosen: str, splits: Collection[str]) -> list[str]:
    return [_SPLITS.get(split.lower(), split) for split in splits if split != chosen]

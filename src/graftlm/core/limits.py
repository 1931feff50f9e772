"""How much one cell may hold."""

from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 32  # of lists and objects within one another


@dataclass(frozen=True)
class Limits:
    """The defaults are a table's. They lie well above real data, and stop what would fill the memory."""

    characters: int = 10_000_000  # of a text
    numbers: int = 50_000_000  # in an array
    pixels: int = 150_000_000  # in an image
    seconds: float = 4 * 3600  # of a recording


def check_length(text: str, limit: int = Limits.characters) -> str:
    if len(text) > limit:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {limit:,}. Shorten it")
    return text


def too_deep(value: Any) -> bool:
    """Whether lists and dicts are nested beyond `MAX_DEPTH`."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [own for own in level if isinstance(own, list | tuple | dict)]):
            return False
        level = [item for own in level for item in (own.values() if isinstance(own, dict) else own)]
    return True

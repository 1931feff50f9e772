"""Settings as an earlier release saw them, for the digests under which it stored unfinished work."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from graftlm.config.base import Settings

T = TypeVar("T")


@cache
def _released_fields() -> dict[str, dict[str, str]]:
    """By format version and class, the names of the fields, and under `as_is` those that it took then."""
    return json.loads((files("graftlm.config") / "released.json").read_bytes())


def released_as_is(names: list[str]) -> list[str]:
    """`--as-is all` and the recipe of an early model stand for more names with each release."""
    return [name for name in names if name in _released_fields()["5"]["as_is"].split()]


def as_released(value: T, format_version: int) -> T:
    """Returns a copy, only to be dumped or printed, that lacks each later field while that has its default."""
    some: Any = value
    if isinstance(value, list):
        some = [as_released(item, format_version) for item in value]
    elif isinstance(value, dict):
        some = {key: as_released(item, format_version) for key, item in value.items()}
    elif isinstance(value, Settings):
        kind, some = type(value), value.model_copy()
        known = _released_fields()[str(format_version)].get(kind.__name__, "").split()
        for name, field in kind.model_fields.items():
            if name not in known and getattr(value, name) == field.get_default(call_default_factory=True):
                del vars(some)[name]
            elif name == "as_is":
                vars(some)[name] = released_as_is(getattr(value, name))
            else:
                vars(some)[name] = as_released(getattr(value, name), format_version)
    return some

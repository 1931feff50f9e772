"""The base of all settings classes, and reading their values from a TOML file or from KEY=VALUE words."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from graftlm.core.errors import SettingError, choices
from graftlm.core.messages import shorten

Names = Sequence[str] | str


class Settings(BaseModel):
    """Immutable, with unknown keys refused."""

    model_config = ConfigDict(
        defer_build=True,  # A command uses few of the classes. Since pydantic 2.14, this is safe among threads.
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _loosely_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """A path may be given for a name, and one text for a list of them."""
        if not isinstance(value, str | os.PathLike):
            return value
        wanted = cls.model_fields[info.field_name or ""].annotation
        if get_origin(wanted) is list and isinstance(value, str):
            return [value]
        return str(value) if wanted in (str, str | None) and not isinstance(value, str) else value

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validates `values`. Errors name a key with `prefix` before it."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problem = error.errors()[0]
        key, path = str(problem["loc"][0]) if problem["loc"] else "", ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            fix = choices(key, cls.model_fields) if path == key else ""
            raise SettingError(f"Unknown setting {prefix + path!r}.", fix)
        if problem["type"] == "missing":
            raise SettingError(f"The setting {prefix + path!r} is required.")
        if key:
            value = shorten(repr(values.get(key)), 200)
            raise SettingError(f"The setting {prefix + key!r} cannot be {value}.", f"{reason}.")
        fault, stop, fix = reason.partition(". ")  # A check of several settings gives both, as two sentences.
        raise SettingError(fault + stop.strip(), fix)

    @classmethod
    def taken_from(cls, values: dict[str, Any]) -> Self:
        """Parses those of `values` that are this class's settings, and removes them from there."""
        return cls.parse({key: values.pop(key) for key in cls.model_fields if key in values})

    def only_with(self, present: bool, what: str, *names: str) -> Self:
        """Lets a validator refuse the settings `names` unless `what`, on which they depend, is `present`."""
        for name in () if present else names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect without {what}. Add that, or drop it.")
        return self

    def explicit(self) -> dict[str, Any]:
        """Returns the values that were set, as opposed to left at their defaults."""
        return self.model_dump(exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """Unlike a dump, the copy keeps the settings that must never be stored."""
        unstored = (name for name in self.model_fields_set if type(self).model_fields[name].exclude)
        return self.parse(self.explicit() | {name: getattr(self, name) for name in unstored} | changes)


TABLES = ("columns", "kinds")  # Their keys are TABLE.NAME.KEY, where a NAME may hold dots.


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` updated with `changes`. Nested tables are merged, not replaced."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingError(f"Cannot read the config file {path}: {error.strerror}.", "Check its path.") from None
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path} is not valid TOML: {error}.") from None
    return {key.replace("-", "_"): value for key, value in values.items()}


def read_assignments(words: Iterable[str]) -> dict[str, Any]:
    """Values stay text for the settings' own types to read, except TOML lists and tables."""
    values: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise SettingError(f"{word!r} sets nothing.", "--set takes KEY=VALUE. For example: --set source_layers=2")
        value: Any = text
        if text.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                value = tomllib.loads(f"value = {text}")["value"]
        head, _, rest = key.partition(".")
        path = [head.replace("-", "_"), *(rest.rsplit(".", 1) if head in TABLES else [rest] if rest else [])]
        for part in reversed(path):
            value = {part: value}
        values = merge(values, value)
    return values

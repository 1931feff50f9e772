"""The user's rules for what is written, as settings. Training and decoding both take them."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationInfo, field_validator, model_serializer

from graftlm.config.base import Settings
from graftlm.core.cells import MAX_DEPTH, to_text, too_deep
from graftlm.core.errors import SettingError, reworded

RULES = ("max_chars", "require", "ban", "pattern", "schema")
MAX_RULES, MAX_PHRASE, MAX_PATTERN, MAX_SCHEMA = 200, 500, 2_000, 20_000  # A count, and then characters.

JsonSchema = dict[str, Any]


@contextmanager
def naming_a_field_schema() -> Iterator[None]:
    """pydantic warns that such a field hides a method, which it has deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'Field name "schema"')
        yield


with naming_a_field_schema():

    class Rules(Settings):
        """Each rule is a value, or a pair of a target's name and a value. Only the model can tell COL=TEXT apart."""

        max_chars: list[int | tuple[str, int]] = []
        """At most this many characters, ending on a whole sentence, as N or COL=N. 0 lifts the limit."""
        require: list[str | tuple[str, str]] = []
        """A phrase that the text must have, as TEXT or COL=TEXT. {COL} in it stands for that cell. Repeatable."""
        ban: list[str | tuple[str, str]] = []
        """A phrase that the text may not have in any case, as TEXT or COL=TEXT. Repeatable."""
        pattern: list[str | tuple[str, str]] = []
        """A regular expression that the whole text must match, as REGEX or COL=REGEX."""
        schema: list[JsonSchema | tuple[str, JsonSchema]] = []  # type: ignore[assignment]
        """A JSON Schema that the text must fit, as FILE or COL=FILE."""

        @field_validator(*RULES, mode="before")
        @classmethod
        def _as_rules(cls, value: Any, info: ValidationInfo) -> Any:
            name = info.field_name or ""
            if isinstance(value, Mapping) and name != "schema":
                value = [(column, item) for column, items in value.items() for item in _listed(items) or [""]]
            items = _listed(value)
            if len(items) > MAX_RULES:
                raise ValueError(f"Give at most {MAX_RULES}")
            pairs = (item if isinstance(item, list | tuple) and len(item) == 2 else (None, item) for item in items)
            checked = [_checked(name, *pair) for pair in pairs]
            return checked or [{"max_chars": 0, "schema": {}}.get(name, "")]  # An empty list lifts the stored rules.

        @model_serializer(mode="wrap")
        def _without_unused_rules(self, serialize: Any) -> Any:
            """A dump leaves them out, since parsing an empty list would lift the stored rules."""
            return {key: value for key, value in serialize(self).items() if value or key not in RULES}

        @property
        def rules(self) -> dict[str, list[Any]]:
            return {name: getattr(self, name) for name in RULES if getattr(self, name)}

        def without_rules(self) -> Self:
            return self.parse({key: value for key, value in self.explicit().items() if key not in RULES})

        def with_rules(self, rules: Mapping[str, list[Any]]) -> Self:
            """Adds rules after these. An empty one lifts all before it of its kind, or those for its target."""
            joined: dict[str, Any] = {}
            for name in RULES:
                items: list[Any] = []
                for item in (*getattr(self, name), *rules.get(name, ())):
                    items = [*(old for old in items if old != item), item] if item else []
                joined |= {name: items} if items else {}
            return self.without_rules().replace(**joined)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _checked(name: str, column: Any, value: Any) -> Any:
    if name == "max_chars":
        if isinstance(value, str) and column is None and "=" in value:
            column, _, value = value.rpartition("=")
        if not (str(value).strip().isdecimal() and int(value) < 2**31):
            raise ValueError("Give a whole number of characters, as N or COL=N")
        value = int(value)
    elif name == "schema":
        if not isinstance(value, Mapping):
            raise ValueError("Give the JSON Schema itself, as an object")
        if too_deep(value) or len(json.dumps(value, default=str)) > MAX_SCHEMA:
            raise ValueError(f"A schema may have {MAX_SCHEMA:,} characters, and {MAX_DEPTH} levels. Simplify it")
    else:
        most = MAX_PATTERN if name == "pattern" else MAX_PHRASE
        if not isinstance(value, str | int | float):
            raise ValueError("Give text, or a list of texts")
        if len(str(value)) > most:
            raise ValueError(f"It may have {most:,} characters. Shorten it")
        plain = to_text(value)  # This also refuses half of a character.
        value = str(value) if name == "pattern" else plain
    return value if column is None else (column, value)


def with_schemas_read(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces files and pydantic classes under the key `schema` by their schemas. The server never calls this."""
    if (given := settings.get("schema")) is None:
        return dict(settings)
    return {**settings, "schema": [_read(item) for item in _listed(given)]}


def _read(item: Any) -> Any:
    if isinstance(item, list | tuple) and len(item) == 2:
        return item[0], _read(item[1])
    if hasattr(item, "model_json_schema"):
        return item.model_json_schema()
    if not isinstance(item, str | os.PathLike):
        return item
    column, sign, rest = str(item).partition("=")
    if sign and not os.path.isfile(item):  # noqa: PTH113 (`Path` raises for a name that is too long.)
        return column, _read(rest)
    with reworded(SettingError, f"The schema {item} is not JSON", "", ValueError, RecursionError):
        try:
            return json.loads(Path(item).expanduser().read_bytes()) if item else {}
        except OSError as error:
            fault = f"Cannot read the schema {str(item)[:200]}: {error.strerror}."
            raise SettingError(fault, "Name a JSON file.") from None

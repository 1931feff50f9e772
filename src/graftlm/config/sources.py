"""Settings from a TOML file and from KEY=VALUE words."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from graftlm.core.errors import GraftError

TABLES = ("columns", "kinds")  # their keys are TABLE.NAME.KEY, and a NAME may hold dots


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` under `changes`, table by table."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise GraftError(f"Cannot read the config file {path}: {error.strerror}. Check its path.") from None
    except (ValueError, RecursionError) as error:
        raise GraftError(f"{path} is not valid TOML: {error}.") from None
    return {key.replace("-", "_"): value for key, value in values.items()}


def read_assignments(words: Iterable[str]) -> dict[str, Any]:
    """Values stay text for the settings' own types to read, except TOML lists and tables."""
    values: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise GraftError(f"--set takes KEY=VALUE, not {word!r}. For example: --set source_layers=2")
        value: Any = text
        if text.startswith(("[", "{")):
            try:
                value = tomllib.loads(f"value = {text}")["value"]
            except (ValueError, RecursionError):
                value = text
        head, _, rest = key.partition(".")
        path = [head.replace("-", "_"), *(rest.rsplit(".", 1) if head in TABLES else [rest] if rest else [])]
        for part in reversed(path):
            value = {part: value}
        values = merge(values, value)
    return values

"""Flags made from the settings classes, so that names, help and checks are stated once."""

import dataclasses
from collections.abc import Collection
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Group, Parameter

from graftlm.config.base import Settings

FREE_TEXT = ("prompt", "stop", "separator", "api_key")  # may start with a hyphen


def flags_of(settings: type[Settings], title: str, without: Collection[str] = (), defaults: bool = True) -> Any:
    """An annotation that gives a command one flag for each setting. A flag that is not given stays None."""
    group, fields = Group.create_ordered(title), []
    for name, field in settings.model_fields.items():
        if name in without:
            continue
        shown = defaults and field.default not in (None, []) and field.annotation is not bool
        parameter = Parameter(
            name=["-n", "--n"] if name == "n" else f"--{name.rstrip('_').replace('_', '-')}",
            help=f"{field.description} Default: {field.default}." if shown else field.description,
            allow_leading_hyphen=name in FREE_TEXT,
            group=group,
        )
        fields.append((name, Annotated[_plain(field.annotation) | None, parameter], None))
    flags = dataclasses.make_dataclass(f"{settings.__name__}Flags", fields, kw_only=True)
    flags.__module__ = __name__  # Python 3.11 puts it in `types`, and cyclopts does not look inside built-in classes
    return Annotated[flags | None, Parameter(name="*")]


def given(*flags: Any) -> dict[str, Any]:
    return {key: value for own in flags if own for key, value in vars(own).items() if value is not None}


def _plain(annotation: Any) -> Any:
    """The type without its constraints, which the settings check with better messages."""
    if get_origin(annotation) is list:
        return list[str]
    if get_origin(annotation) in (Literal, Union):
        return str
    kind = next((kind for kind in get_args(annotation) if kind is not type(None)), annotation)
    return str if kind is int else kind  # cyclopts would round 2.5

"""Turns the inputs that were chosen from a table, and the user's options for them, into a model's columns."""

from typing import Any

from graftlm.config.settings import TrainSettings
from graftlm.core.errors import SettingError, choices
from graftlm.encoders.base import encoders
from graftlm.model.spec import ColumnSpec
from graftlm.tables.schema.inputs import Schema
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.numbers import decimal_mark


def column_specs(table: Table, schema: Schema, settings: TrainSettings) -> list[ColumnSpec]:
    by_column = {}
    for name, options in settings.columns.items():
        if (found := match_column(name, list(schema.inputs))) is None:
            raise SettingError(f"The setting columns.{name} names no input column.", choices(name, schema.inputs))
        by_column[found] = options
    for kind, options in settings.kinds.items():
        if unknown := sorted(options.keys() - encoders[kind].Options.model_fields.keys()):
            encoders[kind].Options.parse({unknown[0]: options[unknown[0]]}, f"kinds.{kind}.")
    specs = []
    for name, (kind, _) in schema.inputs.items():
        options = settings.kinds.get(kind, {}) | by_column.get(name, {})
        options |= as_text_options(name, kind) if settings.as_text else {}
        if kind == "image" and table.recipe and "shop" in table.recipe.layouts:  # A product may have many pictures.
            most = max((len(cell) for cell in table.cells(name) if isinstance(cell, list)), default=0)
            if most > encoders[kind].Options.model_fields["max_images"].default:
                options = {"max_images": 2 * most} | options
        mark = decimal_mark(table.cells(name)) if encoders[kind].values_are == "number" else None
        specs.append(ColumnSpec(name=name, kind=kind, options=options, decimal_mark=mark))
    return specs


def as_text_options(column: str, kind: str) -> dict[str, Any]:
    """Returns the options that turn a column's vectors off."""
    if not encoders[kind].has_text_form:
        raise SettingError(f"The {kind} column {column!r} cannot be spelled as text.", "Drop --as-text or the column.")
    wanted = {"read": True, "project": False, "model": None}
    return {key: value for key, value in wanted.items() if key in encoders[kind].Options.model_fields}

"""Opens a training table, and finds the mistakes in its columns' names. It does not import torch."""

from dataclasses import replace
from typing import Any

from graftlm.config.settings import TrainSettings
from graftlm.core.errors import DataError, choices, nearest
from graftlm.core.messages import note
from graftlm.core.views import rare_collections
from graftlm.tables.recipe import Recipe
from graftlm.tables.schema.fields import split_target
from graftlm.tables.schema.inputs import find_roles, named_columns, wanted_columns
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Table, Totals

MISSPELT = 0.85  # The likeness of a name to its misspelling. That of "description" to "meta_description" is less.


@rare_collections()
def open_training_table(data: Any, settings: TrainSettings, recipe: Recipe | None = None, whole: bool = False) -> Table:
    """`recipe` is that of the model which is trained further. Its inputs are then checked against that model."""
    table = open_table(data, settings, named_columns(settings), recipe or wanted_columns(settings), whole)
    if not recipe:
        find_roles(table := _with_target(table, settings), settings)
    return table


def _with_target(table: Table, settings: TrainSettings) -> Table:
    """With a prompt, a lone text may be a new column, unless its name or the header looks like a mistake."""
    if len(settings.targets) != 1 or table.no_header:
        return table
    name, kind = split_target(word := settings.targets[0])
    if kind not in (None, "text") or table.present([word, word.rpartition(":")[0]]):
        return table
    fault, known = f"{table.name} has no column {name!r}.", choices(name, table.columns)
    if nearest(name, table.columns, MISSPELT) or (not settings.prompt and nearest(name, table.columns)):
        raise DataError(fault, known + (" A new column needs a name that is less alike." if settings.prompt else ""))
    if not settings.prompt:
        raise DataError(fault, f"{known} Or give --prompt, to write it as a new column.")
    note(f"{fault} It is taken as a new one, which has no texts yet.")
    return replace(table, columns=[*table.columns, name], totals=table.totals and table.totals | {name: Totals()})

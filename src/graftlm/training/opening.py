"""Opens a training table, and finds the mistakes in its columns' names. It does not import torch."""

from typing import Any

from graftlm.config.settings import TrainSettings
from graftlm.core.views import rare_collections
from graftlm.tables.recipe import Recipe
from graftlm.tables.schema.inputs import find_roles, named_columns, wanted_columns
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Table


@rare_collections()
def open_training_table(data: Any, settings: TrainSettings, recipe: Recipe | None = None, whole: bool = False) -> Table:
    """`recipe` is that of the model which is trained further. Its inputs are then checked against that model."""
    table = open_table(data, settings, named_columns(settings), recipe or wanted_columns(settings), whole)
    if not recipe:
        find_roles(table, settings)
    return table

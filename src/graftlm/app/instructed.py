"""A model that only follows the user's instruction. Making one takes seconds, since nothing trains or is drafted."""

from dataclasses import replace
from pathlib import Path

from graftlm.app.choice import settings_of
from graftlm.app.workspace import Record, Workspace
from graftlm.lm.plain import Outline
from graftlm.model.graft import Graft
from graftlm.storage.models import save_model
from graftlm.tables.schema.inputs import choose_schema
from graftlm.tables.table import spread
from graftlm.training.dataset import read_dataset
from graftlm.training.opening import open_training_table
from graftlm.training.plan import make_plan
from graftlm.training.printing import show_download
from graftlm.training.routes.examples import primed
from graftlm.training.routes.likely import NEUTRAL
from graftlm.training.settings import parse_settings

PLANNED_ROWS = 1000  # Of a larger sheet, a sample decides the plan.
UNREAD = ("image", "video", "vector", "series")  # An LM that writes good prose takes none of these without training.
# Of the settings that the app was started with, these hold although nothing trains.
UNTRAINED = NEUTRAL | {"lm", "lm_revision", "lm_bits", "chat", "quantize", "dtype", "precision", "kinds", "columns"}


def make_instructed(workspace: Workspace, request: Record, settings: Record, folder: Path) -> list[str]:
    """Saves the model, and returns the chosen inputs that it leaves out."""
    file, values = settings_of(workspace, request, {key: settings[key] for key in UNTRAINED & settings.keys()})
    chosen, options = parse_settings(values := values | {"tune": "none"})
    table = open_training_table(file, chosen)
    table = replace(table.part(spread(range(len(table.rows)), PLANNED_ROWS)), total_rows=0)
    kinds = {name: kind for name, (kind, _) in choose_schema(table, chosen).inputs.items()}
    read = {name: kind for name, kind in kinds.items() if kind not in UNREAD} or kinds
    if left_out := [name for name in kinds if name not in read]:
        chosen, options = parse_settings(values | {"input": read, "kind": []})
    dataset = read_dataset(file, None, chosen, table)
    dataset.report(chosen)
    plan = make_plan(dataset, chosen, options)
    show_download(plan)
    plan = make_plan(plan.dataset, plan.settings, options, begun=primed(plan))
    parts = plan.spec, plan.dataset.columns, plan.train.preprocessor.template
    model = Graft(*parts, Outline(plan.lm.name, plan.lm.revision), plan.lm_dtype, plan.device)
    save_model(model, folder, overwrite=True, self_contained=False)
    return left_out

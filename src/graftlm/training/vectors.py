"""Takes the learned vectors from columns that the LM can read, which leaves an LM and a prompt."""

import copy
from dataclasses import replace

from graftlm.core.messages import note
from graftlm.engine.backend import Runtime
from graftlm.evaluation.evaluate import IGNORED_BELOW
from graftlm.model.column_specs import as_text_options
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import Preprocessor, TokenizedExample
from graftlm.storage.export import why_not_exportable
from graftlm.training.clock import Deadline
from graftlm.training.objectives.cross_entropy import validation_loss
from graftlm.training.plan import Plan

JUDGED_ROWS = 64


def without_vectors(model: Graft) -> Graft:
    """Returns a model that has the same LM, and only reads its columns. `why_not_exportable` says if there is one."""
    changes = {column.name: as_text_options(column.name, column.kind) for column, _ in model.columns.projecting}
    plain, columns, method = copy.copy(model), model.columns.with_options(changes), model.method
    columns.build(model.columns.width)
    columns.constants = model.columns.constants
    vars(plain)["_modules"] = dict(model._modules)
    plain.spec, plain.columns = model.spec.replace(columns=columns.specs()), columns
    inputs = replace(method.input_spec, to_text=columns.to_text, has_text=True, has_vectors=False)
    plain.method = type(method)(model.lm, method.options, inputs)
    plain.preprocessor = Preprocessor(model.template, columns, plain.spec, model.lm.context, model.perception)
    return plain.eval()


def drop_idle_vectors(model: Graft, plan: Plan, valid: list[TokenizedExample], deadline: Deadline) -> Graft:
    """Returns the model without its vectors if the validation loss is no higher for that.

    They stay if the user set a column's options. They also stay with few distinct inputs, such as two sentiments,
    where they steer a text and yet hardly change its loss.
    """
    settings, projecting = plan.settings, [column for column, _ in model.columns.projecting]
    if not (projecting and valid and deadline.left()) or plan.dataset.few_inputs or plan.dataset.base:
        return model
    is_chosen = settings.columns or any(column.kind in settings.kinds for column in projecting)
    if is_chosen or why_not_exportable(model.spec, model.method_spec, model.columns, as_text=True):
        return model
    plain, distributed = without_vectors(model), plan.distributed
    runtimes = (Runtime.of(each, distributed=distributed) for each in (model, plain))
    before, after = (validation_loss(runtime, valid[:JUDGED_ROWS]) for runtime in runtimes)
    if not distributed.on_main_process(lambda: after <= before + IGNORED_BELOW):
        return model
    names = ", ".join(repr(column.name) for column in projecting)
    note(f"Vectors for {names} do not help: the validation loss is {before:.3f} with them, and {after:.3f} without.")
    return plain

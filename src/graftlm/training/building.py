"""From a plan to the model that training starts with."""

import torch

from graftlm.config.training import TrainSettings
from graftlm.core.distributed import team
from graftlm.core.views import chained
from graftlm.data.examples import inputs_of
from graftlm.model.graft import Graft
from graftlm.training.dataset import Dataset
from graftlm.training.plan import Plan


def build(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> Graft:
    model = Graft(plan.spec, dataset.columns, plan.template, plan.lm, plan.lm_dtype(device), device)
    model.preprocessor = plan.preprocessor  # which the rows' stored tokens belong to
    if settings.lm_dropout is not None:
        model.lm.set_dropout(settings.lm_dropout)
    if settings.gradient_checkpointing:
        model.lm.checkpoint_gradients()
    rows, template = inputs_of(dataset.train), plan.template
    model.columns.prepare(chained(rows, inputs_of(dataset.valid)), team())
    if dataset.base:
        dataset.base.give_weights(model, grown=True)
    else:
        model.columns.calibrate(rows)
        model.method.calibrate(
            model.preprocessor.source(item.example.inputs)[0][: -template.cue_length] for item in plan.train
        )
    return model

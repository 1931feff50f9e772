"""From a plan to an untrained model."""

import torch

from graftlm.config.training import TrainSettings
from graftlm.model.graft import Graft
from graftlm.training.dataset import Dataset
from graftlm.training.plan import Plan


def build(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> Graft:
    model = Graft(plan.spec, dataset.columns, plan.template, plan.lm, plan.lm_dtype(device), device)
    if settings.lm_dropout is not None:
        model.lm.set_dropout(settings.lm_dropout)
    if settings.gradient_checkpointing:
        model.lm.checkpoint_gradients()
    rows, template = [example.inputs for example in dataset.train], plan.template
    model.columns.prepare(rows + [example.inputs for example in dataset.valid])
    model.columns.calibrate(rows)
    model.method.calibrate(model.speller.source(row)[0][: -template.cue_length] for row in rows)
    return model

"""Runs a method's stages, in the order that it declares them."""

from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.console import note, warn
from graftlm.methods.base import Choose, Train
from graftlm.model.graft import Graft
from graftlm.training.loop import fit, validation_loss
from graftlm.training.plan import Plan


def run_stages(model: Graft, plan: Plan, settings: TrainSettings) -> list[dict[str, Any]]:
    """Returns what each stage measured."""
    return [
        {"train": stage.part, "history": fit(model, stage.part, plan, settings)}
        if isinstance(stage, Train)
        else {"choose": stage.name, "losses": _choose(model, stage, plan)}
        for stage in model.method.stages
    ]


def _choose(model: Graft, stage: Choose, plan: Plan) -> list[tuple[float, float]]:
    weight = model.method.get_buffer(stage.name)
    if getattr(model.method.options, stage.name) is not None:
        return []
    if not plan.valid:
        warn(
            f"With no validation rows, {stage.name} stays at {weight.item():g}. Give --valid, or --set {stage.name}=X."
        )
        return []
    tried = []
    for value in stage.values:
        weight.fill_(value)
        tried.append((value, validation_loss(model, plan.valid)))
    value, loss = min(tried, key=lambda pair: pair[1])
    weight.fill_(value)
    note(f"Chose {stage.name} {value:g}, with validation loss {loss:.3f}.")
    return tried

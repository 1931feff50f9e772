"""Runs a method's stages, in the order that it declares them, from the one that an earlier run reached."""

from typing import Any

import torch

from graftlm.config.training import TrainSettings
from graftlm.core.console import note
from graftlm.methods.base import Choose, SearchCue, Stage, Train, TuneWeights
from graftlm.model.graft import Graft
from graftlm.storage.checkpoints import changing
from graftlm.training.checkpointer import Checkpointer
from graftlm.training.plan import Plan
from graftlm.training.stages import back_translation
from graftlm.training.stages.back_translation import BackTranslate, Unpaired
from graftlm.training.stages.tuning import choose, search_cue, tune_weights
from graftlm.training.trainer import fit


def run_stages(
    model: Graft,
    plan: Plan,
    settings: TrainSettings,
    checkpointer: Checkpointer,
    unpaired: Unpaired | None = None,
    keep_last: bool = False,
) -> list[dict[str, Any]]:
    """Returns what each stage measured. The last stage gets no checkpoint, unless `keep_last`."""
    stages: list[Stage | BackTranslate] = list(model.method_spec.stages)
    if unpaired:
        stages = [own for turn in range(settings.unpaired_rounds) for own in (BackTranslate(turn, unpaired), *stages)]
    checkpointer.done, checkpointer.resume_state = checkpointer.checkpoint.restore(model)
    done, real = checkpointer.done, plan
    if done:
        note(f"Resuming after stage {len(done)} of {len(stages)}.")
    for index, stage in enumerate(stages):
        if index == len(done):
            if len(stages) > 1:
                note(f"Stage {index + 1} of {len(stages)}: {stage}")
            if index:  # so that a resumed run draws what an uninterrupted one does
                torch.manual_seed(settings.seed + index)
            done.append(_run(stage, model, real if isinstance(stage, BackTranslate) else plan, settings, checkpointer))
            if keep_last or index + 1 < len(stages):
                checkpointer.checkpoint.save(changing(model), done)
                checkpointer.signals.release()
        if isinstance(stage, BackTranslate):
            plan = back_translation.with_synthetic(real, done[index]["pairs"], settings)
    return [{key: value for key, value in result.items() if key != "pairs"} for result in done]


def _run(
    stage: Stage | BackTranslate, model: Graft, plan: Plan, settings: TrainSettings, checkpointer: Checkpointer
) -> dict[str, Any]:
    match stage:
        case Train():
            history = fit(model, stage, plan, settings, checkpointer)
            return {"train": stage.only or stage.part, "steps": plan.schedule.steps, "history": history}
        case Choose():
            return {"choose": stage.name, "losses": choose(model, stage, plan)}
        case TuneWeights():
            return tune_weights(model, stage, plan, settings.seed)
        case SearchCue():
            return search_cue(model, stage, plan)
        case BackTranslate():
            reverse, own_plan, own_settings = back_translation.make_reverse(model, stage, plan, settings)
            inner = checkpointer.inner(f"reverse-{stage.round + 1}")
            measured = run_stages(reverse, own_plan, own_settings, inner, keep_last=True)
            return {"reverse": measured, **back_translation.back_translate(reverse, model, stage, settings)}

"""Runs a method's stages, in the order that it declares them, from the one that an earlier run reached."""

from typing import Any

import torch

from graftlm.config.training import TrainSettings
from graftlm.core.console import note
from graftlm.methods.needs import Choose, SearchCue, Stage, Train, TuneWeights
from graftlm.model.graft import Graft
from graftlm.stages import back_translation
from graftlm.stages.back_translation import BackTranslate
from graftlm.stages.cues import search_cue
from graftlm.stages.weights import choose, tune_weights
from graftlm.storage.checkpoints import changing
from graftlm.training.keeping import Keeper
from graftlm.training.loop import fit
from graftlm.training.plan import Plan
from graftlm.training.unpaired import Unpaired


def run_stages(
    model: Graft,
    plan: Plan,
    settings: TrainSettings,
    keeper: Keeper,
    unpaired: Unpaired | None = None,
    keep_last: bool = False,
) -> list[dict[str, Any]]:
    """Returns what each stage measured. The last stage gets no checkpoint, unless `keep_last`."""
    stages: list[Stage | BackTranslate] = list(model.needs.stages)
    if unpaired:
        stages = [own for turn in range(settings.unpaired_rounds) for own in (BackTranslate(turn, unpaired), *stages)]
    keeper.done, keeper.midway = keeper.checkpoint.restore(model)
    done, real = keeper.done, plan
    if done:
        note(f"Resuming after stage {len(done)} of {len(stages)}.")
    for index, stage in enumerate(stages):
        if index == len(done):
            if len(stages) > 1:
                note(f"Stage {index + 1} of {len(stages)}: {stage}")
            if index:  # so that a resumed run draws what an uninterrupted one does
                torch.manual_seed(settings.seed + index)
            done.append(_run(stage, model, real if isinstance(stage, BackTranslate) else plan, settings, keeper))
            if keep_last or index + 1 < len(stages):
                keeper.checkpoint.save(changing(model), done)
                keeper.signals.release()
        if isinstance(stage, BackTranslate):
            plan = back_translation.with_synthetic(real, done[index]["pairs"], settings)
    return [{key: value for key, value in result.items() if key != "pairs"} for result in done]


def _run(
    stage: Stage | BackTranslate, model: Graft, plan: Plan, settings: TrainSettings, keeper: Keeper
) -> dict[str, Any]:
    match stage:
        case Train():
            history = fit(model, stage, plan, settings, keeper)
            return {"train": stage.only or stage.part, "steps": plan.schedule.steps, "history": history}
        case Choose():
            return {"choose": stage.name, "losses": choose(model, stage, plan)}
        case TuneWeights():
            return tune_weights(model, stage, plan, settings.seed)
        case SearchCue():
            return search_cue(model, stage, plan)
        case BackTranslate():
            reverse, own_plan, own_settings = back_translation.make_reverse(model, stage, plan, settings)
            inner = keeper.inner(f"reverse-{stage.round + 1}")
            measured = run_stages(reverse, own_plan, own_settings, inner, keep_last=True)
            return {"reverse": measured, **back_translation.back_translate(reverse, model, stage, settings)}

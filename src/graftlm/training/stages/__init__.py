"""Runs a method's stages, in the order that it declares them, starting where an earlier run stopped."""

import copy
from itertools import chain
from typing import Any

import torch

from graftlm.core.messages import note
from graftlm.methods.base import Choose, SearchCue, Stage, Train, TuneWeights
from graftlm.model.graft import Graft
from graftlm.training.clock import OTHER_STAGE
from graftlm.training.loop.checkpointer import Checkpointer
from graftlm.training.loop.trainer import Trainer
from graftlm.training.objective import CrossEntropy
from graftlm.training.plan import Plan, build
from graftlm.training.stages.back_translation import BackTranslate, Unpaired, with_synthetic
from graftlm.training.stages.teaching import SelfLabel, teaches, with_own_texts
from graftlm.training.stages.tuning import choose, search_cue, tune_weights

AnyStage = Stage | BackTranslate | SelfLabel


def run_stages(
    model: Graft, plan: Plan, checkpointer: Checkpointer, unpaired: Unpaired | None = None, save_last: bool = False
) -> list[dict[str, Any]]:
    """Returns what each stage measured. Each stage ends with a checkpoint, but the last only with `save_last`."""
    stages: list[AnyStage] = list(model.method_spec.stages)
    if unpaired:
        rounds = [(BackTranslate(turn, unpaired), *stages) for turn in range(plan.settings.unpaired_rounds)]
        stages = list(chain.from_iterable(rounds))
    elif teaches(plan):
        stages += [SelfLabel(), *stages]
    checkpointer.restore(model)
    done, real_plan = checkpointer.done, plan
    if done:
        note(f"Resuming after stage {len(done)} of {len(stages)}.")
    for index, stage in enumerate(stages):
        if index == len(done):
            if len(stages) > 1:
                note(f"Stage {index + 1} of {len(stages)}: {stage}")
            if index:  # Each stage is seeded, so that a resumed run draws what an uninterrupted one does.
                torch.manual_seed(plan.settings.seed + index)
            weights = [1 if isinstance(each, Train | BackTranslate) else OTHER_STAGE for each in stages[index:]]
            own = copy.copy(real_plan if isinstance(stage, BackTranslate) else plan)
            own.deadline = real_plan.deadline.share(weights[0] / sum(weights))
            if isinstance(stage, Train):  # A second Ctrl-C may come in the middle of an update.
                checkpointer.stopped_at = 0
            done.append(_run(stage, model, own, checkpointer))
            if isinstance(stage, Train) and not stage.part:  # A stop before the next such stage leaves this model.
                checkpointer.stopped_at = done[-1]["history"][-1]["step"] if done[-1]["history"] else 0
            if save_last or index + 1 < len(stages):
                checkpointer.save(model.trainable_state_dict())
                checkpointer.signals.release()
        if isinstance(stage, BackTranslate):
            plan = with_synthetic(real_plan, done[index]["pairs"])
        elif isinstance(stage, SelfLabel):
            plan = with_own_texts(real_plan, done[index]["pairs"])
    return [{key: value for key, value in result.items() if key != "pairs"} for result in done]


def _run(stage: AnyStage, model: Graft, plan: Plan, checkpointer: Checkpointer) -> dict[str, Any]:
    match stage:
        case Train():
            objective = CrossEntropy(stage.part, plan.settings.label_smoothing)
            history = (trainer := Trainer(model, stage, plan, objective)).fit(checkpointer)
            steps = trainer.step if plan.deadline else plan.schedule.steps
            return {"train": stage.only or stage.part, "steps": steps, "history": history}
        case Choose():
            return {"choose": stage.name, "losses": choose(model, stage, plan)}
        case TuneWeights():
            return tune_weights(model, stage, plan)
        case SearchCue():
            return search_cue(model, stage, plan)
        case SelfLabel():
            return stage.run(model, plan)
        case BackTranslate():
            reverse_plan = stage.plan_reverse(model, plan)
            reverse_plan.deadline = plan.deadline.share(1 - OTHER_STAGE)
            reverse = build(reverse_plan, model.device)
            nested = checkpointer.nested(f"reverse-{stage.round + 1}")
            measured = run_stages(reverse, reverse_plan, nested, save_last=True)
            return {"reverse": measured, **stage.back_translate(reverse, plan)}

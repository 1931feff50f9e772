"""Runs the preparations and a method's stages in their order, starting where an earlier run stopped."""

from dataclasses import replace
from typing import Any

import torch

from graftlm.core.messages import note
from graftlm.methods.base import CustomStage, Train
from graftlm.model.graft import Graft
from graftlm.storage.folder import PREPARED
from graftlm.training.clock import OTHER_STAGE, PREPARING_SHARE
from graftlm.training.loop.trainer import Trainer
from graftlm.training.objectives.base import choose_objective
from graftlm.training.prepare.base import Preparation, RunContext, TrainingSet, preparations
from graftlm.training.prepare.results import result_of, with_result

AnyStage = Train | CustomStage | Preparation


def prepare(context: RunContext) -> TrainingSet:
    """Runs the preparations that need only the table. Their results have a checkpoint of their own."""
    choose_objective(context.plan).check(context.plan)
    data, checkpointer = TrainingSet.of(context.plan), context.checkpointer.nested(PREPARED)
    checkpointer.restore()
    results = {result["name"]: result for result in checkpointer.done}
    for name, step in _in_order(context):
        if step.needs == "table" and name not in results and step.applies(data.examples, context):
            own = replace(context, deadline=context.deadline.share(PREPARING_SHARE))
            results[name] = result_of(step, data, own) | {"name": name}
            checkpointer.done.append(results[name])
            checkpointer.save({})
        if name in results:
            data = with_result(step, results[name], data, context.plan)
    return data


def run_stages(model: Graft, given: TrainingSet, context: RunContext, save_last: bool = False) -> list[dict[str, Any]]:
    """Returns what each stage measured. Each stage ends with a checkpoint, but the last only with `save_last`."""
    stages, checkpointer, data = _stages(model, given, context), context.checkpointer, given
    checkpointer.restore(model)
    if done := checkpointer.done:
        note(f"Resuming after stage {len(done)} of {len(stages)}.")
    for index, stage in enumerate(stages):
        if index == len(done):
            if len(stages) > 1:
                note(f"Stage {index + 1} of {len(stages)}: {stage.title}")
            if index:  # Each stage is seeded, so that a resumed run draws what an uninterrupted one does.
                torch.manual_seed(context.plan.settings.seed + index)
            deadline = context.deadline.share(_time(stage) / sum(map(_time, stages[index:])))
            own = replace(context, deadline=deadline, model=model, round=stages[:index].count(stage))
            if isinstance(stage, Preparation):
                done.append(result_of(stage, given, own))
            elif isinstance(stage, Train):
                done.append(_train(stage, model, data, own))
            else:
                done.append(stage.run(model, data, own))
            if save_last or index + 1 < len(stages):
                checkpointer.save(model.trainable_state_dict())
                checkpointer.signals.release()
        if isinstance(stage, Preparation):
            data = with_result(stage, done[index], given, context.plan)
    return checkpointer.measured


def _in_order(context: RunContext) -> list[tuple[str, Preparation]]:
    steps = {} if context.plan.spec.tune == "none" else preparations.all()
    return sorted(steps.items(), key=lambda item: item[1].order)


def _stages(model: Graft, data: TrainingSet, context: RunContext) -> list[AnyStage]:
    own, stages = model.method_spec.stages, list[AnyStage]()
    for step in (step for _, step in _in_order(context) if step.needs != "table"):
        for _ in range(step.applies(data.examples, context)):
            if step.needs == "trained model" and not stages:
                stages += own
            stages += [step, *own]
    return stages or list(own)


def _time(stage: AnyStage) -> float:
    if isinstance(stage, Preparation):
        return stage.time
    return 1 if isinstance(stage, Train) else OTHER_STAGE


def _train(stage: Train, model: Graft, data: TrainingSet, context: RunContext) -> dict[str, Any]:
    checkpointer = context.checkpointer
    checkpointer.stopped_at = 0  # A second Ctrl-C may come in the middle of an update.
    trainer = Trainer(choose_objective(context.plan)(model, stage, context.plan, data), context.deadline)
    history = trainer.fit(checkpointer)
    if history and not stage.part:  # A stop before the next such stage leaves this model.
        checkpointer.stopped_at = history[-1]["step"]
    steps = trainer.step if context.deadline else data.schedule.steps
    return {"train": stage.only or stage.part, "steps": steps, "history": history}

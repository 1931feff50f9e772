"""Runs the preparations and a method's stages in their order, starting where an earlier run stopped."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from graftlm.core.messages import note
from graftlm.methods.base import CustomStage, Train
from graftlm.model.graft import Graft
from graftlm.storage.folder import PREPARED
from graftlm.tables.examples import Example
from graftlm.training.clock import OTHER_STAGE, PREPARING_SHARE
from graftlm.training.loop.trainer import Trainer
from graftlm.training.objectives.base import choose_objective
from graftlm.training.prepare.base import Examples, Preparation, RunContext, TrainingSet, preparations

AnyStage = Train | CustomStage | Preparation
SAME_AS = "same_as_row"  # A stored cell with this key is that of a row which the preparation was given.


def prepare(context: RunContext) -> TrainingSet:
    """Runs the preparations that need only the table. Their results have a checkpoint of their own."""
    choose_objective(context.plan)  # An unknown name must fail before the slow work.
    data, checkpointer = TrainingSet.of(context.plan), context.checkpointer.nested(PREPARED)
    checkpointer.restore()
    results = {result["name"]: result for result in checkpointer.done}
    for name, step in _in_order():
        if step.needs == "table" and name not in results and step.applies(data.examples, context):
            own = replace(context, deadline=context.deadline.share(PREPARING_SHARE))
            results[name] = {"name": name} | _make(step, data, own)
            checkpointer.done.append(results[name])
            checkpointer.save({})
        if name in results:
            data = _apply(step, results[name], data, context)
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
                done.append(_make(stage, given, own))
            elif isinstance(stage, Train):
                done.append(_train(stage, model, data, own))
            else:
                done.append(stage.run(model, data, own))
            if save_last or index + 1 < len(stages):
                checkpointer.save(model.trainable_state_dict())
                checkpointer.signals.release()
        if isinstance(stage, Preparation):
            data = _apply(stage, done[index], given, context)
    return checkpointer.measured


def _in_order() -> list[tuple[str, Preparation]]:
    return sorted(preparations.all().items(), key=lambda item: item[1].order)


def _stages(model: Graft, data: TrainingSet, context: RunContext) -> list[AnyStage]:
    own, stages = model.method_spec.stages, list[AnyStage]()
    for step in (step for _, step in _in_order() if step.needs != "table"):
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


def _make(step: Preparation, data: TrainingSet, context: RunContext) -> dict[str, Any]:
    """Returns the result as JSON. A row or a cell that was given, which may be a picture, is stored as its place."""
    given = replace(data.examples, train=list(data.train.examples))
    rows = [example.inputs for example in (*given.train, *given.valid)]
    row_places = {id(row): place for place, row in enumerate(rows)}
    cell_places = {(name, id(cell)): {SAME_AS: place} for place, row in enumerate(rows) for name, cell in row.items()}

    def stored(example: Example) -> dict[str, Any]:
        cells = {name: cell_places.get((name, id(cell)), cell) for name, cell in example.inputs.items()}
        inputs = row_places.get(id(example.inputs), cells)
        return {"inputs": inputs, "references": example.references, "place": example.place}

    made = step.make(given, context)
    return {
        **made.measured,
        "examples": {"train": list(map(stored, made.train)), "valid": list(map(stored, made.valid))},
    }


def _apply(step: Preparation, result: Mapping[str, Any], data: TrainingSet, context: RunContext) -> TrainingSet:
    """Every run reads a result from its stored form, so a resumed run trains on just what the first did."""
    rows = [example.inputs for example in (*data.train.examples, *data.examples.valid)]

    def cell_of(name: str, stored: Any) -> Any:
        return rows[stored[SAME_AS]][name] if isinstance(stored, dict) and SAME_AS in stored else stored

    def restored(stored: Mapping[str, Any]) -> Example:
        cells = stored["inputs"]
        inputs = rows[cells] if isinstance(cells, int) else {name: cell_of(name, cells[name]) for name in cells}
        return Example(inputs, stored["references"], stored["place"])

    train, valid = (list(map(restored, result["examples"][part] or ())) for part in ("train", "valid"))
    measured = {key: value for key, value in result.items() if key != "examples"}
    data = replace(data, measured={**data.measured, **measured})
    return step.training_set(data, Examples(train, valid, measured), context.plan)

"""The training loop: updates, validation, early stopping and the best weights."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.console import note, progress, shorten, warn
from graftlm.core.distributed import ALONE, asks_for_fsdp, team
from graftlm.core.errors import GraftError
from graftlm.decoding.interface import Scorer
from graftlm.decoding.scoring import NotNumbers
from graftlm.evaluation.likelihood import losses, per_token
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import search
from graftlm.methods.base import Train
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import TokenizedExample
from graftlm.training.checkpointer import Checkpointer
from graftlm.training.plan import Plan
from graftlm.training.sampler import batches
from graftlm.training.sharding import copy_from_first
from graftlm.training.state import State
from graftlm.training.step import Updater

MAX_FAILED_UPDATES = 20  # in a row
SAMPLE_TOKENS = 48


def validation_loss(runtime: Runtime, valid: Sequence[TokenizedExample], part: str = "") -> float:
    try:
        return per_token(losses(runtime, valid, part=part).sum(0))
    except NotNumbers:
        return math.inf


def fit(
    model: Graft, stage: Train, plan: Plan, settings: TrainSettings, checkpointer: Checkpointer
) -> list[dict[str, Any]]:
    """Returns the losses at each validation."""
    update = Updater(model, stage, settings, plan.schedule)
    state = State(update)
    copy_from_first(state.tensors.values())
    with update.others_fixed(), update.shards.of(model) if _shards(model, settings) else nullcontext():
        checkpointer.begin(state)
        stream = batches(plan, settings, state.step)
        model.train()
        with progress("Training", plan.schedule.steps - state.step) as advance:
            while not state.course.over:
                _step(state, update(next(stream)), plan, checkpointer)
                recent = state.course.recent[-20:]
                advance(status=f"(loss {sum(recent) / len(recent):.3f})" if recent else "")
                checkpointer.after_step(state)
        model.eval()
        if plan.valid and not state.best:
            _diverged(state)
        if state.best and state.course.best_step != state.step:
            note(f"Keeping the weights of step {state.course.best_step}, which had the lowest validation loss.")
            state.restore_best()
    return state.course.history


def _shards(model: Graft, settings: TrainSettings) -> bool:
    if team().world_size == 1 or not (settings.shard or asks_for_fsdp()):
        return False
    if not (model.lm.tuned and model.lm.blocks_path and any(own.requires_grad for own in model.lm.parameters())):
        note("Nothing is sharded: that saves the gradients and the optimiser's state of an LM that is fully tuned.")
        return False
    return True


def _step(state: State, loss: float | None, plan: Plan, checkpointer: Checkpointer) -> None:
    """Takes note of an update, and validates when that is due."""
    course, schedule, update = state.course, plan.schedule, state.update
    prefix = f"{update.part}/" * bool(update.part)
    rate = max(group["lr"] for group in update.optimizer.param_groups)
    checkpointer.log({f"{prefix}train_loss": loss, f"{prefix}highest_rate": rate}, state.step)
    course.failed = course.failed + 1 if loss is None else 0
    course.recent += [] if loss is None else [loss]
    course.over = state.step == schedule.steps
    if course.failed >= min(MAX_FAILED_UPDATES, schedule.steps):
        _diverged(state)
        course.over = True
    elif course.over or state.step % schedule.validate_every == 0:
        update.model.eval()
        course.history.append(_validate(state, plan))
        update.model.train()
        checkpointer.log({f"{prefix}valid_loss": course.history[-1].get("valid_loss")}, state.step)
        course.recent = []
        if course.misses >= update.settings.patience and not course.over:
            note(f"Stopping early: {course.misses} validations in a row were no better.")
            course.over = True


def _diverged(state: State) -> None:
    message = (
        f"The loss or its gradients became infinite or NaN by step {state.step}. "
        "Lower --lr, or --set precision=float32."
    )
    if not state.best:
        raise GraftError(f"{message} Nothing was saved.")
    warn(message)


def _validate(state: State, plan: Plan) -> dict[str, Any]:
    model, part, recent, sharded = state.update.model, state.update.part, state.course.recent, state.update.shards
    entry: dict[str, Any] = {"step": state.step, "train_loss": sum(recent) / len(recent) if recent else None}
    line = f"Step {state.step}/{plan.schedule.steps}:" + (f" training loss {entry['train_loss']:.3f}" if recent else "")
    if plan.valid:
        # Shards need every process in every pass, so then each scores all the rows.
        own = validation_loss(Runtime.of(model, distributed=ALONE if sharded else team()), plan.valid, part)
        state.offer(loss := team().on_main_process(lambda: own))
        entry["valid_loss"] = loss if math.isfinite(loss) else None
        line += f", validation loss {loss:.3f}"
    note(line)
    if not (sharded or isinstance(model.method.get_submodule(part), Scorer)):
        _show_sample(model, part, plan, state.step)
    return entry


def _show_sample(model: Graft, part: str, plan: Plan, step: int) -> None:
    shown = plan.valid or plan.train
    row = shown[step // plan.schedule.validate_every * 7 % len(shown)].example
    defaults = model.spec.decoding
    quick = defaults.replace(
        beams=1, n=1, seed=step, min_new_tokens=0, max_new_tokens=min(defaults.max_new_tokens, SAMPLE_TOKENS)
    )
    try:
        text = model.template.text(search(Runtime.of(model), {0: row.inputs}, quick, part)[0][0].tokens)
    except NotNumbers:
        return
    given = "; ".join(f"{name}: {value}" for name, value in model.columns.to_text(row.inputs).items()) or row.place
    note(f"  {shorten(given, 160)}\n  -> {shorten(text, 200)}")

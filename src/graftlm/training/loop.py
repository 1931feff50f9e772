"""The training loop: batches, validation, early stopping and the best weights."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graftlm.config.training import TrainSettings
from graftlm.core.console import note, progress, shorten, warn
from graftlm.data.batches import shuffled_batches
from graftlm.decoding.interface import Scorer
from graftlm.decoding.scoring import NotNumbers
from graftlm.errors import GraftError
from graftlm.evaluation.likelihood import losses, per_token
from graftlm.methods.needs import Train
from graftlm.model.graft import Graft
from graftlm.model.speller import Spelled
from graftlm.model.writing import write
from graftlm.training.plan import Plan
from graftlm.training.renaming import Renamer
from graftlm.training.update import Pair, Updater

MAX_FAILED_UPDATES = 20  # in a row
SAMPLE_TOKENS = 48


def batches(plan: Plan, settings: TrainSettings) -> Iterator[list[Pair]]:
    """Epoch after epoch. Some rows lose all their inputs together; dropping single ones would teach invention."""
    rename = Renamer(plan.speller, plan.train, settings.rename_share)
    if rename.columns:
        note(f"Targets quote {', '.join(map(repr, rename.columns))}: some rows get made-up values, to teach copying.")
    places = [(item, index) for item in plan.train for index in range(len(item.targets))]
    lengths = [item.source_length + len(item.targets[index]) for item, index in places]

    def draw(item: Spelled, index: int, chance: random.Random) -> Pair:
        null = chance.random() < settings.null_share
        if not null and (renamed := rename(item.example, item.example.references[index], chance)):
            item, index = renamed, 0
        target = item.targets[index]
        return Pair({} if null else item.example.inputs, target, item.source_length + len(target))

    for epoch in itertools.count():
        chance = random.Random(f"{settings.seed} {epoch}")
        for batch in shuffled_batches(lengths, plan.schedule.batch_size, chance):
            yield [draw(*places[place], chance) for place in batch]


def validation_loss(model: Graft, valid: Sequence[Spelled], part: str = "") -> float:
    try:
        return per_token(losses(model, valid, part=part).sum(0))
    except NotNumbers:
        return math.inf


class Best:
    """The weights with the lowest validation loss so far."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self.copies: list[torch.Tensor] = []
        self.loss, self.step, self.misses = math.inf, 0, 0

    def offer(self, loss: float, step: int) -> None:
        if loss < self.loss:
            self.loss, self.step, self.misses = loss, step, 0
            self.copies.clear()
            self.copies += [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]
        else:
            self.misses += 1

    def restore(self) -> None:
        for tensor, copy in zip(self.tensors, self.copies, strict=True):
            tensor.data.copy_(copy)


def fit(model: Graft, stage: Train, plan: Plan, settings: TrainSettings) -> list[dict[str, Any]]:
    """Returns the losses at each validation."""
    schedule, part = plan.schedule, stage.part
    update = Updater(model, stage, settings, schedule)
    best = Best([*update.weights, *model.own_weights().values()])
    stream = batches(plan, settings)
    history: list[dict[str, Any]] = []
    recent: list[float] = []
    failed = 0
    model.train()
    with progress("Training", schedule.steps) as advance, update.others_fixed():
        for step in range(1, schedule.steps + 1):
            loss = update(next(stream))
            failed = failed + 1 if loss is None else 0
            recent += [] if loss is None else [loss]
            advance(status=f"(loss {sum(recent[-20:]) / len(recent[-20:]):.3f})" if recent else "")
            if failed >= min(MAX_FAILED_UPDATES, schedule.steps):
                _diverged(step, best)
                break
            if step % schedule.validate_every == 0 or step == schedule.steps:
                model.eval()
                history.append(_validate(model, part, plan, step, recent, best))
                model.train()
                recent = []
                if best.misses >= settings.patience and step < schedule.steps:
                    note(f"Stopping early: {best.misses} validations in a row were no better.")
                    break
    model.eval()
    if plan.valid and not best.copies:
        _diverged(step, best)
    if best.copies and best.step != step:
        note(f"Keeping the weights of step {best.step}, which had the lowest validation loss.")
        best.restore()
    return history


def _diverged(step: int, best: Best) -> None:
    message = (
        f"The loss or its gradients became infinite or NaN by step {step}. Lower --lr, or --set precision=float32."
    )
    if not best.copies:
        raise GraftError(f"{message} Nothing was saved.")
    warn(message)


def _validate(model: Graft, part: str, plan: Plan, step: int, recent: list[float], best: Best) -> dict[str, Any]:
    entry: dict[str, Any] = {"step": step, "train_loss": sum(recent) / len(recent) if recent else None}
    line = f"Step {step}/{plan.schedule.steps}:" + (f" training loss {entry['train_loss']:.3f}" if recent else "")
    if plan.valid:
        loss = validation_loss(model, plan.valid, part)
        best.offer(loss, step)
        entry["valid_loss"] = loss if math.isfinite(loss) else None
        line += f", validation loss {loss:.3f}"
    note(line)
    if isinstance(model.method.get_submodule(part), Scorer):
        return entry
    shown = plan.valid or plan.train
    row = shown[step // plan.schedule.validate_every * 7 % len(shown)].example
    defaults = model.spec.decoding
    quick = defaults.replace(
        beams=1, n=1, seed=step, min_new_tokens=0, max_new_tokens=min(defaults.max_new_tokens, SAMPLE_TOKENS)
    )
    try:
        text = write(model, [row.inputs], quick, part)[0].text
    except NotNumbers:
        return entry
    given = "; ".join(f"{name}: {value}" for name, value in model.columns.spell(row.inputs).items()) or row.place
    note(f"  {shorten(given, 160)}\n  -> {shorten(text, 200)}")
    return entry

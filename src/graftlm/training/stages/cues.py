"""Cue search: the best of a list, and then better ones that differ in a single token."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from graftlm.core.console import note, progress
from graftlm.core.views import sample
from graftlm.decoding.interface import Source, Targets
from graftlm.methods.base import SearchCue
from graftlm.model.graft import Graft
from graftlm.training.plan import Plan

MAX_PASSES = 3
CUES_AT_ONCE = 16
Cue = tuple[int, ...]


class Cued(Protocol):
    def listed_cues(self) -> list[list[int]]: ...

    def cue_losses(self, source: Source, targets: Targets, cues: Sequence[Sequence[int]]) -> list[float]: ...

    def set_cue(self, ids: Sequence[int]) -> None: ...


def search_cue(model: Graft, stage: SearchCue, plan: Plan) -> dict[str, Any]:
    """Nothing trains, so the training rows serve where there are no validation rows."""
    method: Cued = model.method  # type: ignore[assignment]
    rows = [item for item in plan.valid or sample(plan.train) if item.example.inputs]
    rows = random.Random(0).sample(rows, min(len(rows), stage.rows))
    tokens = max(1, sum(len(item.targets[0]) for item in rows))
    losses: dict[Cue, float] = {}

    def best_of(cues: Sequence[Cue]) -> Cue:
        new = [cue for cue in dict.fromkeys(cues) if cue not in losses]
        losses.update(dict.fromkeys(new, 0.0))
        with progress("Trying cues", len(rows)) as advance, model.running():
            for item in rows:
                source, targets = model.source([item.example.inputs]), Targets(item.targets[:1], [0])
                for some in (new[start : start + CUES_AT_ONCE] for start in range(0, len(new), CUES_AT_ONCE)):
                    for cue, loss in zip(some, method.cue_losses(source, targets, some), strict=True):
                        losses[cue] += loss / tokens
                advance()
        return min(cues, key=losses.__getitem__)

    listed = [tuple(cue) for cue in method.listed_cues()]
    best = best_of(listed)
    for _ in range(MAX_PASSES if stage.swaps else 0):
        start = best
        for place in range(len(best)):
            others = _neighbours(model, best[place], stage.swaps)
            best = best_of([best, *((*best[:place], token, *best[place + 1 :]) for token in others)])
        if best == start:
            break
    method.set_cue(best)
    to_text = model.template.tokenizer.decode
    note(f"Chose the cue {to_text(best)!r} of {len(losses)} tried, with loss {losses[best]:.3f}.")
    return {"cue": to_text(best), "loss": losses[best], "listed": {to_text(cue): losses[cue] for cue in listed}}


@torch.no_grad()
def _neighbours(model: Graft, token: int, count: int) -> list[int]:
    """The ordinary tokens whose embeddings are nearest to that of `token`."""
    table = model.lm.model.get_input_embeddings().weight[: model.lm.vocabulary_size]
    nearness = (table @ table[token]).float() / table.norm(dim=1).float().clamp(min=1e-9)
    barred = {token, *model.template.tokenizer.markers.values()}
    nearest = nearness.topk(min(count + len(barred), len(table))).indices.tolist()
    return [other for other in nearest if other not in barred][:count]

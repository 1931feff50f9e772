"""The stages that train nothing, and choose a few numbers or a cue on the validation rows."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.core.console import note, progress, warn
from graftlm.core.distributed import team
from graftlm.core.views import sample
from graftlm.data.examples import merge_equal
from graftlm.decoding.interface import Source, Targets
from graftlm.decoding.search import Hypothesis
from graftlm.evaluation.metrics import metrics
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import search
from graftlm.methods.base import Choose, SearchCue, TuneWeights
from graftlm.model.graft import Graft
from graftlm.training.plan import Plan
from graftlm.training.trainer import validation_loss


class Reranker(Protocol):
    weights: Tensor

    def proposing(self, settings: Decoding) -> Decoding: ...

    def features(self, source: Source, examples: Sequence[int], texts: Sequence[Hypothesis]) -> Tensor: ...

    def combine(self, features: Sequence[Tensor], weights: Tensor) -> Tensor: ...


def choose(model: Graft, stage: Choose, plan: Plan) -> list[tuple[float, float]]:
    weight = model.method.get_buffer(stage.name)
    if getattr(model.method.options, stage.name) is not None:
        return []
    if not plan.valid:
        _untuned({stage.name: weight.item()})
        return []
    tried = []
    for value in stage.values:
        weight.fill_(value)
        tried.append((value, validation_loss(Runtime.of(model, distributed=team()), plan.valid)))
    value, loss = min(tried, key=lambda pair: pair[1])
    weight.fill_(value)
    note(f"Chose {stage.name} {value:g}, with validation loss {loss:.3f}.")
    return tried


def tune_weights(model: Graft, stage: TuneWeights, plan: Plan, seed: int) -> dict[str, Any]:
    """The texts are written once, and each draw reranks them."""
    method: Reranker = model.method  # type: ignore[assignment]
    free = [index for index, name in enumerate(stage.names) if getattr(model.method.options, name) is None]
    if free and not plan.valid:
        _untuned({stage.names[index]: method.weights[index].item() for index in free})
    if not (free and plan.valid):
        return {"weights": dict(zip(stage.names, method.weights.tolist(), strict=True))}
    metric = metrics[stage.metric]()
    features, counts, owners = _candidates(model, stage, plan, seed)
    drawn = np.random.default_rng(seed).uniform(0, stage.highest, (stage.draws, len(free)))
    draws = method.weights.cpu().repeat(stage.draws + 2, 1)  # the first two: the untuned weights, and the neutral
    draws[1, free], draws[2:, free] = draws.new_tensor(stage.neutral)[free], draws.new_tensor(drawn)
    groups = [np.flatnonzero(owners == example) for example in np.unique(owners)]
    scores = []
    for weights in draws:
        ranks = method.combine(features.unbind(1), weights).numpy()
        scores.append(metric.score(counts[[own[ranks[own].argmax()] for own in groups]].sum(0)))
    method.weights.copy_(draws[int(np.argmax(scores))])
    chosen = dict(zip(stage.names, method.weights.tolist(), strict=True))
    direct = metric.score(counts[[own[0] for own in groups]].sum(0))
    note(
        f"Chose {', '.join(f'{name} {value:.2f}' for name, value in chosen.items())}: validation {stage.metric} "
        f"{max(scores):.1f}, and {direct:.1f} without reranking."
    )
    return {"weights": chosen, "metric": stage.metric, "score": max(scores), "direct_score": direct}


def _candidates(model: Graft, stage: TuneWeights, plan: Plan, seed: int) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """For each candidate text: its features, its metric's counts, and its example."""
    method: Reranker = model.method  # type: ignore[assignment]
    examples = [item.example for item in plan.valid]
    examples = examples if model.spec.few_inputs else merge_equal(examples)
    examples = random.Random(seed).sample(examples, min(len(examples), stage.rows))
    rows = dict(enumerate(example.inputs for example in examples))
    settings = method.proposing(model.spec.decoding.replace(seed=seed, guidance=1.0))
    found = search(Runtime.of(model, distributed=team()), rows, settings, part="direct")
    with model.running():
        features = [method.features(model.source([rows[i]]), [0] * len(found[i]), found[i]).cpu() for i in rows]
    texts = [model.template.text(text.tokens) for index in rows for text in found[index]]
    owners = [index for index in rows for _ in found[index]]
    counts = metrics[stage.metric]().counts(texts, [examples[index].references for index in owners])
    return torch.cat(features), counts, np.array(owners)


def _untuned(weights: dict[str, float]) -> None:
    kept = ", ".join(f"{name} stays at {value:.3g}" for name, value in weights.items())
    warn(f"With no validation rows, {kept}. Give --valid, or --set {next(iter(weights))}=X.")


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

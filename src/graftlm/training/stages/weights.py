"""Stages that set a few numbers from the validation rows."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.core.console import note, warn
from graftlm.core.distributed import team
from graftlm.data.examples import merge_equal
from graftlm.decoding.interface import Source
from graftlm.decoding.search import Hypothesis
from graftlm.evaluation.metrics import metrics
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import search
from graftlm.methods.base import Choose, TuneWeights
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

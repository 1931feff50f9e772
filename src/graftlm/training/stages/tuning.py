"""The stages that train nothing, and choose a few numbers or a cue on the validation rows."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from graftlm.config.settings import Decoding
from graftlm.core.messages import note, progress, warn
from graftlm.core.views import sample
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import search
from graftlm.evaluation.metrics import Metric, metrics
from graftlm.methods.base import Choose, SearchCue, TuneWeights
from graftlm.model.graft import Graft
from graftlm.search.interface import Source, Targets
from graftlm.search.search import Hypothesis
from graftlm.tables.examples import Example, merge_equal
from graftlm.training.loop.trainer import FEWEST_VALID, validation_loss
from graftlm.training.plan import Plan

FOLDS, PERMUTATIONS, SIGNIFICANCE = 5, 1000, 0.05  # These set the test of whether tuned weights are clearly better.
MAX_PASSES = 3  # How often the cue search goes over the tokens of its best cue.
CUES_AT_ONCE = 16
Cue = tuple[int, ...]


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
        _warn_untuned({stage.name: weight.item()})
        return []
    tried, loss_on = [], partial(validation_loss, Runtime.of(model, distributed=plan.distributed))
    valid = plan.deadline.share(1 / len(stage.values)).most(plan.valid, loss_on, FEWEST_VALID)
    for value in stage.values:
        weight.fill_(value)
        tried.append((value, loss_on(valid)))
    value, loss = min(tried, key=lambda pair: pair[1])
    weight.fill_(value)
    note(f"Chose {stage.name} {value:g}, with validation loss {loss:.3f}.")
    return tried


def tune_weights(model: Graft, stage: TuneWeights, plan: Plan) -> dict[str, Any]:
    """Generates the candidates once, and reranks them with each draw of the weights that the user left free."""
    method: Reranker = model.method  # type: ignore[assignment]
    free = [index for index, name in enumerate(stage.names) if getattr(model.method.options, name) is None]
    draws = method.weights.cpu().repeat(stage.draws + 2, 1)  # Row 0 is neutral, and row 1 has the method's defaults.
    draws[0, free] = draws.new_tensor(stage.neutral)[free]
    method.weights.copy_(draws[0])
    if free and not plan.valid:
        _warn_untuned({stage.names[index]: stage.neutral[index] for index in free})
    if not (free and plan.valid):
        return {"weights": dict(zip(stage.names, method.weights.tolist(), strict=True))}
    rng, metric = np.random.default_rng(plan.settings.seed), metrics[stage.metric]()
    draws[2:, free] = draws.new_tensor(rng.uniform(0, stage.highest, (stage.draws, len(free))))
    examples = [item.example for item in plan.valid]
    examples = examples if model.spec.few_inputs else list(merge_equal(examples))
    examples = random.Random(plan.settings.seed).sample(examples, min(len(examples), stage.rows))
    examples = list(plan.deadline.most(examples, lambda some: _rerank(model, stage, plan, some, draws), FOLDS))
    counts, direct_counts = _rerank(model, stage, plan, examples, draws)
    # BLEU gives 0 even to the references if none has four words, and would then reward any text that is longer.
    perfect = metric.counts([item.references[0] for item in examples], [item.references for item in examples])
    best = _best_draw(metric, counts) if metric.score(perfect.sum(0)) and _beats_neutral(metric, counts, rng) else 0
    method.weights.copy_(draws[best])
    chosen = dict(zip(stage.names, method.weights.tolist(), strict=True))
    score, direct = metric.score(counts[best].sum(0)), metric.score(direct_counts.sum(0))
    note(
        f"Chose {', '.join(f'{name} {value:.2f}' for name, value in chosen.items())}: validation {stage.metric} "
        f"{score:.1f}, and {direct:.1f} without reranking." + " No other weights were clearly better." * (not best)
    )
    return {"weights": chosen, "metric": stage.metric, "score": score, "direct_score": direct}


def _rerank(
    model: Graft, stage: TuneWeights, plan: Plan, examples: Sequence[Example], draws: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the metric's counts for the texts that each draw picks, [draws, rows, C], and without reranking."""
    method: Reranker = model.method  # type: ignore[assignment]
    rows = dict(enumerate(example.inputs for example in examples))
    settings = method.proposing(model.spec.decoding.replace(seed=plan.settings.seed, guidance=1.0))
    found = search(Runtime.of(model, distributed=plan.distributed), rows, settings, stage.part)
    with model.running():
        features = [method.features(model.encode_rows([rows[i]]), [0] * len(found[i]), found[i]).cpu() for i in rows]
    texts = [model.template.text(text.tokens) for index in rows for text in found[index]]
    references = [examples[index].references for index in rows for _ in found[index]]
    counts, sizes = metrics[stage.metric]().counts(texts, references), [len(found[index]) for index in rows]
    columns, starts = torch.cat(features).unbind(1), np.cumsum([0, *sizes[:-1]])
    scores = torch.stack([method.combine(columns, weights) for weights in draws])  # [draws, texts]
    picks = torch.stack([row.argmax(1) for row in scores.split(sizes, 1)], 1).numpy()
    return counts[starts + picks], counts[starts]


def _best_draw(metric: Metric, counts: np.ndarray) -> int:
    return int(np.argmax([metric.score(sums) for sums in counts.sum(1)]))


def _beats_neutral(metric: Metric, counts: np.ndarray, rng: np.random.Generator) -> bool:
    """Tests whether the best draw does significantly better than draw 0, by a paired permutation test.

    The best of many draws is lucky on the rows that chose it, so each row is judged with the best on other rows.
    """
    folds, held_out = np.arange(counts.shape[1]) % FOLDS, counts[0].copy()
    for fold in np.unique(folds):
        held_out[folds == fold] = counts[_best_draw(metric, counts[:, folds != fold]), folds == fold]
    swaps = rng.random((PERMUTATIONS, len(folds), 1)) < 0.5
    mixed = np.array([metric.score(sums) for sums in np.where(swaps, counts[0], held_out).sum(1)])
    return bool(np.mean(mixed >= metric.score(held_out.sum(0))) < SIGNIFICANCE)


def _warn_untuned(weights: dict[str, float]) -> None:
    kept = ", ".join(f"{name} stays at {value:.3g}" for name, value in weights.items())
    warn(f"With no validation rows, {kept}. Give --valid, or --set {next(iter(weights))}=X.")


class Cued(Protocol):
    def listed_cues(self) -> list[list[int]]: ...

    def cue_losses(self, source: Source, targets: Targets, cues: Sequence[Sequence[int]]) -> list[float]: ...

    def set_cue(self, ids: Sequence[int]) -> None: ...


def search_cue(model: Graft, stage: SearchCue, plan: Plan) -> dict[str, Any]:
    """Finds the best listed cue, and then better ones that differ from it in a single token."""
    method: Cued = model.method  # type: ignore[assignment]
    rows = [item for item in plan.valid or sample(plan.train) if item.example.inputs]  # Nothing has trained on them.
    rows = random.Random(0).sample(rows, min(len(rows), stage.rows))
    tokens = max(1, sum(len(item.targets[0]) for item in rows))
    losses: dict[Cue, float] = {}

    def best_of(cues: Sequence[Cue]) -> Cue:
        new = [cue for cue in dict.fromkeys(cues) if cue not in losses]
        losses.update(dict.fromkeys(new, 0.0))
        with progress("Trying cues", len(rows)) as advance, model.running():
            for item in rows:
                source, targets = model.encode_rows([item.example.inputs]), Targets(item.targets[:1], [0])
                for some in (new[start : start + CUES_AT_ONCE] for start in range(0, len(new), CUES_AT_ONCE)):
                    for cue, loss in zip(some, method.cue_losses(source, targets, some), strict=True):
                        losses[cue] += loss / tokens
                advance()
        return min(cues, key=losses.__getitem__)

    listed = [tuple(cue) for cue in method.listed_cues()]
    best = best_of(listed)
    for _ in range(MAX_PASSES if stage.swaps else 0):
        start = best
        for place in (place for place in range(len(best)) if plan.deadline.left()):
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
    """Returns the ordinary tokens whose embeddings are nearest to that of `token`."""
    table = model.lm.model.get_input_embeddings().weight[: model.lm.vocabulary_size]
    nearness = (table @ table[token]).float() / table.norm(dim=1).float().clamp(min=1e-9)
    barred = {token, *model.template.tokenizer.markers.values()}
    nearest = nearness.topk(min(count + len(barred), len(table))).indices.tolist()
    return [other for other in nearest if other not in barred][:count]

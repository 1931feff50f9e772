"""Tunes the weights by which the noisy channel reranks its texts, on the validation rows."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftlm.core.messages import note, warn
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import search
from graftlm.evaluation.metrics import Metric, metrics
from graftlm.model.graft import Graft
from graftlm.tables.examples import Example, merge_equal
from graftlm.training.prepare.base import RunContext, TrainingSet

FOLDS, PERMUTATIONS, SIGNIFICANCE = 5, 1000, 0.05  # These set the test of whether tuned weights are clearly better.
DRAWS, HIGHEST = 1000, 3.0
# The weights before tuning are fairseq's for German to English.
WEIGHTS = {"channel_weight": 0.3, "lm_weight": 0.5, "length_weight": 0.21}


def tune_weights(model: Graft, data: TrainingSet, context: RunContext) -> dict[str, Any]:
    """Generates the candidates once, and reranks them with each draw of the weights that the user left free."""
    method: Any = model.method
    options, names, seed = method.options, list(WEIGHTS), context.plan.settings.seed
    neutral = (0.0, 0.0, float(options.search == "rerank"))  # These keep the order in which the texts were proposed.
    free = [index for index, name in enumerate(names) if getattr(options, name) is None]
    draws = method.weights.cpu().repeat(DRAWS + 2, 1)  # Row 0 is neutral, and row 1 has the method's defaults.
    draws[0, free] = draws.new_tensor(neutral)[free]
    method.weights.copy_(draws[0])
    if free and not data.valid:
        warn_untuned({names[index]: neutral[index] for index in free})
    if not (free and data.valid):
        return {"weights": dict(zip(names, method.weights.tolist(), strict=True))}
    rng, metric = np.random.default_rng(seed), metrics[options.tuning_metric]()
    draws[2:, free] = draws.new_tensor(rng.uniform(0, HIGHEST, (DRAWS, len(free))))
    examples = data.examples.valid if model.spec.few_inputs else merge_equal(data.examples.valid)
    examples = random.Random(seed).sample(examples, min(len(examples), options.tuning_rows))
    examples = context.deadline.most(examples, lambda some: _rerank(model, context, metric, some, draws), FOLDS)
    counts, direct_counts = _rerank(model, context, metric, examples, draws)
    # BLEU gives 0 even to the references if none has four words, and would then reward any text that is longer.
    perfect = metric.counts([item.references[0] for item in examples], [item.references for item in examples])
    best = _best_draw(metric, counts) if metric.score(perfect.sum(0)) and _beats_neutral(metric, counts, rng) else 0
    method.weights.copy_(draws[best])
    chosen = dict(zip(names, method.weights.tolist(), strict=True))
    score, direct = metric.score(counts[best].sum(0)), metric.score(direct_counts.sum(0))
    shown = ", ".join(f"{name} {value:.2f}" for name, value in chosen.items())
    tie = "" if best else " No other weights were clearly better."
    note(f"Chose {shown}: validation {options.tuning_metric} {score:.1f}, and {direct:.1f} without reranking.{tie}")
    return {"weights": chosen, "metric": options.tuning_metric, "score": score, "direct_score": direct}


def _rerank(
    model: Graft, context: RunContext, metric: Metric, examples: Sequence[Example], draws: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the metric's counts for the texts that each draw picks, [draws, rows, C], and without reranking."""
    method: Any = model.method
    rows = dict(enumerate(example.inputs for example in examples))
    settings = method.proposing(model.spec.decoding.replace(seed=context.plan.settings.seed, guidance=1.0))
    found = search(Runtime.of(model, distributed=context.plan.distributed), rows, settings, "direct")
    with model.running():
        features = [method.features(model.encode_rows([rows[i]]), [0] * len(found[i]), found[i]).cpu() for i in rows]
    texts = [model.template.text(text.tokens) for index in rows for text in found[index]]
    references = [examples[index].references for index in rows for _ in found[index]]
    counts, sizes = metric.counts(texts, references), [len(found[index]) for index in rows]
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


def warn_untuned(weights: dict[str, float]) -> None:
    kept = ", ".join(f"{name} stays at {value:.3g}" for name, value in weights.items())
    warn(f"With no validation rows, {kept}. Give --valid, or --set {next(iter(weights))}=X.")

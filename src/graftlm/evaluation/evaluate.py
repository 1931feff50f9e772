"""All of an evaluation's scores, each with its interval and settings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graftlm.config.decoding import Decoding
from graftlm.data.examples import Example, merge_equal
from graftlm.errors import GraftError, choices
from graftlm.evaluation.likelihood import input_use, losses, per_token, perplexity
from graftlm.evaluation.metrics import ROUGES, metrics
from graftlm.model.graft import Graft
from graftlm.model.writing import write

RESAMPLES = 1000
DEFAULT = ("perplexity", "bleu", *ROUGES, "input_use")


def choose_metrics(names: Sequence[str] | str | None) -> list[str]:
    """The full names of what was asked for; "rouge" means all its variants."""
    known = {name.lower(): [name] for name in ("perplexity", "input_use", *metrics.items)} | {"rouge": list(ROUGES)}
    chosen = []
    for name in [names] if isinstance(names, str) else names or DEFAULT:
        if name.lower() not in known:
            raise GraftError(f"Unknown metric {name!r}. {choices(name, ['rouge', *DEFAULT])}")
        chosen += known[name.lower()]
    return list(dict.fromkeys(chosen))


def interval(counts: np.ndarray, score: Callable[[np.ndarray], float]) -> list[float]:
    """The middle 95% of the score over resampled examples."""
    generator = np.random.default_rng(0)
    scores = [score(counts[generator.integers(len(counts), size=len(counts))].sum(0)) for _ in range(RESAMPLES)]
    return np.percentile(scores, [2.5, 97.5]).tolist()


def evaluate(model: Graft, examples: Sequence[Example], names: Sequence[str], decoding: Decoding) -> dict[str, Any]:
    """The object that `evaluate --json` prints."""
    examples = examples if model.spec.few_inputs else merge_equal(examples)
    spelled = model.speller.examples(examples)
    model.speller.report_cuts(spelled)
    report: dict[str, Any] = {"examples": len(examples), "metrics": {}, "input_use": {}}
    report |= {"intervals": {"metrics": {}, "input_use": {}}, "settings": {"interval": 0.95}, "warnings": []}

    def record(section: str, name: str, counts: np.ndarray | None, score: Callable[[np.ndarray], float]) -> None:
        report[section][name] = 0.0 if counts is None else score(counts.sum(0))
        report["intervals"][section][name] = None if counts is None else interval(counts, score)

    if "perplexity" in names or "input_use" in names:
        true = losses(model, spelled)
        if "perplexity" in names:
            record("metrics", "perplexity", true, perplexity)
            report["settings"]["perplexity"] = {"per": "token", "max_target_tokens": model.spec.max_target_tokens}
        for column in model.columns.names if "input_use" in names else ():
            record("input_use", column, input_use(model, spelled, true, column), per_token)
    texts: list[str] = []
    if written := [name for name in names if name in metrics.items]:
        decoding = decoding.replace(seed=decoding.seed or 0)  # so that a second run gives the same scores
        results = write(model, [example.inputs for example in examples], decoding)
        texts = [result.text for result in results]
        report["settings"]["decoding"] = decoding.model_dump()
        report["unfinished"] = sum(result.finish_reason == "length" for result in results)
        for name in written:
            metric = metrics[name]()
            record("metrics", name, metric.counts(texts, [example.references for example in examples]), metric.score)
            report["settings"][name] = metric.settings()
    report["warnings"] = _warnings(report, texts, len({example.key for example in examples}))
    return report


IGNORED_BELOW = 0.002  # nats per token; a sentiment that clearly steers long reviews is worth about 0.01


def _warnings(report: dict[str, Any], texts: Sequence[str], distinct_inputs: int) -> list[str]:
    found = []
    for column, rise in report["input_use"].items():
        bounds = report["intervals"]["input_use"][column]
        if bounds is None:
            found.append(f"Whether the model uses {column!r} cannot be told: it is the same in all of these examples.")
        elif rise < IGNORED_BELOW:
            found.append(
                f"The model ignores the input {column!r}: with its values shuffled between rows, the texts are about "
                "as likely. Either the other inputs already say all that it does, it says nothing about the target, "
                "or the model needs more rows or epochs."
            )
        elif bounds[0] <= 0:
            found.append(
                f"The model may ignore the input {column!r}: on these {report['examples']} examples, its input_use "
                "could be chance. Evaluate on more of them to be sure."
            )
    if distinct_inputs > 1 and len(set(texts)) == 1:
        found.append("The model wrote the same text for every input. Train it for longer, or try --guidance 2.")
    return found

"""All of an evaluation's scores, each with its interval and settings."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from graftlm.config.decoding import Decoding
from graftlm.config.training import Reading
from graftlm.core.errors import GraftError
from graftlm.data.examples import Example, merge_equal
from graftlm.evaluation.faithfulness import MetricInputs, metric_inputs, with_classifier
from graftlm.evaluation.likelihood import input_use, losses, per_token, perplexity, ranking
from graftlm.evaluation.metrics import Mean, count_words
from graftlm.evaluation.report import OF_LIKELIHOOD, Report, default_metrics, settle_metrics
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import generate
from graftlm.inference.rows import open_rows, prepare
from graftlm.model.parsing import parse_examples


def evaluate_table(
    runtime: Runtime, data: Any, target: str, names: list[str], classifier: Any, reading: Reading, decoding: Decoding
) -> tuple[Sequence[Example], Report]:
    model, examples = runtime.model, read_examples(runtime, data, reading, target)
    given = metric_inputs(model.columns, examples, model.spec.frame.prompt)
    given = with_classifier(given, classifier, model.columns, [target, model.spec.target], reading)
    names = names or default_metrics(given.kinds, model.spec.few_inputs, [own.references for own in examples])
    return examples, evaluate(runtime, examples, settle_metrics(names, given, classifier), decoding, given)


def read_examples(runtime: Runtime, data: Any, reading: Reading, target: str) -> list[Example]:
    """Rows with references, to score the model on."""
    model = runtime.model
    table = open_rows(model, data, reading, target)
    labelled = parse_examples(table, model.columns, reading, target, model.spec.strip_html)
    labelled.report(table, target, reading.skip_broken)
    prepare(runtime, table, [example.inputs for example in labelled.examples])
    return list(labelled.examples) if model.spec.few_inputs else merge_equal(labelled.examples)


def evaluate(
    runtime: Runtime, examples: Sequence[Example], names: Sequence[str], decoding: Decoding, given: MetricInputs
) -> Report:
    model = runtime.model
    spelled, report = model.preprocessor.examples(examples), Report(len(examples))
    model.preprocessor.report_cuts(spelled)
    report.decoding = decoding = decoding.replace(seed=decoding.seed or 0)  # so that a second run gives the same
    if "ranking" in names and len({example.key for example in examples}) < 2:
        raise GraftError("The metric ranking needs rows with different inputs. Add some, or drop it.")
    if set(names) & set(OF_LIKELIHOOD):
        true, limit = losses(runtime, spelled), {"max_target_tokens": model.spec.max_target_tokens}
        report.losses = true
        if "perplexity" in names:
            report.record("metrics", "perplexity", true, perplexity)
            report["settings"]["perplexity"] = {"per": "token"} | limit
        if "word_perplexity" in names:
            sizes = [sum(max(1, count_words(model.template.text(ids))) for ids in item.targets) for item in spelled]
            report.record("metrics", "word_perplexity", np.c_[true[:, 0], sizes], perplexity)
            report["settings"]["word_perplexity"] = {"per": "word between spaces, or unspaced character"} | limit
        if "ranking" in names:
            hits, rivals = ranking(runtime, spelled, true)
            report.record("metrics", "ranking", hits, Mean().score)
            report["settings"]["ranking"] = {"rivals": rivals, "chance": 100 / (rivals + 1)}
        for column in model.columns.names if "input_use" in names else ():
            report.record("input_use", column, input_use(runtime, spelled, true, column), per_token)
    texts: list[str] = []
    if written := [name for name in names if name not in OF_LIKELIHOOD]:
        start = time.perf_counter()
        report.results = results = generate(runtime, [example.inputs for example in examples], decoding)
        report.writing_seconds = time.perf_counter() - start
        texts = [result.text for result in results]
        report["settings"]["decoding"] = decoding.model_dump()
        report["unfinished"] = sum(result.finish_reason == "length" for result in results)
        report.judge(written, texts, [example.references for example in examples], given)
    report["warnings"] += _warnings(report, texts, len({example.key for example in examples}))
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

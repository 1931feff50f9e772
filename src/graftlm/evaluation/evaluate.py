"""All of an evaluation's scores, each with its interval and settings."""

import time
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import Inputs
from graftlm.core.messages import GraftError, progress
from graftlm.core.result import Result
from graftlm.core.views import DiskList, chunks, mapped
from graftlm.data.examples import Example, inputs_of, keys_of, merge_equal
from graftlm.evaluation.faithfulness import MetricInputs, metric_inputs, with_classifier
from graftlm.evaluation.likelihood import input_use, losses, per_token, perplexity, ranking
from graftlm.evaluation.metrics import count_words, percentage
from graftlm.evaluation.report import OF_LIKELIHOOD, Report, default_metrics, settle_metrics
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import generate
from graftlm.inference.rows import open_rows, prepare
from graftlm.model.parsing import parse_examples
from graftlm.model.preprocessor import TokenizedExample

IGNORED_BELOW = 0.002  # In nats per token. A sentiment that clearly steers long reviews is worth about 0.01.


def evaluate_table(
    runtime: Runtime, data: Any, target: str, names: list[str], classifier: Any, reading: Reading, decoding: Decoding
) -> tuple[Sequence[Example], Report]:
    model = runtime.model
    table = open_rows(model, data, reading, target)
    labelled = parse_examples(table, model.columns, reading, target, model.spec.strip_html)
    labelled.report(table, target, reading.skip_broken)
    prepare(runtime, table, inputs_of(labelled.examples))
    examples = labelled.examples if model.spec.few_inputs else merge_equal(labelled.examples)
    inputs = metric_inputs(model.columns, examples, model.spec.frame.prompt)
    inputs = with_classifier(inputs, classifier, model.columns, [target, model.spec.target], reading)
    names = names or default_metrics(inputs.kinds, model.spec.few_inputs, mapped(examples, attrgetter("references")))
    return examples, evaluate(runtime, examples, settle_metrics(names, inputs, classifier), decoding, inputs)


def evaluate(
    runtime: Runtime, examples: Sequence[Example], names: Sequence[str], decoding: Decoding, inputs: MetricInputs
) -> Report:
    """If the examples are on the disk, the texts go there too, and only a few numbers for each stay in memory."""
    preprocessor, report, keys = runtime.model.preprocessor, Report(len(examples)), keys_of(examples)
    tokenized, distinct_inputs = mapped(examples, preprocessor.example), len(np.unique(keys))
    preprocessor.report_cuts(tokenized)
    report.decoding = decoding.replace(seed=decoding.seed or 0)  # A second run then gives the same scores.
    if "ranking" in names and distinct_inputs < 2:
        raise GraftError("The metric ranking needs rows with different inputs. Add some, or drop it.")
    if set(names) & set(OF_LIKELIHOOD):
        _score_references(runtime, tokenized, inputs_of(examples), keys, names, report)
    texts: Sequence[str] = []
    if text_metrics := [name for name in names if name not in OF_LIKELIHOOD]:
        start, results = time.perf_counter(), _generate(runtime, examples, report.decoding)
        report.results = list(results) if isinstance(examples, list) else DiskList(results)
        report.writing_seconds = time.perf_counter() - start
        texts = mapped(report.results, attrgetter("text"))
        report["settings"]["decoding"] = report.decoding.model_dump()
        report["unfinished"] = sum(result.finish_reason == "length" for result in report.results)
        report.judge(text_metrics, texts, mapped(examples, attrgetter("references")), inputs)
    report["warnings"] += _warnings(report, texts, distinct_inputs)
    return report


def _generate(runtime: Runtime, examples: Sequence[Example], decoding: Decoding) -> Iterator[Result]:
    with progress("Writing", len(examples) // runtime.distributed.world_size):
        for indices in chunks(len(examples)):
            yield from generate(runtime, [examples[index].inputs for index in indices], decoding, indices)


def _score_references(
    runtime: Runtime,
    examples: Sequence[TokenizedExample],
    rows: Sequence[Inputs],
    keys: np.ndarray,
    names: Sequence[str],
    report: Report,
) -> None:
    model = runtime.model
    report.losses = true = losses(runtime, examples)
    limit = {"max_target_tokens": model.spec.max_target_tokens}
    if "perplexity" in names:
        report.record("metrics", "perplexity", true, perplexity)
        report["settings"]["perplexity"] = {"per": "token"} | limit
    if "word_perplexity" in names:
        sizes = [sum(max(1, count_words(model.template.text(ids))) for ids in item.targets) for item in examples]
        report.record("metrics", "word_perplexity", np.c_[true[:, 0], sizes], perplexity)
        report["settings"]["word_perplexity"] = {"per": "word between spaces, or unspaced character"} | limit
    if "ranking" in names:
        hits, rivals = ranking(runtime, examples, keys, true)
        report.record("metrics", "ranking", hits, percentage)
        report["settings"]["ranking"] = {"rivals": rivals, "chance": 100 / (rivals + 1)}
    for column in model.columns.names if "input_use" in names else ():
        report.record("input_use", column, input_use(runtime, examples, rows, true, column), per_token)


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
    if distinct_inputs > 1 and texts and all(text == texts[0] for text in texts):
        found.append("The model wrote the same text for every input. Train it for longer, or try --guidance 2.")
    return found

"""Scores a model on examples, by the loss of their references and by the texts that it generates."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np

from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.errors import SettingError
from graftlm.core.messages import progress
from graftlm.core.records import instruction_of
from graftlm.core.result import Assessment, Result
from graftlm.core.views import DiskList, chunks, mapped
from graftlm.engine.backend import Runtime
from graftlm.engine.budget import require_room_for
from graftlm.engine.generate import generate
from graftlm.engine.rows import prepare
from graftlm.engine.score import score_targets
from graftlm.evaluation.faithfulness import MOST_BY_DEFAULT, MetricInputs, metric_inputs, with_classifier
from graftlm.evaluation.fields import judge_fields, record_of
from graftlm.evaluation.metrics import count_words, percentage
from graftlm.evaluation.report import OF_LIKELIHOOD, Report, default_metrics, settle_metrics
from graftlm.facts.alignment import MOSTLY
from graftlm.facts.lexicon import Lexicon, Reader
from graftlm.facts.rows import Fact, RowFacts
from graftlm.facts.words import Cells, words
from graftlm.model.new_rows import open_rows
from graftlm.model.parsing import parse_examples
from graftlm.model.preprocessor import TokenizedExample
from graftlm.model.verdicts import Assessor
from graftlm.tables.examples import Example, inputs_of, keys_of, merge_equal

IGNORED_BELOW = 0.002  # In nats per token. A sentiment that clearly steers long reviews is worth about 0.01.
# `input_use` scores the table again for each column, so it takes about this many references, and one of each example.
INPUT_USE_REFERENCES = 400
MANY_EXAMPLES, MANY_TOKENS = 200, 8000  # From this many on, bfloat16's rounding is far below the interval of a mean.
RIVALS = 9  # `ranking` compares an example's inputs with those of this many others.


def evaluate_table(
    runtime: Runtime,
    data: Any,
    targets: list[str],
    names: list[str],
    classifier: Any,
    reading: Reading,
    decoding: Decoding,
) -> tuple[Sequence[Example], Report]:
    model, fields, target = runtime.model, runtime.model.spec.fields, targets[0]
    quoted, table = model.quoted(decoding), open_rows(model.spec, data, reading, decoding, targets)
    parsed = parse_examples(table, model.columns, reading, targets, model.spec.strip_html, fields=fields, quoted=quoted)
    parsed.report(table, target, reading.skip_broken)
    prepare(runtime, table, inputs_of(parsed.examples), decoding)
    examples = parsed.examples if model.spec.few_inputs else merge_equal(parsed.examples)
    if decoding.prompt:
        instructed = partial(model.preprocessor.tokenize_row, prompt=decoding.prompt)
        examples = mapped(examples, lambda example: replace(example, inputs=instructed(example.inputs)))
    only_writes = names and not set(names) & set(OF_LIKELIHOOD)  # A reference is scored after the whole row.
    for example in examples:
        require_room_for(runtime, example.inputs, example.place, decoding if only_writes else None)
    inputs = metric_inputs(model.columns, examples)
    inputs = with_classifier(inputs, classifier, model.columns, [target, model.spec.target], reading)
    if not names:
        names = default_metrics(inputs.kinds, model.spec.few_inputs, mapped(examples, attrgetter("references")))
        if decoding.judges or (model.spec.decoding.steer and not table.is_large):
            names += ["passed", "score"]
        else:
            inputs = replace(inputs, most_assessed=MOST_BY_DEFAULT)
    names = settle_metrics(names, inputs, classifier, model.spec.codec)
    return examples, evaluate(runtime, examples, names, decoding, inputs)


def evaluate(
    runtime: Runtime, examples: Sequence[Example], names: Sequence[str], decoding: Decoding, inputs: MetricInputs
) -> Report:
    """If the examples are on the disk, the texts go there too, and only a few numbers for each stay in memory."""
    spec, preprocessor = runtime.model.spec, runtime.model.preprocessor
    report, keys = Report(len(examples)), keys_of(examples)
    tokenized, distinct_inputs = mapped(examples, preprocessor.example), len(np.unique(keys))
    preprocessor.report_cuts(tokenized, decoding.prompt)
    report.decoding = decoding.replace(seed=decoding.seed or 0)  # A second run then gives the same scores.
    if "ranking" in names and distinct_inputs < 2:
        raise SettingError("The metric ranking needs rows with different inputs.", "Add some, or drop it.")
    if set(names) & set(OF_LIKELIHOOD):
        _score_references(runtime, tokenized, inputs_of(examples), keys, names, report)
    texts: Sequence[str] = []
    if text_metrics := [name for name in names if name not in OF_LIKELIHOOD]:
        start, results = time.perf_counter(), _generate(runtime, examples, report.decoding)
        report.results = list(results) if isinstance(examples, list) else DiskList(results)
        report.writing_seconds = time.perf_counter() - start
        texts = mapped(report.results, partial(record_of, fields=spec.fields))
        report["settings"]["decoding"] = report.decoding.model_dump()
        report["unfinished"] = sum(result.finish_reason == "length" for result in report.results)
        if spec.is_constrained(decoding):
            report["rules_broken"] = sum(bool(result._broken) for result in report.results)
            if count := report["rules_broken"]:
                report["warnings"].append(f"{count} text(s) break a rule, and are scored as they are.")
        inputs = replace(inputs, outline=spec.main_lexicon.outline)
        if spec.is_constrained(decoding) or not inputs.assess:
            assessor, rows = runtime.assessor(decoding), inputs.rows
            inputs = replace(inputs, assess=lambda at, _: assessment_of(assessor, rows[at], report.results[at]))
        if spec.given_task == "open" and {"unsupported", "unsupported_texts"} & set(names):
            report["warnings"].append("The task is open, so only contradictions count as unsupported.")
        judge_fields(report, spec.fields, text_metrics, texts, mapped(examples, attrgetter("references")), inputs)
    stated = _stated_columns(spec.main_lexicon, inputs.cells, texts) if report["input_use"] else ()
    report["warnings"] += _warnings(report, texts, distinct_inputs, stated)
    return report


def assessment_of(assessor: Assessor, row: Inputs, result: Result) -> Assessment:
    """A text that was checked as it was written has its assessment already."""
    return result.assessment if result.assessment and result.pass_means else assessor.result(row, result)


def _generate(runtime: Runtime, examples: Sequence[Example], decoding: Decoding) -> Iterator[Result]:
    # A check has bars of its own, which one bar for all chunks would hide.
    with nullcontext() if decoding.judges else progress("Writing", len(examples) // runtime.distributed.world_size):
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
        report.record("metrics", "perplexity", true, perplexity, {"per": "token"} | limit)
    if "word_perplexity" in names:
        sizes = [sum(max(1, count_words(model.template.text(ids))) for ids in item.targets) for item in examples]
        settings = {"per": "word between spaces, or unspaced character"} | limit
        report.record("metrics", "word_perplexity", np.c_[true[:, 0], sizes], perplexity, settings)
    if "ranking" in names:
        hits, rivals = ranking(runtime, examples, keys, true)
        report.record("metrics", "ranking", hits, percentage, {"rivals": rivals, "chance": 100 / (rivals + 1)})
    if "input_use" in names:
        most = max(1, INPUT_USE_REFERENCES // len(examples))
        fewer = mapped(examples, partial(_with_fewer_references, most=most))
        is_cut = any(len(item.targets) > most for item in examples)
        theirs = losses(runtime, fewer) if is_cut else true
        for column in model.columns.names:
            rises = input_use(runtime, fewer, rows, theirs, column)  # An example still weighs as all its tokens do.
            report.record("input_use", column, rises if rises is None else rises * (true / theirs)[:, 1:], per_token)


def _with_fewer_references(item: TokenizedExample, most: int) -> TokenizedExample:
    if len(item.targets) <= most:
        return item
    return replace(item, targets=random.Random(item.example.key).sample(item.targets, most))


def losses(
    runtime: Runtime,
    examples: Sequence[TokenizedExample],
    inputs_for: Callable[[int, Inputs], Inputs | None] = lambda _, inputs: inputs,
    part: str = "",
    title: str = "Scoring",
) -> np.ndarray:
    """Returns [examples, 2]: the total loss of each example's references in nats, and their number of tokens.

    `inputs_for` gets an example's index and inputs, and may return others to score it with. The loss is NaN where it
    returns None, or inputs that leave the references no room in the LM's context.
    """
    preprocessor, totals = runtime.model.preprocessor, np.full((len(examples), 2), np.nan)
    with progress(title, len(examples) // runtime.distributed.world_size):
        for indices in chunks(len(examples)):
            rows, targets = {}, []
            for index in indices:
                tokenized = examples[index]
                lengths, row = list(map(len, tokenized.targets)), inputs_for(index, tokenized.example.inputs)
                totals[index, 1] = sum(lengths)
                if row is not None and (prompt := instruction_of(tokenized.example.inputs).text):
                    row = preprocessor.tokenize_row(row, prompt)
                if row is not None and max(lengths) <= preprocessor.room(row):
                    rows[index] = row
                    targets.append(tokenized.targets)
            tokens = sum(examples[index].source_length + totals[index, 1] for index in indices)
            roughly = len(examples) >= MANY_EXAMPLES or (tokens >= MANY_TOKENS and not runtime.backend.kernel)
            scores = score_targets(runtime, list(rows.values()), targets, part, title, roughly)
            totals[list(rows), 0] = [-sum(map(sum, logprobs)) for logprobs in scores]
    return totals


def per_token(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


def perplexity(sums: np.ndarray) -> float:
    return float(np.exp(min(per_token(sums), 700)))


def ranking(
    runtime: Runtime, examples: Sequence[TokenizedExample], keys: np.ndarray, true: np.ndarray
) -> tuple[np.ndarray, int]:
    """Prompt ranking (Fan et al. 2018): whether an example's own inputs make its text likelier than others' do.

    `keys` are equal for equal inputs, and `true` are the `losses`. It returns each example's hit and try, and the
    number of rivals. A tie among k counts as 1/k of a hit.
    """
    distinct = np.sort(np.unique(keys, return_index=True)[1]).tolist()
    count, rng = min(RIVALS, len(distinct) - 1), random.Random(0)
    rivals, theirs = np.zeros((len(keys), count), int), np.zeros((len(keys), count))
    for index, key in enumerate(keys):
        rivals[index] = [rival for rival in rng.sample(distinct, count + 1) if keys[rival] != key][:count]
    for turn, drawn in enumerate(rivals.T):

        def rival_inputs(index: int, _: Inputs, drawn: np.ndarray = drawn) -> Inputs:
            return examples[drawn[index]].example.inputs

        theirs[:, turn] = losses(runtime, examples, rival_inputs, title=f"Ranking {turn + 1}/{count}")[:, 0]
    ties = np.isclose(theirs, true[:, :1], rtol=1e-5, atol=1e-5)
    hits = ((theirs > true[:, :1]) | ties).all(1) / (1 + ties.sum(1))
    return np.c_[hits, np.isfinite(theirs).all(1)] * np.isfinite(theirs).all(1, keepdims=True), count


def input_use(
    runtime: Runtime, examples: Sequence[TokenizedExample], rows: Sequence[Inputs], true: np.ndarray, column: str
) -> np.ndarray | None:
    """Returns how much each example's loss rises with another example's cell in `column`, and its number of tokens.

    `rows` are the examples' inputs. It returns None if all have the same cell there, so that shuffling shows nothing.
    """
    order, donors = random.Random(0).sample(range(len(rows)), len(rows)), np.zeros(len(rows), int)
    donors[order] = np.roll(order, -1)

    def shuffled(index: int, row: Inputs) -> Inputs | None:
        donor = rows[donors[index]]
        if fingerprint(row.get(column)) == fingerprint(donor.get(column)):
            return None
        others = {name: value for name, value in row.items() if name != column}
        return others | ({column: donor[column]} if column in donor else {})

    rise = losses(runtime, examples, shuffled, title=f"Shuffling {column}")[:, 0] - true[:, 0]
    return None if np.isnan(rise).all() else np.c_[np.where(np.isnan(rise), 0, rise), true[:, 1]]


def _stated_columns(lexicon: Lexicon, rows: Sequence[Cells], texts: Sequence[str]) -> set[str]:
    """Each value of a column counts once, so that it is not enough to write the commonest one every time."""
    hits: dict[str, dict[Fact, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for cells, text in islice(zip(rows, texts, strict=False), INPUT_USE_REFERENCES):
        reader = Reader(lexicon, RowFacts.of(cells))
        stated = {fact for mention in reader.mentions(words(text)) for fact in mention.facts}
        for fact in reader.row.facts:
            hits[fact.column][fact].append(fact in stated)
    return {column for column, facts in hits.items() if fmean(map(fmean, facts.values())) >= MOSTLY}


def _warnings(report: dict[str, Any], texts: Sequence[str], distinct_inputs: int, stated: Collection[str]) -> list[str]:
    """A `stated` column may have a low input_use: another input may say the same, or few rows may differ in it."""
    found = []
    for column, rise in report["input_use"].items():
        bounds = report["intervals"]["input_use"][column]
        if bounds is None:
            found.append(f"Whether the model uses {column!r} cannot be told: it is the same in all of these examples.")
        elif column in stated:
            continue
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
        found.append("The model wrote the same text for every input. Train it on more rows, or try --guidance 2.")
    return found

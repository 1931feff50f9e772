"""Metrics of a text against its row's inputs, and what they are told of those inputs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from graftlm.checking.verdict import Checker
from graftlm.config.settings import Reading
from graftlm.core.messages import progress
from graftlm.core.paths import user_path
from graftlm.core.registry import Registry
from graftlm.core.result import Problem
from graftlm.core.views import mapped
from graftlm.data.examples import Example
from graftlm.data.formats.base import named_format
from graftlm.data.layouts.base import Wanted
from graftlm.data.shaping import open_table
from graftlm.data.table import match_column
from graftlm.evaluation.metrics import Metric, References
from graftlm.facts.lexicon import Lexicon
from graftlm.facts.rows import Prose
from graftlm.facts.words import Cells, can_be_stated, states
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_examples


@dataclass(frozen=True)
class MetricInputs:
    cells: Sequence[Cells]  # For each example, the inputs that have a text form, and its transcripts.
    kinds: Mapping[str, str | None]  # Every input column's `Encoder.values_are`.
    checker: Checker
    problems: Sequence[Callable[[str, bool], list[Problem]]]  # For each example, `Columns.problems` of a text.
    cut: Sequence[bool] = ()  # For each example, whether a length limit ended its text, where that is known.
    classifier: str | None = None  # The name or folder of a model that judges `accuracy`.
    labelled: Sequence[tuple[Cells, str]] = field(default=(), repr=False)  # Or real texts to train a classifier on.


row_metrics: Registry[Callable[[MetricInputs], Metric]] = Registry("metric")


@row_metrics.register("values_stated")
class ValuesStated(Metric):
    settings = {"measure": "share of the cells of up to six words, other than yes and no, that the text quotes"}

    def __init__(self, inputs: MetricInputs) -> None:
        self.inputs = inputs

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        for text, row in zip(outputs, self.inputs.cells, strict=True):
            hits = [states(text, cell) for cell in row.values() if can_be_stated(cell) and not isinstance(cell, Prose)]
            yield sum(hits), len(hits)

    def warnings(self, counts: np.ndarray) -> list[str]:
        return [] if counts[:, 1].any() else ["No cell is short enough to be quoted, so values_stated says nothing."]


class Unsupported(Metric):
    def __init__(self, by_text: bool, inputs: MetricInputs) -> None:
        self.by_text, self.inputs = by_text, inputs
        what = "texts with a number, name or label value" if by_text else "numbers, names and label values"
        self.settings = {"measure": f"share of the {what} that no input gave"}

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        for claims in map(self.inputs.checker.claims, outputs, self.inputs.cells):
            unsupported = list(claims.values()).count(False)
            yield (unsupported > 0, 1) if self.by_text else (unsupported, len(claims))


row_metrics.register("unsupported")(partial(Unsupported, False))
row_metrics.register("unsupported_texts")(partial(Unsupported, True))


@row_metrics.register("passed")
class Passed(Metric):
    settings = {"measure": "share of the texts whose verdict is pass"}

    def __init__(self, inputs: MetricInputs) -> None:
        self.inputs = inputs
        self.failed: dict[int, list[Problem]] = {}  # The report lists them, and checking again would be slow.

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        with progress("Checking", len(outputs)) as advance:
            checks = zip(self.inputs.problems, outputs, self.inputs.cut or repeat(False), strict=False)
            for index, (problems, text, cut) in enumerate(checks):
                if found := problems(text, cut):
                    self.failed[index] = found
                yield not found, 1
                advance()


def metric_inputs(
    columns: Columns, examples: Sequence[Example], prompt: str, lexicon: Lexicon | None = None
) -> MetricInputs:
    kinds = {spec.name: encoder.values_are for spec, encoder in columns}
    cells = mapped(examples, lambda example: columns.evidence(example.inputs))
    checker = columns.checker(lexicon or Lexicon(), prompt)
    problems = mapped(examples, lambda example: partial(columns.problems, checker, example.inputs))
    return MetricInputs(cells, kinds, checker, problems)


def with_classifier(
    inputs: MetricInputs, classifier: Any, columns: Columns, targets: Sequence[str], reading: Reading
) -> MetricInputs:
    """`classifier` is a table of real texts with their labels, or a model's name or folder.

    The texts are in the first of `targets` that the table has.
    """
    if classifier is None:
        return inputs
    path = user_path(classifier) if isinstance(classifier, str | os.PathLike) else None
    if path and not (named_format(path) or path.is_file()):
        return replace(inputs, classifier=str(path if path.is_dir() else classifier))
    table = open_table(classifier, reading.for_other_tables(), targets, Wanted(targets[0], trains=False))
    target = next((name for name in targets if match_column(name, table.columns)), targets[0])
    labels = Columns([spec for spec in columns.specs() if spec.name in columns.labels])
    parsed = parse_examples(table, labels, reading, target, strip=False)
    parsed.report(table, target, reading.skip_broken)
    pairs = [(example.inputs, text) for example in parsed.examples for text in example.references]
    return replace(inputs, labelled=pairs)

"""Metrics of a text against its row's inputs, and what they are told of those inputs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.checking.claims import Cells, Claims, can_be_stated, states
from graftlm.config.training import Reading
from graftlm.core.paths import user_path
from graftlm.core.registry import Registry
from graftlm.data.examples import Example
from graftlm.data.readers.formats import named_format
from graftlm.data.table import match_column
from graftlm.evaluation.metrics import Mean, Metric
from graftlm.model.columns import Columns
from graftlm.model.parsing import open_table, parse_examples


@dataclass(frozen=True)
class MetricInputs:
    """The examples' inputs, as far as they have a spelling."""

    cells: Sequence[Cells]
    kinds: Mapping[str, str]  # of every input
    claims: Claims
    classifier: str | None = None  # a model's name or folder
    labelled: Sequence[tuple[Cells, str]] = field(default=(), repr=False)  # real texts for the built-in one


row_metrics: Registry[Callable[[MetricInputs], Metric]] = Registry("metric")


@row_metrics.register("values_stated")
class ValuesStated(Mean):
    def __init__(self, given: MetricInputs) -> None:
        self.given = given

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        pairs = zip(outputs, self.given.cells, strict=True)
        hits = [[states(text, cell) for cell in row.values() if can_be_stated(cell)] for text, row in pairs]
        return np.array([[sum(own), len(own)] for own in hits])

    def doubts(self, counts: np.ndarray) -> list[str]:
        return [] if counts[:, 1].any() else ["No cell is short enough to be quoted, so values_stated says nothing."]

    def settings(self) -> dict[str, Any]:
        return {"measure": "share of the cells of up to six words, other than yes and no, that the text quotes"}


class Unsupported(Mean):
    def __init__(self, by_text: bool, given: MetricInputs) -> None:
        self.by_text, self.given = by_text, given

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        claims = [list(own.values()) for own in map(self.given.claims, outputs, self.given.cells)]
        return np.array([[not all(own), 1] if self.by_text else [own.count(False), len(own)] for own in claims], float)

    def settings(self) -> dict[str, Any]:
        what = "texts with a number, name or label value" if self.by_text else "numbers, names and label values"
        return {"measure": f"share of the {what} that no input gave"}


row_metrics.register("unsupported")(partial(Unsupported, False))
row_metrics.register("unsupported_texts")(partial(Unsupported, True))


def metric_inputs(columns: Columns, examples: Sequence[Example], prompt: str) -> MetricInputs:
    kinds = {spec.name: spec.kind for spec, _ in columns}
    return MetricInputs(
        [columns.all_to_text(example.inputs) for example in examples], kinds, Claims(columns.labels, prompt)
    )


def with_classifier(
    given: MetricInputs, classifier: Any, columns: Columns, targets: Sequence[str], reading: Reading
) -> MetricInputs:
    """`classifier` is a table of real texts with their labels, or a model's name or folder.

    The texts are in the first of `targets` that the table has.
    """
    if classifier is None:
        return given
    if isinstance(classifier, str | os.PathLike) and not (
        named_format(Path(classifier)) or user_path(classifier).is_file()
    ):
        return replace(given, classifier=str(user_path(classifier) if user_path(classifier).is_dir() else classifier))
    table = open_table(classifier, reading, targets)
    target = next((name for name in targets if match_column(name, table.columns)), targets[0])
    labels = Columns([spec for spec in columns.specs() if spec.kind == "label"])
    labelled = parse_examples(table, labels, reading, target, strip=False)
    labelled.report(table, target, reading.skip_broken)
    return replace(given, labelled=[(own.inputs, text) for own in labelled.examples for text in own.references])

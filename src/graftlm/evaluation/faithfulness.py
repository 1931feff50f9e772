"""Metrics of a text against its row's inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graftlm.checking.claims import Cells, Claims, can_be_stated, states
from graftlm.core.registry import Registry
from graftlm.evaluation.metrics import Mean, Metric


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

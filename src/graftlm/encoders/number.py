"""The input kind for a single number."""

import math
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from graftlm.core.cells import Formatted, Origin, is_number, to_text
from graftlm.core.errors import DataError
from graftlm.core.messages import shorten
from graftlm.encoders.base import ScalarEncoder, encoders
from graftlm.encoders.layers import mlp
from graftlm.tables.values.number_formats import shared_format, shown
from graftlm.tables.values.numbers import unit_of

FREQUENCIES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
HIDDEN = 128


class QuantityEncoder(ScalarEncoder):
    """The base of numbers and dates. Their vectors come from features of a value's distance from the median."""

    feature_count: ClassVar[int]

    def stats_without_cells(self, stats: dict[str, Any]) -> dict[str, Any]:
        """A median is some row's cell, so it is rounded, by at most a 200th of the values' spread."""
        if not math.isfinite(stats["scale"]):
            return stats
        return stats | {"centre": round(stats["centre"], 2 - math.floor(math.log10(stats["scale"])))}

    def distance(self, number: float) -> float:
        """asinh is linear near the centre and logarithmic far from it, so any magnitude stays finite."""
        return math.asinh((number - self.stats["centre"]) / self.stats["scale"])

    def build(self, width: int) -> None:
        self.layers = mlp(self.feature_count, self.count * width, HIDDEN)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features.to(self.get_parameter("layers.0.weight").dtype)).unflatten(1, (self.count, -1))


@encoders.register("number")
class NumberEncoder(QuantityEncoder):
    """A number is kept as typed, so that "59.90" can be copied, or as shown, such as "$1,300.50"."""

    values_are, feature_count = "number", 1 + 2 * len(FREQUENCIES)

    def parse(self, cell: Any, origin: Origin) -> str:
        if isinstance(cell, Formatted) and cell.is_number:
            return cell
        text = to_text(cell)
        if not is_number(text):
            fix = "Correct or empty the cell, or train with this column as text."
            raise DataError(f"{shorten(text)!r} is not a number.", fix)
        formatted = shown(float(text), self.stats["format"]) if "format" in self.stats else None
        return formatted if isinstance(formatted, Formatted) else text

    def json_schema(self) -> dict[str, Any]:
        if "example" in self.stats:
            return {"type": ["string", "number"], "description": f"A number, such as {self.stats['example']}"}
        return {"type": ["number", "string"], "description": 'A string keeps its digits as typed, as in "59.90"'}

    def fit(self, values: Sequence[str]) -> dict[str, Any]:
        """Finds the median and the distance between the quartiles, which one outlier cannot move."""
        numbers = np.fromiter(map(float, values or ["0"]), np.float64)
        low, median, high = np.percentile(numbers, [25, 50, 75])
        stats = {"centre": float(median), "scale": float(high - low or np.abs(numbers - median).mean() or 1)}
        example = next(({"example": str(value)} for value in values[:100] if isinstance(value, Formatted)), {})
        return self.stats_without_cells(stats | example | shared_format(values))

    def stats_without_cells(self, stats: dict[str, Any]) -> dict[str, Any]:
        """The example keeps its form and its unit, which may be m2, and gets other digits."""
        if example := stats.get("example"):
            digits = cycle("1234567890")
            stats = stats | {"example": re.sub(r"\d(?<!m[23])", lambda _: next(digits), example)}
        return super().stats_without_cells(stats)

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        numbers = np.fromiter(map(float, values), np.float64)
        ends = {"min": float(numbers.min()), "max": float(numbers.max())}
        return {key: int(x) if x.is_integer() and abs(x) < 2**53 else x for key, x in ends.items()}

    def warning_for_new_values(self, values: Sequence[str]) -> str | None:
        if not (unit := unit_of(example := self.stats.get("example", ""))):
            return None

        def differs(value: str) -> bool:  # Beside percentages, a plain 13 would count as 1300%.
            return unit_of(value) not in ("", unit) or (unit == "%" and not unit_of(value) and abs(float(value)) > 1)

        odd = next(filter(differs, values), None)
        return odd and f"{str(odd)!r} is not in the unit of training's numbers, such as {example!r}. Convert it."

    def collate_column(self, values: Sequence[str]) -> Tensor:
        return torch.tensor([[min(max(self.distance(float(value)), -20), 20)] for value in values])

    def forward(self, features: Tensor) -> Tensor:
        scaled = features.to(self.get_parameter("layers.0.weight").dtype)
        angles = scaled * scaled.new_tensor(FREQUENCIES)
        return super().forward(torch.cat([scaled, angles.sin(), angles.cos()], 1))

"""The input kind for a single number."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftlm.core.cells import Origin, is_number, to_text
from graftlm.core.messages import shorten
from graftlm.encoders.base import ScalarEncoder, encoders

FREQUENCIES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
HIDDEN = 128


@encoders.register("number")
class NumberEncoder(ScalarEncoder):
    """A value is kept as typed, so that "59.90" can be copied."""

    values_are = "number"

    def parse(self, cell: Any, origin: Origin) -> str:
        text = to_text(cell)
        if not is_number(text):
            raise ValueError(
                f"{shorten(text)!r} is not a number. Correct or empty the cell, or train with this column as text"
            )
        return text

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["number", "string"], "description": 'A string keeps its digits as typed, as in "59.90"'}

    def fit(self, values: Sequence[str]) -> dict[str, Any]:
        """Finds the median and the distance between the quartiles, which one outlier cannot move."""
        numbers = np.fromiter(map(float, values or ["0"]), np.float64)
        low, median, high = np.percentile(numbers, [25, 50, 75])
        return {"centre": float(median), "scale": float(high - low or np.abs(numbers - median).mean() or 1)}

    def build(self, width: int) -> None:
        inputs = 1 + 2 * len(FREQUENCIES)
        self.layers = nn.Sequential(nn.Linear(inputs, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, self.count * width))

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        numbers = [int(x) if x.is_integer() and abs(x) < 2**53 else x for x in map(float, values)]
        return {"min": min(numbers, default=None), "max": max(numbers, default=None)}

    def collate_column(self, values: Sequence[str]) -> Tensor:
        # asinh is linear near the centre and logarithmic far from it, so any magnitude stays finite.
        ratios = ((float(value) - self.stats["centre"]) / self.stats["scale"] for value in values)
        return torch.tensor([[min(max(math.asinh(ratio), -20), 20)] for ratio in ratios])

    def forward(self, scaled: Tensor) -> Tensor:
        scaled = scaled.to(self.get_parameter("layers.0.weight").dtype)
        angles = scaled * scaled.new_tensor(FREQUENCIES)
        return self.layers(torch.cat([scaled, angles.sin(), angles.cos()], 1)).unflatten(1, (self.count, -1))

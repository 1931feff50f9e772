"""The input kind for a vector of numbers, or a set of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field

from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.core.errors import DataError
from graftlm.encoders.base import Encoder, encoders
from graftlm.encoders.layers import apply_to_rows, min_mean_max, mlp
from graftlm.media.arrays import JSON_SCHEMA, Array, column_scales, of_usual_width, parse_array, standardise


@encoders.register("vector")
class VectorEncoder(Encoder):
    """A vector of numbers, or a set of them. Values have the shape [members, width], so a lone one is a set of one."""

    class Options(Encoder.Options):
        vectors: int | None = Field(default=None, ge=1, le=256)
        """How many vectors each one becomes. By default 1 in a column of sets, else 8, or fewer in a wide table."""

    checks_after_fit = takes_values_lazily = True

    def parse(self, cell: Any, origin: Origin) -> Array:
        value = parse_array(cell, origin)
        if value.gaps:
            fix = "Fill them in. If these are measurements over time, use --kind COL:series."
            raise DataError("the vector has missing values (NaN).", fix)
        if (width := value.shape[-1]) != self.stats.get("width", width):
            fix = "Export it again. If lengths are meant to vary, train with --kind COL:series."
            raise DataError(f"the vector has {width} numbers, but the column's have {self.stats['width']}.", fix)
        return value if len(value.shape) == 2 else dataclasses.replace(value, shape=(1, width))

    def json_schema(self) -> dict[str, Any]:
        return JSON_SCHEMA | {"description": f"{self.stats['width']} numbers, or a list of such lists"}

    def fit(self, values: Sequence[Array]) -> dict[str, Any]:
        width, fitting = of_usual_width(values)
        sets = any(value.shape[0] > 1 for value in fitting)
        vectors = self.options.vectors or (1 if sets else max(2, 8 // self.input_count))
        return {"width": width, "vectors": vectors, **column_scales((value.load() for value in fitting), width)}

    def describe(self, values: Sequence[Array]) -> dict[str, Any]:
        return {"width": self.stats["width"], "members": min_mean_max([value.shape[0] for value in values])}

    def expected_vector_count(self, values: Sequence[Array]) -> float:
        return self.describe(values)["members"]["mean"] * self.stats["vectors"]

    def build(self, width: int) -> None:
        self.width = width
        self.mean, self.std = np.array(self.stats["mean"]), np.array(self.stats["std"])
        self.mlp = mlp(self.stats["width"], self.stats["vectors"] * width, hidden=width)

    def collate_column(self, values: Sequence[Array]) -> list[torch.Tensor]:
        return [torch.from_numpy(standardise(value.load(), self.mean, self.std)) for value in values]

    def forward(self, rows: list[torch.Tensor]) -> Encoded:
        return Encoded.pad([row.reshape(-1, self.width) for row in apply_to_rows(self.mlp, rows)])

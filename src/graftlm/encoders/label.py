"""The input kind for a value from a small set."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graftlm.core.cells import Origin
from graftlm.core.errors import DataError, choices
from graftlm.encoders.base import ScalarEncoder, encoders

UNKNOWN = 0
UNKNOWN_SHARE = 0.1  # This share of training cells gets the unknown label's vectors, so the model learns to read.
OPEN_SET = 10  # A column with fewer labels than this seldom meets a new one, and gets a smaller share.
MAX_EMBEDDED = 4096  # Only this many labels get vectors. The LM still reads the rarer ones.


class Unembedded(str):
    """A label that is read as it is, and gets the vectors of an unknown one."""


@encoders.register("label")
class LabelEncoder(ScalarEncoder):
    values_are = "label"

    def parse(self, cell: Any, origin: Origin) -> str:
        """Also recognizes a label as another program exports it: TRUE for true, 7.0 for 7, and the reverse."""
        value = super().parse(cell, origin)
        if value.lower() in ("true", "false"):
            forms = [value, value.lower(), value.upper(), value.capitalize()]
        else:
            whole = value.removesuffix(".0")
            forms = [value, whole, f"{whole}.0"] if whole.removeprefix("-").isdecimal() else []
        return next((form for form in forms if form in self.stats.get("values", ())), value)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "examples": self.stats["values"]}  # It is no enum, since a new label works too.

    def from_text(self, text: str) -> str:
        if (value := super().from_text(text)) not in self.indices:
            raise DataError(f"{value!r} is none of the labels.")
        return value

    def fit(self, values: Sequence[str]) -> dict[str, Any]:
        return {"values": sorted(value for value, _ in Counter(values).most_common(MAX_EMBEDDED))}

    def extend(self, values: Sequence[str]) -> dict[str, Any]:
        old, seen = self.stats["values"], set(self.stats["values"])
        new = Counter(value for value in values if value not in seen).most_common(MAX_EMBEDDED - len(old))
        return {"values": old + sorted(value for value, _ in new)}

    def augment_for_training(self, value: str, rng: random.Random) -> str:
        share = UNKNOWN_SHARE * min(1, len(self.indices) / OPEN_SET)
        return Unembedded(value) if self.projects and rng.random() < share else value

    @cached_property
    def indices(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.stats["values"], UNKNOWN + 1)}

    def build(self, width: int) -> None:
        self.embedding = nn.Embedding(len(self.indices) + 1, self.count * width)

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        return {"values": sorted(set(values))}

    def warning_for_new_values(self, values: Sequence[str]) -> str | None:
        unseen = sorted(set(values) - self.indices.keys())
        if not unseen:
            return None
        more = f" and {len(unseen) - 1} more" if len(unseen) > 1 else ""
        hint = f" {choices(unseen[0], self.indices)}" if len(self.indices) <= 10 else ""
        use = "goes by its spelling" if self.reads else "treats it as unknown"
        return f"training never saw the label {unseen[0]!r}{more}, so the model {use}.{hint}"

    def collate_column(self, values: Sequence[str]) -> Tensor:
        indices = [UNKNOWN if isinstance(value, Unembedded) else self.indices.get(value, UNKNOWN) for value in values]
        return torch.tensor(indices)

    def forward(self, indices: Tensor) -> Tensor:
        return self.embedding(indices).unflatten(1, (self.count, -1))

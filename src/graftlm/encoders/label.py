"""A value from a small set."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graftlm.core.cells import Origin
from graftlm.core.errors import choices
from graftlm.encoders.base import encoders
from graftlm.encoders.scalar import ScalarEncoder

UNKNOWN = 0
UNKNOWN_SHARE = 0.1  # of training cells: they keep their spelling, so the model learns to go by it
OPEN_SET = 10  # a column with fewer labels seldom meets a new one, and gets a smaller share
MAX_EMBEDDED = 4096  # with vectors of their own; rarer ones are still read


class Disguised(str):
    """A label that is read as it is, and gets the vectors of an unknown one."""


@encoders.register("label")
class LabelEncoder(ScalarEncoder):
    takes_any_text = True

    def parse(self, cell: Any, origin: Origin) -> str:
        """A known label is also known as another program exports it: TRUE for true, 7.0 for 7, and the reverse."""
        value = super().parse(cell, origin)
        if value.lower() in ("true", "false"):
            spellings = [value, value.lower(), value.upper(), value.capitalize()]
        else:
            whole = value.removesuffix(".0")
            spellings = [value, whole, f"{whole}.0"] if whole.removeprefix("-").isdecimal() else []
        return next((own for own in spellings if own in self.stats.get("values", ())), value)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "examples": self.stats["values"]}  # no enum, since an unseen label works too

    def from_text(self, text: str) -> str:
        if (value := super().from_text(text)) not in self.indices:
            raise ValueError(f"{value!r} is none of the labels")
        return value

    def fit(self, values: Sequence[str]) -> dict[str, Any]:
        return {"values": sorted(value for value, _ in Counter(values).most_common(MAX_EMBEDDED))}

    def extend(self, values: Sequence[str]) -> dict[str, Any]:
        old, known = self.stats["values"], set(self.stats["values"])
        new = Counter(value for value in values if value not in known).most_common(MAX_EMBEDDED - len(old))
        return {"values": old + sorted(value for value, _ in new)}

    def disguise(self, value: str, rng: random.Random) -> str:
        share = UNKNOWN_SHARE * min(1, len(self.indices) / OPEN_SET)
        return Disguised(value) if self.projects and rng.random() < share else value

    @cached_property
    def indices(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.stats["values"], UNKNOWN + 1)}

    def build(self, width: int) -> None:
        self.embedding = nn.Embedding(len(self.indices) + 1, self.count * width)

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        return {"values": sorted(set(values)), "slots": self.count}

    def remark(self, values: Sequence[str]) -> str | None:
        unseen = sorted(set(values) - self.indices.keys())
        if not unseen:
            return None
        more = f" and {len(unseen) - 1} more" if len(unseen) > 1 else ""
        known = f" {choices(unseen[0], self.indices)}" if len(self.indices) <= 10 else ""
        use = "goes by its spelling" if self.reads else "treats it as unknown"
        return f"training never saw the label {unseen[0]!r}{more}, so the model {use}.{known}"

    def collate_column(self, values: Sequence[str]) -> Tensor:
        indices = [UNKNOWN if isinstance(value, Disguised) else self.indices.get(value, UNKNOWN) for value in values]
        return torch.tensor(indices)

    def forward(self, indices: Tensor) -> Tensor:
        return self.embedding(indices).unflatten(1, (self.count, -1))

"""A batch of rows, made ready for the model before the step that uses it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from accelerate.utils import send_to_device

from graftlm.encoders.base import Encoder
from graftlm.search.interface import Source, Targets


@dataclass(frozen=True)
class ColumnBatch:
    """One column's cells in a batch."""

    rows: list[int]  # The rows of the batch that have a cell in this column.
    values: list[Any]
    collated: Any  # What `Encoder.collate_column` made of the values. If it is None, `forward` gets the values.

    @classmethod
    def of(cls, encoder: Encoder, rows: list[int], values: list[Any]) -> Self:
        return cls(rows, values, encoder.collate_column(values))

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return replace(self, collated=send_to_device(self.collated, device, non_blocking))


@dataclass(frozen=True)
class Batch:
    """What `Graft.collate` returns. Running the model on it takes no tokenizer, and no built-in kind reads a file."""

    source: Source  # It has no vectors until `Graft.encode` adds them, unless they were computed beforehand.
    columns: dict[str, ColumnBatch]
    targets: Targets | None

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Moves the encoders' inputs. Token ids stay lists, since each method joins and pads them in its own way."""
        return replace(self, columns=send_to_device(self.columns, device, non_blocking))

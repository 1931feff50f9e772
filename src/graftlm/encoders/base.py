"""The interface between one input column and the model."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.core.registry import Registry


class Encoder(nn.Module):
    """Turns one column's cells into text for the LM to read, into vectors, or into both.

    Training calls `parse` on each cell, `fit` on the training values, and `build`. Loading restores `stats`,
    calls `build`, and then fills in the saved weights. No method is ever given an empty cell.
    """

    class Options(Settings):
        """The column's settings, given as `columns.NAME.KEY`. Subclass it to add some."""

    has_text_form: ClassVar[bool] = False  # whether a value has a spelling, as --as-text needs
    takes_any_text: ClassVar[bool] = False  # whether values are strings, and a made-up one would do
    checks_after_fit: ClassVar[bool] = False  # whether training parses the cells again once `stats` is known

    def __init__(self, options: Any = None, input_count: int = 1) -> None:
        super().__init__()
        self.options: Any = options or self.Options()
        self.input_count = input_count  # of the whole table: a wide one gives each column fewer vectors
        self.stats: dict[str, Any] = {}  # what `fit` returned
        self.stored: Path | None = None  # where a model folder keeps this column's pretrained encoder, if it does
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @classmethod
    def built_in(cls) -> bool:
        return cls.__module__.startswith("graftlm.")

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    @property
    def reads(self) -> bool:
        """Whether the LM reads `spell(value)`."""
        return False

    @property
    def projects(self) -> bool:
        """Whether `forward` gives vectors."""
        return True

    def parse(self, cell: Any, origin: Origin) -> Any:
        """Checks a cell and returns its value. Raise ValueError with the fault and the fix; the place is added.

        It also runs after `fit`, on new rows, and may then check them against `stats`.
        """
        return cell

    def json_schema(self) -> dict[str, Any]:
        """A cell in a request, for the server's page and OpenAPI. With a `contentMediaType`, `parse` gets bytes."""
        return {}

    def fit(self, values: Sequence[Any]) -> dict[str, Any]:
        """What must be remembered of the training values, as JSON. It becomes `stats`."""
        return {}

    def extend(self, values: Sequence[Any]) -> dict[str, Any]:
        """`stats` for a trained model that trains on. Layers that `build` then makes longer keep their first rows."""
        return self.stats

    def disguise(self, value: Any, rng: random.Random) -> Any:
        """The value as one update of training sees it. Draws from `chance` do not depend on how a batch is split."""
        return value

    def check(self) -> None:
        """Raises GraftError, before any weights load, if `build` would not find what it needs."""

    def build(self, width: int) -> None:
        """Creates the layers, for vectors of `width`."""

    def prepare(self, values: Sequence[Any]) -> None:
        """Does slow work on a table's values before `forward` sees them. A built-in kind may get them in parts."""

    def calibrate(self, values: Sequence[Any]) -> None:
        """Sets buffers from the prepared training values, or a sample of a large table's. Loading restores them."""

    def from_text(self, text: str) -> Any:
        """The value that a model's `text` stands for, when inputs are back-translated. Else raise ValueError."""
        return self.parse(text, Origin())

    def to_text(self, value: Any) -> str:
        return str(value)

    def describe(self, values: Sequence[Any]) -> dict[str, Any]:
        """Facts for `inspect`, as JSON. It runs after `fit` and without `build`."""
        return {}

    def remark(self, values: Sequence[Any]) -> str | None:
        """A warning about new rows that can be used, but are unlike the training ones."""
        return None

    def collate_column(self, values: Sequence[Any]) -> Any:
        """Makes tensors of a batch's values, on the CPU. `forward` then gets those, on the device, and not the values.

        The tensors may lie in lists, tuples and dicts.
        """
        return None

    def forward(self, values: Any) -> Encoded | Tensor:
        """Vectors for a batch of values: [B, width], [B, S, width], or `Encoded` when their number varies."""
        raise NotImplementedError


encoders: Registry[type[Encoder]] = Registry(
    "input kind", "graftlm.encoders", " For a kind of your own, import or install the package that registers it."
)

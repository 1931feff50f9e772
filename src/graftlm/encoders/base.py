"""The contract between an input column and the model, which built-in kinds and users' kinds both follow."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.core.cells import Origin, to_text
from graftlm.core.encoded import Encoded
from graftlm.core.errors import SettingError
from graftlm.core.registry import Registry

SCALAR_VECTORS = 16
_FORMER_NAMES = {
    "spellable": "has_text_form",
    "spell": "to_text",
    "unspell": "from_text",
    "disguise": "augment_for_training",
    "remark": "warning_for_new_values",
}


class Encoder(nn.Module):
    """Turns one column's cells into text for the LM to read, into vectors, or into both.

    Training calls `parse` on each cell, `fit` on the training values, and `build`. Loading restores `stats`,
    calls `build`, and then fills in the saved weights. No method is ever given an empty cell.
    """

    # Users' subclasses have members of their own, so a new member here needs a name that none of them is likely to use.

    class Options(Settings):
        """The column's settings, given as `columns.NAME.KEY`. Subclass it to add some."""

    # What the values are decides how cells are read, and which metrics and augmentations suit the column.
    # With "text", "label", "number" or "date", they are strings that `to_text` leaves alone. With "label",
    # `stats["values"]` lists the labels. With "number", `stats["scale"]` is a usual distance between values.
    values_are: ClassVar[Literal["text", "label", "number", "date", "media"] | None] = None
    tower_sense: ClassVar[Literal["image", "audio"] | None] = None  # The sort of tower that could read its values.
    has_text_form: ClassVar[bool] = False  # Whether `to_text` gives a value in full.
    checks_after_fit: ClassVar[bool] = False  # Whether training parses the cells again once `stats` is known.
    takes_values_lazily: ClassVar[bool] = False  # Whether `fit` takes values on the disk, and `prepare` takes chunks.

    def __init_subclass__(cls, **options: Any) -> None:
        """A model whose encoder had such a member ignored would give other results, and say nothing."""
        super().__init_subclass__(**options)
        for former, name in _FORMER_NAMES.items():
            if former in vars(cls) and name not in vars(cls):
                raise SettingError(f"{cls.__name__} defines {former}, which is no longer used.", f"Rename it {name}.")

    def __init__(self, options: Any = None, input_count: int = 1) -> None:
        super().__init__()
        self.options: Any = options or self.Options()  # The values of `Options`.
        self.input_count = input_count  # The table's number of inputs. A wide table gives each column fewer vectors.
        self.stats: dict[str, Any] = {}  # What `fit` returned.
        self.stored: Path | None = None  # The model folder's copy of this column's pretrained network, if it has one.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """The device on which `forward` must return its vectors."""
        return self.get_buffer("_anchor").device

    @property
    def reads(self) -> bool:
        """Whether the LM reads `to_text(value)`."""
        return False

    @property
    def projects(self) -> bool:
        """Whether `forward` gives vectors."""
        return True

    @property
    def goes_through_tower(self) -> bool:
        """Whether an LM that can see or hear reads `items_for_tower(value)` itself."""
        return False

    def options_for_data(self, values: Sequence[Any]) -> tuple[dict[str, Any], str]:
        """Returns the options that were left to the training values, and a sentence for the user on why."""
        return {}, ""

    def prepare_text(self, values: Sequence[Any], roughly: bool = False) -> None:
        """Does slow work for `to_text`, without `build`. With `roughly`, a text of about the right length will do."""

    def items_for_tower(self, value: Any) -> Sequence[Any]:
        """Returns a value's pictures or sounds. Each has a `digest`, and loads as a `Picture` or a `Sound` does."""
        return ()

    def parse(self, cell: Any, origin: Origin) -> Any:
        """Checks a cell and returns its value. Raise ValueError with the fault and the fix; the place is added.

        Open paths only through `origin.folder`, because in a server, asking for that refuses the request.
        """
        return cell

    def json_schema(self) -> dict[str, Any]:
        """Describes a request's cell, for the server's page and OpenAPI. A `contentMediaType` asks for bytes."""
        return {}

    def fit(self, values: Sequence[Any]) -> dict[str, Any]:
        """Returns what must be remembered of the training values, as JSON. It becomes `stats`."""
        return {}

    def extend(self, values: Sequence[Any]) -> dict[str, Any]:
        """Takes the place of `fit` when a trained model trains further. A layer that grows keeps its first rows."""
        return self.stats

    def stats_without_cells(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Returns `stats` as they may be uploaded or exported: with no row's cell that the model can do without."""
        return stats

    def check(self) -> None:
        """Raises GraftError, before any weights load, if `build` would not find what it needs."""

    def build(self, width: int) -> None:
        """Creates the layers, for vectors of `width`."""

    def prepare(self, values: Sequence[Any]) -> None:
        """Does slow work on a table's values, such as filling a cache, before any batch holds them."""

    def calibrate(self, values: Sequence[Any]) -> None:
        """Sets buffers from the prepared training values, or from a sample of a large table's."""

    def augment_for_training(self, value: Any, rng: random.Random) -> Any:
        """Returns the value that one training step encodes. Drawing from `rng` keeps a seeded run repeatable."""
        return value

    def collate_column(self, values: Sequence[Any]) -> Any:
        """Makes tensors of a batch's values, on the CPU. Unless it returns None, `forward` gets them, on the device."""
        return None

    def forward(self, values: Any) -> Encoded | Tensor:
        """Returns a batch's vectors: [B, width], [B, S, width], or `Encoded` when their number varies."""
        raise NotImplementedError

    def expected_vector_count(self, values: Sequence[Any]) -> float | None:
        """Returns about how many vectors one of these values gives. With None, `forward` is run to count them."""
        return None

    def to_text(self, value: Any) -> str:
        """Returns the value as the LM reads it."""
        return str(value)

    def from_text(self, text: str) -> Any:
        """Returns the value that a generated text stands for, in back-translation, or raises ValueError."""
        return self.parse(text, Origin())

    def describe(self, values: Sequence[Any]) -> dict[str, Any]:
        """Returns facts for `inspect`, as JSON. It runs after `fit`, and without `build`."""
        return {}

    def warning_for_new_values(self, values: Sequence[Any]) -> str | None:
        """Returns a warning about values that can be used, but are unlike the training ones."""
        return None

    def preview_for_pages(self, value: Any) -> dict[str, Any]:
        """Returns what a page shows of a value with no text form: "images" (JPEGs), a "sound" (WAV) and a "note"."""
        return {}


encoders: Registry[type[Encoder]] = Registry(
    "input kind", "graftlm.encoders", " For a kind of your own, import or install the package that registers it."
)


class ScalarEncoder(Encoder):
    """The base of labels, numbers and dates. The LM reads them as typed, and they also get learned vectors."""

    class Options(Encoder.Options):
        read: bool = True
        """Whether the LM reads the value."""
        project: bool = True
        """Whether the value gets learned vectors."""
        vectors: int | None = Field(default=None, ge=1)
        """How many. By default 16 are shared out among the table's inputs."""

        @model_validator(mode="after")
        def _one_half(self) -> Self:
            if not (self.read or self.project):
                raise ValueError("A column needs read or project. To leave it out, use --ignore.")
            return self

    has_text_form = takes_values_lazily = True

    @property
    def reads(self) -> bool:
        return self.options.read

    @property
    def projects(self) -> bool:
        return self.options.project

    @property
    def count(self) -> int:
        return self.options.vectors or max(1, SCALAR_VECTORS // self.input_count)

    def parse(self, cell: Any, origin: Origin) -> str:
        return to_text(cell)

    def expected_vector_count(self, values: Sequence[str]) -> int:
        return self.count

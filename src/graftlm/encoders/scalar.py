"""What labels and numbers share: the LM reads them as typed, and they also get learned vectors."""

from typing import Any, Self

from pydantic import Field, model_validator

from graftlm.core.cells import Origin, to_text
from graftlm.encoders.base import Encoder

LONE_VECTORS = 16


class ScalarEncoder(Encoder):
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

    has_text_form = True

    @property
    def reads(self) -> bool:
        return self.options.read

    @property
    def projects(self) -> bool:
        return self.options.project

    @property
    def count(self) -> int:
        return self.options.vectors or max(1, LONE_VECTORS // self.input_count)

    def parse(self, cell: Any, origin: Origin) -> str:
        return to_text(cell)

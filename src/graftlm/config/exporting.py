"""The settings of an export."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from graftlm.config.base import Settings
from graftlm.core.extras import require_extra


class Exporting(Settings):
    format: Literal["transformers", "gguf", "graftlm"] = "transformers"
    """transformers, gguf for llama.cpp and Ollama, or graftlm for a model folder with all that it needs offline."""
    bits: int | None = None
    """For gguf: 16, which is the default, or 8."""
    steps: int | None = Field(default=None, ge=1)
    """For a model with vectors: how long it is tuned without them. By default a quarter of its training."""

    @field_validator("bits")
    @classmethod
    def _known_bits(cls, bits: int | None) -> int | None:
        if bits not in (None, 16, 8):
            raise ValueError("Choose 16 or 8. For fewer, run llama-quantize on the file in 16 bits")
        return bits

    @model_validator(mode="after")
    def _fits_the_format(self) -> Self:
        if self.format == "gguf":
            require_extra("gguf", "gguf", "Export to GGUF")
        self.only_with(self.format != "graftlm", "--format transformers or gguf", "steps")
        return self.only_with(self.format == "gguf", "--format gguf", "bits")

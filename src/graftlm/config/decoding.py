"""Settings of generation."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from graftlm.config.base import Settings
from graftlm.core.messages import GraftError


class Decoding(Settings):
    """How text is searched for. A model stores its own defaults for these."""

    n: int = Field(default=1, ge=1, le=1024)
    """Candidates for each row."""
    beams: int = Field(default=1, ge=1, le=1024)
    """Width of the beam search; 1 is greedy."""
    temperature: float = Field(default=0.0, ge=0)
    """Sampling temperature; 0 means no sampling."""
    top_k: int = Field(default=0, ge=0)
    """Sample among this many likeliest tokens; 0 is all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    guidance: float = Field(default=1.0, ge=0)
    """Above 1, follow the inputs more strongly; 0 ignores them."""
    min_new_tokens: int = Field(default=0, ge=0)
    """Do not stop before this many tokens."""
    max_new_tokens: int = Field(default=256, ge=1, le=131072)
    """Stop after this many tokens."""
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    """A beam's score is divided by its length to this power."""
    no_repeat_ngram: int = Field(default=0, ge=0)
    """Never write the same run of this many tokens twice; 0 is off."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """Multiplies the log-probability of tokens already written."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """End the text before this string. Repeatable."""
    max_sentences: int = Field(default=0, ge=0)
    """End the text after this many sentences or lines; 0 is off."""
    check: bool = False
    """Prefer a text with no number, name or label value that no input gave, and list those that remain."""
    seed: int | None = Field(default=None, ge=0)
    """Makes sampling repeatable."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.beams > 1 and self.temperature > 0:
            raise ValueError("Beam search does not sample. Give either beams above 1 or a temperature above 0.")
        if "max_new_tokens" in self.model_fields_set and self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens ({self.max_new_tokens}). Lower it."
            )
        return self

    @property
    def width(self) -> int:
        """The number of rows that a search holds for each example."""
        return max(self.beams, self.n)

    @property
    def has_beams(self) -> bool:
        """Several candidates without a temperature are the best beams."""
        return self.temperature == 0 and self.width > 1

    @property
    def has_stops(self) -> bool:
        """Whether the text itself, and not only its tokens, can end it."""
        return bool(self.stop or self.max_sentences)

    def overridden(self, changes: Mapping[str, Any], prefix: str = "") -> "Decoding":
        """Returns these defaults with a caller's `changes`. A default that contradicts a change gives way to it."""
        asked = Decoding.parse({key: value for key, value in changes.items() if value is not None}, prefix)
        if asked.beams > 1 and (asked.top_k > 0 or asked.top_p < 1):
            raise GraftError("Beam search does not sample. Give either beams above 1, or top_k and top_p.")
        explicit, yielding = asked.explicit(), {}
        if "beams" in explicit:
            yielding["temperature"] = 0.0
        if asked.top_k > 0 or asked.top_p < 1:
            yielding["temperature"] = self.temperature or 1.0
        if explicit.get("temperature", yielding.get("temperature")):
            yielding["beams"] = 1
        if "max_new_tokens" in explicit:
            yielding["min_new_tokens"] = min(self.min_new_tokens, asked.max_new_tokens)
        else:
            yielding["max_new_tokens"] = max(self.max_new_tokens, asked.min_new_tokens)
        return self.replace(**(yielding | explicit))

"""What generation and scoring return."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Result:
    """A text and how likely the model finds it."""

    text: str
    logprob: float
    """The sum of `token_logprobs`."""
    finish_reason: FinishReason
    """"length" if a limit ended the text before the model did."""
    tokens: list[str] = field(repr=False)
    """Each token's spelling, the end token included."""
    token_logprobs: list[float] = field(repr=False)
    """Natural logarithms, under the model itself: before temperature, guidance and penalties."""
    alternatives: "list[Result]" = field(default_factory=list, repr=False)
    """The other candidates, when `n` is above 1."""
    row: int = field(default=0, repr=False)
    """Its row's index in the data, from 0."""
    unsupported: list[str] | None = field(default=None, repr=False)
    """With `check`: the numbers, names and label values in the text that no input gave."""

    @property
    def candidates(self) -> "list[Result]":
        """All `n` candidates, this one first."""
        return [self, *self.alternatives]

    def __str__(self) -> str:
        return self.text

"""What generation and scoring return."""

from dataclasses import dataclass, field
from typing import Any, Literal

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
    """Each token's text, the end token included."""
    token_logprobs: list[float] = field(repr=False)
    """Natural logarithms, under the model itself: before temperature, guidance and penalties."""
    alternatives: "list[Result]" = field(default_factory=list, repr=False)
    """The other candidates, when `n` is above 1."""
    row: int = field(default=0, repr=False)
    """Its row's index in the data, from 0."""
    unsupported: list[str] | None = field(default=None, repr=False)
    """With `check`: the numbers, names and label values in the text that no input gave."""
    _ids: tuple[int, ...] = field(default=(), repr=False, compare=False)

    @property
    def candidates(self) -> "list[Result]":
        """All `n` candidates, this one first."""
        return [self, *self.alternatives]

    def __str__(self) -> str:
        return self.text


def as_json(result: Result, logprobs: bool, row: bool = False) -> dict[str, Any]:
    """Returns the object that `generate --json` prints for a row."""
    keys = ["text", "logprob", "finish_reason", *(["tokens", "token_logprobs"] if logprobs else [])]
    keys += [] if result.unsupported is None else ["unsupported"]
    objects = [{key: getattr(candidate, key) for key in keys} for candidate in result.candidates]
    return objects[0] | ({"row": result.row} if row else {}) | ({"candidates": objects} if result.alternatives else {})

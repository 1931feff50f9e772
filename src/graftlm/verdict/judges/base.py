"""What every judge is asked, and what it answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Pair(NamedTuple):
    evidence: Any  # A text, or a picture for a judge of pictures.
    claim: str


class Judgement(NamedTuple):
    """Two probabilities. The rest is that the evidence leaves the claim open."""

    supported: float
    contradicted: float | None = None  # A judge with two classes cannot tell.


class Judge(Protocol):
    def __call__(self, pairs: Sequence[Pair]) -> list[Judgement | None]:
        """Returns None for a pair that it could not read whole, or got no answer for."""


class TextJudge(Judge, Protocol):
    capacity: int  # The most that it reads of a pair, by the measure of `length`.

    def length(self, text: str) -> int: ...

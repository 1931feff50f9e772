"""A running batch under one set of decoding settings. Examples join it, and leave as they finish."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from graftlm.decoding.interface import PrefillInputs
from graftlm.decoding.search import Hypothesis
from graftlm.inference.texts import Texts


class ModelRunner(Protocol):
    """The LM's side of a batch: G rows for each example, on one copy of its source."""

    def admit(self, opening: PrefillInputs, rows: int, steps: int) -> None:
        """Appends examples, and reads all but the last token of each."""

    def keep(self, places: Sequence[int]) -> None: ...

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Each row [B * G] goes on from its example's row `parents`. Returns log-probabilities [B * G, V]."""


class Batch:
    def __init__(self, texts: Texts, steppers: Sequence[ModelRunner], steps_between_looks: int) -> None:
        """With guidance, a second stepper holds the null sources."""
        self.texts, self.steppers, self.between = texts, steppers, steps_between_looks

    def __len__(self) -> int:
        return len(self.texts.indices)

    def admit(self, indices: Sequence[int], openings: Sequence[PrefillInputs]) -> None:
        """One opening for each stepper."""
        for stepper, opening in zip(self.steppers, openings, strict=True):
            stepper.admit(opening, self.texts.rows, self.texts.steps)
        self.texts.admit(indices, [cue[-1] for cue in openings[0].cues], openings[0].room)

    def advance(self) -> dict[int, list[Hypothesis]]:
        """Takes a few steps without waiting for the device. Returns the examples that finished, by index."""
        texts = self.texts
        for _ in range(max(1, min(self.between, texts.steps - max(texts.ages)))):
            texts.step(*(stepper.step(texts.last.flatten(), texts.parents.flatten()) for stepper in self.steppers))
        finished = {texts.indices[place]: texts.results(place) for place in texts.finished()}
        if finished:
            places = [place for place, index in enumerate(texts.indices) if index not in finished]
            texts.keep(places)
            for stepper in self.steppers:
                stepper.keep(places)
        return finished

    def settled(self, index: int) -> Sequence[int]:
        """The tokens that the example's best result is certain to start with."""
        return self.texts.settled(self.texts.indices.index(index))[0]

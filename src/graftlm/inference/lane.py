"""A running batch in which each example has its own settings, and may come from its own graft on the LM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.decoding.interface import PrefillInputs
from graftlm.inference.engine import ModelRunner
from graftlm.inference.texts import Texts


class Lane:
    """Each `Texts` holds one example. Only the LM's pass is shared, so a fault in one search stays there."""

    def __init__(self, stepper: ModelRunner) -> None:
        self.stepper = stepper
        self.places: list[Texts] = []  # by the stepper's example; a guided text has two

    def admit(self, texts: Texts, openings: Sequence[PrefillInputs]) -> None:
        """If this fails, `drop` the texts."""
        texts.admit([0], openings[0].cues[0][-1:], openings[0].room)
        for opening in openings:
            self.stepper.admit(opening, texts.rows, texts.steps)
            self.places.append(texts)

    def drop(self, texts: Texts) -> None:
        if texts in self.places:
            self.stepper.keep([place for place, own in enumerate(self.places) if own is not texts])
            self.places = [own for own in self.places if own is not texts]

    def step(self) -> dict[Texts, list[Tensor]]:
        """The arguments for each one's `Texts.step`."""
        tokens = torch.cat([texts.last[0] for texts in self.places])
        logprobs = self.stepper.step(tokens, torch.cat([texts.parents[0] for texts in self.places]))
        given: dict[Texts, list[Tensor]] = {}
        for texts, own in zip(self.places, logprobs.split([texts.rows for texts in self.places]), strict=True):
            given.setdefault(texts, []).append(own)
        return given

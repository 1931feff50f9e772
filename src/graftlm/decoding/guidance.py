"""Classifier-free guidance: a decoder that wraps a decoder."""

import torch
from torch import Tensor

from graftlm.decoding.interface import Decoder, DecoderState, Prediction, Source, Targets
from graftlm.decoding.scoring import normalise


def guide(given: Tensor, null: Tensor, strength: float) -> Tensor:
    return normalise(null + strength * (given - null))


class Guided:
    """Moves each distribution away from the one that `decoder` gives for the single `null` source."""

    def __init__(self, decoder: Decoder, null: Source, strength: float) -> None:
        self.decoder, self.null, self.strength = decoder, null, strength

    def predict(self, source: Source, targets: Targets) -> Prediction:
        given = self.decoder.predict(source, targets)
        null = self.decoder.predict(self.null, Targets(targets.ids, [0] * len(targets.ids)))
        count = len(given.features)

        def head(*features: Tensor) -> Tensor:
            return guide(
                normalise(given.head(*features[:count])), normalise(null.head(*features[count:])), self.strength
            )

        return Prediction(given.features + null.features, head)

    def start(self, source: Source, steps: int) -> DecoderState:
        return GuidedState(self.decoder.start(source, steps), self.decoder.start(self.null, steps), self.strength)


class GuidedState:
    def __init__(self, given: DecoderState, null: DecoderState, strength: float) -> None:
        self.given, self.null, self.strength = given, null, strength
        self.room = given.room
        self._combine()
        null.select(torch.zeros(len(given.room), 1, dtype=torch.long, device=given.scores.device))

    def _combine(self) -> None:
        self.logprobs = self.given.logprobs
        self.scores = guide(self.given.scores, self.null.scores, self.strength)

    def select(self, rows: Tensor) -> None:
        self.given.select(rows)
        self.null.select(rows)

    def step(self, tokens: Tensor) -> None:
        self.given.step(tokens)
        self.null.step(tokens)
        self._combine()

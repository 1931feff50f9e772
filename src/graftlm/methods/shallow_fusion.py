"""Shallow fusion (Gulcehre et al. 2015): a conditional model's log-probabilities plus a weight times the LM's."""

import torch
from pydantic import Field
from torch import Tensor

from graftlm.decoding.interface import Prediction, Source, State, Targets
from graftlm.decoding.scoring import normalise
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Choose, Method, Train, methods
from graftlm.methods.prefix import Prefix
from graftlm.methods.scratch import Scratch, ScratchOptions


@methods.register("shallow-fusion")
class ShallowFusion(Method):
    class Options(ScratchOptions):
        lm_weight: float | None = Field(default=None, ge=0)
        """The LM's weight. By default it is chosen on the validation data."""

    stages = (Train("conditional"), Choose("lm_weight", (0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)))
    tuning = "frozen"
    from_scratch = True
    lm_weight: Tensor

    def __init__(self, lm: LanguageModel, options: Options, has_vectors: bool) -> None:
        super().__init__(lm, options, has_vectors)
        self.conditional = Scratch(lm, options, has_vectors)
        self.prior = Prefix(lm, Prefix.Options(), has_vectors=False)
        self.register_buffer("lm_weight", torch.tensor(options.lm_weight or 0.0))

    def predict(self, source: Source, targets: Targets) -> Prediction:
        conditional, prior = self.conditional.predict(source, targets), self.prior.predict(_cue_only(source), targets)

        def head(own: Tensor, lm: Tensor) -> Tensor:
            return normalise(conditional.head(own)) + self.lm_weight * normalise(prior.head(lm))

        return Prediction(conditional.features + prior.features, head)

    def start(self, source: Source, steps: int) -> State:
        conditional, prior = self.conditional.start(source, steps), self.prior.start(_cue_only(source), steps)
        return FusedState(conditional, prior, self.lm_weight)


def _cue_only(source: Source) -> Source:
    """The LM sees no input: only BOS and the cue, which give its first token something to follow."""
    split = source.bos_length
    ids = [row[:split] + row[split:][-source.cue_length :] for row in source.ids]
    return Source(ids, source.bos_length, source.cue_length, None)


class FusedState:
    def __init__(self, conditional: State, prior: State, weight: Tensor) -> None:
        self.conditional, self.prior, self.weight = conditional, prior, weight
        self.room = prior.room
        self._fuse()

    def _fuse(self) -> None:
        self.scores = self.conditional.scores + self.weight * self.prior.scores  # beams sum this, not normalised
        self.logprobs = normalise(self.scores)

    def select(self, rows: Tensor) -> None:
        self.conditional.select(rows)
        self.prior.select(rows)

    def step(self, tokens: Tensor) -> None:
        self.conditional.step(tokens)
        self.prior.step(tokens)
        self._fuse()

"""Simple fusion (Stahlberg et al. 2018): the conditional model is trained through its sum with the LM."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from graftlm.decoding.scoring import normalise
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, methods
from graftlm.methods.fusion import HIDDEN, FromLogprobs, Fusion
from graftlm.methods.needs import Needs
from graftlm.methods.scratch import ScratchOptions


@methods.register("simple-fusion")
class SimpleFusion(Fusion):
    class Options(ScratchOptions):
        combine: Literal["sum", "postnorm", "mlp"] = "sum"
        """The sum of the logits, a softmax of the product of the probabilities, or the sum plus an MLP."""

    @classmethod
    def needs(cls, options: Options) -> Needs:
        # PostNorm's distribution is all but uniform, so only its best token means anything.
        return replace(super().needs(options), decoding={"beams": 1} if options.combine == "postnorm" else {})

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout)
        if options.combine == "mlp":
            size = lm.vocabulary_size
            self.mlp = nn.Sequential(FromLogprobs(2 * size, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, size, bias=False))
            nn.init.zeros_(self.mlp.get_parameter("2.weight"))

    def fuse(self, own: Tensor, prior: Tensor) -> Tensor:
        own, prior = self.conditional.transformer.logits(own), self.lm.logits(prior)
        if self.options.combine == "sum":
            return own + prior
        own, prior = normalise(own), normalise(prior)
        if self.options.combine == "postnorm":
            return (own + prior).exp()
        return own + prior + self.mlp(torch.cat([own, prior], -1))

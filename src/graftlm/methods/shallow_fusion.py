"""Shallow fusion (Gulcehre et al. 2015): a conditional model's log-probabilities plus a weight times the LM's."""

import torch
from pydantic import Field
from torch import Tensor

from graftlm.decoding.scoring import normalise
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, methods
from graftlm.methods.fusion import Fusion
from graftlm.methods.needs import Choose, Train
from graftlm.methods.scratch import ScratchOptions


@methods.register("shallow-fusion")
class ShallowFusion(Fusion):
    class Options(ScratchOptions):
        lm_weight: float | None = Field(default=None, ge=0)
        """The LM's weight. By default it is chosen on the validation data."""

    stages = (Train("conditional"), Choose("lm_weight", (0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)))
    normalised = False
    lm_weight: Tensor

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout)
        self.register_buffer("lm_weight", torch.tensor(options.lm_weight or 0.0))

    def fuse(self, own: Tensor, prior: Tensor) -> Tensor:
        return normalise(self.conditional.transformer.logits(own)) + self.lm_weight * normalise(self.lm.logits(prior))

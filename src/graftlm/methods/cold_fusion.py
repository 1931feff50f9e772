"""Cold fusion (Sriram et al. 2017): the conditional model learns from the start beside a gated view of the LM."""

import torch
from torch import Tensor, nn

from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, methods
from graftlm.methods.fusion import HIDDEN, FromLogprobs, Fusion
from graftlm.methods.scratch import ScratchOptions


@methods.register("cold-fusion")
class ColdFusion(Fusion):
    def __init__(self, lm: LanguageModel, options: ScratchOptions, layout: Layout) -> None:
        super().__init__(lm, options, layout)
        both, size = options.width + HIDDEN, lm.vocabulary_size
        self.view, self.gate = FromLogprobs(size, HIDDEN), nn.Linear(both, HIDDEN)
        self.output = nn.Sequential(nn.Linear(both, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, size))

    def fuse(self, own: Tensor, prior: Tensor) -> Tensor:
        logits = self.lm.logits(prior)
        view = self.view(logits - logits.amax(-1, keepdim=True))
        gate = self.gate(torch.cat([own, view], -1)).sigmoid()
        return self.output(torch.cat([own, gate * view], -1))

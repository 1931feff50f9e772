"""Deep fusion (Gulcehre et al. 2015): a new output layer on both models' states, trained once both are fixed."""

import torch
from torch import Tensor, nn

from graftlm.errors import GraftError
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, methods
from graftlm.methods.fusion import Fusion
from graftlm.methods.needs import Train
from graftlm.methods.scratch import ScratchOptions


class Joint(nn.Module):
    """What the new output layer adds to the conditional model's own, so that it starts as that one."""

    def __init__(self, width: int, lm_width: int, vocabulary: int) -> None:
        super().__init__()
        self.gate, self.output = nn.Linear(lm_width, 1), nn.Linear(width + lm_width, vocabulary)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        nn.init.constant_(self.gate.bias, -1.0)

    def forward(self, own: Tensor, prior: Tensor) -> Tensor:
        # GPT-2's final state has a few numbers in the hundreds, under which one step of Adam would move every logit.
        prior = nn.functional.rms_norm(prior.to(self.gate.weight.dtype), prior.shape[-1:])
        return self.output(torch.cat([own, self.gate(prior).sigmoid() * prior], -1))


@methods.register("deep-fusion")
class DeepFusion(Fusion):
    stages = (Train("conditional"), Train(only="joint"))

    def __init__(self, lm: LanguageModel, options: ScratchOptions, layout: Layout) -> None:
        super().__init__(lm, options, layout)
        if not lm.separate_head:
            raise GraftError(f"{lm.reference.name} does not give its final state. Use --method cold-fusion.")
        self.joint = Joint(options.width, lm.width, lm.vocabulary_size)

    def fuse(self, own: Tensor, prior: Tensor) -> Tensor:
        return self.conditional.transformer.logits(own) + self.joint(own, prior)

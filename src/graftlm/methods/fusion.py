"""What the fusion methods share: a conditional model from scratch, beside a frozen LM that sees no input."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from graftlm.decoding.interface import Prediction, Source, State, Targets
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import Layout, Method
from graftlm.methods.needs import Needs, Stage, Train
from graftlm.methods.running import Stepped, prior_states, start_prior
from graftlm.methods.scratch import Scratch, ScratchOptions

HIDDEN = 256  # units of the small networks that join the two


class Fusion(Method):
    Options = ScratchOptions
    stages: tuple[Stage, ...] = (Train(),)
    normalised = True  # whether beams go by the normalised result

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return Needs(cls.stages, tunings=("frozen",), scratch_width=options.width)

    def __init__(self, lm: LanguageModel, options: Any, layout: Layout) -> None:
        super().__init__(lm, options, layout)
        self.conditional = Scratch(lm, options, layout)

    def fuse(self, own: Tensor, prior: Tensor) -> Tensor:
        """Logits from the conditional model's final state and the LM's."""
        raise NotImplementedError

    def predict(self, source: Source, targets: Targets) -> Prediction:
        own = self.conditional.predict(source, targets).features[0]
        return Prediction((own, prior_states(self.lm, source, targets)), self.fuse)

    def attention(self, source: Source, targets: Targets) -> Tensor | None:
        return self.conditional.predict(source, targets, "all").focus

    def start(self, source: Source, steps: int) -> State:
        prior, room = start_prior(self.lm, source, steps)
        return Stepped(self.fuse, [self.conditional.rows(source, steps), prior], room, self.normalised)


class FromLogprobs(nn.Linear):
    """A linear map on a whole vocabulary of log-probabilities, with its matrix stored at a larger scale.

    Adam moves each weight by about its rate, whatever the gradient. Over 50,000 inputs near -15, one step on a
    matrix of the usual scale would move every unit by hundreds.
    """

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, logprobs: Tensor) -> Tensor:
        return functional.linear(logprobs.to(self.weight.dtype) / (16 * self.in_features**0.5), self.weight, self.bias)

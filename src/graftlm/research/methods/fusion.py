"""The four fusion methods. Each joins a conditional model, trained from scratch, to a frozen LM that sees no input."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.errors import ModelError
from graftlm.core.messages import note
from graftlm.engine.backend import Runtime
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import CustomStage, InputSpec, Method, MethodSpec, Train, methods
from graftlm.methods.lm_decoder import HeadState
from graftlm.model.graft import Graft
from graftlm.research.methods.reranking import warn_untuned
from graftlm.research.methods.scratch import Scratch, ScratchDecoder, ScratchOptions, prior_states, start_prior
from graftlm.search.interface import DecoderState, Prediction, Source, Targets
from graftlm.search.scoring import log_softmax
from graftlm.training.clock import FEWEST_VALID
from graftlm.training.objectives.cross_entropy import validation_loss
from graftlm.training.prepare.base import RunContext, TrainingSet

HIDDEN = 256  # The width of the small networks that join the two models.
LM_WEIGHTS = (0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)  # Shallow fusion tries these.


class Fusion(Method):
    Options = ScratchOptions
    stages: tuple[Train | CustomStage, ...] = (Train(),)
    normalized = True  # Whether search ranks by the normalized result.

    @classmethod
    def method_spec(cls, options: Any) -> MethodSpec:
        return MethodSpec(cls.stages, tunings=("frozen",), scratch_width=options.width)

    def __init__(self, lm: LanguageModel, options: Any, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.conditional = Scratch(lm, options, input_spec)

    def fuse(self, direct: Tensor, prior: Tensor) -> Tensor:
        """Returns logits from the conditional model's final state, `direct`, and the LM's, `prior`."""
        raise NotImplementedError

    def predict(self, source: Source, targets: Targets) -> Prediction:
        direct = self.conditional.predict(source, targets).features[0]
        return Prediction((direct, prior_states(self.lm, source, targets)), self.fuse)

    def attention(self, source: Source, targets: Targets) -> Tensor | None:
        return self.conditional.predict(source, targets, "all").attentions

    def start(self, source: Source, steps: int) -> DecoderState:
        prior, room = start_prior(self.lm, source, steps)
        return HeadState(self.fuse, [ScratchDecoder(self.conditional, source, steps), prior], room, self.normalized)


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


@methods.register("simple-fusion")
class SimpleFusion(Fusion):
    """Simple fusion (Stahlberg et al. 2018): the conditional model is trained through its sum with the LM."""

    class Options(ScratchOptions):
        combine: Literal["sum", "postnorm", "mlp"] = "sum"
        """The sum of the logits, a softmax of the product of the probabilities, or the sum plus an MLP."""

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        # PostNorm's distribution is all but uniform, so only its best token means anything.
        return replace(super().method_spec(options), decoding={"beams": 1} if options.combine == "postnorm" else {})

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        if options.combine == "mlp":
            size = lm.vocabulary_size
            self.mlp = nn.Sequential(FromLogprobs(2 * size, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, size, bias=False))
            nn.init.zeros_(self.mlp.get_parameter("2.weight"))

    def fuse(self, direct: Tensor, prior: Tensor) -> Tensor:
        direct, prior = self.conditional.transformer.logits(direct), self.lm.logits(prior)
        if self.options.combine == "sum":
            return direct + prior
        direct, prior = log_softmax(direct), log_softmax(prior)
        if self.options.combine == "postnorm":
            return (direct + prior).exp()
        return direct + prior + self.mlp(torch.cat([direct, prior], -1))


def choose_lm_weight(model: Graft, data: TrainingSet, context: RunContext) -> dict[str, Any]:
    """Takes the weight with the lowest validation loss, unless the user gave one."""
    weight, losses = model.method.get_buffer("lm_weight"), {}
    if model.method.options.lm_weight is None and not data.valid:
        warn_untuned({"lm_weight": weight.item()})
    elif model.method.options.lm_weight is None:
        loss_on = partial(validation_loss, Runtime.of(model, distributed=context.plan.distributed))
        valid = context.deadline.share(1 / len(LM_WEIGHTS)).most(data.valid, loss_on, FEWEST_VALID)
        for value in LM_WEIGHTS:
            weight.fill_(value)
            losses[value] = loss_on(valid)
        weight.fill_(best := min(losses, key=losses.__getitem__))
        note(f"Chose lm_weight {best:g}, with validation loss {losses[best]:.3f}.")
    return {"choose": "lm_weight", "losses": list(losses.items())}


@methods.register("shallow-fusion")
class ShallowFusion(Fusion):
    """Shallow fusion (Gulcehre et al. 2015): a conditional model's log-probabilities plus a weight times the LM's."""

    class Options(ScratchOptions):
        lm_weight: float | None = Field(default=None, ge=0)
        """The LM's weight. By default it is chosen on the validation data."""

    stages = (Train("conditional"), CustomStage("choose lm_weight", choose_lm_weight))
    normalized = False
    lm_weight: Tensor

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.register_buffer("lm_weight", torch.tensor(options.lm_weight or 0.0))

    def fuse(self, direct: Tensor, prior: Tensor) -> Tensor:
        direct, prior = self.conditional.transformer.logits(direct), self.lm.logits(prior)
        return log_softmax(direct) + self.lm_weight * log_softmax(prior)


class Joint(nn.Module):
    """What deep fusion adds to the conditional model's logits. It starts at zero."""

    def __init__(self, width: int, lm_width: int, vocabulary: int) -> None:
        super().__init__()
        self.gate, self.output = nn.Linear(lm_width, 1), nn.Linear(width + lm_width, vocabulary)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        nn.init.constant_(self.gate.bias, -1.0)

    def forward(self, direct: Tensor, prior: Tensor) -> Tensor:
        # GPT-2's final state has a few numbers in the hundreds, under which one step of Adam would move every logit.
        prior = nn.functional.rms_norm(prior.to(self.gate.weight.dtype), prior.shape[-1:])
        return self.output(torch.cat([direct, self.gate(prior).sigmoid() * prior], -1))


@methods.register("deep-fusion")
class DeepFusion(Fusion):
    """Deep fusion (Gulcehre et al. 2015): a new output layer on both models' states, trained once both are fixed."""

    stages = (Train("conditional"), Train(only="joint"))

    def __init__(self, lm: LanguageModel, options: ScratchOptions, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        if not lm.separate_head:
            raise ModelError(f"{lm.reference.name} does not give its final state.", "Use --method cold-fusion.")
        self.joint = Joint(options.width, lm.width, lm.vocabulary_size)

    def fuse(self, direct: Tensor, prior: Tensor) -> Tensor:
        return self.conditional.transformer.logits(direct) + self.joint(direct, prior)


@methods.register("cold-fusion")
class ColdFusion(Fusion):
    """Cold fusion (Sriram et al. 2017): the conditional model learns from the start beside a gated view of the LM."""

    def __init__(self, lm: LanguageModel, options: ScratchOptions, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        both, size = options.width + HIDDEN, lm.vocabulary_size
        self.view, self.gate = FromLogprobs(size, HIDDEN), nn.Linear(both, HIDDEN)
        self.output = nn.Sequential(nn.Linear(both, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, size))

    def fuse(self, direct: Tensor, prior: Tensor) -> Tensor:
        logits = self.lm.logits(prior)
        view = self.view(logits - logits.amax(-1, keepdim=True))
        gate = self.gate(torch.cat([direct, view], -1)).sigmoid()
        return self.output(torch.cat([direct, gate * view], -1))

"""What a method declares, and the pieces that several methods use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.config.training import Tune
from graftlm.core.encoded import length_mask
from graftlm.core.registry import Registry
from graftlm.decoding.interface import Prediction, Source, State, Targets
from graftlm.decoding.scoring import normalise
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import Continuation


@dataclass(frozen=True)
class Train:
    """A stage: trains the decoder at this path in the method, with the encoders. "" is the method itself."""

    part: str = ""


@dataclass(frozen=True)
class Choose:
    """A stage: sets the method's buffer `name` to the value with the lowest validation loss.

    It is skipped when the user gave the option of the same name.
    """

    name: str
    values: tuple[float, ...]


class Method(nn.Module):
    """A `Decoder` with its weights. The class says what it needs, so no other layer asks which method it holds."""

    class Options(Settings):
        """The method's own settings."""

    stages: ClassVar[tuple[Train | Choose, ...]] = (Train(),)
    needs_seam: ClassVar[bool] = False
    tuning: ClassVar[Tune | None] = None  # the only way that it tunes the LM, if there is just one
    vectors_take_positions: ClassVar[bool] = False
    from_scratch: ClassVar[bool] = False  # whether its new weights must learn the language themselves

    def __init__(self, lm: LanguageModel, options: Any, has_vectors: bool) -> None:
        super().__init__()
        self.lm, self.options = lm, options

    def predict(self, source: Source, targets: Targets) -> Prediction:
        raise NotImplementedError

    def start(self, source: Source, steps: int) -> State:
        raise NotImplementedError


methods: Registry[type[Method]] = Registry("method")


class LMState:
    """The `State` of a method whose next token comes straight from the LM."""

    def __init__(self, lm: LanguageModel, rows: Continuation, source_lengths: Sequence[int]) -> None:
        self.lm, self.rows = lm, rows
        self.room = [lm.context - length + 1 for length in source_lengths]
        self.logprobs = self.scores = normalise(lm.logits(rows.hidden))

    def select(self, rows: Tensor) -> None:
        self.rows.select(rows)

    def step(self, tokens: Tensor) -> None:
        self.rows.step(tokens)
        self.logprobs = self.scores = normalise(self.lm.logits(self.rows.hidden))


def target_states(hidden: Tensor, mask: Tensor, targets: Targets) -> Tensor:
    """Of the states at `mask`'s real positions, those that predict target tokens: the last ones of each row."""
    before = [int(total) - len(row) for total, row in zip(mask.sum(1).tolist(), targets.ids, strict=True)]
    skipped = length_mask([*before, mask.shape[1]], mask.device)[:-1]
    return hidden[~skipped[mask]]


def owners(targets: Targets, examples: int, device: torch.device) -> Tensor | None:
    """Each target's example, or None when they are already one to one."""
    return None if list(targets.examples) == list(range(examples)) else torch.tensor(targets.examples, device=device)

"""All that search and training know of a method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from graftlm.core.encoded import Encoded


@dataclass(frozen=True)
class Source:
    """A batch of B examples' inputs."""

    ids: list[list[int]]  # what an LM reads: BOS, prompt, lines and cue
    bos_length: int
    cue_length: int
    vectors: Encoded | None  # the encoders' states, joined


@dataclass(frozen=True)
class Targets:
    """N texts to score. Several may belong to one example, whose source is then encoded once."""

    ids: Sequence[Sequence[int]]  # with the end token, unless the text was cut
    examples: Sequence[int]


@dataclass(frozen=True)
class Prediction:
    """Logits for M target tokens, in order, not yet computed: [M, V] is too large to hold at once."""

    features: tuple[Tensor, ...]  # each [M, ...]
    head: Callable[..., Tensor]  # the same slice of every feature, to logits


class State(Protocol):
    """Texts being written: G rows for each of B examples, example by example. G starts at 1."""

    room: list[int]  # by example, at the start: how many tokens fit before the context is full
    logprobs: Tensor  # [N, V]: the model's distribution of each row's next token
    scores: Tensor  # [N, V]: what search goes by; a wrapper may make it differ from `logprobs`

    def select(self, rows: Tensor) -> None:
        """Keeps the rows [B', G'], each group from one example. If B' is B, examples keep their order.

        `logprobs` and `scores` are out of date until the next step.
        """

    def step(self, tokens: Tensor) -> None:
        """Appends one token [N] to each row."""


class Decoder(Protocol):
    def predict(self, source: Source, targets: Targets) -> Prediction:
        """Each target token's logits, given the tokens before it."""

    def start(self, source: Source, steps: int) -> State:
        """The state before the first token, with space for `steps` of them."""

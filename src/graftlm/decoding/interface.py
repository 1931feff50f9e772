"""All that search and training know of a method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

from torch import Tensor

from graftlm.core.cells import Inputs
from graftlm.core.encoded import Encoded
from graftlm.lm.kv_cache import SourceKV


@dataclass(frozen=True)
class Source:
    """A batch of B examples' inputs."""

    ids: list[list[int]]  # what an LM reads: BOS, prompt, lines and cue
    bos_length: int
    cue_length: int
    vectors: Encoded | None  # the encoders' states, joined
    cells: Sequence[Inputs] = ()
    opening: Sequence[int] = ()  # BOS and the cue, which the first token follows when the LM reads no input
    # `Method.annotate` fills these in for the methods that need them.
    segments: Sequence[list[tuple[str | None, int]]] = ()  # The column and the segment of each of `ids`.
    token_texts: Mapping[int, str] = field(default_factory=dict)  # The text of each token of the source or a target.

    @cached_property
    def bodies(self) -> list[list[int]]:
        """The ids before the cue."""
        return [row[: -self.cue_length] for row in self.ids]

    @cached_property
    def lines(self) -> list[list[int]]:
        """The ids between BOS and the cue."""
        return [row[self.bos_length :] for row in self.bodies]

    @cached_property
    def cues(self) -> list[list[int]]:
        return [row[-self.cue_length :] for row in self.ids]

    @cached_property
    def openings(self) -> list[list[int]]:
        return [list(self.opening)] * len(self.ids)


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
    focus: Tensor | None = (
        None  # [M, S], if asked for: as `Activations.focus`. The first feature is then the final state.
    )


@dataclass(frozen=True)
class PrefillInputs:
    """A source for the fast engine, from a method that is nothing but the LM after one."""

    source_kv: SourceKV | None  # the slots that are already made
    prompts: list[Tensor]  # by example: ids [S] or embeddings [S, D], which the LM reads without seeing the memory
    cues: list[list[int]]  # what it then reads, seeing all
    room: list[int]


class Detokenizer(Protocol):
    end_token: int

    def text(self, ids: Sequence[int]) -> str: ...


class DecoderState(Protocol):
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


@runtime_checkable
class Scorer(Protocol):
    """A part that is trained on pairs, but writes no text."""

    def logprobs(self, source: Source, targets: Targets) -> Tensor:
        """[M]. What it gives a pair is spread over that target's tokens, so that losses are all per target token."""


class Decoder(Protocol):
    def predict(self, source: Source, targets: Targets) -> Prediction:
        """Each target token's logits, given the tokens before it."""

    def start(self, source: Source, steps: int) -> DecoderState:
        """The state before the first token, with space for `steps` of them."""

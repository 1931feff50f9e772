"""What the engine needs of whatever steps a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from graftlm.methods.base import Method
from graftlm.search.interface import Source


class ModelRunner(Protocol):
    """Holds the KV cache of some sequences. A sequence is one example's source, with G rows of text after it."""

    steps_per_poll: int  # How many steps it can take before the host must look for finished sequences.

    def add(self, method: Method, source: Source, rows: int, steps: int) -> tuple[list[int], list[int]]:
        """Appends a sequence for each example of `source`, and runs its prefill.

        It returns the token that each sequence must first be stepped with, and how many tokens each has room for.
        """

    def keep(self, places: Sequence[int]) -> None:
        """Keeps only the sequences at `places`, in that order."""

    def step(self, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Continues the row `parents[i]` of row i's sequence with `tokens[i]`, for all N rows.

        It returns the next token's log-probabilities [N, V], and the scores to search by, which are mostly the same.
        """

    def jump_sizes(self, wanted: Sequence[int]) -> list[int]:
        """Takes how many forced tokens each sequence has next, and returns how many of them it would `jump` over."""

    def jump(self, tokens: Tensor, parents: Tensor, runs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Steps, and in the same pass continues each sequence's rows with its forced tokens [G, K].

        It returns the log-probabilities [N, V] after those, and the forced tokens' own.
        """

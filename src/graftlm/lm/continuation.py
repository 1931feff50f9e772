"""Rows of text that grow a token at a time: through the seam, the library's cache, or no cache."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import Activations, SourceKV, TargetCache, Watch, kept_examples
from graftlm.lm.prefill import Prefill


class Continuation(Protocol):
    hidden: Tensor  # [N, D], at each row's last token
    activations: Activations  # in the last step

    def step(self, tokens: Tensor) -> None:
        """Appends a token [N] to each row. An LM's rows also take an embedding [N, D]."""

    def select(self, rows: Tensor) -> None:
        """As `State.select`."""


class SeamContinuation:
    """Starts with `first` (ids or embeddings, unpadded) after the memory."""

    def __init__(
        self, lm: LanguageModel, source_kv: SourceKV | None, first: Tensor, steps: int, watch: Watch = None
    ) -> None:
        self.lm, self.source_kv, self.watch = lm, source_kv, watch
        self.cache = TargetCache(first.shape[1] + min(steps, lm.context))
        self.starts = (
            source_kv.read_lengths if source_kv else torch.zeros(len(first), dtype=torch.long, device=first.device)
        )
        self._run(first)

    def _run(self, inputs: Tensor) -> None:
        self.activations = Activations(self.watch)
        self.hidden = self.lm.step(inputs, self.starts, self.source_kv, self.cache, self.activations)

    def step(self, tokens: Tensor) -> None:
        self._run(tokens[:, None])

    def select(self, rows: Tensor) -> None:
        if self.source_kv and (examples := kept_examples(rows, len(self.source_kv.mask), len(self.starts))) is not None:
            self.source_kv = self.source_kv.select(examples)
        self.starts = self.starts[rows.flatten()]
        self.cache.select(rows.flatten())


class LibraryContinuation:
    """For LMs that the seam does not reach. Rows are padded on the left, as the library's cache expects."""

    def __init__(self, lm: LanguageModel, embeddings: Tensor, mask: Tensor) -> None:
        self.lm, self.activations = lm, Activations()
        self.parameters = inspect.signature((lm.backbone if lm.separate_head else lm.model).forward).parameters
        self.mask = mask.flip(1)
        shifted = torch.zeros_like(embeddings)
        shifted[self.mask] = embeddings[mask]
        self.cache: Any = None
        self._run(shifted)

    def _run(self, embeddings: Tensor) -> None:
        assert self.lm.cache_argument
        length = embeddings.shape[1]
        recurrent = self.lm.cache_argument == "cache_params"  # such a model masks its inputs, not its past
        arguments = {"attention_mask": (self.mask[:, -length:] if recurrent else self.mask).long()}
        if "position_ids" in self.parameters:
            arguments["position_ids"] = (self.mask.cumsum(1) - 1).clamp(0, self.lm.context - 1)[:, -length:]
        arguments[self.lm.cache_argument] = self.cache
        output = self.lm.plain(inputs_embeds=embeddings, use_cache=True, **arguments)
        self.hidden, self.cache = output[0][:, -1], output[1]

    def step(self, tokens: Tensor) -> None:
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(tokens), 1)], 1)
        self._run(self.lm.embed(tokens[:, None]))

    def select(self, rows: Tensor) -> None:
        self.mask = self.mask[rows.flatten()]
        self.cache.reorder_cache(rows.flatten())


class UncachedContinuation:
    """Runs the whole text again at each step: the plain twin of the others, and the last resort."""

    def __init__(self, lm: LanguageModel, embeddings: Tensor, mask: Tensor) -> None:
        self.lm, self.embeddings, self.lengths, self.activations = lm, embeddings, mask.sum(1), Activations()
        self._run()

    def _run(self) -> None:
        lengths = self.lengths.clamp(max=self.lm.context)
        mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        self.hidden = self.lm(self.embeddings[:, : mask.shape[1]], mask)[lengths.cumsum(0) - 1]

    def step(self, tokens: Tensor) -> None:
        self.embeddings = torch.nn.functional.pad(self.embeddings, (0, 0, 0, 1))
        self.embeddings[torch.arange(len(tokens), device=tokens.device), self.lengths] = self.lm.embed(tokens)
        self.lengths = self.lengths + 1
        self._run()

    def select(self, rows: Tensor) -> None:
        self.embeddings, self.lengths = self.embeddings[rows.flatten()], self.lengths[rows.flatten()]


class Embedded:
    """Rows that get each new token through `embed`."""

    def __init__(self, rows: Continuation, embed: Callable[[Tensor], Tensor]) -> None:
        self.rows, self.embed, self.hidden, self.activations = rows, embed, rows.hidden, rows.activations

    def step(self, tokens: Tensor) -> None:
        self.rows.step(self.embed(tokens))
        self.hidden, self.activations = self.rows.hidden, self.rows.activations

    def select(self, rows: Tensor) -> None:
        self.rows.select(rows)


def continue_after(lm: LanguageModel, embeddings: Tensor, mask: Tensor, steps: int) -> Continuation:
    """The fastest exact way to continue right-padded embeddings [B, S, D] with any causal LM."""
    if lm.seam_fault is None:
        last = embeddings[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1]
        return SeamContinuation(lm, Prefill(lm)(lm, embeddings[:, :-1], mask[:, 1:]), last[:, None], steps)
    # Some families size their position biases by the padded width, which must then fit the context.
    if lm.cache_argument and mask.shape[1] + steps <= lm.context:
        return LibraryContinuation(lm, embeddings, mask)
    return UncachedContinuation(lm, embeddings, mask)

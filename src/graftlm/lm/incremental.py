"""Running the LM with a KV cache: the prefill of a source, and then decoding a token at a time."""

import contextlib
import copy
import inspect
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from graftlm.lm import families, seam
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import Activations, AttentionMode, SourceKV, TargetCache
from graftlm.lm.media import MediaLayout


class KeysOnly(nn.Module):
    """Stands in for a block. It runs the block as far as its keys and values, and returns its input unchanged."""

    def __init__(self, block: nn.Module, config: Any, in_tuple: bool) -> None:
        super().__init__()
        self.in_tuple = in_tuple
        # These are new modules around the same weights, so that the LM's block stays as it is.
        shared = [*block.parameters(), config, config.get_text_config()]
        self.block = copy.deepcopy(block, {id(item): item for item in shared})
        self.block.gradient_checkpointing = False  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # Some models read a block's attention type from the block.
            return getattr(super().__getattr__("block"), name)

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        with contextlib.suppress(seam.KeysTaken):
            self.block(hidden_states, *arguments, **keywords)
        return (hidden_states,) if self.in_tuple else hidden_states


class Prefill(nn.Module):
    """Computes a source's keys and values. The last block stops at them, since nothing depends on its output.

    With `layers`, only that many blocks run, and all upper layers make their keys and values from the last one's
    output. With `copy_maps`, they do so with trainable copies of their norms and key and value maps.
    """

    def __init__(self, lm: LanguageModel, layers: int | None = None, copy_maps: bool = False) -> None:
        super().__init__()
        blocks = list(lm.blocks)
        self.depth = min(layers or len(blocks), len(blocks) - 1)
        config, upper = lm.model.config, blocks[self.depth :]
        self.upper = nn.ModuleList(KeysOnly(block, config, lm.blocks_give_tuples) for block in upper)
        if copy_maps and layers and layers < len(blocks):
            self._copy_maps(lm)

    def forward(
        self,
        lm: LanguageModel,
        inputs: Tensor,
        mask: Tensor,
        after: SourceKV | None = None,
        media: MediaLayout | None = None,
        count: int | None = None,
    ) -> SourceKV | None:
        """Takes right-padded token ids or embeddings that follow `after`. It returns None if they are all padding.

        `count` is the number of real tokens, if the host knows it.
        """
        if not (count := int(mask.sum()) if count is None else count):
            return None
        record: dict[int, tuple[Tensor, Tensor]] = {}
        graft = lm.forward_context(mask, after, count, record=record, keys_only_from=self.depth, media=media)
        blocks = nn.ModuleList([*list(lm.blocks)[: self.depth], *self.upper])
        seam.run(families.with_child(lm.backbone, lm.blocks_path, blocks), inputs, graft)
        keys, values = ([record[layer][part].contiguous() for layer in sorted(record)] for part in (0, 1))
        positions = graft.positions if media is None or media.positions is None else media.positions.amax(0)
        return SourceKV(keys, values, mask, positions, mixer_inputs=list(graft.mixer_inputs.values()))

    def _copy_maps(self, lm: LanguageModel) -> None:
        """Families name the maps differently, so they are found as the weights that the keys and values depend on."""
        places = [
            (module, name, weight)
            for module in self.upper.modules()
            for name, weight in module.named_parameters(recurse=False)
        ]
        ids = torch.zeros(1, 2, dtype=torch.long, device=lm.device)
        with torch.enable_grad():
            source_kv = self(lm, ids, torch.ones_like(ids, dtype=torch.bool))
            total = torch.stack([slots.sum() for slots in source_kv.keys + source_kv.values]).sum()
            gradients = torch.autograd.grad(total, [weight for _, _, weight in places], allow_unused=True)
        for (module, name, weight), gradient in zip(places, gradients, strict=True):
            if gradient is not None:
                setattr(module, name, nn.Parameter(weight.detach().clone()))


class IncrementalDecoder(Protocol):
    hidden: Tensor  # [N, D], the state at each row's last token.
    activations: Activations  # What the last step recorded.

    def step(self, tokens: Tensor) -> None:
        """Appends a token [N] to each row. A decoder on the LM also takes an embedding [N, D]."""

    def select(self, rows: Tensor) -> None:
        """Keeps the rows [B', G'], as `DecoderState.select` does."""


class SeamDecoder:
    """Decodes through the seam. The rows start with `first`, which is unpadded ids or embeddings, after the source."""

    def __init__(
        self, lm: LanguageModel, source_kv: SourceKV | None, first: Tensor, steps: int, mode: AttentionMode = None
    ) -> None:
        self.lm, self.source_kv, self.attention_mode = lm, source_kv, mode
        self.cache = TargetCache(first.shape[1] + min(steps, lm.context))
        self.starts = source_kv.read_lengths if source_kv else first.new_zeros(len(first), dtype=torch.long)
        self.states = lm.recurrence.states_after(source_kv, len(first)) if lm.recurrence else []
        for part in first.split(1, 1) if self.states else [first]:  # Not every mixer goes on from a state by more.
            self._run(part)

    def _run(self, inputs: Tensor) -> None:
        lm, cache, self.activations = self.lm, self.cache, Activations(self.attention_mode)
        positions = self.starts[:, None] + cache.length + torch.arange(inputs.shape[1], device=inputs.device)
        # A row that has filled the context is finished, but idles in its batch until the others are.
        positions = positions.clamp(max=lm.context - 1)
        states = lm.recurrence.cache_of(self.states) if lm.recurrence else None
        graft = seam.ForwardContext(
            positions, lm.windows, self.source_kv, cache, activations=self.activations, states=states
        )
        self.hidden = seam.run(lm.backbone, inputs, graft)[:, -1]
        cache.length += inputs.shape[1]

    def step(self, tokens: Tensor) -> None:
        self._run(tokens[:, None])

    def select(self, rows: Tensor) -> None:
        self.source_kv = self.source_kv and self.source_kv.for_rows(rows, len(self.starts))
        self.starts, self.states = self.starts[rows.flatten()], [state[rows.flatten()] for state in self.states]
        self.cache.select(rows.flatten())


class LibraryCacheDecoder:
    """Decodes with the cache of transformers, for LMs that the seam does not reach. Rows are padded on the left."""

    def __init__(self, lm: LanguageModel, embeddings: Tensor, mask: Tensor) -> None:
        self.lm, self.activations = lm, Activations()
        self.parameters = inspect.signature(lm.body.forward).parameters
        self.mask = mask.flip(1)
        shifted = torch.zeros_like(embeddings)
        shifted[self.mask] = embeddings[mask]
        self.cache: Any = None
        self._run(shifted)

    def _run(self, embeddings: Tensor) -> None:
        assert self.lm.cache_argument
        length = embeddings.shape[1]
        recurrent = self.lm.cache_argument == "cache_params"  # Such a model masks its inputs, and not its past.
        arguments = {"attention_mask": (self.mask[:, -length:] if recurrent else self.mask).long()}
        if "position_ids" in self.parameters:
            arguments["position_ids"] = (self.mask.cumsum(1) - 1).clamp(0, self.lm.context - 1)[:, -length:]
        arguments[self.lm.cache_argument] = self.cache
        output = self.lm.body(inputs_embeds=embeddings, use_cache=True, **arguments)
        self.hidden, self.cache = output[0][:, -1], output[1]

    def step(self, tokens: Tensor) -> None:
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(tokens), 1)], 1)
        self._run(self.lm.embed(tokens[:, None]))

    def select(self, rows: Tensor) -> None:
        self.mask = self.mask[rows.flatten()]
        self.cache.reorder_cache(rows.flatten())


class UncachedDecoder:
    """Runs the whole text again at each step. It is the last resort, for an LM with no cache that works."""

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


def start_decoding(lm: LanguageModel, inputs: Tensor, mask: Tensor, steps: int) -> IncrementalDecoder:
    """Returns the fastest exact decoder that continues right-padded token ids or embeddings with this LM."""
    if lm.seam_fault is None:
        last = inputs[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1]
        return SeamDecoder(lm, Prefill(lm)(lm, inputs[:, :-1], mask[:, 1:]), last[:, None], steps)
    # Some families size their position biases by the padded width, which must then fit the context.
    if lm.cache_argument and mask.shape[1] + steps <= min(lm.context, families.exact_cache_length(lm.model.config)):
        return LibraryCacheDecoder(lm, lm.embed(inputs), mask)
    return UncachedDecoder(lm, lm.embed(inputs), mask)

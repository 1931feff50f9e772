"""The attention function that transformers calls in every layer, and what travels to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from graftlm.lm.attention import KV, attend, attend_fused, causal_bias, hide
from graftlm.lm.kv_cache import NO_POSITION, Activations, SourceKV, TargetCache

NAME = "graftlm"


class NotReached(Exception):
    """The LM called the attention function without passing our argument on."""


class KeysTaken(Exception):
    """Leaves a block that was entered only for its keys and values."""


class ForwardContext:
    """One pass through the LM. It travels as the keyword argument `graft`.

    It is no dataclass, because FSDP hands each block a copy of those, and what a block records would be lost.
    """

    def __init__(
        self,
        positions: Tensor,  # [N, T]
        windows: Sequence[int | None],  # by layer
        source_kv: SourceKV | None = None,  # N is a multiple of its B
        cache: TargetCache | None = None,
        # The LM's own layers get only real tokens, as one row of M; these are their indices in the flat [N, T] grid.
        packed: Tensor | None = None,
        record: dict[int, tuple[Tensor, Tensor]] | None = None,  # filled with each layer's keys and values
        keys_only_from: int | None = None,  # from this layer on, stop once they are recorded
        activations: Activations | None = None,
    ) -> None:
        self.positions, self.windows, self.source_kv, self.cache, self.packed = (
            positions,
            windows,
            source_kv,
            cache,
            packed,
        )
        self.record, self.keys_only_from, self.activations = record, keys_only_from, activations or Activations()
        self.visited: dict[int, nn.Module] = {}
        self._biases: dict[int | None, tuple[Tensor, Tensor | None]] = {}

    def unpack(self, tensor: Tensor) -> Tensor:
        """[1, H, M, Dh] to [N, H, T, Dh]."""
        if self.packed is None:
            return tensor
        tokens = tensor[0].transpose(0, 1)
        grid = tokens.new_zeros(self.positions.numel(), *tokens.shape[1:]).index_copy(0, self.packed, tokens)
        return grid.unflatten(0, self.positions.shape).transpose(1, 2)

    def pack(self, tensor: Tensor) -> Tensor:
        """[N, H, T, Dh] to the [rows, tokens, H, Dh] that the LM expects back."""
        tensor = tensor.transpose(1, 2)
        return tensor.contiguous() if self.packed is None else tensor.flatten(0, 1).index_select(0, self.packed)[None]

    def slots(self, layer: int, key: Tensor, value: Tensor, window: int | None) -> tuple[KV, KV | None]:
        """What the queries of `layer` may look at: the target so far, and the source."""
        if window not in self._biases:
            causal = causal_bias(self.positions.shape[1], key.shape[2], window, key.device)
            self._biases[window] = causal, self._source_bias(window)
        causal, bias = self._biases[window]
        if self.source_kv is None or bias is None:
            return KV(key, value, causal), None
        if self.source_kv.offsets is not None:
            bias = bias + self.source_kv.offsets[layer] * (self.source_kv.positions == NO_POSITION)[:, None]
        return KV(key, value, causal), KV(self.source_kv.keys[layer], self.source_kv.values[layer], bias)

    def _source_bias(self, window: int | None) -> Tensor | None:
        if self.source_kv is None or self.source_kv.cross:
            return None
        visible, places = self.source_kv.mask[:, None], self.source_kv.positions[:, None]
        if window and not self.source_kv.contexts:  # a context that the window hid would leave its softmax empty
            queries = self.positions[:: len(self.positions) // len(visible), :, None]  # an example's rows move together
            visible = visible & ((places == NO_POSITION) | (queries - places < window))
        return hide(visible)


def graft_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    graft: ForwardContext | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """transformers builds no mask for a custom function, so causality, padding and windows are decided here."""
    if graft is None:
        raise NotReached
    layer = module.layer_idx
    graft.visited[layer] = module
    key, value = graft.unpack(key), graft.unpack(value)
    if graft.record is not None:
        graft.record.setdefault(layer, (key, value))  # gradient checkpointing comes by a second time
    if graft.keys_only_from is not None and layer >= graft.keys_only_from:
        raise KeysTaken
    if graft.cache is not None:
        key, value = graft.cache.append(layer, key, value)
    query = graft.unpack(query)
    target, source = graft.slots(layer, key, value, extra.get("sliding_window", graft.windows[layer]))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if source:
        graft.activations.look(query, source, scale, softcap)

    def over(first: KV, second: KV | None = None) -> Tensor:
        if graft.cache is None and not softcap and s_aux is None:
            return attend_fused(query, first, second, scale, dropout)
        return attend(query, first, second, scale, dropout, softcap, s_aux)

    if source and graft.source_kv and graft.source_kv.contexts:
        return graft.pack(_averaged(over, target, source, graft.source_kv.contexts)), None
    return graft.pack(over(target, source)), None


def _averaged(over: Callable[[KV], Tensor], target: KV, source: KV, contexts: int) -> Tensor:
    """The mean of the attention to the target and to each context that an example has."""
    total = over(target)
    count = total.new_ones(len(total), 1, 1, 1)
    for keys, values, bias in zip(
        *(part.chunk(contexts, 2) for part in (source.keys, source.values, source.bias)), strict=True
    ):
        present = (bias > -torch.inf).any(2, keepdim=True)
        weight = present.repeat_interleave(len(total) // len(present), 0)[..., None]
        total, count = total + weight * over(KV(keys, values, bias.where(present, 0.0))), count + weight
    return total / count


def install(model: Any) -> None:
    AttentionInterface.register(NAME, graft_attention)
    model.set_attn_implementation(NAME)


def run(backbone: nn.Module, inputs: Tensor, call: ForwardContext) -> Tensor:
    """The backbone's last hidden states for token ids [N, T] or embeddings [N, T, D]; packed, they are [1, M, D]."""
    positions = call.positions
    if call.packed is not None:
        inputs, positions = (part.flatten(0, 1).index_select(0, call.packed)[None] for part in (inputs, positions))
    return backbone(**as_argument(inputs), position_ids=positions, use_cache=False, graft=call)[0]


def as_argument(inputs: Tensor) -> dict[str, Tensor]:
    return {"inputs_embeds" if torch.is_floating_point(inputs) else "input_ids": inputs}

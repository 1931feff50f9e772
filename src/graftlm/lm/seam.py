"""The seam: the attention function that transformers calls in every layer, and the hooks for what it cannot reach.

It supports many families without a copy of any model file. transformers builds no mask for it, so causality, padding
and sliding windows are handled here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from graftlm.lm.attention import KV, attend, attend_fused, attend_grouped, causal_bias, hide
from graftlm.lm.families import attention_setting
from graftlm.lm.kv_cache import NO_POSITION, Activations, SourceKV, TargetCache
from graftlm.lm.media import MediaLayout
from graftlm.lm.packed import ALIGNMENT, WIDEST, PackedLayout
from graftlm.lm.recurrent import after_source, cache_keyword

NAME = "graftlm"


class NotReached(Exception):
    """The LM called the attention function without passing our argument on."""


class KeysTaken(Exception):
    """Raised to leave a block that was entered only for its keys and values."""


class ForwardContext:
    """The state of one pass through the LM, which reaches each layer as the keyword argument `graft`.

    It is not a dataclass, because FSDP hands each block a copy of those, and what a block records would be lost.
    """

    def __init__(
        self,
        positions: Tensor,  # [N, T]
        windows: Sequence[int | None],  # Each layer's sliding window.
        source_kv: SourceKV | None = None,  # N is a multiple of its number of examples.
        cache: TargetCache | None = None,
        packed: Tensor | None = None,  # If the LM gets only real tokens, as one row: their places in the flat [N, T].
        record: dict[int, tuple[Tensor, Tensor]] | None = None,  # The pass fills it with each layer's keys and values.
        keys_only_from: int | None = None,  # From this layer on, a block stops once it has recorded them.
        activations: Activations | None = None,
        media: MediaLayout | None = None,
        states: Any = None,  # While a hybrid decodes: the cache of transformers that has its mixers' states.
    ) -> None:
        self.media, self.states = media, states
        self.layout: PackedLayout | None = None  # If set, the layers that can do so attend without unpacking.
        self.mixer_inputs: dict[int, Tensor] = {}  # A pass that records fills it, for each mixer of a hybrid.
        self.mixer_places: dict[int, Tensor | None] = {}  # Where the pass's own tokens are in each mixer's input.
        self.positions, self.windows, self.packed = positions, windows, packed
        self.source_kv, self.cache, self.activations = source_kv, cache, activations or Activations()
        self.record, self.keys_only_from = record, keys_only_from
        self.visited: dict[int, nn.Module] = {}
        self._biases: dict[int | None, tuple[Tensor, Tensor | None]] = {}

    def unpack(self, tensor: Tensor) -> Tensor:
        """Restores the padding: [1, H, M, Dh] becomes [N, H, T, Dh]."""
        if self.packed is None:
            return tensor
        tokens = tensor[0].transpose(0, 1)
        grid = tokens.new_zeros(self.positions.numel(), *tokens.shape[1:]).index_copy(0, self.packed, tokens)
        return grid.unflatten(0, self.positions.shape).transpose(1, 2)

    def pack(self, tensor: Tensor) -> Tensor:
        """Turns [N, H, T, Dh] into the [rows, tokens, H, Dh] that the LM expects back."""
        tensor = tensor.transpose(1, 2)
        return tensor.contiguous() if self.packed is None else tensor.flatten(0, 1).index_select(0, self.packed)[None]

    def slots(self, layer: int, key: Tensor, value: Tensor, window: int | None) -> tuple[KV, KV | None]:
        """Returns what the queries of `layer` attend to: the target so far, and the source."""
        if window not in self._biases:
            causal = causal_bias(self.positions.shape[1], key.shape[2], window, key.device)
            if self.media and (groups := self.media.groups) is not None:
                together = (groups[:, :, None] == groups[:, None]) & (groups > 0)[:, None]
                causal = causal.where(~together, causal_bias(key.shape[2], key.shape[2], window, key.device).tril())
            self._biases[window] = causal, self._source_bias(window)
        causal, bias = self._biases[window]
        if self.source_kv is None or bias is None:
            return KV(key, value, causal), None
        if (offsets := self.source_kv.slot_offsets(layer)) is not None:
            bias = bias + offsets[:, None]
        shared = self.source_kv.shared[layer] if self.source_kv.shared else None
        return KV(key, value, causal), KV(self.source_kv.keys[layer], self.source_kv.values[layer], bias, shared)

    def _source_bias(self, window: int | None) -> Tensor | None:
        if self.source_kv is None or self.source_kv.cross:
            return None
        visible, places = self.source_kv.mask[:, None], self.source_kv.positions[:, None]
        if window and not self.source_kv.contexts:  # A context that the window hid would have an empty softmax.
            # An example's rows have the same positions, so the first stands for them all.
            queries = self.positions[:: len(self.positions) // len(visible), :, None]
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
    layer = getattr(module, "graft_index", module.layer_idx)  # The probe counts a hybrid's attention layers.
    graft.visited[layer] = module
    window = extra.get("sliding_window", graft.windows[module.layer_idx])
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    width, is_plain = query.shape[-1], not softcap and s_aux is None
    fits = is_plain and not dropout and width == value.shape[-1] <= WIDEST and width % ALIGNMENT == 0
    layout = graft.layout if fits and graft.layout and (not window or window >= graft.layout.longest_key) else None
    packed = key, value
    if graft.record is not None or not layout:
        key, value = graft.unpack(key), graft.unpack(value)
    if graft.record is not None:
        graft.record.setdefault(layer, (key, value))  # Gradient checkpointing runs a block twice.
    if graft.keys_only_from is not None and module.layer_idx >= graft.keys_only_from:
        raise KeysTaken
    if layout:
        kv = graft.source_kv
        slots, offsets = (kv.layer(layer), kv.slot_offsets(layer)) if kv else (None, None)
        return layout.attend(query, *packed, slots, offsets, scale).to(value.dtype), None
    if graft.cache is not None:
        key, value = graft.cache.append(layer, key, value)
    query = graft.unpack(query)
    target, source = graft.slots(layer, key, value, window)
    if source:
        graft.activations.record_attention(query, source, scale, softcap)

    def over(first: KV, second: KV | None = None) -> Tensor:
        # On an Apple GPU, the fused kernel has no dropout.
        if is_plain and graft.cache is None and not (dropout and query.is_mps):
            is_causal = first is target and not (graft.media and graft.media.groups is not None)
            return attend_fused(query, first, second, scale, dropout, is_causal)
        if is_plain and second is None and first.shared is None and not dropout:
            return attend_grouped(query, first, scale)
        return attend(query, first, second, scale, dropout, softcap, s_aux)

    if source and graft.source_kv and graft.source_kv.contexts:
        return graft.pack(_averaged(over, target, source, graft.source_kv.contexts)), None
    return graft.pack(over(target, source)), None


def _averaged(over: Callable[[KV], Tensor], target: KV, source: KV, contexts: int) -> Tensor:
    """Returns the mean of the attention to the target and to each context that an example has."""
    total = over(target)
    count = total.new_ones(len(total), 1, 1, 1)
    chunks = (part.chunk(contexts, 2) for part in (source.keys, source.values, source.bias))
    for keys, values, bias in zip(*chunks, strict=True):
        present = (bias > -torch.inf).any(2, keepdim=True)
        weight = present.repeat_interleave(len(total) // len(present), 0)[..., None]
        total, count = total + weight * over(KV(keys, values, bias.where(present, 0.0))), count + weight
    return total / count


def install(model: Any) -> None:
    AttentionInterface.register(NAME, graft_attention)
    model.set_attn_implementation(attention_setting(model.config, NAME))


def run(backbone: nn.Module, inputs: Tensor, graft: ForwardContext) -> Tensor:
    """Returns the last hidden states for token ids [N, T] or embeddings [N, T, D]. Packed, they are [1, M, D]."""

    def packed(part: Tensor) -> Tensor:
        return part if graft.packed is None else part.flatten(0, 1).index_select(0, graft.packed)[None]

    arguments: dict[str, Any] = {"position_ids": packed(graft.positions)}
    if graft.media and graft.media.positions is not None:
        arguments["position_ids"] = torch.stack(list(map(packed, graft.media.positions)))
    if graft.media and graft.media.added:
        arguments |= {"visual_pos_masks": packed(graft.media.is_media), "deepstack_visual_embeds": graft.media.added}
    return backbone(**as_argument(packed(inputs)), **arguments, use_cache=False, graft=graft)[0]


def as_argument(inputs: Tensor) -> dict[str, Tensor]:
    return {"inputs_embeds" if torch.is_floating_point(inputs) else "input_ids": inputs}


def add_mixer_hooks(mixers: Sequence[nn.Module]) -> None:
    """Makes each recurrent layer of a hybrid go on from the source, row by row."""
    for index, mixer in enumerate(mixers):
        mixer.register_forward_pre_hook(partial(_before_mixer, index, cache_keyword(mixer)), with_kwargs=True)
        mixer.register_forward_hook(partial(_after_mixer, index), with_kwargs=True)


def _before_mixer(index: int, keyword: str, mixer: Any, arguments: tuple, keywords: dict[str, Any]) -> Any:
    if (graft := keywords.get("graft")) is None:
        return None
    hidden = graft.unpack((arguments[0] if arguments else keywords["hidden_states"])[:, None])[:, 0]
    if graft.record is not None:
        graft.mixer_inputs.setdefault(index, hidden)
    source_kv = graft.source_kv if graft.states is None else None  # While decoding, the states hold the source.
    hidden, graft.mixer_places[index] = after_source(hidden, source_kv, index)
    return (), keywords | {"hidden_states": hidden, "attention_mask": None, keyword: graft.states}


def _after_mixer(index: int, _: nn.Module, __: tuple, keywords: dict[str, Any], output: Tensor) -> Tensor:
    if (graft := keywords.get("graft")) is None:
        return output
    if (places := graft.mixer_places[index]) is not None:
        output = output.take_along_dim(places[..., None], 1)
    return graft.pack(output[:, None])[:, :, 0]


def add_hooks(blocks: nn.ModuleList, attentions: Sequence[nn.Module]) -> None:
    """Makes each pass record the blocks' hidden states, and apply its source's cross-attention if that has one."""
    blocks[0].register_forward_pre_hook(_before_first, with_kwargs=True)
    for layer, (block, attention) in enumerate(zip(blocks, attentions, strict=True)):
        block.register_forward_hook(partial(_after_block, layer), with_kwargs=True)
        attention.register_forward_hook(partial(_after_attention, layer), with_kwargs=True)


def _before_first(_: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
    keywords["graft"].activations.hidden_states.setdefault(0, arguments[0] if arguments else keywords["hidden_states"])


def _after_block(layer: int, _: nn.Module, __: tuple, keywords: dict[str, Any], output: Any) -> None:
    # Gradient checkpointing runs a block twice, and the first state is the one to keep.
    hidden = output if isinstance(output, Tensor) else output[0]
    keywords["graft"].activations.hidden_states.setdefault(layer + 1, hidden)


def _after_attention(layer: int, _: nn.Module, __: tuple, keywords: dict[str, Any], output: tuple) -> tuple:
    graft: ForwardContext = keywords["graft"]
    if (source_kv := graft.source_kv) is None or source_kv.cross is None:
        return output
    attended = output[0]
    hidden = graft.unpack((graft.activations.hidden_states[layer] + attended)[:, None])[:, 0]
    slots = KV(source_kv.keys[layer], source_kv.values[layer], hide(source_kv.mask)[:, None])
    added = source_kv.cross(layer, hidden, slots, graft.activations)
    return (attended + graft.pack(added[:, None])[:, :, 0].to(attended.dtype), *output[1:])

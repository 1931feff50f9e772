"""Module hooks, for the methods that need more of a block than its attention. They act only when a call asks."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from graftlm.lm.attention import KV, hide
from graftlm.lm.causal import LanguageModel
from graftlm.lm.seam import ForwardContext


def tap_blocks(lm: LanguageModel) -> None:
    """From now on, a call's `Activations` gets the first block's input and every block's output."""
    if "blocks" in lm.hooked:
        return
    lm.hooked.add("blocks")
    lm.blocks[0].register_forward_pre_hook(_before_first, with_kwargs=True)
    for layer, block in enumerate(lm.blocks):
        block.register_forward_hook(partial(_after_block, layer), with_kwargs=True)


def allow_cross_attention(lm: LanguageModel) -> None:
    """From now on, a memory's `cross` is added to what each block's self-attention gives."""
    if "attention" in lm.hooked:
        return
    lm.hooked.add("attention")
    tap_blocks(lm)
    for layer, path in enumerate(lm.attention_paths):
        lm.backbone.get_submodule(path).register_forward_hook(partial(_after_attention, layer), with_kwargs=True)


def _before_first(_: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
    keywords["graft"].activations.states.setdefault(0, arguments[0] if arguments else keywords["hidden_states"])


def _after_block(layer: int, _: nn.Module, __: tuple, keywords: dict[str, Any], output: Any) -> None:
    # Gradient checkpointing comes by a second time.
    keywords["graft"].activations.states.setdefault(layer + 1, output if isinstance(output, Tensor) else output[0])


def _after_attention(layer: int, _: nn.Module, __: tuple, keywords: dict[str, Any], output: tuple) -> tuple:
    call: ForwardContext = keywords["graft"]
    if (source_kv := call.source_kv) is None or source_kv.cross is None:
        return output
    attended = output[0]
    hidden = call.unpack((call.activations.states[layer] + attended)[:, None])[:, 0]
    slots = KV(source_kv.keys[layer], source_kv.values[layer], hide(source_kv.mask)[:, None])
    added = source_kv.cross(layer, hidden, slots, call.activations)
    return (attended + call.pack(added[:, None])[:, :, 0].to(attended.dtype), *output[1:])

"""The blocks of the plainest LM families, taken apart into norms and matrices for the C kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graftlm.lm.causal import LanguageModel
from graftlm.lm.lora import untrained_adapters

ACTIVATIONS = {"gpt2": "gelu_pytorch_tanh"} | dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), "silu")


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class DenseBlock:
    norms: tuple[Any, ...]  # Those before attention, before the MLP, of the queries and of the keys.
    maps: tuple[Linear | None, ...]  # Query, key, value, output, gate, up and down.
    rotates: bool
    scale: float


def why_not_dense(lm: LanguageModel) -> str | None:
    config = lm.text_config
    if lm.bits:
        return f"its matrices are in {lm.bits} bits"
    if config.model_type not in ACTIVATIONS:
        return f"it takes {', '.join(ACTIVATIONS)} models, and this is a {config.model_type}"
    activation = config.activation_function if config.model_type == "gpt2" else config.hidden_act
    return None if activation == ACTIVATIONS[config.model_type] else f"it has no {activation} activation"


def widths(lm: LanguageModel) -> tuple[int, int, int]:
    """Returns those of the states, of a head and of the MLP."""
    config = lm.text_config
    inner = config.n_inner or 4 * lm.width if config.model_type == "gpt2" else config.intermediate_size
    return lm.width, lm.slot_shapes[0][1], inner


def final_norm(lm: LanguageModel) -> Any:
    return lm.backbone.ln_f if lm.text_config.model_type == "gpt2" else lm.backbone.norm


def dense_blocks(lm: LanguageModel, realign: bool) -> Iterator[DenseBlock]:
    """With `realign`, the LM's matrices are moved in memory to suit the kernel, so that they need no second copy."""
    block: Any
    for block in lm.blocks:
        if lm.text_config.model_type == "gpt2":
            attention, mlp = block.attn, block.mlp
            modules = [attention.c_attn, attention.c_proj, mlp.c_fc, mlp.c_proj]
            joint, *rest = (_linear(module, transposed=True, realign=realign) for module in modules)
            assert joint.bias is not None
            maps = (*map(Linear, joint.weight.chunk(3), joint.bias.chunk(3)), rest[0], None, *rest[1:])
            scale = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
            scale /= attention.layer_idx + 1 if attention.scale_attn_by_inverse_layer_idx else 1
            yield DenseBlock((block.ln_1, block.ln_2, None, None), maps, False, scale)
        else:
            attention, mlp = block.self_attn, block.mlp
            inner = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
            modules = [getattr(attention, f"{name}_proj") for name in "qkvo"]
            modules += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
            norms = (block.input_layernorm, block.post_attention_layernorm, *inner)
            maps = tuple(_linear(module, realign=realign) for module in modules)
            yield DenseBlock(norms, maps, bool(getattr(attention, "use_rope", True)), attention.scaling)


def realign_weight(weight: Tensor, transposed: bool = False) -> None:
    """Moves a matrix so that it starts on a cache line, and each output's weights lie together. Its values stay.

    GPT-2 stores its matrices transposed, and weights that are mapped from a file start anywhere.
    """
    rows = weight.data.T if transposed else weight.data
    if rows.data_ptr() % 64 or not rows.is_contiguous():
        rows = rows.clone(memory_format=torch.contiguous_format)
        weight.data = rows.T if transposed else rows


def _linear(module: Any, transposed: bool = False, realign: bool = False) -> Linear:
    weight = module.weight
    if hasattr(module, "lora_A") and not untrained_adapters(module):
        weight = weight + module.get_delta_weight("default")
    elif realign:
        realign_weight(weight, transposed)
    return Linear((weight.T if transposed else weight).detach(), module.bias)

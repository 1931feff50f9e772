"""The blocks of the plainest LM families, taken apart into norms and matrices for the C kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from graftlm.kernel import library
from graftlm.lm.causal import LanguageModel
from graftlm.lm.lora import untrained_adapters
from graftlm.lm.rounded.linear import rounded_of
from graftlm.lm.rounded.matrix import RoundedMatrix

ACTIVATIONS = {"gpt2": "gelu_pytorch_tanh"} | dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), "silu")


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    rounded: RoundedMatrix | None = None  # If it is set, `weight` only tells the shape.
    first: int = 0  # Where its outputs start among those of `rounded`.

    def part(self, first: int, count: int) -> "Linear":
        own = slice(first, first + count)
        return replace(self, weight=self.weight[own], bias=None if self.bias is None else self.bias[own], first=first)


@dataclass(frozen=True)
class DenseBlock:
    norms: tuple[Any, ...]  # Those before attention, before the MLP, of the queries and of the keys.
    maps: tuple[Linear | None, ...]  # Query, key, value, output, gate, up and down.
    rotates: bool
    scale: float


def why_not_dense(config: Any, bits: int | None, multiple: int, of_heads: bool = True) -> str | None:
    """Returns why the kernel cannot run an LM that is loaded in `bits`. Its widths must be a `multiple`."""
    text = config.get_text_config()
    if bits or hasattr(config, "quantization_config"):
        return f"its matrices are in {bits} bits" if bits else "it is published in a rounded form"
    if text.model_type not in ACTIVATIONS:
        return f"it takes {', '.join(ACTIVATIONS)} models, and this is a {text.model_type}"
    is_gpt2, width = text.model_type == "gpt2", text.hidden_size
    if (activation := text.activation_function if is_gpt2 else text.hidden_act) != ACTIVATIONS[text.model_type]:
        return f"it has no {activation} activation"
    head = getattr(text, "head_dim", None) or width // text.num_attention_heads
    inner = text.n_inner or 4 * width if is_gpt2 else text.intermediate_size
    widths = width, inner, head if of_heads else head * text.num_attention_heads
    return f"its widths are not multiples of {multiple}" if any(size % multiple for size in widths) else None


def why_not_rounded(config: Any, bits: int | None, device: torch.device) -> str | None:
    if device.type != "cpu":
        return "the C kernel runs on a CPU"
    try:
        if not (reason := why_not_dense(config, bits, library.PANEL, of_heads=False)):
            library.load(library.usable_variants()[0])
    except library.Unsuitable as error:
        reason = str(error)
    return reason and f"the C kernel cannot run this LM: {reason}"


def head_of(lm: LanguageModel) -> Linear:
    return _linear(lm.model.get_output_embeddings()).part(0, lm.vocabulary_size)


def final_norm(lm: LanguageModel) -> Any:
    return lm.backbone.ln_f if lm.text_config.model_type == "gpt2" else lm.backbone.norm


def dense_blocks(lm: LanguageModel, merged: bool) -> Iterator[DenseBlock]:
    """With `merged`, a matrix under LoRA comes as a copy that has it added."""
    block: Any
    for block in lm.blocks:
        if lm.text_config.model_type == "gpt2":
            attention, mlp = block.attn, block.mlp
            modules = [attention.c_attn, attention.c_proj, mlp.c_fc, mlp.c_proj]
            joint, *rest = (_linear(module, merged, transposed=True) for module in modules)
            maps = (*(joint.part(index * lm.width, lm.width) for index in range(3)), rest[0], None, *rest[1:])
            scale = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
            scale /= attention.layer_idx + 1 if attention.scale_attn_by_inverse_layer_idx else 1
            yield DenseBlock((block.ln_1, block.ln_2, None, None), maps, False, scale)
        else:
            attention, mlp = block.self_attn, block.mlp
            inner = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
            modules = [getattr(attention, f"{name}_proj") for name in "qkvo"]
            modules += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
            norms = (block.input_layernorm, block.post_attention_layernorm, *inner)
            maps = tuple(_linear(module, merged) for module in modules)
            yield DenseBlock(norms, maps, bool(getattr(attention, "use_rope", True)), attention.scaling)


def _realign(weight: Tensor, transposed: bool = False) -> None:
    """Moves a matrix so that it starts on a cache line, and each output's weights lie together. Its values stay.

    GPT-2 stores its matrices transposed, and weights that are mapped from a file start anywhere.
    """
    rows = weight.data.T if transposed else weight.data
    if rows.data_ptr() % 64 or not rows.is_contiguous():
        rows = rows.clone(memory_format=torch.contiguous_format)
        weight.data = rows.T if transposed else rows


def _linear(module: Any, merged: bool = False, transposed: bool = False) -> Linear:
    weight, rounded = module.weight, rounded_of(module)
    if merged and hasattr(module, "lora_A") and not untrained_adapters(module):
        weight = weight + module.get_delta_weight("default")
    elif not rounded:  # The kernel then needs no copy of it.
        _realign(weight, transposed)
    return Linear((weight.T if transposed else weight).detach(), module.bias, rounded.matrix if rounded else None)

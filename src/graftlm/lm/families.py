"""What differs between LM families and can be read from a config. The probe checks what it can of this."""

import copy
import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)

from graftlm.core.errors import SettingError
from graftlm.core.pretrained import Reference, hushed

ENDLESS = 1 << 20  # The context of an LM that states no limit.
# These are causal only with `is_decoder`.
MASKED_LMS = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "ernie")
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
# A hybrid's other layers are recurrent, or only an MLP.
HYBRID_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}


def load_config(reference: Reference) -> Any:
    config = reference.load(AutoConfig)
    masked = config.model_type in MASKED_LMS and not getattr(config, "is_decoder", False)
    has_decoder = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and is_wrapped(config)
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or has_decoder
    if not is_causal or getattr(config, "is_encoder_decoder", False) or masked:
        fault = f"{reference.name} is a {config.model_type} model, not a causal language model."
        raise SettingError(fault, "Give --lm a decoder-only model, such as GPT-2, Llama or Qwen.")
    stored = getattr(config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") == "mxfp4":
        stored["dequantize"] = True  # MXFP4's kernels have no backward pass, and would come from the Hub.
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # It is the same formula, in one kernel instead of eight.
    return config


def is_wrapped(config: Any) -> bool:
    """Whether the text decoder is only a part of the model, as in a multimodal LM."""
    return config.get_text_config() is not config


def attention_setting(config: Any, name: str) -> str | dict[str, str]:
    """A multimodal LM's tower keeps its own attention."""
    return {"text_config": name} if is_wrapped(config) else name


def auto_class(config: Any, with_tower: bool = False) -> Any:
    """Some multimodal families also load as their text decoder alone."""
    is_whole = with_tower or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForMultimodalLM if is_whole else AutoModelForCausalLM


def text_decoder(model: Any) -> nn.Module:
    """Returns the embeddings and blocks of the text. Gemma's later wrappers add inputs of their own, so they stay."""
    config = model.config
    stays = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.model_type.startswith("qwen")
    return (
        model.get_decoder() if is_wrapped(config) and (not stays or config.model_type == "gemma3") else model.base_model
    )


def seam_obstacle(config: Any, takes_hybrids: bool = True) -> str | None:
    """Returns why the seam cannot work for this family, as far as that shows without weights."""
    text = config.get_text_config()
    causal = next((part for part in (config, text) if type(part) in MODEL_FOR_CAUSAL_LM_MAPPING), None)
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(causal)] if causal else MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    if not hasattr(sys.modules[kind.__module__], "ALL_ATTENTION_FUNCTIONS"):
        return "it does not use transformers' attention interface"
    kinds = set(getattr(text, "layer_types", None) or ())
    if other := sorted(kinds - ATTENTION_LAYERS - (HYBRID_LAYERS if takes_hybrids else set())):
        return f"it has layers of type {', '.join(other)}"
    if exact_cache_length(config) < context_length(config):
        return "its attention depends on more than keys, values and positions"
    return None


def exact_cache_length(config: Any) -> int:
    """Returns up to how many tokens padding on the left changes nothing.

    Beyond them, Llama 4 scales its queries by their place in the padded row, and sparse attention picks among its keys.
    """
    text = config.get_text_config()
    scaled = text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else ENDLESS
    return min(scaled, getattr(text, "index_topk", None) or ENDLESS)


def windows(config: Any) -> list[int | None]:
    """Returns each layer's sliding window, for families that do not pass it to the attention function."""
    text = config.get_text_config()
    # A key that the family's config class does not declare is left over from another model, and has no effect.
    declared = "sliding_window" in inspect.signature(type(text).__init__).parameters
    window = (text.sliding_window if declared else None) or None
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def context_length(config: Any) -> int:
    """Returns how many positions the LM can take."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Beyond this length its rotation changes, which spoils cached keys.
        return rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 else ENDLESS


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """Applies what a family does to the output matrix's result."""
    if scale := getattr(config, "logit_scale", None):  # Cohere
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        logits = torch.tanh(logits / cap) * cap
    return logits


def blocks_path(backbone: nn.Module, layers: int) -> str:
    """Returns the path of the list of blocks, or "" if there is none."""
    lists = (path for path, part in backbone.named_modules() if isinstance(part, nn.ModuleList) and len(part) == layers)
    return next(lists, "")


def inspects_ids(config: Any) -> bool:
    """Whether the LM looks for padding among its input ids, which makes the host wait for the device."""
    return config.model_type == "gpt2"


def position_embedding(backbone: nn.Module) -> nn.Module | None:
    """Returns GPT-2's table of learned positions."""
    return getattr(backbone, "wpe", None)


def mlp_norm(block: nn.Module) -> nn.Module | None:
    """Returns the norm whose output is the input of a block's MLP."""
    parts = dict(block.named_children())
    if "post_feedforward_layernorm" in parts:  # In Gemma 2 and OLMo 2, the other norms follow a sublayer.
        return parts.get("pre_feedforward_layernorm")
    return parts.get("ln_2") or parts.get("post_attention_layernorm") or parts.get("final_layer_norm")


def fresh_norm(like: nn.Module, width: int) -> nn.Module:
    """Returns a new norm of the same sort, with gain 1 and bias 0."""
    eps = getattr(like, "eps", None) or getattr(like, "variance_epsilon", 1e-5)
    return nn.LayerNorm(width, eps) if isinstance(like, nn.LayerNorm) else nn.RMSNorm(width, eps)


@dataclass(frozen=True)
class LMShape:
    parameters: int
    embedding: int  # Those of the parameters that are the token embedding's,
    tower: int  # and those that are neither the text decoder's nor the head's.
    blocks: int  # The parameters that are in neither of those, nor in the head.
    width: int
    slot: int  # The numbers in a token's keys and values, if every layer attends.
    has_gradient_checkpointing: bool


_shapes: dict[str, LMShape] = {}


def shape_of(config: Any) -> LMShape:
    """Builds the LM without weights to find this. That is slow for a large one, so it happens once for each config."""
    if (key := config.to_json_string(use_diff=False)) not in _shapes:
        with torch.device("meta"), hushed():
            model = auto_class(config).from_config(copy.deepcopy(config))
        every, table = set(model.parameters()), model.get_input_embeddings().weight
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        total, tower = sum(map(torch.numel, every)), sum(map(torch.numel, every - text)) if is_wrapped(config) else 0
        blocks = total - tower - sum(map(torch.numel, {table, *model.get_output_embeddings().parameters()}))
        width, own = table.shape[1], config.get_text_config()
        layers = own.per_layer_config if getattr(own, "is_heterogeneous", False) else [own] * own.num_hidden_layers
        slot = sum(_layer_slot(layer, width) for layer in layers)
        _shapes[key] = LMShape(total, table.numel(), tower, blocks, width, slot, model.supports_gradient_checkpointing)
    return _shapes[key]


def _layer_slot(layer: Any, width: int) -> int:
    heads = getattr(layer, "num_attention_heads", 1)
    head_width = getattr(layer, "head_dim", None) or width // heads
    return 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_width


def with_child(module: nn.Module, path: str, child: nn.Module) -> nn.Module:
    """Returns a shallow copy of `module` that has `child` at `path`."""
    name, _, rest = path.partition(".")
    view = copy.copy(module)
    view._modules = {**module._modules, name: with_child(module.get_submodule(name), rest, child) if rest else child}
    return view

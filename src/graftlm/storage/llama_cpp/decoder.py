"""An LM's text decoder under llama.cpp's names, for each family that is written."""

from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from graftlm.lm.causal import LanguageModel
from graftlm.storage.llama_cpp.file import Contents, cannot_hold

ARCHITECTURES = {name: name for name in ("gpt2", "llama", "qwen2", "qwen3", "smollm3", "granite", "olmo2", "phi3")}
ARCHITECTURES |= {"mistral": "llama", "gemma2": "gemma2", "gemma3_text": "gemma3", "lfm2": "lfm2"}
ARCHITECTURES |= {"qwen2_5_vl_text": "qwen2vl", "qwen3_vl_text": "qwen3vl"}
PAIRED = ("llama", "smollm3", "granite")  # These rotate neighbouring features, where transformers rotates two halves.
GEMMA = ("gemma2", "gemma3")
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # llama.cpp scales the attention of these by another width.
ACTIVATION_KEYS = ("activation_function", "hidden_activation", "hidden_act")
LONG_CONTEXTS = {"llama": "llama3", "phi3": "longrope"}  # Only these families have their own kind of positions.
HEAD = "lm_head.weight"
NO_ROPE_EVERY = 4  # llama.cpp assumes this of SmolLM3.


def decoder_contents(lm: LanguageModel) -> Contents:
    """Returns the keys, without the tensors. It raises if llama.cpp would compute something else."""
    config = lm.text_config
    if not (name := ARCHITECTURES.get(config.model_type)):
        raise cannot_hold(f"a {config.model_type} model, only {', '.join(ARCHITECTURES)} models,")
    keys: dict[str, Any] = {"block_count": lm.layers, "context_length": lm.context, "embedding_length": lm.width}
    keys |= {"attention.head_count": config.num_attention_heads}
    keys |= _gpt2_keys(config) if name == "gpt2" else _rotary_keys(lm, name)
    activation = next(filter(None, (getattr(config, key, None) for key in ACTIVATION_KEYS)), "silu")
    if activation not in (("gelu_new", "gelu_pytorch_tanh") if name in ("gpt2", *GEMMA) else ("silu",)):
        raise cannot_hold(f"a {config.model_type} model with the activation {activation}")
    (contents := Contents(name)).under(name, keys)
    return contents


def _gpt2_keys(config: Any) -> dict[str, Any]:
    if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
        raise cannot_hold("a GPT-2 that scales its attention in another way")
    return {
        "feed_forward_length": config.n_inner or 4 * config.hidden_size,
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
    }


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def _rotary_keys(lm: LanguageModel, name: str) -> dict[str, Any]:
    config, width = lm.text_config, _head_width(lm.text_config)
    rope, kind = _rope(config), _rope(config).get("rope_type", "default")
    if kind not in ("default", "linear", LONG_CONTEXTS.get(name)):
        raise cannot_hold(f"a {config.model_type} model with {kind} positions")
    keys = {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps if name == "lfm2" else config.rms_norm_eps),
        "rope.dimension_count": int(width * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if kind == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    if kind == "longrope":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = float(lm.backbone.rotary_emb.attention_scaling)  # type: ignore[union-attr, arg-type]
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
        keys["n_deepstack_layers"] = len(getattr(lm.model.config.vision_config, "deepstack_visual_indexes", ()))
    if name == "lfm2":
        heads = [config.num_key_value_heads if layer == "full_attention" else 0 for layer in config.layer_types]
        keys |= {"attention.head_count_kv": heads, "shortconv.l_cache": config.conv_L_cache}
        keys["feed_forward_length"] = len(lm.blocks[0].get_submodule("feed_forward.w1").weight)  # type: ignore[arg-type]
    if name == "granite":
        scales = {"attention.scale": config.attention_multiplier, "embedding_scale": config.embedding_multiplier}
        scales |= {"residual_scale": config.residual_multiplier, "logit_scale": config.logits_scaling}
        keys |= {key: float(value) for key, value in scales.items()}
    rotated = [(layer + 1) % NO_ROPE_EVERY > 0 for layer in range(lm.layers)]
    if name == "smollm3" and list(map(bool, config.no_rope_layers)) != rotated:
        raise cannot_hold("a SmolLM3 with other layers free of positions")
    if name in GEMMA:
        return keys | _gemma_keys(config, name)
    # llama.cpp has no sliding window for the others. Within the window's length, there is no difference.
    return keys | {"context_length": min([lm.context, *filter(None, lm.windows)])}


def _gemma_keys(config: Any, name: str) -> dict[str, Any]:
    full = [kind == "full_attention" for kind in config.layer_types]
    period = full.index(True) + 1 if any(full) else len(full) + 1
    if full != [(layer + 1) % period == 0 for layer in range(len(full))]:
        raise cannot_hold("a Gemma whose sliding windows follow no pattern")
    keys = {"attention.sliding_window": config.sliding_window, "attention.sliding_window_pattern": period}
    keys |= {"rope.freq_base_swa": float(_rope(config, "sliding_attention")["rope_theta"])}
    caps = ["final_logit_softcapping", "attn_logit_softcapping"] if name == "gemma2" else ["final_logit_softcapping"]
    return keys | {cap: float(getattr(config, cap)) for cap in caps if getattr(config, cap, None)}


def decoder_tensors(lm: LanguageModel, name: str, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`state` has the weights of the whole model, with LoRA merged in, and without a tied head."""
    architecture = next(key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(architecture, lm.layers)
    for path in state:
        if path.startswith(prefix := f"{lm.decoder_path}."):
            usual = ("transformer." if name == "gpt2" else "model.") + path.removeprefix(prefix)
            if not (known := names.get_name(usual, (".weight", ".bias"))):
                raise cannot_hold(f"the tensor {path}")
            if name in (*GEMMA, "olmo2"):  # The library's map gives this norm the place that it has in Llama.
                known = known.replace("ffn_norm", "post_attention_norm") if "post_attention" in path else known
            yield known, _converted(lm, name, known, state[path])
    if HEAD in state or name == "olmo2":
        yield "output.weight", state[HEAD if HEAD in state else f"{lm.decoder_path}.embed_tokens.weight"]
    yield from _rope_tensors(lm).items()


def _converted(lm: LanguageModel, architecture: str, name: str, weight: Tensor) -> Tensor:
    config = lm.text_config
    part, width = name.split(".")[-2], _head_width(config)
    if architecture == "gpt2" and name.startswith("blk.") and weight.dim() == 2:
        return weight.T
    if architecture in PAIRED and part in ("attn_q", "attn_k"):
        return weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
    if part == "conv":
        return weight.squeeze(1)
    if architecture in GEMMA:
        weight = weight.float() + 1 if part.endswith("norm") else weight
        if part == ("attn_q_norm" if architecture == "gemma3" else "attn_q"):
            is_large = config.num_hidden_layers == GEMMA_27B_LAYERS[architecture]
            assumed = config.hidden_size // config.num_attention_heads if is_large else width
            return (
                weight.to(torch.promote_types(weight.dtype, lm.dtype)) * (assumed / config.query_pre_attn_scalar) ** 0.5
            )
    return weight


def _rope_tensors(lm: LanguageModel) -> dict[str, Tensor]:
    """Returns the factors by which a long context slows each frequency down."""
    rope = _rope(lm.text_config) if hasattr(lm.backbone, "rotary_emb") else {}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    used = type(lm.backbone.get_submodule("rotary_emb"))(lm.text_config).get_buffer("inv_freq")  # An outline's is zero.
    return {"rope_freqs.weight": rope["rope_theta"] ** (-torch.arange(len(used)) / len(used)) / used}

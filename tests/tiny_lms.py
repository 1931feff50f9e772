"""Tiny random LMs of many families, with tokenizers made here, so that tests need no download."""

from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WINDOW = 8
WORDS = (
    "text word label colour size note Answer yes no ok apple sky grass red blue green one two three four five six "
    "a the is small large cat dog high low up down"
)
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}  # 4 x 16 is not the width of 32
_PLAIN = {"num_key_value_heads": 2, "intermediate_size": 64}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}

THROUGH_THE_SEAM = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {"intermediate_size": 64},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.2},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "mixtral": _GROUPED | _EXPERTS | {"sliding_window": WINDOW},
    "qwen2": _PLAIN | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": _GROUPED | _MIXED,
    "phi": _PLAIN,
    "phi3": _PLAIN | {"sliding_window": WINDOW},
    "olmo2": _PLAIN,
    "smollm3": _PLAIN,
    "starcoder2": _PLAIN | {"sliding_window": WINDOW},
    "granite": _PLAIN | {"logits_scaling": 2.0, "attention_multiplier": 0.3, "embedding_multiplier": 3.0},
    "cohere": _PLAIN | {"logit_scale": 0.5},
    "gpt_oss": _GROUPED | _MIXED | _EXPERTS,  # attention sinks
}
_LINEAR = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_LINEAR |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
_LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_SHARED_EXPERT = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRIDS = {
    "lfm2": _PLAIN | {"layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": _GROUPED | _LINEAR,
    "qwen3_next": _GROUPED | _LINEAR | _SHARED_EXPERT | {"num_experts": 2, "shared_expert_intermediate_size": 16},
    "olmo_hybrid": _PLAIN | _LINEAR,
    "granitemoehybrid": _PLAIN | _MAMBA | _EXPERTS | {"layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h": _GROUPED
    | {"layers_block_type": ["mamba", "attention", "mamba"], "mamba_num_heads": 4, "mamba_head_dim": 16}
    | {"ssm_state_size": 4, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": _PLAIN | _MAMBA | {"mamba_d_ssm": 64},
}
PREFIX_ONLY = {
    "falcon": {},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": WINDOW},
    "bloom": {},
    "mpt": {"max_seq_len": 256},
    "mamba": {"state_size": 4},
}
FAMILIES = THROUGH_THE_SEAM | PREFIX_ONLY | {"stablelm": _PLAIN}  # StableLM's seam depends on transformers' version
# Only the tests that name these use them.
OTHERS = {
    "llama4_text": _GROUPED | _EXPERTS | {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0, 1]},
    "phimoe": _PLAIN | _EXPERTS,
    "deepseek_v32": {"num_key_value_heads": 4, "intermediate_size": 64, "first_k_dense_replace": 3, "index_topk": 8}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    | {"index_head_dim": 16, "index_n_heads": 32},
    "gemma3n_text": _GROUPED
    | _MIXED
    | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 3, "laurel_rank": 4}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400},
    "gemma4_text": _GROUPED
    | {"sliding_window": WINDOW, "global_head_dim": 16, "hidden_size_per_layer_input": 8}
    | {"vocab_size_per_layer_input": 400},
}


def make_tokenizer(style="bytes", chat=False, eos="</s>", more=()):
    """`bytes` is like GPT-2's, with no BOS. `pieces` is like Llama's: it adds BOS and a first space."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=style == "pieces"))
    special = ["</s>", "<s>", "<|start|>", "<|end|>"]
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f" {WORDS}", *more], trainer)
    made = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos, bos_token="<s>")
    made.chat_template = CHAT if chat else None
    return made


def save_tiny_lm(folder, family="gpt2", tokenizer=None, spare_rows=0, dtype=torch.float32, **changes):
    tokenizer = tokenizer or make_tokenizer()
    settings = {
        "vocab_size": len(tokenizer) + spare_rows,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,  # large, so that attention is far from uniform and a wrong mask shows
        "bos_token_id": 1,
        "eos_token_id": [0, 3] if tokenizer.chat_template else 0,  # a tuned LM also stops at the end of its turn
        "pad_token_id": None,
    }
    settings |= (FAMILIES | HYBRIDS | OTHERS)[family] | changes
    if family == "gpt_neo":
        settings["num_layers"] = settings.pop("num_hidden_layers")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_parrot(folder, texts, **changes):
    """A chat LM that writes the first text whatever it is asked, and samples the others nearly as often.

    Each token depends only on the one before, so no text may have a word or a mark twice.
    """
    tokenizer = make_tokenizer(chat=True, more=[*texts, " name food kids seats owner"])
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 4096, "tie_word_embeddings": False}
    model = AutoModelForCausalLM.from_pretrained(save_tiny_lm(folder, "llama", tokenizer, **sizes | changes))
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    embeddings, head, axes = model.get_input_embeddings().weight.zero_(), model.lm_head.weight.zero_(), {None: 0}
    for rank, text in reversed(list(enumerate(texts))):
        for before, token in pairwise([None, *tokenizer.encode(text), tokenizer.convert_tokens_to_ids("<|end|>")]):
            head[token, axes.setdefault(before, len(axes))] = 3 - 0.01 * rank
    for token, embedding in enumerate(embeddings):
        embedding[axes.get(token, 0)] = 1
    model.save_pretrained(folder)
    return folder

"""Tiny random LMs that see or hear, each with the files of its family's preprocessor."""

import json

import torch
import transformers
from tiny_lms import HYBRIDS, THROUGH_THE_SEAM, make_tokenizer

MARKS = ["<image>", "<a>", "<b>", "<fake_token_around_image>", "<global-img>", "[IMG_BREAK]", "[IMG_END]"]
MARKS += ["<|image_start|>", "<|image_end|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
IMAGE, START, END = (len(make_tokenizer()) + place for place in range(3))

_VIT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 16, "intermediate_size": 32, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VIT |= {"patch_size": 4}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
_LLAMA = THROUGH_THE_SEAM["llama"]


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


# By family: the text decoder's settings, the rest of the config, and the preprocessor's.
SEEING = {
    "idefics3": (
        _LLAMA | {"model_type": "llama"},
        {"vision_config": _VIT | {"image_size": 32}, "image_token_id": IMAGE, "scale_factor": 2},
        {"image_processor_type": "Idefics3ImageProcessor"},
    ),
    "qwen2_5_vl": (
        {"num_key_value_heads": 2, "intermediate_size": 64} | _rope(2, 1, 1),
        _QWEN | {"vision_config": _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}},
        _QWEN_PIXELS,
    ),
    "qwen3_vl": (
        _LLAMA | _rope(3, 3, 2),
        _QWEN | {"vision_config": _QWEN_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}},
        _QWEN_PIXELS,
    ),
    "gemma3": (
        THROUGH_THE_SEAM["gemma3_text"],
        {"vision_config": _VIT | {"image_size": 32}, "mm_tokens_per_image": 16}
        | {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
        {"image_processor_type": "Gemma3ImageProcessor"},
    ),
    "mistral3": (
        _LLAMA | {"model_type": "mistral", "sliding_window": None},
        {
            "vision_config": _VIT | {"model_type": "pixtral", "image_size": 256, "head_dim": 8},
            "image_token_index": IMAGE,
        },
        {"image_processor_type": "PixtralImageProcessor", "patch_size": {"height": 4, "width": 4}},
    ),
    "lfm2_vl": (
        HYBRIDS["lfm2"] | {"model_type": "lfm2"},
        {"vision_config": _VIT | {"model_type": "siglip2_vision_model", "num_patches": 16}}
        | {"image_token_id": IMAGE, "projector_hidden_size": 16},
        {"image_processor_type": "Lfm2VlImageProcessor"},
    ),
}
HEARING = {
    "qwen2_audio": (
        {"model_type": "qwen2", "num_key_value_heads": 2, "intermediate_size": 64},
        {"audio_config": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}}
        | {"audio_token_index": IMAGE + MARKS.index("<|AUDIO|>")},
        {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128},
    )
}


def save_tiny_multimodal(folder, family, around=("<a>", "<b>"), words=()):
    """`around` names the tokens before and after a picture, and `words` are more ordinary tokens."""
    tokenizer, (text, rest, preprocessor) = make_tokenizer(chat=True), (SEEING | HEARING)[family]
    tokenizer.add_tokens([MARKS[0], *around, *MARKS[3:]], special_tokens=True)
    tokenizer.add_tokens(list(words))
    common = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    common |= {"max_position_embeddings": 512, "initializer_range": 0.2}
    common |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, text_config=common | text, **json.loads(json.dumps(rest)))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForMultimodalLM.from_config(config)
        for weight in model.parameters():
            if weight.dim() > 1:  # Some connectors start at zero, or so small that a picture would not show.
                weight.normal_(std=0.2)
    model.generation_config.eos_token_id = [0, 3]  # a tuned LM also stops at the end of its turn
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder

"""Tiny pretrained encoders with random weights, built offline."""

import string
from pathlib import Path

import torch
import transformers as tf

from graftlm.core.pretrained import hushed

IMAGE_FAMILIES = ("dinov2", "vit", "resnet")
AUDIO_FAMILIES = ("whisper", "wav2vec2")
FAMILIES = (*IMAGE_FAMILIES, *AUDIO_FAMILIES, "bert")

_SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PIXELS = {"height": 32, "width": 32}


def save_tiny(family: str, folder: Path) -> Path:
    """Writes a model of `family` and its preprocessor to `folder`. It has a task head if the usual checkpoint does."""
    with torch.random.fork_rng(devices=[]), hushed():
        torch.manual_seed(0)
        for part in _BUILDERS[family]():
            part.save_pretrained(folder)
    return folder


def _dinov2():
    config = tf.Dinov2Config(**_SIZE, image_size=32, patch_size=8)
    return tf.Dinov2Model(config), tf.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=_PIXELS)


def _vit():
    config = tf.ViTConfig(**_SIZE, intermediate_size=32, image_size=32, patch_size=8)
    return tf.ViTForImageClassification(config), tf.ViTImageProcessorPil(size=_PIXELS)


def _resnet():
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    return tf.ResNetForImageClassification(config), tf.ConvNextImageProcessorPil(size={"shortest_edge": 32})


def _clip():
    size = {**_SIZE, "intermediate_size": 32}
    config = tf.CLIPConfig(text_config=size, vision_config={**size, "image_size": 32, "patch_size": 8})
    return tf.CLIPModel(config), tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_PIXELS)


def _whisper(**changes):
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = tf.WhisperConfig(
        **{f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        d_model=16,
        vocab_size=8,
        begin_suppress_tokens=None,
        init_std=0.2,  # at the usual 0.02, the position sinusoids drown the sound
    )
    config.update(changes)
    return tf.WhisperForConditionalGeneration(config), tf.WhisperFeatureExtractor()


def _transcriber():
    """A Whisper that can write, though only gibberish. Its special tokens are in the real one's order."""
    marks = ["endoftext", "startoftranscript", "en", "de", "transcribe", "nospeech", "notimestamps"]
    vocabulary = {token: n for n, token in enumerate([*string.ascii_lowercase, "Ġ", *(f"<|{m}|>" for m in marks)])}
    end, start, english, german, transcribe, _, plain = range(27, len(vocabulary))
    model, extractor = _whisper(vocab_size=len(vocabulary), eos_token_id=end, decoder_start_token_id=start)
    model.generation_config = tf.GenerationConfig(
        **{"decoder_start_token_id": start, "eos_token_id": end, "no_timestamps_token_id": plain},
        **{"lang_to_id": {"<|en|>": english, "<|de|>": german}, "task_to_id": {"transcribe": transcribe}},
        is_multilingual=True,
        suppress_tokens=list(range(start, len(vocabulary))),
    )
    return model, tf.WhisperProcessor(extractor, tf.WhisperTokenizer(vocab=vocabulary, merges=[]))


def _wav2vec2():
    config = tf.Wav2Vec2Config(
        **_SIZE,
        intermediate_size=32,
        conv_dim=(8, 8, 8),
        conv_kernel=(20, 8, 8),
        conv_stride=(10, 8, 4),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="group",
    )
    return tf.Wav2Vec2ForCTC(config), tf.Wav2Vec2FeatureExtractor()


def _bert():
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    config = tf.BertConfig(**_SIZE, intermediate_size=32, vocab_size=len(tokens), max_position_embeddings=32)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return tf.BertForMaskedLM(config), tf.BertTokenizer(vocab=vocabulary, model_max_length=32)


_BUILDERS = {
    "dinov2": _dinov2,
    "vit": _vit,
    "resnet": _resnet,
    "clip": _clip,
    "whisper": _whisper,
    "transcriber": _transcriber,
    "wav2vec2": _wav2vec2,
    "bert": _bert,
}

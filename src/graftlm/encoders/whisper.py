"""Whisper's encoder, without its decoder and without 30 seconds of padding."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

FRAMES_PER_SECOND = 50
# A clip is padded with silence to the first of these that leaves a second to spare, or else to the full window.
PADDED_SECONDS = (5, 10, 15, 20)


def class_and_part(config: Any) -> tuple[Any, str]:
    """The class that reads a checkpoint, and the encoder's place in it. Ours hold the encoder alone."""
    from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperModel

    return (WhisperEncoder, "") if config.architectures == ["WhisperEncoder"] else (WhisperModel, "encoder")


def frames(encoder: Any, extractor: Any, samples: np.ndarray, full_window: bool) -> Tensor:
    """[frames, D] for one window's samples, without the frames of its padding."""
    per_frame = 2 * extractor.hop_length  # the second convolution has stride 2
    real = math.ceil(len(samples) / per_frame)
    positions = encoder.config.max_source_positions
    if not full_window:
        fitting = (seconds for seconds in PADDED_SECONDS if (seconds - 1) * FRAMES_PER_SECOND >= real)
        positions = min([positions, *(seconds * FRAMES_PER_SECOND for seconds in fitting)])
    mel = extractor(
        samples, sampling_rate=extractor.sampling_rate, max_length=positions * per_frame, return_tensors="pt"
    ).input_features
    return _shortened(encoder, positions)(mel.to(encoder.device, encoder.dtype)).last_hidden_state[0, :real]


def _shortened(encoder: Any, positions: int) -> Any:
    """An encoder for a shorter window. It shares the weights, so gradients reach `encoder`."""
    if positions == encoder.config.max_source_positions:
        return encoder
    config = copy.copy(encoder.config)
    config.max_source_positions, config.encoder_layers = positions, 0
    with torch.device("meta"):
        short = type(encoder)(config)
    for name, child in encoder.named_children():
        setattr(short, name, child)
    short.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight.detach()[:positions])
    return short.eval()

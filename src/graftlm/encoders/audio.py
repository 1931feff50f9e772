"""Recordings, through a pretrained speech model."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.core.pretrained import Reference
from graftlm.data.media.sounds import MAX_RATE, MIN_RATE, Sound, from_samples, parse_sound
from graftlm.encoders import audio as whisper
from graftlm.encoders.backbone import Backbone, BackboneEncoder, Loaded
from graftlm.encoders.base import encoders
from graftlm.encoders.layers import averaging, spread, waves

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


DEFAULT_MODEL = "openai/whisper-tiny"
WINDOW_SECONDS = 30
MIN_SECONDS = 0.1  # convolutions need some samples to start on
VECTORS_PER_SECOND = 12.5  # in a short clip: about one for each speech sound
WAVES = 16


def vector_count(seconds: float, most: int) -> int:
    return max(1, min(most, math.ceil(seconds * VECTORS_PER_SECOND)))


class AudioBackbone(Backbone):
    """Each window's frames, averaged in order to at most `vectors`.

    A window runs alone, since a mask does not keep padding out of wav2vec2's group norm.
    """

    what, example, input_names = "audio", DEFAULT_MODEL, ("input_features", "input_values")
    batch_size = 4

    def __init__(self, reference: Reference, stored: Path | None, tune: bool, vectors: int, full_window: bool) -> None:
        super().__init__(reference, stored, tune, {"vectors": vectors, "full_window": full_window})
        self.vectors, self.full_window = vectors, full_window

    def load_preprocessor(self) -> Any:
        from transformers import AutoFeatureExtractor

        return self.source.load(AutoFeatureExtractor)

    def load_network(self, config: Any) -> Any:
        if config.model_type == "whisper":
            network = self.load_weights(config, *whisper.class_and_part(config))
            network.embed_positions.requires_grad_(False)  # fixed sinusoids
            return network
        if config.model_type == "audio-spectrogram-transformer":
            raise self.unsuitable("it cuts clips at 10 seconds, and its states are not in order of time")
        return self.load_weights(config)

    def blank(self) -> Sound:
        return from_samples(np.zeros(1600, np.float32), 16000)

    def encode(self, loaded: Loaded, items: Sequence[Sound]) -> list[Tensor]:
        rate = loaded.preprocessor.sampling_rate
        limit = getattr(loaded.preprocessor, "n_samples", WINDOW_SECONDS * rate)
        clips = (item.load(rate) for item in items)
        # Windows of even length, so that the last is never a sliver.
        windows = (np.array_split(clip, max(1, math.ceil(len(clip) / limit))) for clip in clips)
        return [torch.cat([self._window(loaded, window, rate) for window in clip]) for clip in windows]

    def _window(self, loaded: Loaded, samples: np.ndarray, rate: int) -> Tensor:
        count = vector_count(len(samples) / rate, self.vectors)
        samples = np.pad(samples, (0, max(0, round(MIN_SECONDS * rate) - len(samples))))
        network = loaded.network
        if network.config.model_type == "whisper":
            frames = whisper.frames(network, loaded.preprocessor, samples, self.full_window)
        else:
            inputs = loaded.preprocessor(samples, sampling_rate=rate, return_tensors="pt")[network.main_input_name]
            frames = network(inputs.to(self.device, network.dtype)).last_hidden_state[0]
        return averaging(len(frames), min(count, len(frames)), frames) @ frames


@encoders.register("audio")
class AudioEncoder(BackboneEncoder):
    class Options(BackboneEncoder.Options):
        model: str = DEFAULT_MODEL
        vectors: int = Field(default=32, ge=1)
        """The most vectors for 30 seconds of sound."""
        sample_rate: int = Field(default=16000, ge=MIN_RATE, le=MAX_RATE)
        """The rate of arrays that come without one."""
        full_window: bool = False
        """Whether Whisper gets every clip padded to 30 seconds, as in its own training. Slow for short clips."""

    def parse(self, cell: Any, origin: Origin) -> Sound:
        return parse_sound(cell, origin, self.options.sample_rate)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64", "contentMediaType": "audio/*"}

    def describe(self, values: Sequence[Sound]) -> dict[str, Any]:
        windows = [(value.seconds, math.ceil(value.seconds / WINDOW_SECONDS)) for value in values]
        slots = [count * vector_count(seconds / count, self.options.vectors) for seconds, count in windows]
        return {
            "model": self.options.model,
            "clips": len({value.digest for value in values}),
            "seconds": spread([value.seconds for value in values]),
            "sample_rates": sorted({value.rate for value in values}),
            "encoder_tokens": round(sum(max(5, value.seconds) for value in values) * whisper.FRAMES_PER_SECOND),
            "slots": spread(slots)["mean"],
        }

    def make_backbone(self, reference: Reference) -> Backbone:
        return AudioBackbone(reference, self.stored, self.options.tune, self.options.vectors, self.options.full_window)

    def build(self, width: int) -> None:
        super().build(width)
        self.place = nn.Linear(2 * WAVES, width, bias=False)
        nn.init.normal_(self.place.weight, std=0.02)

    def prepare(self, values: Sequence[Sound]) -> None:
        self.backbone.prepare(values)

    def forward(self, values: Sequence[Sound]) -> Encoded:
        encoded = Encoded.pad(self.project(values))
        # Projected slots have no position of their own, and the backbone's starts again in each window.
        places = waves(torch.arange(encoded.mask.shape[1], device=self.device), WAVES, 4, 4096)
        return Encoded(encoded.states + self.place(places.to(self.place.weight)), encoded.mask)

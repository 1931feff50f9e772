"""Recordings, through a pretrained speech model."""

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
from graftlm.encoders import whisper
from graftlm.encoders.backbone import Backbone, Loaded
from graftlm.encoders.backbone_encoder import BackboneEncoder
from graftlm.encoders.base import encoders
from graftlm.encoders.blocks import averaging, spread, waves
from graftlm.media.sounds import MAX_RATE, MIN_RATE, Sound, from_samples, parse_sound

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

"""The input kind for recordings, which go through a pretrained speech model."""

import copy
import io
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import AutoFeatureExtractor

from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.core.errors import GraftError
from graftlm.core.pretrained import Reference
from graftlm.encoders.backbone import Backbone, BackboneBatch, BackboneEncoder, Loaded
from graftlm.encoders.base import encoders
from graftlm.encoders.layers import averaging, min_mean_max, waves
from graftlm.encoders.speech import WINDOW_SECONDS, Transcriber
from graftlm.media.sounds import MAX_RATE, MIN_RATE, Sound, from_samples, parse_sound

DEFAULT_MODEL = "openai/whisper-tiny"
MIN_SECONDS = 0.1  # The convolutions need some samples to start on.
VECTORS_PER_SECOND = 12.5  # A short clip gets about one vector for each speech sound.
FRAMES_PER_SECOND = 50  # Whisper's encoder gives this many states.
# For Whisper, a clip is padded with silence to the first of these that leaves a second to spare, or else to 30 seconds.
PADDED_SECONDS = (5, 10, 15, 20)
WAVES = 16
WORDS_PER_SECOND = 2.5  # For estimates.
PREVIEW_RATE, PREVIEW_SECONDS = 16000, 60


def vector_count(seconds: float, most: int) -> int:
    return max(1, min(most, math.ceil(seconds * VECTORS_PER_SECOND)))


class Window(NamedTuple):
    inputs: Tensor  # Samples or a spectrogram, as a batch of one.
    frames: int | None  # How many of the network's states are not padding, if the window was padded.
    vectors: int


class AudioBackbone(Backbone):
    """A clip is cut into windows, and each window's states are averaged in order, to at most `vectors`.

    Each window runs alone, since a mask does not keep padding out of wav2vec2's group norm.
    """

    what, example, input_names = "audio", DEFAULT_MODEL, ("input_features", "input_values")
    batch_size = 4

    def load(self, config: Any) -> Loaded:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperModel

        if config.model_type == "audio-spectrogram-transformer":
            raise self.unsuitable("it cuts clips at 10 seconds, and its states are not in order of time")
        if config.model_type == "whisper":
            exported = config.architectures == ["WhisperEncoder"]  # A model folder holds the encoder alone.
            network = self.load_weights(config, *((WhisperEncoder, "") if exported else (WhisperModel, "encoder")))
            network.embed_positions.requires_grad_(False)  # They are fixed sinusoids.
        else:
            network = self.load_weights(config)
        return Loaded(network, self.source.load(AutoFeatureExtractor))

    def blank(self) -> Sound:
        return from_samples(np.zeros(1600, np.float32), 16000)

    def preprocess(self, loaded: Loaded, item: Sound) -> list[Window]:
        rate = loaded.preprocessor.sampling_rate
        clip, limit = item.load(rate), getattr(loaded.preprocessor, "n_samples", WINDOW_SECONDS * rate)
        # The windows are of even length, so that the last is never a sliver.
        return [self._window(loaded, part, rate) for part in np.array_split(clip, max(1, math.ceil(len(clip) / limit)))]

    def _window(self, loaded: Loaded, samples: np.ndarray, rate: int) -> Window:
        network, extractor = loaded
        vectors = vector_count(len(samples) / rate, self.settings["vectors"])
        samples = np.pad(samples, (0, max(0, round(MIN_SECONDS * rate) - len(samples))))
        extract = partial(extractor, samples, sampling_rate=rate, return_tensors="pt")
        if network.config.model_type != "whisper":
            return Window(extract()[network.main_input_name], None, vectors)
        per_frame = 2 * extractor.hop_length  # The second convolution has stride 2.
        frames, positions = math.ceil(len(samples) / per_frame), network.config.max_source_positions
        if not self.settings["full_window"]:
            fitting = (seconds for seconds in PADDED_SECONDS if (seconds - 1) * FRAMES_PER_SECOND >= frames)
            positions = min([positions, *(seconds * FRAMES_PER_SECOND for seconds in fitting)])
        return Window(extract(max_length=positions * per_frame).input_features, frames, vectors)

    def encode(self, network: Any, inputs: Iterable[list[Window]]) -> list[Tensor]:
        return [torch.cat([_window_features(network, window) for window in clip]) for clip in inputs]


def _window_features(network: Any, window: Window) -> Tensor:
    inputs = window.inputs.to(network.dtype)
    if network.config.model_type == "whisper":
        network = _shortened(network, inputs.shape[-1] // 2)
    frames = network(inputs).last_hidden_state[0, : window.frames]
    return averaging(len(frames), min(window.vectors, len(frames)), frames) @ frames


def _shortened(encoder: Any, positions: int) -> Any:
    """Returns a Whisper encoder for a shorter window. It shares the weights, so gradients reach `encoder`."""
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
        transcript: bool | None = None
        """Whether the LM also reads what is said. By default it does if the clips are speech."""
        speech_model: str | None = None
        """The Whisper model that writes the transcript. By default it is `model`."""
        read: bool | None = None
        """Whether the LM hears the clips through its own tower, with no encoder. By default it does if it can."""

    backbone_class, backbone_options, tower_sense = AudioBackbone, {"vectors", "full_window"}, "audio"
    media_type = "audio/*"

    def __init__(self, options: Any = None, input_count: int = 1) -> None:
        super().__init__(options, input_count)
        self.transcriber: Transcriber | None = None
        self._roughly = False

    @property
    def reads(self) -> bool:
        return bool(self.options.transcript)

    def items_for_tower(self, value: Sound) -> Sequence[Sound]:
        return [value]

    def _transcriber(self) -> Transcriber:
        """Its model may be given as NAME@COMMIT, which is how training records it."""
        if self.transcriber is None:
            asked = self.options.speech_model
            model = Reference(self.options.model, self.options.revision) if asked is None else Reference.parse(asked)
            self.transcriber = Transcriber(model, self.stored, False, {}, f"{self.subfolder}speech").to(self.device)
        return self.transcriber

    def options_for_data(self, values: Sequence[Sound]) -> tuple[dict[str, Any], str]:
        if (asked := self.options.transcript) is False:
            return {}, ""
        try:
            self._transcriber().loaded()
            is_speech = asked or self._transcriber().hears_speech(values)
        except (GraftError, AttributeError):  # The model may have no decoder, or none that was trained on speech.
            if asked or self.options.speech_model:
                raise
            return {"transcript": False}, ""
        if not is_speech:
            reason = "the clips do not seem to be speech, so they get no transcript (transcript=true)."
            return {"transcript": False}, reason
        model = self._transcriber().reference
        options = {"transcript": True, "speech_model": "@".join(filter(None, (model.name, model.revision)))}
        return options, "" if asked else f"the clips are speech, so the LM reads their transcripts by {model.name} too."

    def prepare_text(self, values: Sequence[Sound], roughly: bool = False) -> None:
        self._roughly = roughly
        if self.reads and not roughly:
            self._transcriber().prepare(values)

    def to_text(self, value: Sound) -> str:
        if self._roughly:
            return "word " * round(WORDS_PER_SECOND * value.seconds)
        return self._transcriber().transcript(value)

    def parse(self, cell: Any, origin: Origin) -> Sound:
        return parse_sound(cell, origin, self.options.sample_rate)

    def describe(self, values: Sequence[Sound]) -> dict[str, Any]:
        return {
            "model": self.options.model,
            "clips": len({value.digest for value in values}),
            "seconds": min_mean_max([value.seconds for value in values]),
            "sample_rates": sorted({value.rate for value in values}),
            "encoder_tokens": round(sum(max(5, value.seconds) for value in values) * FRAMES_PER_SECOND),
        }

    def expected_vector_count(self, values: Sequence[Sound]) -> float:
        clips = [(value.seconds, math.ceil(value.seconds / WINDOW_SECONDS)) for value in values]
        counts = [windows * vector_count(seconds / windows, self.options.vectors) for seconds, windows in clips]
        return min_mean_max(counts)["mean"]

    def preview_for_pages(self, value: Sound) -> dict[str, Any]:
        import soundfile

        samples, file = value.load(PREVIEW_RATE)[: PREVIEW_RATE * PREVIEW_SECONDS].clip(-1, 1), io.BytesIO()
        soundfile.write(file, samples, PREVIEW_RATE, format="WAV")
        cut = f"The first {PREVIEW_SECONDS} of {value.seconds:.0f} seconds" if value.seconds > PREVIEW_SECONDS else ""
        return {"sound": file.getvalue(), "note": cut}

    def build(self, width: int) -> None:
        super().build(width)
        if self.reads:
            self._transcriber()
        self.place = nn.Linear(2 * WAVES, width, bias=False)
        nn.init.normal_(self.place.weight, std=0.02)

    def prepare(self, values: Sequence[Sound]) -> None:
        self.backbone.prepare(values)

    def collate_column(self, values: Sequence[Sound]) -> BackboneBatch:
        return self.backbone.collate(values)

    def forward(self, batch: BackboneBatch) -> Encoded:
        encoded = Encoded.pad(self.project(self.backbone(batch)))
        # These vectors get no position in the LM, and the backbone's positions start again in each window.
        places = waves(torch.arange(encoded.mask.shape[1], device=self.device), WAVES, 4, 4096)
        return Encoded(encoded.states + self.place(places.to(self.place.weight)), encoded.mask)

"""The input kind for videos: sampled frames, how they move, and the sound."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from pydantic import Field
from torch import Tensor

from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.encoders import audio, image
from graftlm.encoders.backbone import BackboneBatch, Loaded
from graftlm.encoders.base import encoders
from graftlm.encoders.layers import min_mean_max, mlp, small_embedding
from graftlm.media.videos import Video, VideoFrame, parse_video

MOTION_SECONDS = 0.12  # Motion is measured between each sampled frame and the one this much later.
MOTION_PIXELS, MOTION_CELLS = 48, 3
MOTION_WIDTH = 3 * (MOTION_CELLS**2 + 1)
CALIBRATION_VIDEOS = 100


def motion(first: Image.Image, second: Image.Image) -> np.ndarray:
    """Returns the flow to the right and downwards, and the amount of change, in each cell of a grid and in all.

    An image encoder hardly sees a shift. This is the flow along the gradients, as in Lucas and Kanade (1981).
    """
    small = (frame.resize((MOTION_PIXELS,) * 2, Image.Resampling.BOX) for frame in (first, second))
    before, after = (np.asarray(frame.filter(ImageFilter.GaussianBlur(2)), np.float32) / 255 for frame in small)
    (down, right), change = np.gradient((before + after) / 2, axis=(0, 1)), after - before
    terms = np.stack([-right * change, -down * change, right**2 + down**2, change**2], -1).mean(2)
    cells = terms.reshape(MOTION_CELLS, -1, MOTION_CELLS, MOTION_PIXELS // MOTION_CELLS, 4).mean((1, 3)).reshape(-1, 4)
    cells = np.vstack([cells, cells.mean(0)])
    return np.tanh(np.hstack([cells[:, :2] / (cells[:, 2:3] + 1e-5), 20 * np.sqrt(cells[:, 3:])])).flatten()


class VideoBackbone(image.ImageBackbone):
    """The features are [frames, S, D + MOTION_WIDTH]. Each of a frame's vectors ends with that frame's motion."""

    what, batch_size = "videos", 1

    def preprocess(self, loaded: Loaded, item: Any) -> Any:
        if isinstance(item, Video):
            times = item.times(self.settings["frames"])
            step = min(MOTION_SECONDS, item.seconds / len(times) / 2)
            frames = item.frames_at([time + more for time in times for more in (-step, 0)])
        else:  # It is the picture that the network is tried on.
            frames = [item.load()] * 2
        motions = np.stack([motion(*pair) for pair in zip(frames[::2], frames[1::2], strict=True)])
        return [self.pixels(loaded, frame) for frame in frames[1::2]], torch.from_numpy(motions)

    def encode(self, network: Any, inputs: Iterable[Any]) -> list[Tensor]:
        rows = []
        for pixels, motions in inputs:
            frames = torch.stack(super().encode(network, pixels))
            rows.append(torch.cat([frames, motions[:, None].expand(-1, frames.shape[1], -1).to(frames)], 2))
        return rows


@encoders.register("video")
class VideoEncoder(image.VisualEncoder):
    class Options(image.VisualEncoder.Options):
        frames: int = Field(default=4, ge=1, le=64)
        """How many frames are taken, spread evenly."""
        grid: int = Field(default=2, ge=0, le=32)
        """Each frame gives grid x grid vectors besides its class token and its motion."""
        sound_model: str = audio.DEFAULT_MODEL
        """The encoder of the sound. It is used if some training videos have one."""
        sound: bool = True
        """Whether the sound counts."""
        transcript: bool | None = None
        """Whether the LM reads what is said. By default it does if the videos have speech."""
        speech_model: str | None = None
        """The Whisper model that writes the transcript. By default it is `sound_model`."""

    backbone_class, backbone_options, media_type = VideoBackbone, {"grid", "frames"}, "video/*"

    def __init__(self, options: Any = None, input_count: int = 1) -> None:
        super().__init__(options, input_count)
        own = self.options.model_dump(include={"transcript", "speech_model"})
        self.hearing = audio.AudioEncoder(audio.AudioEncoder.Options(model=self.options.sound_model, **own))
        self.hearing.subfolder = "sound/"

    @property
    def has_sound(self) -> bool:
        return bool(self.options.sound and self.stats.get("has_sound"))

    @property
    def projects(self) -> bool:
        return self.has_sound or not self.options.read

    @property
    def reads(self) -> bool:
        return self.has_sound and self.hearing.reads

    def items_for_tower(self, value: Video) -> Sequence[VideoFrame]:
        return [VideoFrame(value, self.options.frames, place) for place in range(self.options.frames)]

    def parse(self, cell: Any, origin: Origin) -> Video:
        return parse_video(cell, origin)

    def fit(self, values: Sequence[Video]) -> dict[str, Any]:
        return {"has_sound": any(value.sound for value in values)}

    def _sounds(self, values: Sequence[Video]) -> list[Any]:
        return [value.sound for value in values if value.sound and self.has_sound]

    def options_for_data(self, values: Sequence[Video]) -> tuple[dict[str, Any], str]:
        return self.hearing.options_for_data(sounds) if (sounds := self._sounds(values)) else ({}, "")

    def prepare_text(self, values: Sequence[Video], roughly: bool = False) -> None:
        self.hearing.prepare_text(self._sounds(values), roughly)

    def to_text(self, value: Video) -> str:
        return "".join(map(self.hearing.to_text, self._sounds([value])))

    def describe(self, values: Sequence[Video]) -> dict[str, Any]:
        videos = len({value.digest for value in values})
        return {
            "model": self.options.model,
            "videos": videos,
            "seconds": min_mean_max([value.seconds for value in values]),
            "with_sound": sum(bool(value.sound) for value in values),
            "encoder_tokens": videos * self.options.frames * image.USUAL_PATCHES,
        }

    def expected_vector_count(self, values: Sequence[Video]) -> float:
        heard = self.hearing.expected_vector_count(sounds) if (sounds := self._sounds(values)) else 0
        return heard + (0 if self.options.read else self.options.frames * (self.options.grid**2 + 2))

    def preview_for_pages(self, value: Video) -> dict[str, Any]:
        return super().preview_for_pages(value) | {"note": f"{value.seconds:.1f} seconds"}

    def check(self) -> None:
        super().check()
        if self.has_sound:
            self.hearing.check()

    def build(self, width: int) -> None:
        if self.has_sound:
            self.hearing.stats = self.stats.get("sound", {})
            self.hearing.build(width)
            self.stats = self.stats | {"sound": self.hearing.stats}
        if not self.options.read:
            super().build(width)
            self.motion = mlp(MOTION_WIDTH, width)
            self.place = small_embedding(self.options.grid**2 + 2, width)
            self.time = small_embedding(self.options.frames, width)

    def prepare(self, values: Sequence[Video]) -> None:
        if not self.options.read:
            self.backbone.prepare(values)
        if sounds := self._sounds(values):
            self.hearing.prepare(sounds)

    def calibrate(self, values: Sequence[Video]) -> None:
        if not (self.options.read or self.options.tune):
            self.fit_scales(torch.cat(self.backbone.features(values[:: 1 + len(values) // CALIBRATION_VIDEOS])))

    def collate_column(self, values: Sequence[Video]) -> tuple[BackboneBatch | None, BackboneBatch | None, list[bool]]:
        sounds = self._sounds(values)
        frames = None if self.options.read else self.backbone.collate(values)
        heard = self.hearing.collate_column(sounds) if sounds else None
        return frames, heard, [bool(value.sound and sounds) for value in values]

    def forward(self, batch: tuple[BackboneBatch | None, BackboneBatch | None, list[bool]]) -> Encoded:
        frames, sounds, with_sound = batch
        heard = iter(self.hearing(sounds).rows() if sounds else ())
        nothing = self.hearing.place.weight.T[:0] if self.has_sound else self.time.weight[:0]
        seen = self._seen(frames) if frames else [nothing] * len(with_sound)
        pairs = zip(seen, with_sound, strict=True)
        return Encoded.pad([torch.cat([row, next(heard) if has_sound else nothing]) for row, has_sound in pairs])

    def _seen(self, batch: BackboneBatch) -> list[Tensor]:
        features = self.backbone(batch)
        looks = torch.stack(self.project(features)).unflatten(1, (self.options.frames, -1))  # [B, frames, S, D]
        moves = self.motion(3 * torch.stack(features)[:, :, :1, -MOTION_WIDTH:].to(self.mean.dtype))
        states = torch.cat([moves.to(looks.dtype), looks], 2)
        return list((states + self.place.weight[: states.shape[2]] + self.time.weight[:, None]).flatten(1, 2))

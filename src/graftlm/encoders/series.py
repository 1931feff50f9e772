"""The input kind for measurements over time, of any length and with gaps."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.cells import Origin
from graftlm.core.encoded import Encoded
from graftlm.core.errors import DataError
from graftlm.encoders.base import Encoder, encoders
from graftlm.encoders.layers import min_mean_max, waves
from graftlm.media.arrays import JSON_SCHEMA, Array, column_scales, of_usual_width, parse_array, standardise

USUAL_PATCHES = 16  # A series of the median length has this many patches.
FRAMES_PER_PATCH = 8  # The filters are applied at no more than this many places in a patch.
HEAD_WIDTH = 32
WAVES = 8
VIEWS = 5  # Each channel is given as the four views of `_views`, and as its gaps.


@encoders.register("series")
class SeriesEncoder(Encoder):
    """Measurements as [time, channels]. They give one vector for the whole series, then one for each patch of time.

    A patch is the mean and the peak of filters that slide along it. Unlike a linear map of the patch, that
    need not learn an event again at every offset, which matters with a thousand rows.
    """

    class Options(Encoder.Options):
        patch_steps: int | None = Field(default=None, ge=1)
        """Time steps in a patch. By default a 16th of the median length in training."""
        max_patches: int = Field(default=64, ge=1)
        """A series that would have more gets longer patches."""
        layers: int = Field(default=2, ge=1)
        """The transformer's depth."""
        hidden: int = Field(default=128, ge=HEAD_WIDTH, multiple_of=HEAD_WIDTH)
        """The transformer's width."""

    checks_after_fit = takes_values_lazily = True

    def parse(self, cell: Any, origin: Origin) -> Array:
        value = parse_array(cell, origin)
        if len(value.shape) == 1:
            value = dataclasses.replace(value, shape=(value.shape[0], 1))
        steps, channels = value.shape
        if channels != (expected := self.stats.get("channels", channels)):
            fix = "Transpose it to" if steps == expected else "Give it the same channels, as"
            fault = f"the series has {channels} channel(s), but the column's have {expected}."
            raise DataError(fault, f"{fix} [time, channels].")
        return value

    def json_schema(self) -> dict[str, Any]:
        return JSON_SCHEMA | {"description": f"[time, channels], with {self.stats['channels']} channel(s)"}

    def fit(self, values: Sequence[Array]) -> dict[str, Any]:
        channels, fitting = of_usual_width(values)
        median = statistics.median([value.shape[0] for value in fitting] or [1])
        steps = self.options.patch_steps or math.ceil(median / USUAL_PATCHES)
        scales = column_scales((_views(value.load(), steps) for value in fitting), (VIEWS - 1) * channels)
        std = np.reshape(scales["std"], (-1, channels))
        std = np.maximum(std, 1e-6 * std[0])  # A straight line's views are rounding errors, which must stay small.
        return {"channels": channels, "patch_steps": steps, "mean": scales["mean"], "std": std.ravel().tolist()}

    def describe(self, values: Sequence[Array]) -> dict[str, Any]:
        steps = min_mean_max([value.shape[0] for value in values])
        return {"channels": self.stats["channels"], "steps": steps, "gaps": sum(value.gaps for value in values)}

    def expected_vector_count(self, values: Sequence[Array]) -> float:
        patches = [math.ceil(value.shape[0] / self.stats["patch_steps"]) for value in values]
        return min_mean_max([1 + min(count, self.options.max_patches) for count in patches])["mean"]

    def build(self, width: int) -> None:
        hidden = self.options.hidden
        self.mean, self.std = np.array(self.stats["mean"]), np.array(self.stats["std"])
        self.stride = math.ceil(self.stats["patch_steps"] / FRAMES_PER_PATCH)
        reach = self.stride + 1
        self.filters = nn.Conv1d(VIEWS * self.stats["channels"], hidden, 2 * reach + 1, self.stride, padding=reach)
        self.patch = nn.Linear(2 * hidden, hidden)
        self.place = nn.Linear(4 * WAVES, hidden)
        self.summary = nn.Linear(hidden, hidden)
        # With ReLU or GELU, torch takes a fused path in inference, and that path overlooks autocast on a CPU.
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                hidden, hidden // HEAD_WIDTH, 2 * hidden, 0.0, functional.silu, batch_first=True, norm_first=True
            )
            for _ in range(self.options.layers)
        )
        self.out = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, width))

    def collate_column(self, values: Sequence[Array]) -> list[Tensor]:
        """Returns each series as [time, VIEWS * channels]."""
        rows = []
        for table in (value.load() for value in values):
            scaled = np.nan_to_num(standardise(_views(table, self.stats["patch_steps"]), self.mean, self.std))
            rows.append(torch.from_numpy(np.concatenate([scaled, np.isnan(table)], axis=1)))
        return rows

    def forward(self, rows: list[Tensor]) -> Encoded:
        patches = Encoded.pad([self._patches(views) for views in rows])
        states = patches.states
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=~patches.mask)
        return Encoded(self.out(states), patches.mask)

    def _patches(self, views: Tensor) -> Tensor:
        """Returns [1 + patches, hidden]. Each series goes alone, so that padding never reaches the filters."""
        frames = functional.gelu(self.filters(views.to(self.filters.weight.dtype).T))  # [hidden, frames]
        length = frames.shape[1]
        usual = math.ceil(self.stats["patch_steps"] / self.stride)
        size = min(length, max(usual, math.ceil(length / self.options.max_patches)))
        pooled = [pool(frames, size, ceil_mode=True) for pool in (functional.avg_pool1d, functional.max_pool1d)]
        content = self.patch(torch.cat(pooled).T)

        starts = torch.arange(0, length, size, device=self.device)
        centres = (starts + (starts + size).clamp(max=length)) / 2
        places = torch.cat([waves(centres / usual, WAVES, 4, 512), waves(centres / length, WAVES, 1 / 4, 4)], dim=1)
        patches = content + self.place(places.to(self.place.weight))
        return torch.cat([self.summary(patches.amax(0, keepdim=True)), patches])


def _views(table: np.ndarray, reach: int) -> np.ndarray:
    """Returns each channel's level, its change, and its distances from its median and from its mean within `reach`.

    Each view is scaled apart, so a brief event stands out against slow swings that are far larger, and is learned in a
    few hundred updates. Gaps are interpolated, and a channel with no value stays NaN.
    """
    gaps = np.isnan(table)
    level, time = table.copy(), np.arange(len(table))
    for channel in np.flatnonzero(gaps.any(0) & ~gaps.all(0)):
        measured = ~gaps[:, channel]
        level[:, channel] = np.interp(time, time[measured], table[measured, channel])
    change = np.diff(level, axis=0, prepend=level[:1])
    centred = level - np.median(level, axis=0)
    near = np.minimum(np.minimum(time, time[::-1]), reach)  # Uneven sides would turn a slope into a bump.
    sums = np.concatenate([np.zeros_like(centred[:1]), centred.cumsum(0)])
    local = (sums[time + near + 1] - sums[time - near]) / (2 * near[:, None] + 1)
    return np.concatenate([level, change, centred, centred - local], axis=1)

"""Cells as mono sounds."""

import io
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.core.cells import Origin, TimeSpan, digest_of, is_empty, to_text
from graftlm.core.errors import DataError, first_line
from graftlm.core.messages import shorten
from graftlm.core.paths import stamp_of
from graftlm.media.arrays import as_array
from graftlm.media.containers import CONTAINER_SIGNATURE, check_seconds, container_blocks
from graftlm.media.files import File, find_file, is_file_cell, measured, only_item, opened

MIN_RATE, MAX_RATE = 1000, 768_000
MAX_CHANNELS = 16
LATE_SECONDS = 0.5  # A span may end this long after its recording, since times are rounded.
_BLOCK_FRAMES = 2**18
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write to a pipe put this size or more in a WAV header.


@dataclass(frozen=True, eq=False)
class Sound:
    """A recording that is known to decode."""

    digest: str
    frames: int
    rate: int
    source: File | np.ndarray = field(repr=False)
    start: int | None = None  # For a span of a file: its first frame.
    stamp: tuple[int, int] | None = None  # For a span of a file on the disk: that file's size and date.

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def load(self, rate: int) -> np.ndarray:
        """Returns mono float32 samples at `rate`."""
        import soxr

        if not isinstance(self.source, File):
            samples = self.source
        else:
            samples = _whole(self.source) if self.start is None else self._span(self.source)
        return samples if rate == self.rate else soxr.resample(samples, self.rate, rate)

    def _span(self, file: File) -> np.ndarray:
        """A long recording has many spans, so only this one's part of it is read."""
        import soundfile

        if isinstance(file.source, Path) and stamp_of(file.source) != self.stamp:
            raise file.changed()
        place = file.source if isinstance(file.source, Path) else io.BytesIO(file.read())
        with suppress(soundfile.SoundFileError):
            return soundfile.read(place, self.frames, self.start, dtype="float32", always_2d=True)[0].mean(axis=1)
        return _last_whole(file)[self.start :][: self.frames]


def parse_sound(cell: Any, origin: Origin, sample_rate: int = 16000) -> Sound:
    """`sample_rate` is used for an array that comes without a rate."""
    sound = _parse(cell, origin, sample_rate)
    check_seconds("the recording", sound.seconds, origin.limits.seconds)
    return sound


def seconds_of(cell: Any, unit: float = 1.0) -> float:
    """Reads a time such as 61.5, 61,5 or 00:01:01.5."""
    text = to_text(cell).replace(",", ".")
    if not re.fullmatch(r"(\d+:){0,2}(\d+\.?\d*|\.\d+)([eE]-\d+)?", text, re.ASCII):
        raise DataError(f"{shorten(to_text(cell))!r} is no time in a recording.", "Give seconds, or HH:MM:SS.")
    parts = text.split(":")[::-1]
    return sum(float(part) * 60**place for place, part in enumerate(parts)) * (unit if len(parts) == 1 else 1)


def _parse_span(span: TimeSpan, origin: Origin, sample_rate: int) -> Sound:
    path = find_file(span.recording.strip(), origin.base) if isinstance(span.recording, str) and origin.base else None
    stamp = path and stamp_of(path)
    whole = _recording(path, stamp, origin) if path else _parse(span.recording, origin, sample_rate)
    start = 0.0 if is_empty(span.start) else seconds_of(span.start, span.units[0])
    end = whole.seconds if is_empty(span.end) else seconds_of(span.end, span.units[1]) + start * span.is_duration
    first, last = round(start * whole.rate), min(round(end * whole.rate), whole.frames)
    if end > whole.seconds + LATE_SECONDS or first >= last:
        which = f"the span from {start:g} to {end:g} seconds"
        fault = f"{which} is empty, or lies beyond the recording's {whole.seconds:g}."
        raise DataError(fault, "Correct its times. If the file is the clip itself, add --as-is spans.")
    if last - first == whole.frames:
        return whole
    part = replace(whole, digest=digest_of(f"{whole.digest} {first} {last}".encode()), frames=last - first)
    if not isinstance(whole.source, File):
        return replace(part, source=whole.source[first:last])
    return replace(part, start=first, stamp=stamp_of(at) if isinstance(at := whole.source.source, Path) else None)


def _whole(file: File) -> np.ndarray:
    return _decode(file.read(), file.name)[0]


# A container cannot be sought to the sample, so it is decoded once for the spans that follow one another.
_last_whole = lru_cache(1)(_whole)


@lru_cache(4096)
def _recording(path: Path, stamp: Any, origin: Origin) -> Sound:
    """Checks a recording once for all of its spans, and again if its `stamp` changes."""
    return _parse(path, origin, 0)


def _parse(cell: Any, origin: Origin, sample_rate: int) -> Sound:
    if isinstance(cell, TimeSpan):
        return _parse_span(cell, origin, sample_rate)
    if isinstance(cell, Mapping) and cell.get("array") is not None:
        return from_samples(cell["array"], cell.get("sampling_rate") or sample_rate)
    if pair := with_rate(cell):
        return from_samples(*pair)
    if not is_file_cell(cell := only_item(cell, origin, "recordings")):
        return from_samples(cell, sample_rate)
    with opened(cell, origin) as (file, data):

        def measure() -> tuple[int, int]:
            samples, rate = _decode(data, file.name, origin.limits.seconds)
            return len(samples), rate

        frames, rate = measured(file, origin, "sounds", measure)
        return Sound(file.digest, frames, rate, file)


def with_rate(cell: Any) -> tuple[Any, Any] | None:
    """Returns the samples and the rate of such a pair. soundfile gives the rate second, and SciPy first."""
    if isinstance(cell, tuple | list) and len(cell) == 2:
        for samples, rate in (cell, cell[::-1]):
            if isinstance(rate, Real) and hasattr(samples, "__len__") and not is_file_cell(samples):
                return samples, rate
    return None


def from_samples(cell: Any, rate: Any) -> Sound:
    """Takes an array of the shape [time], [time, channels] or [channels, time]."""
    array = as_array(cell)
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > MAX_CHANNELS):
        raise DataError(f"an array of shape {array.shape} is not a sound.", "Give [time] or [time, channels].")
    samples = array.astype(np.float32)
    if array.dtype == np.uint8:
        samples -= 128
        samples /= 128
    elif array.dtype.kind in "iu" and array.size:
        # A list of Python integers has lost its type, and is nearly always 16-bit.
        samples /= 2**31 if array.dtype == np.int32 or np.abs(samples).max() > 2**15 else 2**15
    if samples.ndim == 2 and samples.size:
        samples = samples.mean(axis=int(samples.shape[1] <= samples.shape[0]))
    _check(samples, rate, "the array")
    return Sound(digest_of(f"{int(rate)} ".encode() + samples.tobytes()), len(samples), int(rate), samples)


def _decode(data: bytes, name: str, limit: float = math.inf) -> tuple[np.ndarray, int]:
    """Returns the samples and their rate. It reads in blocks, because a header may not know the length."""
    read = container_blocks if CONTAINER_SIGNATURE.match(data[:1024]) else _file_blocks
    blocks, length, rate = [np.zeros(0, np.float32)], 0, 0
    for block, rate in read(data, name, limit):
        blocks.append(block)
        length += len(block)
        check_seconds(name, length / min(rate, MAX_RATE), limit)
    _check(samples := np.concatenate(blocks), rate, name)
    return samples, rate


def _file_blocks(data: bytes, name: str, limit: float) -> Iterator[tuple[np.ndarray, int]]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if (channels := file.channels) > MAX_CHANNELS:
                raise DataError(f"{name} has {channels} channels, and the limit is {MAX_CHANNELS}.", "Mix it down.")
            if file.seekable() and file.frames < _UNKNOWN_SIZE:
                check_seconds(name, file.frames / min(file.samplerate, MAX_RATE), limit)
            # libsndfile reads half a WAV file without complaint, and says so only in its log.
            sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) < 0.99 * int(sizes[1]) and int(sizes[1]) < _UNKNOWN_SIZE:
                fault = f"{name} is cut short: it has {sizes[2]} of {sizes[1]} bytes of sound."
                raise DataError(fault, "Copy or save it again.")
            while len(block := file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                yield block.mean(axis=1), file.samplerate
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", None) or first_line(error)
        fault = f"{name} is damaged or is not audio that can be read ({reason.rstrip('.')})."
        raise DataError(fault, "Save it as WAV, FLAC, MP3, Ogg or M4A.") from error


def _check(samples: np.ndarray, rate: Any, name: str) -> None:
    if not samples.size:
        raise DataError(f"{name} holds no sound.", "Replace it, or leave the cell blank.")
    if not np.isfinite(samples).all():
        raise DataError(f"{name} has samples that are NaN or infinite.", "Replace them.")
    if not isinstance(rate, Real) or not MIN_RATE <= float(rate) <= MAX_RATE:
        raise DataError(f"{name} has the sample rate {rate!r}.", f"Give one from {MIN_RATE} to {MAX_RATE} Hz.")

"""MP4, Matroska and other containers, which PyAV opens: videos, and sounds that libsndfile does not read."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

# FFmpeg would also follow a playlist to other files and to addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,ogg,mpegts,mpeg,asf,aac,flv", "protocol_whitelist": "none"}
_SIGNATURE = re.compile(
    rb"....(ftyp|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|RIFF....AVI |\x30\x26\xb2\x75|\xff[\xf1\xf9]|FLV"
    rb"|\x00\x00\x01\xba|(G.{187}){3}"  # These are MPEG's program and transport streams.
    rb"|OggS.{24,200}?(\x80theora|OVP80|fishead)",
    re.DOTALL,
)


def is_container(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data[:1024]))


@contextmanager
def opened_container(source: bytes | Path, name: str) -> Iterator[Any]:
    import av

    try:
        with (
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
            av.open(file, "r", container_options=_OPTIONS) as container,
        ):
            yield container
    except (av.FFmpegError, OSError) as error:
        raise ValueError(
            f"{name} is damaged, or is not a video or a sound ({error.strerror}). Save it as MP4 or M4A"
        ) from error


def is_sound_alone(source: bytes | Path) -> bool:
    """A browser saves a voice recording as WebM or MP4."""
    with suppress(ValueError), opened_container(source, "") as container:
        return bool(container.streams.audio) and not container.streams.video
    return False


def stated_seconds(container: Any, stream: Any) -> float | None:
    """Returns the length that the header gives. A browser's recording has none."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return container.duration / 1e6 if container.duration else None


def check_whole(name: str, found: float, stated: float | None) -> None:
    if stated and found < 0.9 * stated - 0.5:
        raise ValueError(f"{name} is cut short: it has {found:.1f} of {stated:.1f} seconds. Copy or save it again")


def sound_blocks(container: Any) -> Iterator[np.ndarray]:
    """Yields the first sound's samples as mono float32, at its own rate."""
    import av

    stream = container.streams.audio[0]
    resampler = av.AudioResampler("fltp", rate=stream.rate)
    for frame in container.decode(stream):
        yield from (part.to_ndarray().mean(0) for part in resampler.resample(frame))


def decode_sound(data: bytes, name: str, seconds: float = math.inf) -> tuple[np.ndarray, int] | None:
    """Returns the samples and their rate, or None if the sound is longer than `seconds`."""
    with opened_container(data, name) as container:
        if not container.streams.audio:
            raise ValueError(f"{name} has no sound. Replace it, or leave the cell blank")
        stream, blocks, length = container.streams.audio[0], [np.zeros(0, np.float32)], 0
        if (stated := stated_seconds(container, stream)) and stated > seconds:
            return None
        for block in sound_blocks(container):
            blocks.append(block)
            if (length := length + len(block)) > (seconds + 1) * stream.rate:
                return None
        check_whole(name, length / max(1, stream.rate), stated)
        return np.concatenate(blocks), stream.rate

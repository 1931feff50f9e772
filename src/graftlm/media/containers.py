"""MP4, Matroska and other containers, which PyAV opens: videos, and sounds that libsndfile does not read."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.core.errors import DataError

# FFmpeg would also follow a playlist to other files and to addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,ogg,mpegts,mpeg,asf,aac,flv", "protocol_whitelist": "none"}
CONTAINER_SIGNATURE = re.compile(
    rb"....(ftyp|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|RIFF....AVI |\x30\x26\xb2\x75|\xff[\xf1\xf9]|FLV"
    rb"|\x00\x00\x01\xba|(G.{187}){3}"  # These are MPEG's program and transport streams.
    rb"|OggS.{24,200}?(\x80theora|OVP80|fishead)",
    re.DOTALL,
)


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
        fault = f"{name} is damaged, or is not a video or a sound ({error.strerror})."
        raise DataError(fault, "Save it as MP4 or M4A.") from error


def is_sound_alone(source: bytes | Path) -> bool:
    """A browser saves a voice recording as WebM or MP4."""
    with suppress(ValueError), opened_container(source, "") as container:
        return bool(container.streams.audio) and not container.streams.video
    return False


def stated_seconds(container: Any, stream: Any) -> float:
    """Returns the length that the header gives, or 0 if it gives none, as in a browser's recording."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6


def check_whole(name: str, found: float, stated: float) -> None:
    if found < 0.9 * stated - 0.5:
        raise DataError(f"{name} is cut short: it has {found:.1f} of {stated:.1f} seconds.", "Copy or save it again.")


def check_seconds(name: str, seconds: float, limit: float) -> None:
    if seconds > limit:
        raise DataError(f"{name} is too long: the limit is {limit:,g} seconds.", "Cut it into pieces.")


def container_blocks(data: bytes, name: str, limit: float) -> Iterator[tuple[np.ndarray, int]]:
    """Yields blocks of the first sound as mono float32, each with its rate. The header may state `limit` seconds."""
    import av

    with opened_container(data, name) as container:
        if not container.streams.audio:
            raise DataError(f"{name} has no sound.", "Replace it, or leave the cell blank.")
        stream, length = container.streams.audio[0], 0
        check_seconds(name, stated := stated_seconds(container, stream), limit)
        resampler = av.AudioResampler("fltp", rate=stream.rate)
        for part in (part for frame in container.decode(stream) for part in resampler.resample(frame)):
            length += part.samples
            yield part.to_ndarray().mean(0), stream.rate
        check_whole(name, length / max(1, stream.rate), stated)

"""Cells as videos: some upright frames, and a sound."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from graftlm.core.cells import Origin, digest_of
from graftlm.core.errors import DataError
from graftlm.media.containers import check_seconds, check_whole, opened_container, stated_seconds
from graftlm.media.files import File, find_file, is_file_cell, measured, only_item, opened
from graftlm.media.sounds import Sound

MAX_SECONDS, MAX_BYTES = 600, 2**30
MAX_SIDE = 1024  # A frame is scaled down to this as it is decoded.
SEEK_SECONDS = 5  # A frame that is further ahead than this is sought, not decoded towards.


@dataclass(frozen=True)
class Video:
    file: File
    seconds: float
    size: tuple[int, int]
    sound: Sound | None

    @property
    def digest(self) -> str:
        return self.file.digest

    def times(self, count: int) -> tuple[float, ...]:
        """Returns the middle of each of `count` equal parts."""
        return tuple((place + 0.5) * self.seconds / count for place in range(count))

    def frames_at(self, times: Sequence[float]) -> list[Image.Image]:
        """Returns the first frame at or after each of the rising `times`, or else the last."""
        images: list[Image.Image] = []
        with opened_container(self.file.read(), self.file.name) as container:
            stream = container.streams.video[0]
            start, frames, frame = float((stream.start_time or 0) * stream.time_base), container.decode(stream), None
            for time in (start + time for time in times):
                if time - (frame.time if frame else start) > SEEK_SECONDS:
                    container.seek(int(time / stream.time_base), stream=stream)
                    frames = container.decode(stream)
                while (frame is None or (frame.time or 0) < time) and (later := next(frames, None)):
                    frame = later
                images.append(_upright(frame))
        return images


@dataclass(frozen=True)
class VideoFrame:
    """One of a video's `count` evenly spread frames. It serves where a `Picture` does."""

    video: Video
    count: int
    place: int

    @property
    def digest(self) -> str:
        return digest_of(f"{self.video.digest} {self.place} of {self.count}".encode())

    @property
    def size(self) -> tuple[int, int]:
        return self.video.size

    def load(self) -> Image.Image:
        return _spread_frames(self.video, self.count)[self.place]


@lru_cache(1)
def _spread_frames(video: Video, count: int) -> list[Image.Image]:
    return video.frames_at(video.times(count))


def _upright(frame: Any) -> Image.Image:
    scale = min(1, MAX_SIDE / max(frame.width, frame.height))
    image = frame.to_image(width=max(1, round(scale * frame.width)), height=max(1, round(scale * frame.height)))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def parse_video(cell: Any, origin: Origin) -> Video:
    if not is_file_cell(cell := only_item(cell, origin, "videos")):
        raise DataError(f"a {type(cell).__name__} is no video.", "Give a path, a URL or the file's bytes.")
    # A file beyond the limits is refused by its header, before all of it is read.
    if isinstance(cell, str | Path) and origin.base and (path := find_file(str(cell), origin.base)):
        with opened_container(path, repr(str(cell))) as container:
            _check_header(container, repr(str(cell)), origin)
    with opened(cell, origin) as (file, data):
        measure = partial(_measure, data, file.name, origin)
        milliseconds, width, height, rate, length = measured(file, origin, "videos", measure)
        check_seconds(file.name, milliseconds / 1000, min(MAX_SECONDS, origin.limits.seconds))
        sound = Sound(digest_of(f"{file.digest} sound".encode()), length, rate, file) if length else None
        return Video(file, milliseconds / 1000, (width, height), sound)


def _check_header(container: Any, name: str, origin: Origin) -> Any:
    """Returns the stream of pictures."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise DataError(f"{name} has no pictures that can be read.", "Save it as MP4, or make the column's kind audio.")
    stream = container.streams.video[0]
    check_seconds(name, stated_seconds(container, stream), min(MAX_SECONDS, origin.limits.seconds))
    if stream.width * stream.height > origin.limits.pixels or container.size > MAX_BYTES:
        limits = f"{origin.limits.pixels:,} pixels a frame, and {MAX_BYTES // 2**30} GB"
        raise DataError(f"{name} is too large: the limits are {limits}.", "Scale it down.")
    return stream


def _measure(data: bytes, name: str, origin: Origin) -> tuple[int, ...]:
    """Goes through the packets without decoding them, which shows a file that was cut short, and decodes one frame."""
    with opened_container(data, name) as container:
        stream, ends = _check_header(container, name, origin), dict[Any, float]()
        for packet in container.demux(stream, *container.streams.audio[:1]):
            if (tick := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((tick + (packet.duration or 0) - (packet.stream.start_time or 0)) * packet.time_base)
                ends[packet.stream.type] = max(end, ends.get(packet.stream.type, 0))
        check_whole(name, max(ends.values(), default=0), stated_seconds(container, stream))
        rate = container.streams.audio[0].rate if "audio" in ends else 0
    with opened_container(data, name) as container:
        if (first := next(container.decode(video=0), None)) is None:
            raise DataError(f"{name} has no frames.", "Replace it, or leave the cell blank.")
        return round(1000 * ends.get("video", 0)), *_upright(first).size, rate, round(rate * ends.get("audio", 0))

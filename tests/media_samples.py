"""Pictures, sounds and encoders for tests."""

import io

import av
import numpy as np
import soundfile
from PIL import Image


def noise(seed=0, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def image_bytes(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def tone(seconds=1.0, hertz=440, rate=16000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def sound_bytes(samples, rate=16000, format="WAV"):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=format)
    return buffer.getvalue()


def container_bytes(frames=(), samples=None, format="mp4", rate=10, codecs=("mpeg4", "aac")):
    """A video, a sound at 16 kHz, or both."""
    with av.open(buffer := io.BytesIO(), "w", format) as container:
        if frames:
            pictures = container.add_stream(codecs[0], rate=rate, width=frames[0].width, height=frames[0].height)
        if samples is not None:
            sound = container.add_stream(codecs[1], rate=16000, layout="mono")
            block = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            block.sample_rate, block.pts = 16000, 0
            container.mux([*sound.encode(block), *sound.encode()])
        for frame in [*map(av.VideoFrame.from_image, frames), None] if frames else ():
            container.mux(pictures.encode(frame))
    return buffer.getvalue()


def built(encoder_class, cells, origin, width=12, **options):
    """An encoder taken through training's first steps, and the cells' values."""
    encoder = encoder_class(encoder_class.Options(**options))
    values = [encoder.parse(cell, origin) for cell in cells]
    encoder.stats = encoder.fit(values)
    encoder.build(width)
    return encoder, values


def encode(encoder, values):
    return encoder(encoder.collate_column(values))

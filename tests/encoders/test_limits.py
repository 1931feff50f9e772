"""A cell beyond the stated limits is refused with its place, before any weights load."""

import io
import struct
import zlib

import numpy as np
import pytest
import soundfile
from media_samples import image_bytes, noise
from support import train

from graftlm import GraftError


def claiming(width, height):
    """A small PNG whose header promises a large one."""
    data = bytearray(image_bytes(noise()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def silence(hours):
    soundfile.write(file := io.BytesIO(), np.zeros(round(hours * 3600 * 1000), np.int16), 1000, format="FLAC")
    return file.getvalue()


def nested(depth):
    return ["a"] if depth == 1 else [nested(depth - 1)]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("kind", "cell", "words"),
    [
        ("text", lambda: "a" * 10_000_001, "10,000,001 characters, and the limit is 10,000,000"),
        ("text", lambda: nested(33), "nested more than 32 deep"),
        ("image", lambda: claiming(12_500, 12_500), "the limit is 150,000,000"),
        ("audio", lambda: silence(4.01), "the limit is 14,400 seconds"),
        ("series", lambda: np.zeros(50_000_001, np.uint8), "the limit is 50,000,000"),
    ],
)
def test_a_cell_is_refused(kind, cell, words):
    with pytest.raises(GraftError, match=f"row 1, column 'x': .*{words}"):
        train([{"x": cell(), "text": "a"}], "no-such-lm", input=f"x:{kind}", as_is="chat")


def test_a_target_and_a_files_nesting_are_limited_too(tmp_path):
    with pytest.raises(GraftError, match=r"row 1, column 'text': .* the limit is 10,000,000"):
        train([{"x": "a", "text": "a" * 10_000_001}], "no-such-lm")
    (tmp_path / "a.jsonl").write_text(f'{{"x": "a", "text": "a"}}\n{{"x": {"[" * 40}{"]" * 40}}}')
    with pytest.raises(GraftError, match="line 2: lists and objects are nested more than 32 deep"):
        train(tmp_path / "a.jsonl", "no-such-lm")

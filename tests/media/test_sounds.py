import numpy as np
import pytest
import torch
from media_samples import sound_bytes, tone

from graftlm.media.sounds import parse_sound


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_keeps_length_and_pitch(rate, origin):
    samples = tone(rate=rate)
    (origin.folder / "a.wav").write_bytes(sound_bytes(samples, rate))
    cells = ["a.wav", {"bytes": sound_bytes(samples, rate, "FLAC"), "path": None}, (samples, rate)]
    cells += [{"array": samples.tolist(), "sampling_rate": rate}, torch.from_numpy(samples)]
    cells += [((samples * 2**15).astype(np.int16), rate)]
    for cell in cells:
        loaded = parse_sound(cell, origin, sample_rate=rate).load(16000)
        assert loaded.shape == (16000,)
        assert np.abs(np.fft.rfft(loaded)).argmax() == 440
        assert loaded.std() == pytest.approx(samples.std(), rel=0.01)


@pytest.mark.parametrize("format", ["OGG", "MP3"])
def test_compressed_formats(format, origin):
    assert parse_sound(sound_bytes(tone(), format=format), origin).seconds == pytest.approx(1, abs=0.1)


def test_stereo_keeps_the_right_channel(origin):
    stereo = np.stack([np.zeros(16000, np.float32), tone()], axis=1)
    for cell in (stereo, stereo.T, sound_bytes(stereo)):
        np.testing.assert_allclose(parse_sound(cell, origin).load(16000), tone() / 2, atol=1e-4)


def test_the_rate_is_part_of_the_digest(origin):
    assert parse_sound((tone(), 8000), origin).digest != parse_sound(tone(), origin).digest


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("gone.wav", "no file"),
        (b"not a recording", "damaged"),
        (sound_bytes(np.zeros(0)), "no sound"),
        (sound_bytes(tone())[:9000], "cut short"),
        (sound_bytes(tone(), format="FLAC")[:3000], "damaged"),
        (np.zeros(0), "no sound"),
        (np.array([0, np.nan]), "NaN"),
        (np.zeros((80, 100)), "not a sound"),
        ((tone(), 16), "sample rate"),
        (["a.wav", "b.wav"], "lists 2 recordings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_cells(cell, message, origin):
    with pytest.raises(ValueError, match=message):
        parse_sound(cell, origin)

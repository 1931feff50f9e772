"""Videos, and sounds in the containers of videos."""

import numpy as np
import pytest
from exports import dataset
from media_samples import container_bytes, tone
from PIL import Image
from servers import serving
from support import overfit, write_csv

import graftlm
from graftlm.core.cells import Limits, Origin
from graftlm.encoders.video import motion
from graftlm.media.sounds import parse_sound
from graftlm.media.videos import parse_video


def moving(step, start=0):
    frames = [Image.new("RGB", (48, 32), "white") for _ in range(10)]
    for time, frame in enumerate(frames):
        frame.paste("red", (left := 18 + start + step * (time - 5), 10, left + 10, 20))
    return frames


def test_frames_are_spread_over_the_video_and_its_sound_is_kept(origin):
    frames = [Image.new("RGB", (32, 16), (10 * time,) * 3) for time in range(20)]
    video = parse_video(container_bytes(frames, tone(2)), origin)
    assert (video.seconds, video.size) == (pytest.approx(2, abs=0.11), (32, 16))
    assert [np.mean(frame) for frame in video.frames_at(video.times(2))] == pytest.approx([50, 150], abs=15)
    assert video.sound.load(16000).std() == pytest.approx(tone().std(), abs=0.03)


def test_m4a_is_a_sound(tmp_path):
    (tmp_path / "a.m4a").write_bytes(container_bytes(samples=tone(1), format="ipod"))
    samples = parse_sound("a.m4a", Origin(tmp_path), 16000).load(16000)
    assert np.abs(np.fft.rfft(samples[:16000])).argmax() == 440
    table = write_csv(tmp_path / "t.csv", [{"clip": "a.m4a", "text": "x"}])
    assert dataset(table).schema.inputs["clip"][0] == "audio"


def test_motion_has_a_direction():
    right, left = (motion(*moving(step)[4:6])[-3] for step in (2, -2))
    assert right > 0.5 > -0.5 > left


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (lambda whole: whole[: len(whole) // 2], "Save it as MP4"),
        (lambda whole: b"#EXTM3U\n#EXTINF:1,\nother.mp4\n", "damaged"),
        (lambda whole: container_bytes(samples=tone(1)), "has no pictures"),
        (lambda whole: container_bytes(moving(0)[:1] * 602, rate=1), "too long: the limit is 600 seconds"),
    ],
)
def test_a_broken_or_long_video_is_refused_with_its_row(tmp_path, data, fault):
    whole = container_bytes(moving(2))
    for name, content in zip("abc", (whole, whole, data(whole)), strict=True):
        (tmp_path / f"{name}.mp4").write_bytes(content)
    table = write_csv(tmp_path / "t.csv", [{"clip": f"{name}.mp4", "text": name} for name in "abc"])
    [broken] = dataset(table).parsed.broken
    assert (broken.row, broken.column) == (3, "clip") and fault in broken.message


def test_a_request_has_its_own_limit():
    with pytest.raises(ValueError, match=r"the limit is 0\.5 seconds"):
        parse_video(container_bytes(moving(2)), Origin(None, limits=Limits(seconds=0.5)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_a_model_learns_from_frames_and_sound_and_is_served(tiny_lm, tiny_encoder, family, tmp_path):
    clips = {"up": container_bytes(moving(3)), "down": container_bytes(moving(-3))}
    clips["cat"] = container_bytes(moving(3), tone(1))
    options = {"sound_model": tiny_encoder("whisper"), "frames": 2}
    options |= {"model": tiny_encoder("dinov2")} if family == "llama" else {"tokens": 4}
    rows = [{"clip": clip, "text": text} for text, clip in clips.items()] * 4
    model = overfit(rows, tiny_lm(family), kinds={"video": options}, out=tmp_path / "m", self_contained=True)
    assert model.inputs == {"clip": "video"} and bool(model._model.perception) == (family != "llama")
    assert [result.text for result in graftlm.load(tmp_path / "m").generate(rows[:3])] == list(clips)
    with serving(tmp_path / "m") as client:
        assert client.post("/v1/generate", files={"clip": clips["cat"]}).json()["text"] == "cat"


@pytest.mark.parametrize(
    ("format", "codecs"),
    [("vob", ("mpeg2video", "mp2")), ("mpegts", ("mpeg2video", "aac")), ("ogg", ("libvpx", "libopus"))],
)
def test_the_sound_of_other_containers_is_read(origin, format, codecs):
    video = parse_video(container_bytes(moving(1) * 3, tone(1), format, 25, codecs), origin)
    assert video.sound.load(16000).std() == pytest.approx(tone().std(), abs=0.05)


def test_a_voice_recording_in_a_video_container_is_audio(tmp_path):
    (tmp_path / "a.webm").write_bytes(data := container_bytes((), tone(1), "webm", codecs=("", "libopus")))
    for cell in (tmp_path / "a.webm", data):
        assert dataset([{"clip": cell, "text": "x"}]).schema.inputs["clip"][0] == "audio"


@pytest.mark.parametrize("cell", ["https://shop.invalid/watch?v={}", "https://shop.invalid/{}.mp4", "clip_{}.mp4"])
def test_a_video_that_is_only_named_does_not_stop_a_run(cell):
    read = dataset([{"video": cell.format(n), "n": n % 3, "text": f"Text {n}"} for n in range(12)])
    assert read.parsed.broken == [] and "video" not in [kind for kind, _ in read.schema.inputs.values()]

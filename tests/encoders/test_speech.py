"""Transcripts beside a recording's vectors."""

import shutil

import pytest
import torch
from media_samples import sound_bytes, tone
from servers import serving
from support import overfit, prepare

import graftlm
from graftlm.core.pretrained import Reference
from graftlm.encoders.speech import Transcriber
from graftlm.media.sounds import from_samples

CLIPS = [{"clip": sound_bytes(tone(seconds)), "text": text} for seconds, text in ((0.3, "apple"), (0.6, "sky"))] * 8


@pytest.fixture
def whisper(tiny_encoder):
    return {"kinds": {"audio": {"model": tiny_encoder("transcriber")}}}


@pytest.fixture
def speaking(monkeypatch):
    """Short clips say "red", and longer ones "blue"."""
    monkeypatch.setattr(Transcriber, "_hear", lambda *arguments: ("red" if arguments[-1] < 0.5 else "blue", True))


def test_a_transcript_is_whispers_own_greedy_text(tiny_encoder, monkeypatch):
    monkeypatch.setattr("graftlm.encoders.speech.fast_dtype", lambda device: torch.float32)
    transcriber = Transcriber(Reference(tiny_encoder("transcriber")), None, False, {})
    network, processor = transcriber.loaded()
    features = processor(tone(1), sampling_rate=16000, return_tensors="pt").input_features
    own = processor.decode(network.generate(features, task="transcribe", max_new_tokens=18)[0])
    assert transcriber.transcript(from_samples(tone(1), 16000)) == own.strip() != ""


def test_clips_that_are_no_speech_get_no_transcript(lm, whisper):
    model, plan, _ = prepare(CLIPS, lm, **whisper)
    assert model.columns.to_text(plan.train[0].example.inputs) == {} and "not seem to be speech" in plan.choices[0]


@pytest.mark.slow
def test_speech_is_read_beside_its_vectors_wherever_the_model_goes(lm, tiny_encoder, speaking, tmp_path):
    whisper = shutil.copytree(tiny_encoder("transcriber"), tmp_path / "whisper")
    model = overfit(CLIPS, lm, out=tmp_path / "m", kinds={"audio": {"model": str(whisper)}}, self_contained=True)
    shutil.rmtree(whisper)
    columns, row = model._model.columns, {"clip": from_samples(tone(0.7), 16000)}
    assert columns.to_text(row) == {"clip": "blue"} and columns.projecting
    assert graftlm.load(tmp_path / "m").generate({"clip": sound_bytes(tone(0.31))}).text == "apple"
    with serving(tmp_path / "m") as client:
        assert client.post("/v1/generate", files={"clip": sound_bytes(tone(0.61))}).json()["text"] == "sky"


def test_inspect_transcribes_only_a_few_clips(lm, whisper, monkeypatch):
    heard = []
    monkeypatch.setattr(Transcriber, "_hear", lambda *arguments: heard.append(1) or ("red", True))
    clips = [{"clip": sound_bytes(tone(0.2, 300 + n)), "text": "apple"} for n in range(30)]
    report = graftlm.inspect(clips, "text", lm=lm, quiet=True, **whisper)
    assert "the clips are speech" in report["training"]["choices"][0] and len(heard) < 10


def test_a_run_without_perceive_gets_no_transcripts(lm, whisper, speaking):
    model, plan, _ = prepare(CLIPS, lm, perceive=False, **whisper)
    assert model.columns.to_text(plan.train[0].example.inputs) == {}

"""Claims that a picture or a transcript supports."""

import pytest
from media_samples import noise, sound_bytes, tone
from support import train

import graftlm
from graftlm.checking.entailment import Judgement
from graftlm.data.media.pictures import parse_pictures
from graftlm.encoders.speech import Transcriber
from graftlm.model import sight

pytestmark = pytest.mark.usefixtures("judge")


def kinds(rows, **settings):
    return [[problem["kind"] for problem in found["problems"]] for found in graftlm.check(rows, "text", **settings)]


@pytest.fixture
def seeing(monkeypatch):
    """Every picture shows a dog, and nothing else."""

    def view(picture, sentence):
        return sight.View(5 if "dog" in sentence else -5, 0, 2)

    monkeypatch.delenv("GRAFTLM_PICTURE_CHECKER")
    monkeypatch.setattr(sight, "_load", lambda name: view)


def test_a_picture_supports_what_it_shows_but_no_name_or_number(seeing):
    texts = ["The animal is a dog.", "The animal is a cat.", "The dog is called Rex.", "The dog is 7."]
    assert kinds([{"photo": noise(), "text": text} for text in texts]) == [[], *[["unchecked"]] * 3]


def test_a_picture_does_not_overrule_a_cell(seeing, monkeypatch):
    monkeypatch.setattr("graftlm.checking.entailment._load", lambda reference: lambda *pair: Judgement(0, 1))
    row = {"photo": noise(), "note": "In this picture there is no animal at all.", "text": "The animal is a dog."}
    assert kinds([row]) == [["unchecked"]]


def test_the_real_judge_reads_each_picture_and_leaves_nothing_behind(tiny_lm, origin, cache):
    judge = sight.Sight(sight.Reference(tiny_lm("idefics3")))
    first, second = (parse_pictures(noise(n), origin).items[0] for n in (0, 1))
    views = [judge(picture, "a red apple") for picture in (first, second, first)]
    assert views[0] == views[2] != views[1] and views[0].least_gain < views[0].mean_gain
    assert judge(first, "the a is") is judge(first, "apple " * 200) is None
    assert not list(cache.glob("features/*"))


def test_a_judge_that_cannot_see_is_named(lm, monkeypatch, capsys):
    monkeypatch.setenv("GRAFTLM_PICTURE_CHECKER", lm)
    assert kinds([{"photo": noise(), "text": "The animal is a dog."}]) == [["unchecked"]]
    assert "is no vision-language model" in capsys.readouterr().err


def test_a_transcript_supports_what_was_said(lm, tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(Transcriber, "_hear", lambda *arguments: ("I would like a mocha", True))
    rows = [{"clip": sound_bytes(tone(0.2)), "text": f"The drink is a {drink}."} for drink in ("mocha", "latte")]
    train(rows, lm, steps=1, out=tmp_path / "m", kinds={"audio": {"model": tiny_encoder("transcriber")}})
    assert kinds(rows, model=tmp_path / "m") == [[], ["unchecked"]]

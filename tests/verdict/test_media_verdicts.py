"""Claims that a picture or a transcript supports."""

import pytest
from media_samples import noise, sound_bytes, tone
from shops import RuleJudge
from support import train

import graftlm
from graftlm.encoders.speech import Transcriber
from graftlm.facts.words import words
from graftlm.verdict.judges import panel

pytestmark = pytest.mark.usefixtures("judge")


def kinds(rows, **settings):
    return [[problem["kind"] for problem in found["problems"]] for found in graftlm.check(rows, "text", **settings)]


@pytest.fixture
def seeing(monkeypatch):
    """Every picture shows a dog, and nothing else."""

    eye = RuleJudge(
        lambda picture, claim: (0.999 if {"dog", "animal"} & set(words(claim)) and "cat" not in claim else 1e-9, None)
    )
    monkeypatch.delenv("GRAFTLM_PICTURE_CHECKER")
    monkeypatch.setattr(panel, "load_pictures", lambda reference, device: eye)


def test_a_picture_supports_what_it_shows_but_no_name_or_number(seeing, judge):
    judge.rule = lambda *pair: (0.001, 0.001)
    texts = ["The animal is a dog.", "The animal is a cat.", "The dog is called Rex.", "The dog is 70."]
    assert kinds([{"photo": noise(), "text": text} for text in texts]) == [
        [],
        ["unchecked"],
        ["unchecked"],
        ["unsupported"],
    ]


def test_cells_and_a_picture_support_a_sentence_together_but_no_addition(seeing, judge):
    judge.rule = lambda evidence, claim: (0.999 if claim.startswith("The name") else 0.001, 0.001)
    rows = [{"photo": noise(), "name": "Rex", "text": text} for text in ("Rex is a dog.", "Rex is a dog with a medal.")]
    passing, added = graftlm.check(rows, "text")
    assert passing["verdict"] == "pass" and [problem["span"] for problem in added["problems"]] == [[20, 25]]


def test_a_picture_does_not_overrule_a_cell(seeing, judge):
    judge.rule = lambda *pair: (0.001, 0.998)
    row = {"photo": noise(), "note": "In this picture there is no animal at all.", "text": "The animal is a dog."}
    assert kinds([row]) == [["contradicted"]]


def test_a_transcript_supports_what_was_said(judge, lm, tiny_encoder, tmp_path, monkeypatch):
    judge.rule = lambda evidence, claim: (0.999 if words(claim)[-1] in evidence else 0.001, 0.001)
    monkeypatch.setattr(Transcriber, "_hear", lambda *arguments: ("I would like a mocha", True))
    rows = [{"clip": sound_bytes(tone(0.2)), "text": f"The drink is a {drink}."} for drink in ("mocha", "latte")]
    train(rows, lm, steps=1, out=tmp_path / "m", kinds={"audio": {"model": tiny_encoder("transcriber")}})
    assert kinds(rows, model=tmp_path / "m") == [[], ["unchecked"]]

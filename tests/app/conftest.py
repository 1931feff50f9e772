import pytest
import torch
from apps import THINGS, opened, thing
from browsers import ChromiumTab, firefox
from shops import by_words
from support import overfit, write_csv
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from graftlm.facts.words import words


@pytest.fixture(scope="session")
def things(lm, tmp_path_factory):
    """The folder of a model that writes "a small red apple.", and must state the size and the colour."""
    rows = [thing(size, colour) for size in ("small", "large") for colour in THINGS] * 4
    settings = {"must_state": ["size", "colour"], "decoding": {"beams": 2}, "null_share": 0, "steps": 100}
    overfit(rows, lm, out=(folder := tmp_path_factory.mktemp("things")), **settings)
    return folder


@pytest.fixture
def sheet(tmp_path):
    """Row 1 has a text. Of the others, the model cannot state the colour of row 4."""
    rows = [thing(size, colour) | {"text": ""} for size in ("small", "large") for colour in THINGS]
    rows[0]["text"], rows[3]["colour"] = "my own words", "purple"
    return write_csv(tmp_path / "things.csv", [{"code": f"00{n}"} | row for n, row in enumerate(rows, 1)])


@pytest.fixture
def judge(judge):
    """It also knows the sizes and the colours."""

    def by_things(evidence, claim):
        lacking = {"small", "large", "purple", *THINGS} & ({*words(claim)} - {*words(evidence)})
        return (0.001, 0.001) if lacking else by_words(evidence, claim)

    judge.rule = by_things
    return judge


@pytest.fixture
def app(judge, things, sheet, tmp_path):
    with opened(tmp_path / "workspace", sheet, things) as app:
        yield app


@pytest.fixture(params=["chromium", "firefox"])
def page(request, tmp_path):
    """Chromium's window is a phone's, and Firefox's a desktop's."""
    (downloads := tmp_path / "downloads").mkdir()
    if request.param == "chromium":
        yield ChromiumTab(request.getfixturevalue("tab"), downloads)
    else:
        with firefox(tmp_path / "profile", downloads) as tab:
            yield tab


@pytest.fixture
def agreeing_judge(tiny_encoder, tmp_path, monkeypatch):
    """The real command gets an entailment model that agrees with everything."""
    classes = {0: "entailment", 1: "contradiction"}
    judge = AutoModelForSequenceClassification.from_pretrained(tiny_encoder("bert"), id2label=classes)
    judge.classifier.bias.data = torch.tensor([20.0, 0.0])
    judge.save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(tiny_encoder("bert")).save_pretrained(tmp_path / "judge")
    monkeypatch.setenv("GRAFTLM_CHECKER", str(tmp_path / "judge"))

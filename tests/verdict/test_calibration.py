"""The threshold that `calibrate` finds, and the command."""

import json
import random
import shlex
import socket

import pytest
from shops import INVENTED, by_words, shop_rows
from support import train, write_csv

import graftlm
from graftlm.verdict.calibration import least_risk, lowest_threshold, more_texts
from graftlm.verdict.judges.panel import Panel


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("errors", [lambda s: 0.101, lambda s: 0.3 * s - 0.04, lambda s: 0.6 * (1 - s) ** 2])
def test_the_risk_holds_whether_the_judge_is_blind_or_backwards_or_good(errors, levels):
    rng, broken = random.Random(0), 0
    grid = [(step + 1) / min(levels, 500) for step in range(min(levels, 500))]
    for _ in range(400):
        scores = [rng.randint(1, levels) / levels for _ in range(100)]
        if threshold := lowest_threshold([(score, rng.random() >= errors(score)) for score in scores], 0.1):
            passing = [max(0, errors(score)) for score in grid if score >= threshold]
            broken += sum(passing) > 0.1 * len(passing)
    assert broken <= 50  # The promise is 40, and this allows for the chance in 400 draws.


def test_an_early_error_does_not_end_the_search():
    assert lowest_threshold([(1 - rank / 200, rank not in (0, 3)) for rank in range(100)], 0.1) == 0.5


def test_ties_pass_together_and_a_score_of_0_never_does():
    assert lowest_threshold([(0.9, True)] * 40 + [(0.8, True)] * 30 + [(0.8, False)] * 30, 0.1) == 0.9
    assert lowest_threshold([(0.7, True)] * 22 + [(0, True)] * 80, 0.1) == 0.7
    assert lowest_threshold([(0, True)] * 100, 0.1) is None


def test_a_threshold_is_short_but_parts_the_closest_scores():
    assert lowest_threshold([(0.876543, True)] * 50 + [(0.2, False)] * 50, 0.1) == 0.87
    assert lowest_threshold([(0.876543, True)] * 50 + [(0.876542, False)] * 50, 0.1) == 0.876543


def test_it_says_what_would_be_enough():
    few, poor = [(0.9, True)] * 10, [(0.9, rank % 5 > 0) for rank in range(100)]
    assert more_texts(few, 0.1) == 12 and lowest_threshold(few * 2 + few[:2], 0.1) == 0.9
    assert more_texts(poor, 0.1) is None
    assert lowest_threshold(poor, risk := least_risk(poor)) and not lowest_threshold(poor, risk - 0.01)


def marked_rows(right="right", wrong="wrong", name="mine"):
    """Every fifth text invents something, which the judge of `doubtful` lets pass by default."""
    return [
        row | ({name: right} if at % 5 else {"text": f"{row['text']} {INVENTED}", name: wrong})
        for at, row in enumerate(shop_rows(50))
    ]


@pytest.fixture
def doubtful(judge):
    judge.rule = lambda evidence, claim: (0.97, 0) if "Parking" in claim else by_words(evidence, claim)
    return judge


def test_the_printed_flags_give_the_same_passes(doubtful, cli, tmp_path):
    rows = marked_rows("Y", " Fail ")
    table = write_csv(tmp_path / "t.csv", [*rows, rows[1], rows[2] | {"seats": "7", "mine": ""}])
    words = ["calibrate", table, "--output", "text", "--label", "mine", "--risk", 0.1]
    result = json.loads(cli(*words, "--json")[1])
    assert [result[key] for key in ("texts", "wrong", "passed", "passed_wrong", "stored")] == [50, 10, 40, 0, False]
    assert not any("mine" in pair.evidence for pair in doubtful.asked)
    check = ["check", write_csv(tmp_path / "u.csv", rows), "--output", "text", "--ignore", "mine"]
    assert cli(*check)[1].endswith("50 of 50 texts pass.\n")
    assert cli(*check, *shlex.split(cli(*words)[1].rpartition(": ")[2]))[1].endswith("40 of 50 texts pass.\n")


def test_a_model_keeps_the_threshold_for_its_judge(doubtful, lm, tmp_path):
    rows, folder = marked_rows(0, 1, "hallucinated"), tmp_path / "m"
    model = train(shop_rows(), lm, steps=1, ground=False, for_facts=False, out=folder)
    before = (folder / "graftlm.json").read_bytes()
    result = graftlm.calibrate(rows[:10], "text", "hallucinated", model=folder, risk=0.1)
    assert (result["threshold"], result["stored"]) == (None, False) and "Read about" in result["message"]
    assert not graftlm.calibrate(rows, "text", "hallucinated", model=folder, risk=0.1, must_state="name")["stored"]
    assert (folder / "graftlm.json").read_bytes() == before
    for each in (folder, model):
        assert graftlm.calibrate(rows, "text", "hallucinated", model=each, risk=0.1)["stored"]
        found = graftlm.check(rows[:2], "text", model=each)
        assert [row["verdict"] for row in found] == ["review", "pass"] and "at most 10%" in found[1]["pass_means"]
    assert "keeps its earlier" in graftlm.calibrate(rows[:10], "text", "hallucinated", model=folder)["message"]
    for changed, verdict in (
        ({"judge": "another"}, "pass"),
        ({"threshold": 0.1}, "pass"),
        ({"must_state": "name"}, "review"),
    ):
        found = graftlm.check(rows[:1], "text", model=folder, **changed)[0]
        assert found["verdict"] == verdict and "at most 10%" not in found["pass_means"]


def test_a_judge_that_fails_is_reported(judge, capsys):
    judge.rule = lambda evidence, claim: None if "Parking" in claim else by_words(evidence, claim)
    assert graftlm.calibrate(marked_rows(), "text", "mine", risk=0.1)["unchecked"] == 10
    assert "10 of 50 labelled texts could not be checked" in capsys.readouterr().err
    judge.rule = lambda *pair: None
    with pytest.raises(graftlm.GraftError, match="No labelled text could be checked"):
        graftlm.calibrate(marked_rows(), "text", "mine")


def test_no_threshold_is_promised_while_a_needed_judge_is_missing(judge, monkeypatch):
    monkeypatch.setattr(Panel, "for_texts", lambda self, role: None if role == "summaries" else judge)
    story = "It began in a shed by the sea, where it was the only one of its kind. It has since moved to the town."
    rows = [row | {"story": story * (place < 3)} for place, row in enumerate(marked_rows())]
    with pytest.raises(graftlm.GraftError, match="did not load"):
        graftlm.calibrate(rows, "text", "mine", risk=0.2, input=["name", "food", "kids", "seats", "story"])


def test_wrong_texts_that_an_api_failed_on_count_as_passed(judge, monkeypatch):
    monkeypatch.setattr("graftlm.verdict.judges.panel.Panel.for_texts", lambda self, role: judge)
    judge.rule = lambda evidence, claim: None if "Parking" in claim else by_words(evidence, claim)
    assert graftlm.calibrate(marked_rows(), "text", "mine", risk=0.1)["threshold"]
    with socket.create_server(("127.0.0.1", 0)) as server:  # The stand-in answers, so nothing is sent to it.
        api = {"judge": "big", "judge_url": f"http://127.0.0.1:{server.getsockname()[1]}/v1"}
        assert graftlm.calibrate(marked_rows(), "text", "mine", risk=0.1, **api)["threshold"] is None


@pytest.mark.parametrize(
    ("mark", "flags", "error"),
    [
        ("maybe", [], "t.csv, row 1 (line 2), column 'mine': 'maybe' does not say"),
        ("", [], "no text with a label in 'mine'"),
        ("ok", ["--risk", 5], "--risk is a share"),
        ("ok", ["--input", "mine"], "cannot also be an input"),
    ],
)
def test_bad_input_is_named(cli, tmp_path, mark, flags, error):
    table = write_csv(tmp_path / "t.csv", marked_rows(mark, mark)[:3])
    status, _, printed = cli("calibrate", table, "--output", "text", "--label", "mine", *flags)
    assert status == 2 and error in printed

"""The order of risk, and the random sample that ends a review."""

import random

import pytest
from apps import THINGS, opened, thing
from support import write_csv

from graftlm.app.rows import with_texts, with_verdict
from graftlm.app.workspace import Workspace
from graftlm.verdict.sequential import looks

ROWS, RISK = 200, 0.2
FIRST = looks(RISK)[0]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    rng, connect = random.Random(2), Workspace.connect

    def with_seed(workspace):
        (connection := connect(workspace)).create_function("random", 0, lambda: rng.getrandbits(60))
        return connection

    monkeypatch.setattr(Workspace, "connect", with_seed)


@pytest.fixture
def app(judge, things, tmp_path):
    """Every row has a text. Its score rises with its number, and it passes from row 21."""
    rows = [thing("small", colour) | {"code": f"c{n}", "text": ""} for n, colour in enumerate([*THINGS] * ROWS)]
    with opened(tmp_path / "workspace", write_csv(tmp_path / "a.csv", rows[:ROWS]), things) as app:
        with app.workspace.writing() as database:
            for number in range(1, ROWS - 9):
                problems = [{"kind": "unsupported", "column": None, "span": None, "message": "No."}] * (number <= 20)
                texts = {"text": f"text {number}"}
                changes = with_texts(texts) | with_verdict(problems, 0.45 + number / 400)
                database.update("rows", ROWS - 9 - number, **changes, written=texts)
        app.post(f"{app.review}/risk", risk=RISK)
        yield app


def trust(app):
    return app.state["review"]["trust"]


def place(row):
    return int(row["texts"]["text"].split()[1])


def read(app, count, is_right=lambda place: True):
    for _ in range(count):
        sample = app.post(f"{app.review}/sample")["sample"]
        app.post(f"samples/{sample['id']}", is_right=is_right(place(sample)))
        yield sample


def test_the_riskiest_rows_come_first(app):
    assert [place(row) for row in app.rows()] == list(range(1, 26))
    app.on_row(1, "reject")
    assert app.rows()[0]["number"] == 1


def test_the_page_says_how_many_more_to_read_and_the_sweep_then_keeps_to_the_threshold(app):
    assert FIRST <= trust(app)["next"]["more"] < 50 < trust(app)["next"]["rows"]
    promised = trust(app)["next"]["more"]
    while not (found := trust(app))["threshold"]:
        assert found["read"] + found["next"]["more"] in looks(RISK)
        list(read(app, 1))
    assert (count := found["read"]) == found["right"] and FIRST <= count <= promised
    assert app.refused(f"{app.review}/approve-passed", count=app.counts["pass"])[0] == 409  # It lacks the threshold.
    assert app.refused(f"{app.review}/approve-passed", count=1, threshold=found["threshold"])[0] == 409
    app.write()  # The sample does not speak for these.
    assert trust(app)["later"] == 10 and app.counts["pass"] == found["approvable"] + 10
    assert app.sweep() == found["approvable"]
    scores = app.workspace.all("SELECT score, approved FROM rows WHERE number <= 190")
    assert all(row["approved"] == (row["score"] >= found["threshold"]) for row in scores)
    assert (app.counts["pass"], trust(app)["threshold"], trust(app)["earlier"]["read"]) == (10, None, count)
    app.post(f"{app.review}/undo"), app.post(f"{app.review}/undo")
    assert (trust(app)["threshold"], trust(app)["read"], app.counts["approved"]) == (None, count - 1, count - 1)


def test_wrong_answers_raise_the_threshold_above_texts_that_had_passed(app):
    while not trust(app)["threshold"]:
        list(read(app, 1, lambda place: place > 90))
    doubted = app.rows(kind="doubted")
    assert trust(app)["threshold"] > 0.55 and {row["state"] for row in doubted} == {"look"}
    assert "under the threshold" in doubted[0]["problems"][0]["message"]


def test_many_wrong_texts_or_few_rows_promise_nothing(app):
    list(read(app, 40, lambda place: place % 2 == 0))
    assert (trust(app)["threshold"], trust(app)["next"]) == (None, None)
    app.post(f"{app.review}/sample", anew=True)
    assert (trust(app)["read"], trust(app)["earlier"]["read"]) == (0, 40) and trust(app)["next"]
    app.post(f"{app.review}/risk", risk=0.01)
    assert trust(app)["next"] is None


def test_a_drawn_text_cannot_be_skipped_and_its_answer_lands_on_no_other(app):
    sample = app.post(f"{app.review}/sample")["sample"]
    app.edit(sample["number"], "mended before the answer")
    assert app.post(f"{app.review}/sample")["sample"] == sample
    assert "has changed" in app.post(f"samples/{sample['id']}", is_right=True)["message"]
    assert app.refused(f"samples/{sample['id']}", is_right=True)[0] == 409
    assert "approved" not in app.counts and trust(app)["read"] == 1


def test_a_newer_copy_goes_on_with_the_sample(app, tmp_path):
    while not trust(app)["threshold"]:
        list(read(app, 1))
    before = trust(app)
    app.post(app.upload({"b.csv": (tmp_path / "a.csv").read_bytes() + b"large,red,,new\n"}))
    app.work()
    assert app.state["sheet"] == 2 and trust(app) == before

"""Rows whose long cells get a text for each part first."""

import json
import random
from types import SimpleNamespace

import pytest
from servers import generate as request
from servers import serving
from support import overfit
from test_pieces import WHOLE, document

import graftlm
from graftlm.config.settings import Decoding
from graftlm.engine.engine import RunningBatch
from graftlm.engine.map_reduce import MapReduce, divided, parts_of

LONG, SHORT = {"size": "small", "note": document(60)}, {"size": "large", "note": "cat"}


@pytest.fixture(scope="module")
def folder(lm, tmp_path_factory):
    """Its text depends on a word of the note, so the parts' texts differ."""
    notes = [document(random.Random(seed).randint(1, 5), seed) for seed in range(24)]
    rows = [{"size": ["small", "large"][len(note) % 2], "note": note, "text": note.split()[0]} for note in notes]
    folder = tmp_path_factory.mktemp("parts") / "parts"
    decoding = {"beams": 1, "max_new_tokens": 4, "map_reduce": True}
    inputs = ["size:text", "note:text"]
    overfit(rows, lm, out=folder, input=inputs, task="summary", whole_tokens=WHOLE, steps=30, decoding=decoding)
    return folder


@pytest.fixture
def read(monkeypatch):
    """The rows that the LM reads."""
    rows, add = [], RunningBatch.add
    monkeypatch.setattr(RunningBatch, "add", lambda self, some: rows.extend(x.read for x in some) or add(self, some))
    return rows


@pytest.mark.parametrize(
    "text", ["It is very red. We saw it. " * 31, document(90).replace(". ", ".\n"), "猫" * 999, "a\n" + " " * 900 + "b"]
)
@pytest.mark.parametrize("count", [2, 7])
def test_the_parts_hold_all_of_a_text_and_end_with_its_sentences(text, count):
    parts = divided(text, count)
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(0 < len(part) <= 1.25 * len(text) / count + 1 for part in parts)
    assert "." not in text or all(part.endswith(".") for part in parts)


@pytest.mark.parametrize("engine", ["plain", "static", "auto"])
@pytest.mark.parametrize("search", [{}, {"beams": 3, "guidance": 1.5}, {"require": ["sky"], "min_new_tokens": 1}])
def test_the_text_is_that_for_the_texts_of_the_parts(folder, read, engine, search):
    model = graftlm.load(folder, engine=engine)
    found = model.generate([LONG, SHORT], **search)
    own = [dict(row) for row in read if row["size"] == "small"]
    parts, last = own[: own.index(own[-1])], own[-1]  # A rule may take several searches.
    assert len(parts) > 4 and " ".join(part["note"] for part in parts) == LONG["note"]
    texts = [each.text for each in model.generate(parts, guidance=search.get("guidance"), max_new_tokens=65)]
    assert len(set(texts)) > 1 and last == LONG | {"note": "\n".join(filter(None, texts))}
    expected = model.generate([last, SHORT], map_reduce=False, **search)
    assert [each.text for each in found] == [each.text for each in expected]
    assert found[0].logprob == pytest.approx(expected[0].logprob, abs=1e-3)


def test_the_texts_of_all_parts_together_are_about_as_long_as_the_rows_text(folder):
    model = graftlm.load(folder)._model
    tokens = tuple(model.template.target("It is red. It is up. The sky is blue. No"))
    for usual, kept in (2, "It is red."), (2 * len(model.template.target("It is red. It")), "It is red. It is up."):
        job = MapReduce(model, LONG, Decoding(usual_tokens=usual), [("note", "a"), ("note", "b")])
        job.add(SimpleNamespace(tokens=tokens))
        assert job.texts == [kept] and job.is_mapping


def test_a_row_is_not_divided_where_that_would_lose_a_turn_or_gain_nothing(folder, monkeypatch):
    model, settings = graftlm.load(folder)._model, Decoding(map_reduce=True)

    def count(row, prompt=""):
        return len(parts_of(model, model.preprocessor.tokenize_row(row, prompt), settings))

    assert count(LONG) and count(LONG | {"size": document(60, 1)}) > count(LONG)
    assert not count({"note": document(3)}, "cat " * 20) and not count(LONG, "cat " * (model.lm.context - 40))
    monkeypatch.setattr(model.template, "histories", {"note": True})
    assert not count(LONG)


def test_a_cell_about_which_nothing_was_written_is_read_itself(folder):
    job = MapReduce(graftlm.load(folder)._model, LONG, Decoding(), [("note", "a")])
    job.add(SimpleNamespace(tokens=()))
    assert job.next_row() == LONG


def test_streams_and_the_server_give_only_the_last_text(folder):
    model = graftlm.load(folder)
    result = model.generate(LONG)
    assert "".join(model.stream(LONG)) == result.text
    with serving(folder) as client:
        assert request(client, "parts", LONG)["logprob"] == pytest.approx(result.logprob, abs=1e-3)
        asked = {"model": "parts", "messages": [{"role": "user", "content": json.dumps(LONG)}], "temperature": 0}
        answer = client.post("/v1/chat/completions", json=asked | {"logprobs": True, "top_logprobs": 1}).json()
        first = answer["choices"][0]["logprobs"]["content"][0]
        assert first["top_logprobs"][0]["logprob"] == pytest.approx(first["logprob"], abs=1e-3)
    assert model.generate(LONG, map_reduce=False).logprob != pytest.approx(result.logprob, abs=1e-3)


def test_the_verdict_is_about_the_whole_row_and_a_second_search_writes_no_part_again(folder, read, monkeypatch):
    judged = []
    monkeypatch.setattr("graftlm.engine.check.Selection.after", lambda self, _: judged.append(dict(self.row)))
    monkeypatch.setattr("graftlm.engine.check.Selection.best", lambda _: graftlm.load(folder).generate(SHORT))
    graftlm.load(folder).generate(LONG, check=True)
    *parts, first, second, _ = map(dict, read)
    assert judged == [LONG, LONG] and first == second and " ".join(part["note"] for part in parts) == LONG["note"]


def test_a_row_needs_no_room_for_all_its_slots(folder, monkeypatch):
    model = graftlm.load(folder)
    expected = model.generate([LONG])[0].text
    monkeypatch.setattr("graftlm.engine.budget.room_for", lambda *_: 1000)
    assert model.generate([LONG])[0].text == expected

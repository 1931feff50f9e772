"""Whole runs with a teacher: a mock of an API, llama.cpp's server, and a tiny LM on this machine."""

import json
import os
import re
from collections import Counter

import pytest
from briefly import train_briefly
from chat_server import CUT, LIMITED, STALL, answer, chat_server, last_said
from llama_cpp import PROGRAM, llama_server
from shops import INVENTED, shop_rows, with_inventions
from support import EXACT, write_csv

import graftlm
from graftlm.core.errors import DataError, SettingError
from graftlm.training import job
from graftlm.training.routes.teaching import VOICE, LocalTeacher

SAID, PROMPT = "Do come and eat here!", "Describe the shop."
TRUE = shop_rows(36)  # A row's seats tell it from the others. They run from 20.
BLANK = [row | {"text": ""} for row in TRUE]
FALSE = [row | {"text": f"{INVENTED} {row['text']}"} for row in TRUE]
ROWS = [*TRUE[:12], *FALSE[12:24], *BLANK[24:]]


def seats_in(request):
    return int(re.search(r"seats: (\d+)", last_said(request))[1])


def truthful(request):
    return answer(f"It has {seats_in(request)} seats.")


@pytest.fixture
def server(monkeypatch, judge):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with chat_server(truthful) as server:
        yield server


@pytest.fixture
def learned(monkeypatch):
    """Has the datasets of the runs so far."""
    datasets, build = [], job.build
    monkeypatch.setattr(job, "build", lambda plan, train: datasets.append(plan.dataset) or build(plan, train))
    return datasets


def texts_of(examples):
    return {int(float(each.inputs["seats"])): each.references[0] for each in examples}


def all_texts(dataset):
    return texts_of([*dataset.train, *dataset.valid])


def taught(rows, lm, url, **settings):
    return train_briefly(rows, lm, **{"teacher": "big", "teacher_url": url, "prompt": PROMPT} | settings)


def test_the_teacher_writes_for_rows_without_a_true_text(server, lm, learned, capsys):
    def reply(request):
        said.append(capsys.readouterr().err)
        is_false = seats_in(request) == 40 or (seats_in(request) == 50 and not request["temperature"])
        return answer(INVENTED) if is_false else truthful(request)

    server.reply, said = reply, []
    model = taught(ROWS, lm, server.url, examples=2)
    assert Counter(map(seats_in, server.asked)) == dict.fromkeys(range(32, 56), 1) | {40: 3, 50: 2}
    own = {int(row["seats"]): row["text"] for row in TRUE[:12]}
    assert all_texts(learned[0]) == own | {seats: f"It has {seats} seats." for seats in {*range(32, 56)} - {40}}
    assert INVENTED not in json.dumps(server.asked) and {len(each["messages"]) for each in server.asked} == {5}
    assert "'owner' in 24 rows, the instruction, and 2 more rows with their texts to 127.0.0.1" in said[0]
    assert "24 request(s)" in said[0] and model._model.spec.decoding.trim and not model._model.spec.frame.examples
    taught(ROWS, lm, server.url, examples=2)
    assert len(server.asked) == 27 and all_texts(learned[1]) == all_texts(learned[0])


@pytest.mark.parametrize("form", ["{text} {invention}", "{invention} {text}"], ids=["examples", "voices"])
def test_the_teacher_sees_neither_a_rows_own_text_nor_a_validation_text(server, lm, learned, form):
    rows = with_inventions(TRUE, form)
    taught(rows[:24], lm, server.url, valid=TRUE[24:30] + rows[30:])
    seen = set(map(int, re.findall(r"food at (\d+) seats", sent := json.dumps(server.asked))))
    assert seen and max(seen) < 44 and not seen & set(map(seats_in, server.asked))
    assert (VOICE in sent) == form.startswith("{invention}")
    assert set(texts_of(learned[0].valid)) == {*range(44, 56)} and max(texts_of(learned[0].train)) < 44


def test_examples_0_sends_no_text(server, lm):
    taught(ROWS, lm, server.url, examples=0)
    assert {len(each["messages"]) for each in server.asked} == {1} and "serves" not in json.dumps(server.asked)


def test_a_table_with_no_texts_is_taught_by_a_server_that_falters(server, lm, learned, monkeypatch):
    monkeypatch.setattr("graftlm.teacher.api.TIMEOUT_SECONDS", 0.5)
    server.first = [LIMITED, STALL, CUT]
    taught(BLANK, lm, server.url)
    assert all_texts(learned[0]) == {seats: f"It has {seats} seats." for seats in range(20, 56)}
    assert learned[0].valid and not texts_of(learned[0].valid).keys() & texts_of(learned[0].train)


def test_a_run_ends_if_nothing_is_accepted_or_the_teacher_cannot_help(server, lm):
    server.reply = lambda request: answer(INVENTED)
    with pytest.raises(DataError, match="accepted none"):
        taught(BLANK, lm, server.url, taught_rows=2)
    with pytest.raises(SettingError, match="writes one text"):
        taught(TRUE, lm, server.url, target=["text", "food"])
    assert len(server.asked) == 6


def test_a_resumed_run_asks_for_nothing_and_has_the_same_rows(server, lm, learned, tmp_path, monkeypatch):
    """The server fails on one row at first, which a new run would ask for again."""

    def reply(request):
        return (400, {}, {}) if "seats: 50" in last_said(request) else answer("It is a shop.")

    server.reply, settings = reply, {"out": tmp_path / "model", "steps": 2, "checkpoint_every": 1}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job, "drop_idle_vectors", lambda *_: 1 / 0)
        taught(ROWS, lm, server.url, **settings)
    server.reply, asked = truthful, len(server.asked)
    taught(ROWS, lm, server.url, resume=True, **settings)
    assert len(server.asked) == asked and len(all_texts(learned[0])) == 35
    assert all_texts(learned[0]) == all_texts(learned[1])


def test_with_tune_none_a_few_of_its_texts_become_the_examples(server, parrot):
    settings = EXACT | {"teacher": "big", "teacher_url": server.url, "prompt": PROMPT, "summary_rows": 0, "quiet": True}
    frame = graftlm.train(BLANK, "text", lm=parrot(SAID), tune="none", **settings)._model.spec.frame
    assert len(server.asked) == 24 and [each.text[:6] for each in frame.examples] == ["It has"] * 4


def test_an_export_does_not_tune_a_taught_model_on_the_tables_own_texts(server, lm, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "drop_idle_vectors", lambda model, *_: model)
    taught(write_csv(tmp_path / "shops.csv", ROWS), lm, server.url, out=tmp_path / "model")
    status, _, error = cli("export", tmp_path / "model", "--out", tmp_path / "plain")
    assert status and "lacks the teacher's texts" in " ".join(error.split())


def test_a_local_teacher_teaches_once(parrot, lm, judge, learned, monkeypatch):
    teacher = parrot(f"{SAID} Parking comes free.")
    model = taught(ROWS, lm, None, teacher=teacher, examples=2)
    assert Counter(all_texts(learned[0]).values())[SAID] == 24 and not model._model.spec.frame.examples
    monkeypatch.setattr(LocalTeacher, "write", None)
    taught(ROWS, lm, None, teacher=teacher, examples=2)
    assert all_texts(learned[1]) == all_texts(learned[0])


def test_without_a_judge_texts_are_taught_with_a_warning_and_not_checked_later(parrot, lm, learned, capsys):
    model = taught(BLANK, lm, None, teacher=parrot(SAID))
    assert "taught unchecked" in capsys.readouterr().err and not model._model.spec.decoding.check
    assert set(all_texts(learned[0]).values()) == {SAID}


@pytest.mark.slow
@pytest.mark.skipif(not (PROGRAM or os.environ.get("GRAFTLM_NEEDS_TOOLS")), reason="llama.cpp is missing")
def test_llama_cpp_teaches_a_whole_run(parrot, lm, judge, learned, tmp_path):
    settings = {"prompt": PROMPT, "examples": 0, "summary_rows": 0, "quiet": True}
    graftlm.train(BLANK, "text", lm=parrot(SAID), **EXACT, **settings).export(tmp_path / "gguf", format="gguf")
    with llama_server(tmp_path / "gguf") as client:
        taught(ROWS, lm, str(client.base_url.join("/v1")), taught_rows=5)
    assert Counter(all_texts(learned[-1]).values())[SAID] == 5

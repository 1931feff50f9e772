"""Requests share steps and LMs, and do not notice one another."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from servers import BRIEF, ENDLESS, ODD, PHOTO, SHOP, encoded, generate, metric, paused, refusal, serving, wait_until
from support import METHODS, MIXED, MIXED_INPUTS, train

import graftlm
from graftlm.engine.engine import RunningBatch
from graftlm.engine.runners.static import StaticRunner

pytestmark = pytest.mark.slow

SETTINGS = [{}, {"beams": 3}, {"guidance": 2}, {"temperature": 1, "seed": 2, "n": 2}, {"max_new_tokens": 3}]


def together(client, bodies):
    """The answers to requests that all wait for the same turn, in their order."""
    with ThreadPoolExecutor(len(bodies)) as pool:
        with paused(client):
            answers = []
            for body in bodies:
                answers.append(pool.submit(client.post, "/v1/generate", json=body))
                wait_until(lambda: metric(client, "waiting") + sum(answer.done() for answer in answers) == len(answers))
        return [answer.result() for answer in answers]


@pytest.fixture(scope="module")
def lone_answers(folders):
    """Requests for two models, each with what Python gives for it alone."""
    models = {name: graftlm.load(folders[name], engine="plain") for name in ("shop", "odd")}
    rows = [("shop", {"note": "one two " * size, "price": size}) for size in (1, 15)]
    rows += [("odd", {ODD: word}) for word in ("b", "one two three")]
    return [
        ({"model": name, "inputs": row} | settings, models[name].generate(row, quiet=True, **settings))
        for name, row in rows
        for settings in SETTINGS
    ]


@pytest.mark.parametrize("engine", ["auto", "static", "plain"])
def test_concurrent_requests_get_their_lone_answers(folders, lone_answers, engine, monkeypatch):
    sizes, step = [], RunningBatch.step
    monkeypatch.setattr(RunningBatch, "step", lambda batch, n: sizes.append(len(batch.requests)) or step(batch, n))
    with serving(folders["shop"], folders["odd"], engine=engine) as client:
        answers = [answer.json() for answer in together(client, [body for body, _ in lone_answers])]
    for answer, (_, wanted) in zip(answers, lone_answers, strict=True):
        assert (answer["text"], answer["logprob"]) == (wanted.text, pytest.approx(wanted.logprob, abs=1e-4))
    assert len({answer["text"] for answer in answers}) > 10
    assert max(sizes, default=0) == {"auto": len(answers), "static": 12, "plain": 1}[engine]


@pytest.mark.parametrize(
    ("family", "engine", "together_in"),
    [("llama", "auto", 1), ("gpt2", "auto", 1), ("gpt2", "static", 1), ("mixtral", "auto", 3)],
)
def test_grafts_with_lora_share_one_lm_and_one_step(tiny_lm, tmp_path, monkeypatch, family, engine, together_in):
    """A mixture's experts each take only some tokens, so those grafts share the weights but not the step."""
    row, tunings = (
        {"note": "the cat", "size": "small"},
        {"a": {"lora_rank": 2}, "b": {"seed": 1}, "c": {"tune": "frozen"}},
    )
    ruled = {"max_new_tokens": 6, "min_new_tokens": 6, "pattern": "[a-z]{2} one two three [a-z ]+"}  # so that it leaps
    wanted, settings = [], {"input": MIXED_INPUTS, "steps": 3, "lr": 0.02, "tune": "lora", "summary_rows": 0}
    for name, tuning in tunings.items():
        train(MIXED, tiny_lm(family), out=tmp_path / name, **settings | tuning)
        model = graftlm.load(tmp_path / name, engine="plain")
        wanted += [(model.generate(row, beams=1, quiet=True, **ruled), model.score(row, "a cat"))]
    sizes, step = [], RunningBatch.step
    monkeypatch.setattr(RunningBatch, "step", lambda batch, n: sizes.append(len(batch.requests)) or step(batch, n))
    with serving(*(tmp_path / name for name in tunings), engine=engine) as client:
        lms = [served.model.lm for served in client.state.models.values()]
        assert len(
            {weight.data_ptr() for lm in lms for key, weight in lm.named_parameters() if "lora_" not in key}
        ) == len(list(lms[2].parameters()))
        answers = together(client, [{"model": name, "inputs": row, "beams": 1} | ruled for name in tunings])
        for name, answer, (text, score) in zip(tunings, answers, wanted, strict=True):
            assert (answer.json()["text"], answer.json()["logprob"]) == (
                text.text,
                pytest.approx(text.logprob, abs=1e-3),
            )
            scored = client.post("/v1/score", json={"model": name, "inputs": row, "text": "a cat"})
            assert scored.json()["logprob"] == pytest.approx(score.logprob, abs=1e-3)
    assert (len({round(text.logprob, 2) for text, _ in wanted}), max(sizes)) == (3, 3 // together_in)


def test_every_method_serves_beside_the_others_on_one_lm(lm, tmp_path):
    names = [*METHODS, "psa:copy", "context-attn:reference", "transformer:tgt-elmo", "psa", "context-attn"]
    folders, wanted, row = [tmp_path / str(index) for index in range(len(names))], [], MIXED[1] | {"text": ""}
    for name, folder in zip(names, folders, strict=True):
        whole = {"self_contained": folder in folders[-2:], "input": MIXED_INPUTS}
        model = train(MIXED, lm, name, steps=2, tune="frozen", lr=0.05, out=folder, **whole, **BRIEF)
        wanted.append(model.generate(row, max_new_tokens=4, seed=0, quiet=True))
    with serving(*folders, max_batch=1000) as client:
        bodies = [{"model": folder.name, "inputs": row, "max_new_tokens": 4, "seed": 0} for folder in folders]
        for name, answer, result in zip(names, together(client, bodies), wanted, strict=True):
            assert answer.json()["text"] == result.text, name
            assert answer.json()["logprob"] == pytest.approx(result.logprob, abs=1e-3), name
        # The named LM, the one whose norms the reference wiring takes, and the copy that two folders hold.
        assert len({served.model.lm for served in client.state.models.values()}) == 3


def test_a_request_joins_a_running_batch_and_leaves_first(client):
    with ThreadPoolExecutor(2) as pool, paused(client) as turns:
        long = pool.submit(generate, client, "shop", SHOP, **ENDLESS)
        wait_until(lambda: metric(client, "waiting"))
        turns.release(3)
        wait_until(lambda: metric(client, "running"))
        short = pool.submit(generate, client, "shop", {"size": "7"}, max_new_tokens=2)
        wait_until(lambda: metric(client, "waiting") + metric(client, "running") == 2 or short.done())
        turns.release(3)
        assert (short.result(60)["finish_reason"], long.done()) == ("length", False)


@pytest.mark.parametrize("engine", ["auto", "static"])
def test_a_failing_request_harms_no_other(folders, engine, monkeypatch, capsys):
    with serving(folders["shop"], folders["odd"], folders["colours"], engine=engine) as client:
        alone = generate(client, "shop", SHOP)
        odd, colours = (client.state.models[name] for name in ("odd", "colours"))
        odd.model.method.projection.value_maps[0].bias.data.fill_(torch.nan)
        monkeypatch.setattr(colours.model, "encode_rows", lambda rows: 1 / 0)
        bodies = [
            {"model": "odd", "inputs": dict.fromkeys(odd.schemas, "b")},
            {"model": "shop", "inputs": SHOP},
            {"model": "colours", "inputs": {"colour": "red"}, "stream": True},
        ]
        poisoned, good, crashed = together(client, bodies)
        assert "NaN" in refusal(poisoned)[1]
        assert (crashed.status_code, "ZeroDivisionError" in capsys.readouterr().err) == (500, True)
        for answer in (good.json(), generate(client, "shop", SHOP)):
            assert answer == alone | {"logprob": pytest.approx(alone["logprob"], abs=1e-4)}


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"stream": True, "beams": 2, "stop": "never"}])
def test_a_client_that_leaves_stops_its_decoding(client, more):
    body = json.dumps({"model": "shop", "inputs": SHOP} | ENDLESS | more).encode()
    steps, cancelled = metric(client, "steps_total", model="shop"), metric(client, "cancelled_total")
    with paused(client) as turns:
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(
                b"POST /v1/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            wait_until(lambda: metric(client, "waiting"))
            [request] = client.state.engine._new
            turns.release(5)
            wait_until(lambda: request.steps == 5)
        wait_until(lambda: request.cancelled)
    wait_until(lambda: not metric(client, "running") and metric(client, "steps_total", model="shop") > steps)
    assert metric(client, "steps_total", model="shop") - steps == 5
    assert metric(client, "cancelled_total") - cancelled == 1
    assert generate(client, "colours", {"colour": "red"})["text"] == "apple"


def test_no_piece_holds_part_of_a_character(client):
    body, pieces = {"model": "signs", "inputs": {"word": "a"}, "beams": 1, "stream": True, "logprobs": True}, []
    with paused(client) as turns, ThreadPoolExecutor(1) as pool:

        def slowly():
            while not pieces or "finish_reason" not in pieces[-1]:
                turns.release()
                wait_until(lambda: not turns._value or (pieces and "finish_reason" in pieces[-1]))

        pool.submit(slowly)
        with client.stream("POST", "/v1/generate", json=body) as response:
            pieces.extend(json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
    texts = [piece["text"] for piece in pieces]
    assert ("".join(texts), len(pieces[-1]["tokens"])) == ("猫🙂é", 11)
    assert len(texts) > 1 and all(set(text) <= set("猫🙂é") for text in texts)


def test_a_slow_picture_holds_up_no_other_request(client, monkeypatch):
    backbone, began, go = client.state.models["shop"].model.columns.encoders[0].backbone, Event(), Event()
    encode = backbone.encode
    monkeypatch.setattr(backbone, "encode", lambda *args: (began.set(), go.wait(30), encode(*args))[2])
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(generate, client, "shop", {"photo": encoded(PHOTO)})
        assert began.wait(30) and generate(client, "shop", SHOP)["text"] and not slow.done()
        go.set()
        assert slow.result()["text"]


def test_a_pool_grows_with_its_requests_and_its_failure_is_not_the_servers(folders, monkeypatch):
    with serving(folders["shop"], engine="static") as client, monkeypatch.context() as patch:
        places = []
        patch.setattr(StaticRunner, "keep", lambda runner, _: places.append(len(runner.pool.slot)) or 1 / 0)
        answers = together(client, [{"inputs": SHOP, "max_new_tokens": count} for count in (1, 9, 9)])
        assert ([answer.status_code for answer in answers], places) == ([200, 500, 500], [4])
        patch.undo()
        assert generate(client, "shop", SHOP)["text"]


def test_a_request_wider_than_the_batch_runs_alone(folders):
    with serving(folders["shop"], engine="static", max_batch=2) as client:
        answers = together(client, [{"inputs": SHOP, "beams": beams, "guidance": 2} for beams in (1, 4, 1, 1)])
        assert [answer.status_code for answer in answers] == [200] * 4
        assert metric(client, "batch_requests_bucket", le="1.0") == metric(client, "batch_requests_count")

"""A model's beginning is read once, on every runner, and that changes no text and no score."""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from plain_search import plain_results
from support import full_pass, random_targets, runtime_of, slow_except, untrained
from test_runners import ROWS, assert_same_texts, lively
from tiny_lms import make_tokenizer, save_tiny_lm

from graftlm.config.settings import Decoding
from graftlm.core.cells import SYNTHETIC
from graftlm.engine.backend import Runtime
from graftlm.engine.engine import Engine, Request
from graftlm.engine.generate import generate
from graftlm.engine.score import score_targets
from graftlm.lm.dense import ACTIVATIONS
from graftlm.lm.kv_cache import HELD_ONCE

PROMPT = "one two three four five six " * 11 + "up"
NOTES = [{"note": note} for note in ("cat", "the dog", "a red apple", "sky", "yes")]
SHORT = Decoding(min_new_tokens=2, max_new_tokens=2)
every_runner = pytest.mark.parametrize("engine", ["auto", "static", "plain"])


def prompted(lm, method="psa", prompt=PROMPT, **settings):
    return lively(untrained(lm, method, prompt=prompt, **settings)[0])


@pytest.fixture(scope="module")
def model(lm):
    return prompted(lm)


@contextmanager
def readings(model):
    """Yields a function that says how often the prompt was embedded, by the one word that only it has."""
    seen, table = [], model.lm.model.get_input_embeddings()
    [word] = model.template.tokenizer.encode(" four")
    with table.register_forward_pre_hook(lambda _, arguments: seen.append(int((arguments[0] == word).sum()))):
        yield lambda: sum(seen) / model.template.beginning.count(word)


def assert_same_scores(model, engine, rows):
    targets = random_targets(len(rows), 4)
    found = score_targets(runtime_of(model, engine), rows, [[ids] for ids in targets])
    for row, ids, [ours] in zip(rows, targets, found, strict=True):
        [alone] = full_pass(model, [row], [ids])
        assert ours == pytest.approx(alone[range(4), ids].tolist(), abs=2e-4)


def run(engine, requests):
    for request in requests:
        engine.add_request(request)
        engine.step()
    while len(engine):
        engine.step()
    return [request.results()[0] for request in requests]


@pytest.mark.parametrize("settings", [{"beams": 2, "guidance": 2}, {"temperature": 1.0, "n": 2, "seed": 1}])
def test_texts_are_the_same_while_rows_come_and_go_and_the_pool_grows(model, settings, monkeypatch):
    monkeypatch.setattr("graftlm.engine.generate.BATCH_ROWS", 8)
    monkeypatch.setattr("graftlm.engine.runners.static.FIRST_STEPS", 2)
    monkeypatch.setattr("graftlm.engine.runners.static.ROUNDING", 1)
    rows = [*ROWS[:4], {"note": "cat", SYNTHETIC: True}]  # The last has a tag before its prompt.
    assert_same_texts(model, "auto", "static", "plain", rows=rows, max_new_tokens=5, **settings)
    assert_same_scores(model, "plain", rows)
    assert_same_scores(model, "auto", rows)


@pytest.mark.parametrize(
    "family", slow_except(["mistral", "lfm2", "gpt2", "gemma2", "gpt_oss", "falcon_h1"], "mistral")
)
def test_windows_sinks_and_recurrent_layers_go_on_from_it(tiny_lm, family):
    model = prompted(tiny_lm(family))
    engines = ["static", "plain", *(["auto"] if family in ACTIVATIONS else [])]
    assert_same_texts(model, *engines, rows=ROWS[:3], beams=2, max_new_tokens=4)
    assert_same_scores(model, "plain", ROWS[:3])


@pytest.mark.parametrize(
    ("name", "method", "settings", "is_read_once"),
    slow_except(
        [
            ("chat", "psa", {"as_text": True, "tune": "lora"}, True),
            ("short", "psa", {"prompt": PROMPT[:112]}, True),
            ("shallow", "psa", {"source_layers": 1}, True),
            ("text", "prefix", {"as_text": True}, True),
            ("vectors", "prefix", {}, False),
            ("zero-shot", "zero-shot", {"cue": "TL;DR:"}, True),
        ],
        "chat",
        "text",
    ),
)
def test_each_way_of_opening_agrees(lm, tmp_path, monkeypatch, name, method, settings, is_read_once):
    monkeypatch.setattr("graftlm.training.plan.request.LONG_PROMPT", 0)  # A chat LM gets a short one after each row.
    folder = save_tiny_lm(tmp_path, "llama", make_tokenizer(chat=True)) if name == "chat" else lm
    model = prompted(folder, method, **settings)
    assert_same_texts(model, "auto", "static", "plain", rows=ROWS[:3], max_new_tokens=3)
    for engine in ("auto", "plain"):
        assert_same_scores(model, engine, ROWS[:3])
    for engine in ("auto", "static", "plain"):
        with readings(model) as count:
            runtime = runtime_of(model, engine)
            generate(runtime, NOTES, SHORT), generate(runtime, NOTES, SHORT)
        assert count() == (1 if is_read_once else 2 * len(NOTES))


def test_what_else_the_rows_of_a_batch_share_is_read_once_for_it(model):
    rows = [{"note": "cat dog " * 20 + row["note"]} for row in NOTES]
    assert_same_scores(model, "plain", rows)
    tokens = []
    with model.lm.blocks[0].register_forward_pre_hook(lambda _, arguments: tokens.append(arguments[0].shape[1])):
        score_targets(runtime_of(model), rows, [[[5]]] * len(rows))
    assert sum(tokens) <= sum(map(len, model.encode_rows(rows).ids)) - 4 * (len(model.template.beginning) + 40)


@every_runner
def test_a_job_of_many_batches_reads_it_once(model, engine, monkeypatch):
    monkeypatch.setattr("graftlm.engine.generate.BATCH_ROWS", 4)
    monkeypatch.setattr("graftlm.engine.score.BATCH_TOKENS", 1)
    runtime = runtime_of(model, engine)
    with readings(model) as count:
        generate(runtime, NOTES, SHORT.replace(guidance=2))
        score_targets(runtime, NOTES, [[[5, 6], [7]]] * len(NOTES))
    assert count() == 1


@every_runner
def test_a_server_reads_it_once_and_each_row_every_time(model, engine):
    runtime, server = runtime_of(model, engine), Engine(4, serving=True)
    with readings(model) as count:
        for _ in range(3):
            run(server, [Request(runtime, row, SHORT) for row in NOTES[:2]])
        assert count() == 1
        run(server, [Request(runtime, {"note": PROMPT}, SHORT) for _ in range(2)])
        assert count() == 3


@pytest.mark.parametrize("engine", ["static", "plain"])
def test_a_batch_holds_it_once(model, engine):
    job = Engine(len(NOTES))
    runtime = runtime_of(model, engine)
    for row in NOTES:
        job.add_request(Request(runtime, row, SHORT))
    with patch("graftlm.engine.runners.static.ROUNDING", 1):
        job.step()
    [runner] = (batch.runner for batch in job._batches.values())
    held = runner.pool if engine == "static" else runner.groups[0].state.parts[0].source_kv
    assert held.keys[0].shape[2] < HELD_ONCE <= held.shared[0][0].shape[2] == model.shared_slots
    assert (len(held.keys[0]), len(held.shared[0][0])) == (len(NOTES), 1)


def test_in_training_it_is_kept_for_one_job(lm, monkeypatch):
    monkeypatch.setattr("graftlm.engine.generate.BATCH_ROWS", 2)
    model = prompted(lm)
    runtime = Runtime.of(model)
    with readings(model) as count:
        generate(runtime, NOTES, SHORT)
    assert count() == 1
    next(weight for weight in model.lm.blocks[0].parameters() if weight.dim() == 2).data.mul_(3)
    [[expected]] = plain_results(model, NOTES[:1], SHORT)
    assert generate(runtime, NOTES[:1], SHORT)[0].token_logprobs == pytest.approx(expected.logprobs, abs=1e-5)


@pytest.mark.parametrize("engine", ["auto", "static", "plain"])
def test_grafts_on_one_lm_have_their_own_which_dies_with_them(lm, engine):
    first = prompted(lm, tune="frozen")
    with patch("graftlm.model.graft.load_lm", lambda *_, **__: first.lm):
        others = [untrained(lm, tune="frozen", prompt=prompt)[0] for prompt in (f"cat {PROMPT} dog", None)]
    runtime = runtime_of(first, engine)
    requests = [Request(replace(runtime, model=each), row, SHORT) for row in NOTES[:2] for each in (first, *others)]
    for request, ours in zip(requests, run(Engine(8, serving=True), requests), strict=True):
        [[expected]] = plain_results(request.runtime.model, [request.row], SHORT)
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
    gone, kept = weakref.ref(others[0].method), runtime.backend.beginnings._kept
    del others, requests, request
    gc.collect()
    assert gone() is None and set(kept) <= {first.method}


def test_a_graft_whose_beginning_is_nan_fails_alone(lm):
    broken = prompted(lm, tune="frozen")
    with patch("graftlm.model.graft.load_lm", lambda *_, **__: broken.lm):
        sound = untrained(lm, tune="frozen")[0]
    broken.lm.model.get_input_embeddings().register_forward_hook(
        lambda _, arguments, output: output * torch.nan if arguments[0].numel() >= HELD_ONCE else output
    )
    runtime = runtime_of(broken, "static")
    requests = [Request(replace(runtime, model=each), NOTES[0], SHORT) for each in (broken, sound)]
    server = Engine(2, serving=True)
    server.waiting.extend(requests)
    while len(server):
        server.step()
    assert [isinstance(request.outcome, Exception) for request in requests] == [True, False]


def test_forced_tokens_are_read_in_one_pass_after_it(model):
    settings = Decoding(pattern=["the dog is high up the (sky|cat)"])
    static, plain = (generate(runtime_of(model, engine), NOTES[:2], settings) for engine in ("static", "plain"))
    assert [each.token_logprobs for each in static] == [pytest.approx(each.token_logprobs, abs=2e-4) for each in plain]


def test_rough_scores_leave_no_keys_for_exact_ones(model, monkeypatch):
    runtime, targets = runtime_of(model), [[[5, 6]]]
    monkeypatch.setattr("graftlm.engine.score.fast_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(model, "spec", model.spec.replace(dtype="auto"))
    rough = score_targets(runtime, NOTES[:1], targets, roughly=True)
    assert rough != score_targets(runtime, NOTES[:1], targets) == score_targets(runtime_of(model), NOTES[:1], targets)


@pytest.mark.slow
def test_the_compiled_step_with_it_is_one_graph(model, monkeypatch, capsys):
    graphs, compile = [], torch.compile
    backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda step, **options: compile(step, backend=backend, **options))
    torch.compiler.reset()
    assert_same_texts(model, "compiled", beams=2, max_new_tokens=4)
    assert (len(graphs), "Warning" in capsys.readouterr().err) == (1, False)

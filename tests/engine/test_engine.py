"""The engine's own behaviour: who runs when, who shares what, and what it saves in copies and waits."""

import pytest
import torch
from records import memorise
from support import COLOURS, runtime_of, untrained
from torch.utils._python_dispatch import TorchDispatchMode

import graftlm
from graftlm.config.settings import Decoding
from graftlm.engine.engine import Engine, Request, RunningBatch
from graftlm.engine.generate import generate
from graftlm.search import processors as rules

# Each makes the host wait for a GPU: it reads a value, or the size of its result depends on one.
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal", "lift_fresh")
every_runner = pytest.mark.parametrize("path", ["auto", "static", "plain"])


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.__name__.split(".")[0])
        return function(*arguments, **keywords or {})


def started(requests, max_rows=64, **options):
    engine = Engine(max_rows, **options)
    for request in requests:
        engine.add_request(request)
    engine.step()
    return engine


@pytest.mark.parametrize(("path", "serving"), [("auto", True), ("static", False), ("static", True), ("plain", False)])
def test_requests_that_join_and_leave_get_their_lone_texts(lm, path, serving):
    model, rows = untrained(lm)
    runtime, searches = runtime_of(model, path), [{}, {"guidance": 2}, {"beams": 2}, {"temperature": 1, "seed": 1}]
    settings = [Decoding(min_new_tokens=7, max_new_tokens=7, **search) for search in searches]
    requests = [Request(runtime, row, decoding) for row in rows for decoding in settings]
    engine, reason = Engine(12, serving), ValueError("It is no longer wanted.")
    for request in requests:
        engine.add_request(request)
        engine.step()
        if request is requests[5]:
            engine.abort_request(requests[1], reason)
        assert sum(running.batch_rows for running in engine.running) <= 12
    while len(engine):
        engine.step()
    assert (requests[1].outcome, requests[1].steps) == (reason, 5)
    for request in (requests[0], *requests[2:]):
        assert request.results()[0].tokens == generate(runtime, [request.row], request.settings)[0]._ids


@every_runner
def test_a_request_whose_scores_are_nan_fails_alone(lm, path):
    model, rows = untrained(lm)
    encoder, runtime = model.columns.encoders[1], runtime_of(model, path)
    encoder.embedding.weight.data[encoder.indices["large"]] = torch.nan
    requests = [Request(runtime, row, Decoding(beams=2, max_new_tokens=3)) for row in rows]
    engine = started(requests)
    while len(engine):
        engine.step()
    assert [isinstance(request.outcome, graftlm.GraftError) for request in requests] == [False, True, False]


@pytest.mark.parametrize(
    ("path", "settings"), [("auto", {"temperature": 0.1}), ("static", {"beams": 3}), ("plain", {})]
)
def test_one_new_rule_holds_on_every_runner_and_in_every_search(colours, path, settings, monkeypatch):
    def never_apple(scores, search):
        return scores.index_fill(2, torch.tensor(search.detokenizer.target("apple")), -torch.inf)

    model = graftlm.load(colours, device="cpu", engine=path)
    assert model.generate(COLOURS[0], seed=0, **settings).text == "apple"
    monkeypatch.setattr(rules, "RULES", [*rules.RULES, never_apple])
    assert "apple" not in model.generate(COLOURS[0], seed=0, **settings).text
    assert "apple" not in "".join(model.stream(COLOURS[0], seed=0, **settings))


@pytest.mark.parametrize("settings", [{}, {"beams": 3}, {"temperature": 1, "top_p": 0.9, "top_k": 9, "n": 2}])
def test_a_step_never_waits_for_the_device(lm, settings, monkeypatch):
    model, rows = untrained(lm)
    runtime = runtime_of(model, "static")
    monkeypatch.setattr(model, "running", torch.no_grad)  # Inference mode would hide the parts of composite operators.
    decoding = Decoding(no_repeat_ngram=2, repetition_penalty=1.2, min_new_tokens=9, guidance=2, **settings)
    engine = started(requests := [Request(runtime, row, decoding) for row in rows])
    [batch] = engine._batches.values()
    batch.runner.steps_per_poll = 6
    monkeypatch.setattr(RunningBatch, "_poll", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with Recording() as recording:
        engine.step()
    assert [request.outcome for request in requests] == [None] * 3
    assert "mm" in recording.names
    assert not recording.names & set(WAITS)


def test_a_waiting_row_takes_the_place_of_a_finished_one(lm, monkeypatch, tmp_path):
    long = "one two three four five six up down high low"
    memorise([{"note": "cat cat", "text": long}, {"note": "dog", "text": "no"}], lm, out=tmp_path, steps=40)
    monkeypatch.setattr("graftlm.engine.generate.BATCH_ROWS", 2)
    sizes, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: sizes.append(len(stepped := step(engine))) or stepped)
    rows = [{"note": "dog"}] * 5 + [{"note": "cat cat"}]
    for path in ("auto", "static"):
        sizes.clear()
        results = graftlm.load(tmp_path, device="cpu", engine=path).generate(rows, beams=1)
        assert [result.text for result in results] == ["no"] * 5 + [long]
        assert sizes == [2] * 10 + [1]


def test_beams_share_one_source_and_never_move_a_key(lm):
    model, rows = untrained(lm)
    engine = started(
        [Request(runtime_of(model, "auto"), rows[2], Decoding(beams=5, min_new_tokens=9, max_new_tokens=10))]
    )
    [batch] = engine._batches.values()
    cache, filled = batch.runner.sequences[0].cache.cache, 32 * -(-(len(model.encode_rows(rows[2:]).ids[0]) - 1) // 32)
    assert cache.shape[3] == filled + 5 * 10
    for _ in range(8):
        filled += 5
        before = cache[:, :, :, :filled].view(torch.int32).clone()  # The padding may hold anything.
        engine.step()
        assert torch.equal(cache[:, :, :, :filled].view(torch.int32), before)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_kernel_reads_each_matrix_from_the_start_of_a_cache_line(tiny_lm, family):
    model = untrained(tiny_lm(family))[0]
    matrices = [weight for weight in model.lm.blocks.parameters() if weight.dim() == 2]
    for weight in matrices:  # Weights that are mapped from a file can start anywhere.
        weight.data = torch.cat([weight.data.new_zeros(1), weight.data.flatten()])[1:].view_as(weight)
    assert runtime_of(model, "auto").backend.kernel
    assert {weight.data_ptr() % 64 for weight in matrices} == {0}


@pytest.mark.parametrize("more", [{}, {"check": True}, {"only_missing": True}])
def test_a_seeded_text_does_not_depend_on_the_other_rows(colours, more):
    model, settings = graftlm.load(colours, device="cpu"), {"temperature": 9, "top_k": 3, "seed": 1} | more
    rows = [{"colour": "red", "text": ""} for _ in range(12)]
    if more.get("check"):  # The model's favourite word then counts as a label value that no input gave.
        model._model.columns.encoders[0].stats["values"] = ["blue", "red", "apple"]
        model._model.columns.encoders[0].indices = {"blue": 1, "red": 2}
    before = {result.row: result.text for result in model.generate(rows, **settings)}
    rows[:3] = [{"colour": "red apple sky", "text": "done"}] * 3
    after = {result.row: result.text for result in model.generate(rows, **settings)}
    assert len(set(before.values())) > 2
    assert [after[row] for row in range(3, 12)] == [before[row] for row in range(3, 12)]


@pytest.mark.parametrize(
    ("engine", "settings"), [("auto", {"beams": 3}), ("static", {"temperature": 3, "seed": 0, "stop": "e"})]
)
def test_streams_can_be_interleaved_and_abandoned(colours, engine, settings):
    model, settings = graftlm.load(colours, device="cpu", engine=engine), settings | {"min_new_tokens": 6}
    first, second, left = (model.stream(row, **settings) for row in COLOURS[:3])
    pieces = [next(first, "")]
    next(left, "")
    assert "".join(second) == model.generate(COLOURS[1], **settings).text
    assert "".join([*pieces, *first]) == model.generate(COLOURS[0], **settings).text


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"min_new_tokens": 5, "max_new_tokens": 5}),
        ({"quantize": "int8"}, {"beams": 2}),
        ({"engine": "static"}, {"temperature": 1}),
        ({"engine": "plain"}, {"beams": 2}),
    ],
)
def test_nan_is_an_error_on_every_path(colours, options, settings):
    model = graftlm.load(colours, device="cpu", **options)
    model._model.columns.encoders[0].embedding.weight.data.fill_(torch.inf)
    with pytest.raises(graftlm.GraftError, match="not numbers"):
        model.generate(COLOURS[0], **settings)

"""What the engine saves: copies, idle places and waits for the device."""

import pytest
import torch
from support import COLOURS, train, untrained
from torch.utils._python_dispatch import TorchDispatchMode

import graftlm
from graftlm.config.decoding import Decoding
from graftlm.config.running import Running
from graftlm.inference import generate as writing
from graftlm.inference.engine import Batch

# Each makes the host wait for a GPU: it reads a value, or the size of its result depends on one.
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal", "lift_fresh")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.__name__.split(".")[0])
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("settings", [{}, {"beams": 3}, {"temperature": 1, "top_p": 0.9, "top_k": 9, "n": 2}])
@torch.no_grad()
def test_a_step_never_waits_for_the_device(lm, settings, monkeypatch):
    model, rows = untrained(lm)
    model.settle(Running(engine="static"))
    decoding = Decoding(no_repeat_ngram=2, repetition_penalty=1.2, min_new_tokens=9, guidance=2, **settings)
    with model.engine.batch(decoding, model.template, 20, 3) as batch:
        batch.admit(range(3), writing.openings(model, rows, decoding))
        batch.between = 6
        monkeypatch.setattr(batch.texts, "finished", list)
        monkeypatch.setattr(torch.Tensor, "tolist", None)
        with Recording() as recording:
            batch.advance()
    assert "bmm" in recording.names
    assert not recording.names & set(WAITS)


@pytest.mark.parametrize("engine", ["auto", "static"])
def test_a_waiting_row_takes_the_place_of_a_finished_one(lm, engine, monkeypatch, tmp_path):
    long = "one two three four five six up down high low"
    train([{"note": "cat cat", "text": long}, {"note": "dog", "text": "no"}], lm, out=tmp_path, steps=80)
    monkeypatch.setattr(writing, "BATCH_ROWS", 2)
    sizes, advance = [], Batch.advance
    monkeypatch.setattr(Batch, "advance", lambda batch: sizes.append(len(batch)) or advance(batch))
    rows = [{"note": "dog"}] * 5 + [{"note": "cat cat"}]
    results = graftlm.load(tmp_path, device="cpu", engine=engine).generate(rows, beams=1)
    assert [result.text for result in results] == ["no"] * 5 + [long]
    assert sizes == [2] * 10 + [1]


@torch.no_grad()
def test_beams_share_one_source_and_never_move_a_key(lm):
    model, rows = untrained(lm)
    model.settle(Running())
    decoding, source = Decoding(beams=5, min_new_tokens=9), model.source(rows[2:])
    with model.engine.batch(decoding, model.template, 10, 1) as batch:
        batch.admit([0], [model.method.opening(source)])
        cache, written = batch.steppers[0].examples[0].cache, len(source.ids[0]) - 1
        assert cache.shape[3] == written + 5 * 10
        for _ in range(8):
            before = cache[:, :, :, :written].clone()
            batch.advance()
            assert torch.equal(cache[:, :, :, :written], before)
            written += 5


@pytest.mark.parametrize("engine", ["auto", "static"])
@pytest.mark.parametrize("settings", [{"beams": 3}, {"temperature": 3, "seed": 0, "stop": "e"}])
def test_streams_can_be_interleaved_and_abandoned(colours, engine, settings):
    model, settings = graftlm.load(colours, device="cpu", engine=engine), settings | {"min_new_tokens": 6}
    first, second, left = (model.stream(row, **settings) for row in COLOURS[:3])
    pieces = [next(first, "")]
    next(left, "")
    assert "".join(second) == model.generate(COLOURS[1], **settings).text
    assert "".join([*pieces, *first]) == model.generate(COLOURS[0], **settings).text


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"engine": "static"}])
@pytest.mark.parametrize("settings", [{"beams": 2}, {"temperature": 1}])
def test_nan_is_an_error_on_every_path(colours, options, settings):
    model = graftlm.load(colours, device="cpu", **options)
    model._model.columns.encoders[0].embedding.weight.data.fill_(torch.inf)
    with pytest.raises(graftlm.GraftError, match="not numbers"):
        model.generate(COLOURS[0], **settings)

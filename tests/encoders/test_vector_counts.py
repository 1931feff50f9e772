"""A user's encoder that declares nothing is counted by the vectors that it really gives."""

import threading

import pytest
import torch
from briefly import train_briefly
from servers import refusal, serving
from support import prepare, train

import graftlm
from graftlm.encoders.base import encoders

LONG = "cat " * 300  # It fills the tiny LM's 256 positions.


class Repeats(graftlm.Encoder):
    """A cell says how many vectors it becomes."""

    def parse(self, cell, origin):
        self.lock = threading.Lock()  # An encoder may hold what cannot be copied.
        return int(cell)

    def build(self, width):
        self.vector = torch.nn.Parameter(torch.randn(width))

    def forward(self, values):
        return graftlm.Encoded.pad([self.vector.expand(count, -1) for count in values])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(encoders.items, "repeats", Repeats)


def rows_of(*counts):
    return [{"x": count, "note": LONG, "text": LONG} for count in counts]


@pytest.mark.parametrize(("method", "counts"), [("prefix", (1, 1, 1, 1, 1, 1, 1, 150)), ("multi-input", (40, 40))])
def test_the_plan_leaves_room_for_the_row_with_most_vectors(lm, method, counts):
    rows = rows_of(*counts)
    model = train_briefly(rows, lm, method, input=["x:repeats", "note:text"], null_share=0)
    assert model._model.spec.prefix_positions >= max(counts)
    assert len(model.generate(rows[-1], beams=1, min_new_tokens=2, max_new_tokens=2).tokens) == 2


def test_vectors_that_fill_the_context_are_refused_before_the_lm_loads(lm, monkeypatch):
    monkeypatch.setattr("graftlm.model.graft.load_lm", None)
    with pytest.raises(graftlm.GraftError, match="vectors or pictures fill the LM's context"):
        train(rows_of(1, 300), lm, "prefix", input="x:repeats")


def test_counting_leaves_the_models_first_weights_alone(lm):
    counted, uncounted = (prepare(rows_of(3), lm, method, input="x:repeats")[0] for method in ("prefix", "psa"))
    assert torch.equal(counted.columns.encoders[0].vector, uncounted.columns.encoders[0].vector)


def test_inspect_gives_the_mean(lm):
    assert graftlm.inspect(rows_of(1, 2, 9, None), "text", input="x:repeats", lm=lm)["inputs"]["x"]["slots"] == 4


def test_the_server_limits_and_reports_the_true_count(lm, tmp_path):
    rows = [{"x": 2, "size": "small", "text": "yes"}]
    train_briefly(rows, lm, input=["x:repeats", "size:label"], out=tmp_path / "model")
    with serving(tmp_path / "model", max_vectors=50) as client:
        few, most, too_many = (
            client.post("/v1/completions", json={"prompt": f"x: {count}\nsize: small", "max_tokens": 1})
            for count in (1, 42, 43)  # The label gives 8 more.
        )
    assert most.json()["usage"]["prompt_tokens"] - few.json()["usage"]["prompt_tokens"] == 41
    assert refusal(too_many) == (400, "The inputs make 51 vectors, and the limit is 50. Send less.")

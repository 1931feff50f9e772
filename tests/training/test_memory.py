"""Passes that halve, and an LM in 4 bits."""

from functools import partial

import pytest
import support
import torch
from support import COLOURS, assert_equal, overfit
from tiny_lms import save_tiny_lm

import graftlm
from graftlm import GraftError
from graftlm.model.graft import Graft

train = partial(support.train, summary_rows=0)  # Only a test of the closing scores asks for them.

ROWS = [{"size": ["small", "large"][i % 2], "note": f"cat {i}", "text": "one two " * (1 + i)} for i in range(8)]


def with_room_for(monkeypatch, rows, error):
    """Memory runs out late in the backward pass, when some gradients are already there."""
    forward = Graft.forward

    def fail(_):
        raise error

    def limited(model, batch, *rest):
        hook = model.lm.model.get_input_embeddings().register_forward_hook(
            lambda _, __, output: output.register_hook(fail) and None if len(batch.source.ids) > rows else None
        )
        try:
            return forward(model, batch, *rest)
        finally:
            hook.remove()

    monkeypatch.setattr(Graft, "forward", limited)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_pass_halves_until_it_fits_and_the_updates_stay(lm, monkeypatch, capsys, error):
    whole = overfit(ROWS, lm, steps=2, lr=3e-4)
    with_room_for(monkeypatch, 2, error)
    assert_equal(overfit(ROWS, lm, steps=2, lr=3e-4)._model.state_dict(), whole._model.state_dict())
    assert 2 <= capsys.readouterr().err.count("Memory ran out") <= 4


def test_a_row_that_cannot_fit_gets_advice_and_other_errors_pass(lm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(GraftError, match=r"ran out of memory.*gradient_checkpointing"):
        with_room_for(patch, 0, torch.OutOfMemoryError())
        overfit(ROWS, lm)
    with_room_for(monkeypatch, 2, RuntimeError("something else"))
    with pytest.raises(RuntimeError, match="something else"):
        overfit(ROWS, lm)


@pytest.mark.parametrize(("family", "whole"), [("llama", False), ("gpt2", True)])
def test_lora_trains_on_an_lm_in_4_bits_and_reloads(tmp_path, family, whole):
    lm = save_tiny_lm(tmp_path / "lm", family, hidden_size=64, num_hidden_layers=2)
    settings = {"gradient_checkpointing": whole, "self_contained": whole, "steps": 12, "validate_every": 12}
    model = train(COLOURS, lm, lm_bits=4, out=tmp_path / "model", **settings)
    loaded = graftlm.load(tmp_path / "model")
    packed = [
        weight for weight in loaded._model.lm.blocks.parameters() if weight.dim() == 2 and not weight.requires_grad
    ]
    assert {weight.dtype for weight in packed} == {torch.uint8}
    assert [result.text for result in loaded.generate(COLOURS[:2])] == ["apple", "sky"]
    assert loaded.score(COLOURS[0], "sky").logprob == model.score(COLOURS[0], "sky").logprob
    assert "4 bits" in loaded.explain()


def test_4_bits_cannot_be_tuned(lm):
    with pytest.raises(GraftError, match="cannot be tuned"):
        train(COLOURS, lm, lm_bits=4, tune="full")

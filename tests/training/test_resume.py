"""A run of several stages goes on from the one that it reached."""

import itertools

import pytest
from shops import shop_rows
from support import COLOURS, assert_equal, overfit
from tiny_lms import make_tokenizer, save_tiny_lm
from with_examples import EXAMPLES, showing

import graftlm
from graftlm import GraftError
from graftlm.training.loop.trainer import Trainer

RUNS = {
    "noisy-channel": {"dropout": 0.1, "lm_weight": None, "valid": COLOURS[:2]},
    "prefix": {"unpaired": ["apple", "sky"], "tune": "lora", "input": "colour:text", "unpaired_beams": 1},
}


def interrupted(monkeypatch, after, *arguments, **settings):
    """Trains until `after` training stages are done, and fails in the next."""
    fit, calls = Trainer.fit, itertools.count()

    def failing(*args):
        if next(calls) == after:
            raise KeyboardInterrupt
        return fit(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "fit", failing)
        overfit(*arguments, **settings)


@pytest.mark.parametrize("method", RUNS)
def test_a_resumed_run_equals_an_uninterrupted_one_and_repeats_no_stage(lm, method, tmp_path, monkeypatch):
    settings = RUNS[method] | {"steps": 4}
    whole = overfit(COLOURS, lm, method, **settings)
    interrupted(monkeypatch, 1, COLOURS, lm, method, out=tmp_path, **settings)
    fit, calls = Trainer.fit, []
    monkeypatch.setattr(Trainer, "fit", lambda *args: calls.append(1) or fit(*args))
    resumed = overfit(COLOURS, lm, method, out=tmp_path, resume=True, **settings)
    assert len(calls) == 1
    assert_equal(resumed._model.state_dict(), whole._model.state_dict())
    assert resumed._model.record["stages"] == whole._model.record["stages"]
    assert sorted(path.name[:15] for path in tmp_path.iterdir()) == ["README.md", "graftlm-weights", "graftlm.json"]
    again = overfit(COLOURS, lm, method, out=tmp_path, resume=True, **settings)
    assert len(calls) == 1
    assert_equal(again._model.state_dict(), whole._model.state_dict())


def test_an_unfinished_run_is_not_lost_or_mixed_with_another(lm, tmp_path, monkeypatch):
    run = {"method": "deep-fusion", "out": tmp_path, "steps": 2}
    interrupted(monkeypatch, 1, COLOURS, lm, **run)
    with pytest.raises(GraftError, match=r"holds an unfinished run\. Go on with --resume"):
        overfit(COLOURS, lm, **run)
    with pytest.raises(GraftError, match=r"holds an unfinished run\. Finish it"):
        graftlm.load(tmp_path)
    with pytest.raises(GraftError, match="had width=32, and this one has 16"):
        overfit(COLOURS, lm, resume=True, width=16, **run)
    with pytest.raises(GraftError, match="was on other rows"):
        overfit(COLOURS[1:], lm, resume=True, **run)
    next(tmp_path.glob("*/*/weights.safetensors")).write_bytes(b"cut")
    with pytest.raises(GraftError, match=r"weights.safetensors is damaged"):
        overfit(COLOURS, lm, resume=True, **run)
    overfit(COLOURS[1:], lm, overwrite=True, **run)
    with pytest.raises(GraftError, match="was on other rows"):
        overfit(COLOURS, lm, resume=True, **run)


def test_the_model_that_a_run_replaces_still_loads_meanwhile(lm, tmp_path, monkeypatch):
    overfit(COLOURS, lm, out=tmp_path, steps=1)
    interrupted(monkeypatch, 1, COLOURS, lm, "deep-fusion", out=tmp_path, steps=2, overwrite=True)
    assert "'psa'" in repr(graftlm.load(tmp_path))
    overfit(COLOURS, lm, "deep-fusion", out=tmp_path, steps=2, resume=True)
    assert "'deep-fusion'" in repr(graftlm.load(tmp_path))


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_failed_before_it_trained_does_not_block_the_corrected_one(lm, judge, tmp_path, monkeypatch, resume):
    rows, run = shop_rows(12), {"out": tmp_path, "ground": True, "steps": 1, "resume": resume}
    interrupted(monkeypatch, 0, rows, lm, **run)
    assert (tmp_path / "graftlm-checkpoint" / "prepared").is_dir()
    assert overfit(rows[:6], lm, tune="lora", **run)._model.record["train_rows"] == 6


def test_a_resumed_run_keeps_the_date_that_its_chat_template_began_with(tmp_path, monkeypatch):
    def lm_on(day):
        tokenizer = make_tokenizer(chat=True)
        tokenizer.chat_template = f"{day} {tokenizer.chat_template}"
        tokenizer.save_pretrained(tmp_path / "lm")
        return str(tmp_path / "lm")

    save_tiny_lm(tmp_path / "lm", "llama", make_tokenizer(chat=True))
    run = {"method": "deep-fusion", "out": tmp_path / "run", "steps": 1, "chat": True}
    interrupted(monkeypatch, 1, COLOURS, lm_on("one"), **run)
    assert overfit(COLOURS, lm_on("two"), resume=True, **run)._model.spec.frame.opening.startswith("one ")


def test_a_resumed_run_keeps_the_examples_that_it_began_with(lm, tmp_path, monkeypatch):
    run = {"method": "deep-fusion", "out": tmp_path, "steps": 1}
    with showing():
        interrupted(monkeypatch, 1, COLOURS, lm, **run)
    frame = overfit(COLOURS, lm, resume=True, **run)._model.spec.frame
    assert (frame.examples, frame.request) == (EXAMPLES, "the word")

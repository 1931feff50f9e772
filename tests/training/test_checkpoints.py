"""A stage goes on from the step that it reached, to the very same weights."""

import itertools
import os
import signal

import pytest
import torch
from support import train
from tiny_lms import save_tiny_lm

import graftlm
from graftlm import GraftError
from graftlm.training import job
from graftlm.training.loop import checkpointer
from graftlm.training.loop.trainer import Trainer

ROWS = [{"size": ["small", "large"][i % 2], "note": f"cat {i}", "text": "one two " * (1 + i % 5)} for i in range(14)]
VALID = [{"size": "small", "note": "dog", "text": "up up down"}]  # unlike the rows, so that an early step is best
RUN = {"steps": 10, "batch_size": 4, "valid": VALID, "validate_every": 2, "patience": 9, "lr": 0.03, "tune": "full"}
RUN |= {"summary_rows": 0, "decoding": {"max_new_tokens": 2}}


@pytest.fixture(autouse=True)
def heeding_ctrl_c():
    """A shell starts a background job with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def gpt2(tiny_lm):
    return tiny_lm("gpt2")


@pytest.fixture(scope="module")
def whole(tiny_lm):
    """The model of a run that nothing interrupted."""
    return train(ROWS, tiny_lm("gpt2"), **RUN)


def at_step(monkeypatch, step, act):
    calls, original = itertools.count(1), Trainer._after_update
    monkeypatch.setattr(Trainer, "_after_update", lambda *args: (original(*args), next(calls) == step and act()))
    return calls


def crash():
    raise ConnectionError


def same(resumed, whole):
    torch.testing.assert_close(resumed._model.state_dict(), whole._model.state_dict(), atol=0, rtol=0)
    assert resumed._model.record["stages"] == whole._model.record["stages"]


@pytest.mark.parametrize(
    ("stop", "settings"),
    [
        (3, {}),
        (4, {"tune": "lora", "precision": "float16"}),
        (10, {"method": "deep-fusion", "tune": "auto", "dropout": 0.2}),
    ],
    ids=["inside an epoch", "at its end", "at a stage's last step"],
)
@pytest.mark.slow
def test_ctrl_c_saves_and_resuming_is_exact(gpt2, tmp_path, monkeypatch, stop, settings):
    settings = RUN | {"lm_dropout": 0.2} | settings
    whole = train(ROWS, gpt2, **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, stop, lambda: os.kill(os.getpid(), signal.SIGINT))
        train(ROWS, gpt2, out=tmp_path / "run", **settings)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    calls = at_step(monkeypatch, 0, None)
    same(train(ROWS, gpt2, out=tmp_path / "run", resume=True, **settings), whole)
    assert next(calls) - 1 == 10 * len(whole._model.record["stages"]) - stop


@pytest.mark.parametrize(("resume", "advice"), [(False, "with --resume"), (True, "again")])
@pytest.mark.slow
def test_the_time_before_a_stop_counts(gpt2, tmp_path, monkeypatch, capsys, resume, advice):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpointer.Checkpointer, "seconds", 1e6)
        at_step(patch, 3, lambda: os.kill(os.getpid(), signal.SIGINT))
        train(ROWS, gpt2, out=tmp_path, resume=resume, quiet=False, **RUN)
    assert f"the same command {advice} to go on" in capsys.readouterr().err
    assert train(ROWS, gpt2, out=tmp_path, resume=True, **RUN)._model.record["seconds"] > 1e6


@pytest.mark.slow
def test_the_best_weights_of_before_the_stop_are_kept(gpt2, whole, tmp_path, monkeypatch):
    assert min(whole._model.record["stages"][0]["history"], key=lambda entry: entry["valid_loss"])["step"] < 7
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        at_step(patch, 7, lambda: os.kill(os.getpid(), signal.SIGTERM))
        train(ROWS, gpt2, out=tmp_path / "run", **RUN)
    same(train(ROWS, gpt2, out=tmp_path / "run", resume=True, **RUN), whole)


@pytest.mark.parametrize(("every", "left"), [(3, 4), (None, 3)])
def test_a_crash_loses_only_the_steps_since_the_last_checkpoint(gpt2, whole, tmp_path, monkeypatch, every, left):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpointer, "MAX_TIME_SHARE", 1e9)
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        at_step(patch, 8, crash)
        train(ROWS, gpt2, out=tmp_path, checkpoint_every=every, **RUN)
    with pytest.raises(GraftError, match="other rows"):
        train(ROWS, gpt2, out=tmp_path, resume=True, **RUN | {"valid": ROWS[:1]})
    for path in tmp_path.glob("*/*/*.*") if every else ():
        intact = path.read_bytes()
        path.write_bytes(intact[:-1] + b"!")
        with pytest.raises(GraftError, match=f"{path.name} is damaged"):
            train(ROWS, gpt2, out=tmp_path, resume=True, **RUN)
        path.write_bytes(intact)
    calls = at_step(monkeypatch, 0, None)
    resumed = train(ROWS, gpt2, out=tmp_path, resume=True, **RUN)
    assert next(calls) - 1 == left
    same(resumed, whole)


def test_a_full_disk_keeps_the_earlier_checkpoint_and_training_goes_on(gpt2, whole, tmp_path, monkeypatch, capsys):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        at_step(patch, 3, lambda: patch.setattr(checkpointer, "write_tensors", full))
        at_step(patch, 8, crash)
        train(ROWS, gpt2, out=tmp_path, checkpoint_every=2, **RUN)
    assert capsys.readouterr().err.count("No space left") == 2
    same(train(ROWS, gpt2, out=tmp_path, resume=True, **RUN), whole)


@pytest.mark.slow
def test_a_signal_during_the_last_save_waits_for_it(gpt2, tmp_path, monkeypatch):
    save = job.save_model
    monkeypatch.setattr(job, "save_model", lambda *a, **k: (os.kill(os.getpid(), signal.SIGINT), save(*a, **k)))
    with pytest.raises(KeyboardInterrupt):
        train(ROWS, gpt2, out=tmp_path, steps=1, summary_rows=0)
    assert graftlm.load(tmp_path).target == "text"


def test_an_lm_that_changed_meanwhile_is_noticed(tmp_path, monkeypatch):
    lm = save_tiny_lm(tmp_path / "lm")
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        at_step(patch, 2, crash)
        train(ROWS, lm, out=tmp_path / "run", checkpoint_every=1, tune="lora")
    save_tiny_lm(lm, initializer_range=0.5)
    with pytest.raises(GraftError, match="started from have changed"):
        train(ROWS, lm, out=tmp_path / "run", resume=True, tune="lora")

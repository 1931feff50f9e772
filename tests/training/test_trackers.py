"""Losses reach the trackers, and a tracker's fault does not end the run."""

import sys
from unittest import mock

import pytest
from accelerate.state import PartialState
from accelerate.tracking import TensorBoardTracker
from support import COLOURS, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from graftlm import GraftError
from graftlm.training.loop import trackers


def test_tensorboard_gets_every_stage(lm, tmp_path):
    logged = {"log_with": "tensorboard", "log_dir": tmp_path / "logs", "out": tmp_path / "logs" / "shoes"}
    model = train(COLOURS, lm, "deep-fusion", steps=4, validate_every=2, summary_rows=0, **logged)
    events = EventAccumulator(str(tmp_path / "logs" / "shoes-logs")).Reload()
    found = sorted(
        (own.step, own.value) for tag in events.Tags()["scalars"] if "valid" in tag for own in events.Scalars(tag)
    )
    wanted = [entry["valid_loss"] for stage in model._model.record["stages"] for entry in stage["history"]]
    assert ([step for step, _ in found], [loss for _, loss in found]) == ([2, 4, 6, 8], pytest.approx(wanted))
    assert not PartialState._shared_state


def test_weights_and_biases_is_started_fed_and_finished(lm, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    monkeypatch.setattr(trackers, "find_spec", lambda _: True)
    train(COLOURS, lm, steps=3, summary_rows=0, log_with="wandb")
    run = wandb.init.return_value
    assert [call.kwargs["step"] for call in run.log.call_args_list if "train_loss" in call.args[0]] == [1, 2, 3]
    assert (wandb.init.call_args.kwargs["project"], run.finish.call_count) == ("graftlm", 1)


def test_a_failing_tracker_is_dropped_and_a_missing_one_refused(lm, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TensorBoardTracker, "log", lambda *_, **__: 1 / 0)
    train(COLOURS, lm, steps=3, summary_rows=0, log_with=["tensorboard"], log_dir=tmp_path)
    assert capsys.readouterr().err.count("goes on without tensorboard") == 1
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(GraftError, match="pip install wandb"):
        train(COLOURS, "no-such-lm", log_with="wandb")

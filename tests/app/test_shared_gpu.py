"""The worker and the trainer take turns on a GPU."""

import weakref

import pytest
import torch
from apps import InThisThread, opened
from devices.stand_in import stand_in
from filelock import FileLock, Timeout

from graftlm.app.processes import TRAINING_LOCK


@pytest.fixture
def start_training(monkeypatch):
    """The function adds a training job, whose trainer runs until the function that it returns is called."""
    monkeypatch.setattr(InThisThread, "start_training", lambda *_: None)
    monkeypatch.setattr(InThisThread, "status", lambda _: {"worker_died": False, "stopping": False})

    def start(app):
        job = app.post("train", sheet=1, targets=["text"])["job"]

        def stop():
            with app.workspace.writing() as database:
                database.update("jobs", job, status="stopped")

        return stop

    return start


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_worker_leaves_the_gpu_to_the_trainer_and_then_catches_up(things, sheet, tmp_path, start_training, kind):
    with stand_in(kind), opened(tmp_path / "workspace", sheet, things, device=kind) as app:
        weight = weakref.ref(next(app.worker.wanted.writer.model.lm.parameters()))
        trainers_lock, review = FileLock(app.workspace.folder / TRAINING_LOCK, timeout=0), app.review
        stop = start_training(app)
        with pytest.raises(Timeout), trainers_lock:
            pass
        app.write()
        with trainers_lock:
            assert weight() is None and getattr(torch, kind).empty_cache.called
            app.edit(2, "a small blue sky.")
            app.set_rules(ban=["grass"])
            app.work()
            assert not app.row(3)["texts"] and app.review == review
        stop()
        assert app.work()["jobs"]["rules"]["status"] == "done"
        assert "waiting" not in app.counts and "grass" not in app.row(3)["texts"]["text"]
        assert app.row(2)["texts"] == {"text": "a small blue sky."}


def test_on_a_cpu_the_worker_goes_on(app, start_training):
    start_training(app)
    app.write()
    assert app.row(3)["texts"] == {"text": "a small green grass."}

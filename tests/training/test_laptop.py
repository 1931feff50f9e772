"""Lean tuning, a limit on the time, a stopped run, short memory and a busy machine."""

import itertools
import os
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import support
import torch
from shops import INVENTED, by_words, shop_rows
from support import COLOURS, assert_equal, overfit, prepare, untrained
from tiny_lms import save_tiny_lm

import graftlm
from graftlm.core import threads
from graftlm.engine import score
from graftlm.evaluation import evaluate
from graftlm.methods import psa
from graftlm.search.interface import Targets
from graftlm.training import clock
from graftlm.training.loop import trainer
from graftlm.training.loop.step import TrainStep
from graftlm.training.loop.trainer import Trainer
from graftlm.training.objectives.cross_entropy import CrossEntropy, TextSample
from graftlm.training.plan import presets
from graftlm.training.prepare import grounding

pytestmark = pytest.mark.slow

train = partial(support.train, summary_rows=0)  # Only a test of the closing scores asks for them.


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=3)


def changed_layers(model, before):
    after = model._model.lm.state_dict()
    names = (
        name
        for name, weight in after.items()
        if "lora_A" not in name and not weight.equal(before.get(name, weight * 0))
    )
    return {name.split(".")[3] if ".layers." in name else name.split(".")[2] for name in names}


def test_a_small_lm_gets_lora_in_its_upper_layers_and_keeps_it_when_trained_further(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(presets, "TINY", 0)
    before = prepare(COLOURS, deep, as_text=True)[0].lm.state_dict()
    model = train(COLOURS, deep, lr=None, as_text=True, steps=3, out=tmp_path)
    further = graftlm.train(COLOURS, from_=tmp_path, steps=3, quiet=True, summary_rows=0)
    assert model._model.spec.tune == "lora"
    assert changed_layers(model, before) == changed_layers(further, before) == {"1", "2"}
    assert graftlm.load(tmp_path).score(COLOURS[0], "sky").logprob == model.score(COLOURS[0], "sky").logprob
    for settings in ({"lean": False}, {"tune": "full"}):
        assert prepare(COLOURS, deep, **settings)[1].spec.tune == "full"


def test_tune_layers_leaves_the_lower_ones_and_the_embeddings(deep):
    before = prepare(COLOURS, deep, as_text=True)[0].lm.state_dict()
    assert changed_layers(overfit(COLOURS, deep, tune_layers=1, as_text=True, steps=3), before) - {"weight"} == {
        "2",
        "norm",
    }


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_shared_prompt_and_equal_rows_are_read_once_to_the_same_gradients(tiny_lm, family, monkeypatch):
    model, rows = untrained(tiny_lm(family), prompt="one two three " * 9)
    samples = [TextSample(row, 0, [5 + index, 6, 7]) for index, row in enumerate([*rows, {}, rows[0]])]
    apart = model.collate([each.inputs for each in samples], Targets([each.target for each in samples], range(5)))
    tokens, found = [], []
    model.lm.blocks[0].register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    for batch, worth in ((apart, 10_000), (CrossEntropy(model, None, None, None).collate(samples), 1)):
        monkeypatch.setattr(psa, "WORTH_A_PASS", worth)
        model.zero_grad(), tokens.clear()
        (losses := model(batch)).mean().backward()
        found.append((sum(tokens), losses, [weight.grad for weight in model.parameters()]))
    assert found[1][0] <= found[0][0] - 4 * 27
    assert_equal(found[1][1:], found[0][1:])


@pytest.fixture
def slow_machine(monkeypatch):
    """The clock moves only with the work: a second for an update."""
    now, update = [0.0], TrainStep.__call__
    for module in (clock, trainer):  # The real clock stays, since a server of other tests may be running on it.
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(TrainStep, "__call__", lambda *args: now.append(now.pop() + 1) or update(*args))
    return now


@pytest.mark.parametrize("method", ["psa", "deep-fusion"])
def test_minutes_fit_every_stage_and_the_rate_still_falls(lm, slow_machine, method, monkeypatch, capsys):
    rates, after = [], Trainer._after_update

    def record(own, *args):
        rates.append(own.update.optimizer.param_groups[0]["lr"])
        after(own, *args)

    monkeypatch.setattr(Trainer, "_after_update", record)
    model = train(COLOURS, lm, method, steps=1000, minutes=1, valid=COLOURS * 9, summary_rows=4, quiet=False)
    assert 40 < slow_machine[0] <= 60 and rates[-1] < max(rates) / 10
    stages = model._model.record["stages"]
    assert max(stage["steps"] for stage in stages) - min(stage["steps"] for stage in stages) < 8
    assert stages[0]["history"][-1]["valid_rows"] < 144
    assert "The time allows" in (log := capsys.readouterr().err) and "On validation data" in log


def test_ample_minutes_change_nothing(lm, slow_machine):
    limited, free = (train(COLOURS, lm, steps=4, valid=COLOURS, minutes=minutes) for minutes in (100, None))
    assert_equal(limited._model.state_dict(), free._model.state_dict())


def test_too_little_time_still_gives_a_model(lm, slow_machine, tmp_path):
    train(COLOURS, lm, minutes=0.001, valid=COLOURS, summary_rows=4, out=tmp_path)
    assert slow_machine == [1] and graftlm.load(tmp_path).target == "text"


def stopped(monkeypatch, step, *arguments, **settings):
    calls, original = itertools.count(1), Trainer._after_update
    stop = lambda *args: (original(*args), next(calls) == step and os.kill(os.getpid(), signal.SIGINT))  # noqa: E731
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_after_update", stop)
        train(*arguments, **settings)
    signal.signal(signal.SIGINT, before)


def test_a_stopped_run_leaves_its_best_weights_and_still_resumes(lm, tmp_path, monkeypatch):
    settings = {"steps": 12, "validate_every": 2, "patience": 99, "valid": [{"colour": "red", "text": "one two"}]}
    whole = train(COLOURS, lm, **settings)
    best = min(whole._model.record["stages"][0]["history"], key=lambda entry: entry["valid_loss"])["step"]
    stopped(monkeypatch, 1, COLOURS, lm, out=tmp_path, **settings)
    assert graftlm.load(tmp_path)._model.record["stopped_at"] == 1
    stopped(monkeypatch, 10, COLOURS, lm, out=tmp_path, resume=True, **settings)
    assert graftlm.load(tmp_path)._model.record["stopped_at"] == best < 11
    assert_equal(graftlm.load(tmp_path)._model.state_dict(), whole._model.state_dict())
    train(COLOURS, lm, out=tmp_path, resume=True, **settings)
    assert "stopped_at" not in graftlm.load(tmp_path)._model.record


def test_a_stopped_run_does_not_replace_a_finished_model(lm, tmp_path, monkeypatch):
    old = train(COLOURS, lm, steps=2, out=tmp_path)
    stopped(monkeypatch, 3, COLOURS, lm, out=tmp_path, overwrite=True)
    assert_equal(graftlm.load(tmp_path)._model.state_dict(), old._model.state_dict())


@pytest.mark.parametrize(
    ("losses", "settings", "validations"),
    [
        ([2, 2.2, 1, 1], {}, 2),
        ([2, 2.04, 2.08, 1], {}, 3),
        ([2, 2.08, 2.04, 1], {}, 4),
        ([0.1, 0.14, 0.05, 0.01], {}, 4),
        ([2, 2.2, 1, 1], {"patience": 3}, 4),
    ],
)
def test_a_clear_rise_of_the_validation_loss_stops_training(lm, losses, settings, validations, monkeypatch):
    rest = iter(losses)
    monkeypatch.setattr("graftlm.training.objectives.cross_entropy.validation_loss", lambda *_: next(rest))
    model = train(COLOURS, lm, steps=8, validate_every=2, decoding={"max_new_tokens": 1}, valid=COLOURS[:2], **settings)
    assert len(model._model.record["stages"][0]["history"]) == validations


@pytest.mark.parametrize(
    ("others", "fixed", "expected"), [(0.2, False, 4), (1, False, 3), (3.9, False, 1), (3.9, True, 4)]
)
def test_threads_leave_busy_cores_alone(others, fixed, expected, monkeypatch):
    now, counts = [0.0], [4]
    own = SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: now[0] * (4 - others))
    monkeypatch.setattr(threads, "time", own)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=now[0], system=0)] * 4)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(threads, "_load", threads.Load())
    fixed or monkeypatch.delenv("OMP_NUM_THREADS")
    now[0] = 2.0
    with threads.on_free_cores():
        assert counts[-1] == expected
    assert counts[-1] == 4


def test_input_use_takes_some_references_and_perplexity_all(colours, monkeypatch):
    rows = [{"colour": "red", "text": ["apple"] * 9 + ["sky"]}, {"colour": "blue", "text": ["sky"] * 30}]
    model, metrics = graftlm.load(colours), ["perplexity", "input_use"]
    whole = model.evaluate([rows[1], {"colour": "red", "text": ["apple"] * 10}], metric=metrics)
    exact = model.evaluate(rows, metric=metrics)["metrics"]
    monkeypatch.setattr(evaluate, "INPUT_USE_REFERENCES", 4)
    some = model.evaluate([rows[1], {"colour": "red", "text": ["apple"] * 10}], metric=metrics)
    assert some["input_use"] == pytest.approx(whole["input_use"], rel=1e-4)
    assert model.evaluate(rows, metric=metrics)["metrics"] == exact


def test_many_examples_are_scored_in_bfloat16_where_that_is_fast(colours, monkeypatch):
    rows = [{"colour": "red", "text": "sky"}, {"colour": "blue", "text": "one two apple"}]
    model = graftlm.load(colours, device="cpu")
    monkeypatch.setattr(model._model, "spec", model._model.spec.replace(dtype="auto"))
    monkeypatch.setattr(score, "fast_dtype", lambda _: torch.bfloat16)
    exact = model.evaluate(rows, metric="perplexity")["metrics"]["perplexity"]
    monkeypatch.setattr(evaluate, "MANY_EXAMPLES", 2)
    assert exact != model.evaluate(rows, metric="perplexity")["metrics"]["perplexity"] == pytest.approx(exact, rel=0.03)


def test_a_stopped_model_never_counts_as_finished(lm, tmp_path, monkeypatch):
    stopped(monkeypatch, 1, COLOURS, lm, out=tmp_path, steps=3)
    shutil.rmtree(tmp_path / "graftlm-checkpoint")
    assert "stopped_at" not in train(COLOURS, lm, out=tmp_path, resume=True, steps=3)._model.record


def test_a_resumed_run_has_the_texts_that_there_was_time_to_check(lm, judge, slow_machine, tmp_path, monkeypatch):
    check, checked = grounding.check_example, []

    def slow_check(*arguments):
        slow_machine[0] += 1
        checked.append(arguments[1].place)
        return check(*arguments)

    monkeypatch.setattr(grounding, "check_example", slow_check)
    rows = [{"name": f"cat {index}", "text": f"cat {index}"} for index in range(60)]
    stopped(monkeypatch, 1, rows, lm, out=tmp_path, input="name", ground=True, minutes=2, steps=3)
    first = checked.copy()
    train(rows, lm, out=tmp_path, input="name", ground=True, resume=True, steps=3)
    assert 24 < len(first) < 60 and checked == first


def test_a_checkpoint_resumes_though_grounding_now_gives_fewer_steps(judge, lm, tmp_path, monkeypatch):
    rows = [row | {"text": INVENTED} if index < 12 else row for index, row in enumerate(shop_rows())]
    settings = {"out": tmp_path, "epochs": 1, "ground": True, "valid_share": 0}
    judge.rule = lambda *_: (0.999, 0.001)
    stopped(monkeypatch, 7, rows, lm, **settings)
    judge.rule = by_words
    shutil.rmtree(tmp_path / "graftlm-checkpoint" / "prepared")  # Earlier formats stored no prepared examples.
    record = train(rows, lm, resume=True, **settings)._model.record
    assert record["train_rows"] == 48 and "stopped_at" not in record

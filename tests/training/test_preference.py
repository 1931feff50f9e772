"""Learning from a column of rejected texts."""

import json
import math
from functools import partial

import pytest
import support
import torch
from support import COLOURS, MIXED, assert_equal, objective_of, prepare, write_csv
from tiny_lms import save_tiny_lm

import graftlm
from graftlm.core.errors import DataError, SettingError
from graftlm.training.loop.step import TrainStep
from graftlm.training.objectives.base import choose_objective
from graftlm.training.objectives.cross_entropy import CrossEntropy
from graftlm.training.objectives.preference import WEIGHT, Pair, penalty

train = partial(support.train, steps=4, summary_rows=0, valid_share=0)
ROWS = [row | {"worse": "cat" if row["colour"] == "red" else "dog"} for row in COLOURS]
SOME = [row | {"worse": worse} for row, worse in zip(MIXED, ("one two four five", "", "no"), strict=True)]
NAMES = ["Ash", "Birch", "Cedar", "Elm", "Fir", "Hazel", "Larch", "Maple", "Oak", "Pine", "Rowan", "Yew"]


def objective(rows, lm, **settings):
    model, plan, _ = prepare(rows, lm, **({"rejected": "worse", "null_share": 0} | settings))
    return objective_of(model, plan, kind=choose_objective(plan))


def texts(rows, lm, **settings):
    """Returns the rejected text of each of a batch's samples that has one, by the sample's own text."""
    found = objective(rows, lm, **settings)
    text = found.model.template.text
    return {text(each.target): text(each.rejected) for each in next(found.batches()) if isinstance(each, Pair)}


def test_the_loss_is_cross_entropy_plus_the_odds_ratio(lm):
    found = objective(SOME, lm, input="note:text")
    samples = next(found.batches())
    plain, wanted = CrossEntropy(found.model, found.stage, found.plan, found.data), []

    def loss_of(sample, ids):
        return plain.losses(plain.collate([type(sample)(**vars(sample) | {"target": ids})]))

    for each in samples:
        wanted.append(loss_of(each, each.target))
        if isinstance(each, Pair):
            p, q = (math.exp(-loss_of(each, ids).mean().item()) for ids in (each.target, each.rejected))
            wanted[-1] = wanted[-1] + WEIGHT * math.log(1 + (q / (1 - q)) / (p / (1 - p)))
    assert sum(isinstance(each, Pair) for each in samples) == 2
    assert_equal(found.losses(found.collate(samples)), torch.cat(wanted))


def test_a_text_that_the_model_is_sure_of_gives_finite_gradients():
    better, worse = (torch.zeros(3, requires_grad=True) for _ in range(2))
    penalty(better, worse, None).backward()
    assert better.grad.isfinite().all() and worse.grad.isfinite().all() and better.grad[0] < 0 < worse.grad[0]


def test_the_gradients_do_not_depend_on_how_a_batch_is_split(lm):
    found = []
    for tokens in (1, 1000):
        own = objective(SOME, lm, input="note:text", micro_batch_tokens=tokens, lm_dropout=0)
        own.model.double()
        update = TrainStep(own)
        found.append((update.accumulate(next(own.batches())), [each.grad for each in update.weights]))
    assert_equal(*found)


def test_rows_without_a_worse_text_train_exactly_as_without_the_setting(lm, capsys):
    rows = [row | {"worse": row["text"] if index % 2 else ""} for index, row in enumerate(COLOURS)]
    own, plain = train(rows, lm, rejected="worse", quiet=False)._model, train(COLOURS, lm)._model
    assert all(torch.equal(weight, plain.state_dict()[name]) for name, weight in own.state_dict().items())
    assert "None of 16 rows has a text in 'worse'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tune", "further"), [("full", {}), ("none", {}), ("none", {"quantize": "int8", "tune_layers": 1})]
)
def test_training_further_makes_a_rejected_text_less_likely(tmp_path, tune, further):
    lm = save_tiny_lm(tmp_path / "lm", "llama", hidden_size=64, initializer_range=0.1)
    budget = {"steps": 2} if tune == "full" else {"examples": 0}
    common = {"quiet": True, "summary_rows": 0, "valid_share": 0, "device": "cpu"}
    graftlm.train(COLOURS, "text", tmp_path / "first", lm=lm, tune=tune, as_text=True, **budget, **common)
    further = further | {"from_": tmp_path / "first", "steps": 6, "lr": 3e-3}
    own, plain = (graftlm.train(ROWS, "text", **further, **common, **{key: "worse"}) for key in ("rejected", "ignore"))

    def lead(model):
        return model.score({"colour": "red"}, "apple").logprob - model.score({"colour": "red"}, "cat").logprob

    assert own._model.columns.names == ["colour"] and lead(own) > lead(plain)


def test_a_made_up_name_goes_into_the_rejected_text_too(lm):
    rows = [{"name": name, "text": f"{name} is red", "worse": f"{name} is blue"} for name in NAMES * 4]
    found = texts(rows, lm, rename_share=1, input="name:text")
    assert found and {text.split()[0] for text in found} - set(NAMES)
    assert all(worse == text.replace("is red", "is blue") for text, worse in found.items())


@pytest.mark.parametrize("has_prompt", [False, True])
def test_a_rejected_conversation_gives_its_last_answer(lm, has_prompt):
    def row(name):
        question = [{"role": "user", "content": f"Who is {name}?"}]
        answers = {"chosen": f"red {name}", "rejected": f"blue {name}"}
        before = [] if has_prompt else question
        cells = {key: [*before, {"role": "assistant", "content": text}] for key, text in answers.items()}
        return cells | ({"prompt": question} if has_prompt else {})

    rows = list(map(row, NAMES))
    _, plan, _ = prepare(rows, lm, target="chosen", rejected="rejected")
    assert [each.carried for each in plan.dataset.train] == [{"rejected": f"blue {name}"} for name in NAMES]
    assert len(plan.dataset.columns.names) == 1 and "blue" not in str(plan.dataset.train[0].inputs)
    _, plan, _ = prepare(rows, lm, target="chosen")
    assert choose_objective(plan) is CrossEntropy and "rejected" in plan.dataset.schema.left_out


def test_a_rejected_text_loses_its_html_as_the_target_does(lm):
    rows = [row | {"text": f"<p>{row['text']}</p>", "worse": "<b>apple</b>"} for row in COLOURS]
    assert texts(rows, lm, strip_html=True) == {"sky": "apple"}


def test_a_stopped_run_resumes_to_the_same_weights_and_only_with_the_same_texts(lm, tmp_path, monkeypatch):
    run, update = partial(train, lm=lm, rejected="worse", checkpoint_every=1), TrainStep.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainStep, "__call__", lambda self, batch: 1 / (2 - self.counters.steps) and update(self, batch))
        run(ROWS, out=tmp_path)
    with pytest.raises(DataError, match="other rows"):
        run([ROWS[0] | {"worse": "one"}, *ROWS[1:]], out=tmp_path, resume=True)
    with pytest.raises(SettingError, match="had rejected='worse'"):
        run(ROWS, out=tmp_path, resume=True, rejected=None, ignore="worse")
    assert_equal(run(ROWS, out=tmp_path, resume=True)._model.state_dict(), run(ROWS)._model.state_dict())


def test_the_setting_asks_for_training_however_few_the_texts_are(lm, cli, tmp_path):
    table = write_csv(tmp_path / "a.csv", ROWS[:4])
    words = ["train", table, "--target", "text", "--lm", lm, "--out", tmp_path / "out", "--set", "summary_rows=0"]
    code, _, said = cli(*words, "--set", "rejected=worse")
    assert code == 0 and "4 of 4 rows have a text in 'worse'" in said
    assert json.loads((tmp_path / "out" / "graftlm.json").read_bytes())["model"]["tune"] != "none"


def test_what_cannot_learn_from_the_column_is_refused(lm):
    with pytest.raises(SettingError, match="one target"):
        train([row | {"title": "one"} for row in ROWS], lm, target=["text", "title"], rejected="worse")
    with pytest.raises(SettingError, match="does not train"):
        graftlm.train(ROWS, "text", lm=lm, tune="none", examples=0, rejected="worse")
    with pytest.raises(DataError, match="no column 'worst'"):
        train(ROWS, lm, rejected="worst")
    with pytest.raises(SettingError, match="cannot also be an input"):
        train(ROWS, lm, rejected="worse", input=["colour", "worse"])


@pytest.mark.slow
@pytest.mark.parametrize("method", [*support.TRAINED, "psa:bottom-up", "psa:copy"])
def test_every_method_trains_with_rejected_texts(lm, method):
    model = train(ROWS, lm, method, rejected="worse", input="colour:text", steps=2, valid=ROWS[:2])._model
    losses = [entry["train_loss"] for stage in model.record["stages"] for entry in stage.get("history", ())]
    assert losses and all(map(math.isfinite, losses))

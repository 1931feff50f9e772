"""A preparation or an objective is one file, like those in `extensions`, and a resumed run repeats no preparation."""

import itertools
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import support
from chunking import in_chunks
from media_samples import image_bytes, noise
from shops import INVENTED, shop_rows
from support import COLOURS, MIXED, assert_equal, objective_of, prepare, write_csv

import graftlm
from graftlm.core.errors import DataError, SettingError
from graftlm.storage.judges import needed_judges
from graftlm.training.loop import stages
from graftlm.training.loop.checkpointer import Checkpointer
from graftlm.training.loop.step import TrainStep
from graftlm.training.loop.trainer import Trainer
from graftlm.training.objectives.base import choose_objective, objectives
from graftlm.training.plan import presets
from graftlm.training.prepare.base import RunContext, preparations
from graftlm.verdict.judges.base import Judgement, TextJudge, judges
from graftlm.verdict.judges.panel import Panel

pytestmark = pytest.mark.slow

train = partial(support.train, steps=2, summary_rows=0)
UNWRITTEN = [{"colour": colour, "text": ""} for colour in ("green", "yellow")]
INVENTING = [row | {"text": f"{row['text']} {INVENTED}"} if i % 5 == 0 else row for i, row in enumerate(shop_rows())]


@pytest.fixture(autouse=True)
def extensions(monkeypatch):
    """The files are found as if they lay in the packages."""
    for registry in (preparations, objectives):
        monkeypatch.setattr(registry, "items", dict(registry.all()))
        package = sys.modules[registry.on_demand]
        folder = Path(__file__).parent / "extensions" / registry.on_demand.rpartition(".")[2]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        registry.all()
    yield
    del sys.modules["graftlm.training.prepare.filler"], sys.modules["graftlm.training.objectives.margin"]


@pytest.fixture
def ask(extensions, monkeypatch):
    filler = sys.modules["graftlm.training.prepare.filler"]
    monkeypatch.setattr(filler, "ask", Mock(wraps=filler.ask))
    return filler.ask


def interrupted(monkeypatch, stage, *arguments, **settings):
    """Fails at the start of a training stage, which counts from 0."""
    fit, calls = Trainer.fit, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "fit", lambda *args: 1 / (stage - next(calls)) and fit(*args))
        train(*arguments, **settings)


def prepared(rows, lm, **settings):
    return stages.prepare(RunContext(prepare(rows, lm, **settings)[1], Checkpointer(None, {})))


def stored_text(folder):
    return "".join(path.read_text(encoding="utf-8") for path in folder.rglob("*.json") if "token" not in path.name)


def test_a_filler_writes_for_rows_with_pictures_and_arrays_and_is_not_asked_again(
    lm, tiny_encoder, ask, tmp_path, monkeypatch
):
    rows = [row | {"vector": [i / 2, 1.0], "photo": image_bytes(noise(i))} for i, row in enumerate(COLOURS + UNWRITTEN)]
    settings = {"filler": "big", "kinds": {"image": {"model": tiny_encoder("vit")}}}
    whole = train(rows, lm, valid_share=0, **settings)._model
    assert whole.record["train_rows"] == len(rows) and ask.call_count == 2
    interrupted(monkeypatch, 0, rows, lm, out=tmp_path / "out", valid_share=0, filler_key="secret", **settings)
    assert ask.call_args.args[0].filler_key == "secret" and "secret" not in stored_text(tmp_path / "out")
    resumed = train(rows, lm, out=tmp_path / "out", valid_share=0, resume=True, **settings)._model
    assert ask.call_count == 4
    assert_equal(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("large", [False, True])
def test_a_filler_gets_no_row_that_gives_away_a_validation_row(lm, tmp_path, large):
    written = [{"note": f"cat {i}", "shop": f"s{i}", "text": f"one {i}"} for i in range(50)]
    twins = [row | {"shop": "", "text": ""} for row in written]
    neighbours = [row | {"note": f"dog {i}", "text": ""} for i, row in enumerate(written)]
    with in_chunks() if large else nullcontext():
        table = write_csv(tmp_path / "a.csv", written + twins + neighbours)
        data = prepared(table, lm, filler="big", group="shop", valid_share=0.2)
    held = {item.example.group[1:] for item in data.valid}
    taught = {text for each in data.train.examples for text in each.references if text.startswith("big")}
    assert held and taught == {f"big {pet} {i}" for pet in ("cat", "dog") for i in range(50) if str(i) not in held}


def test_a_run_does_not_resume_with_another_filler_or_other_rows_for_it(lm, tmp_path, monkeypatch):
    interrupted(monkeypatch, 1, COLOURS + UNWRITTEN, lm, "psa:bottom-up", out=tmp_path, filler="big")
    resume = partial(train, lm=lm, method="psa:bottom-up", out=tmp_path, resume=True)
    with pytest.raises(SettingError, match="had filler='big'"):
        resume(COLOURS + UNWRITTEN, filler="small")
    with pytest.raises(DataError, match="other rows"):
        resume(COLOURS + UNWRITTEN[::-1], filler="big")


def test_own_settings_are_set_and_checked_like_the_others(lm, cli, ask, tmp_path):
    table = write_csv(tmp_path / "a.csv", COLOURS + UNWRITTEN)
    words = ["train", table, "--target", "text", "--lm", lm, "--steps", 1, "--out", tmp_path / "out", "--set"]
    assert "Did you mean 'filler'?" in cli(*words, "filer=big")[2]
    assert "'margin' cannot be 'wide'" in cli(*words, "margin=wide")[2]
    assert cli(*words, "filler=big", "--set", "summary_rows=0")[0] == 0
    assert [call.args[1] for call in ask.call_args_list] == [{"colour": "green"}, {"colour": "yellow"}]


def test_a_resumed_run_asks_the_judge_nothing_again_and_no_file_quotes_a_text(lm, judge, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.training.prepare.self_teaching.ROWS", 2)
    settings = {"teach": True, "decoding": {"max_new_tokens": 4}}
    whole = train(INVENTING, lm, **settings)._model
    interrupted(monkeypatch, 1, INVENTING, lm, out=tmp_path, **settings)
    assert any(INVENTED in pair for pair in judge.asked)
    assert "serves" not in stored_text(tmp_path) and INVENTING[0]["name"] not in stored_text(tmp_path)
    judge.asked.clear()
    resumed = train(INVENTING, lm, out=tmp_path, resume=True, **settings)._model
    assert not judge.asked and resumed.record["stages"] == whole.record["stages"]
    assert_equal(resumed.state_dict(), whole.state_dict())
    assert INVENTING[0]["name"] not in str(resumed.record)


def test_an_objective_learns_from_a_column_that_is_no_input(tiny_lm, tmp_path):
    lm = tiny_lm("llama")  # Two layers do not learn this in so few steps.
    rows = [row | {"worse": "sky" if row["text"] == "apple" else "apple"} for row in COLOURS]
    train(rows, lm, out=tmp_path, valid=rows[1:3], steps=15, lesser="worse", margin=2)
    model = graftlm.load(tmp_path)
    assert model._model.columns.names == ["colour"]
    assert model._model.record["stages"][0]["history"][-1]["clear"] == 1
    assert model.score({"colour": "red"}, "apple").logprob > model.score({"colour": "red"}, "sky").logprob + 2
    with pytest.raises(DataError, match="other rows"):
        changed = [rows[0] | {"worse": "cat"}, *rows[1:]]
        train(changed, lm, out=tmp_path, valid=rows[1:3], steps=15, lesser="worse", margin=2, resume=True)


def test_a_carried_cell_stays_with_its_row_through_grounding(lm, judge):
    rows = [row | {"worse": f"Not {row['seats']}."} for row in INVENTING]
    examples = prepared(rows, lm, lesser="worse", valid_share=0.1).examples
    assert examples.measured["grounded"] and examples.valid
    for example in (*examples.train, *examples.valid):
        assert example.carried["worse"][4:6] in example.references[0] and INVENTED not in example.references[0]


def test_a_new_objective_gives_the_same_gradients_however_its_batch_is_split(lm):
    found, rows = [], [row | {"worse": "no"} for row in MIXED]
    for tokens in (1, 1000):
        model, plan, _ = prepare(rows, lm, input="note:text", lesser="worse", margin=9, micro_batch_tokens=tokens)
        update = TrainStep(objective_of(model.double(), plan, kind=choose_objective(plan)))
        found.append((update.accumulate(next(update.objective.batches())), [each.grad for each in update.weights]))
    assert_equal(*found)


def test_a_model_keeps_a_registered_judge_and_needs_no_copy_of_it(lm, tmp_path, monkeypatch):
    class Overlap(TextJudge):
        takes = classmethod(lambda cls, name, url: name == "overlap")

        def __call__(self, pairs):
            return [Judgement(float(set(claim.split()) <= set(evidence.split()))) for evidence, claim in pairs]

    monkeypatch.delenv("GRAFTLM_CHECKER")
    monkeypatch.setitem(judges.items, "words", Overlap)
    train(shop_rows(8), lm, out=tmp_path, judge="overlap")
    model = graftlm.load(tmp_path)._model
    assert isinstance(Panel(model.spec.judges).for_texts("english"), Overlap) and not needed_judges(model)


def test_a_preset_tunes_only_its_own_lm(lm, tiny_lm, monkeypatch):
    new = presets.Preset(task="summary", lm=tiny_lm("gpt2"), tuning=presets.Tuning("lora", 1 / 3))
    monkeypatch.setattr(presets, "PRESETS", (new, *presets.PRESETS))
    assert [prepare(MIXED, name, task="summary")[1].spec.tune for name in (None, new.lm, lm)] == [
        "lora",
        "lora",
        "full",
    ]

"""A run that is left open tries several routes. The LMs are tiny, and a script says how good each route is."""

import json
import os
import signal
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from shops import shop_rows
from support import write_csv

import graftlm
from graftlm.core.errors import OutputError
from graftlm.core.result import Assessment
from graftlm.training import job, printing
from graftlm.training.loop.checkpointer import Checkpointer
from graftlm.training.plan import presets
from graftlm.training.routes import comparison, likely
from graftlm.training.routes.merit import Merit
from graftlm.training.settings import parse_settings

ROWS, SAID = shop_rows(30), "Do come and eat here!"
slow = pytest.mark.slow


def route_of(plan):
    return "examples" if plan.spec.tune == "none" else "tuned" if plan.settings.tune_layers else "small"


@pytest.fixture
def routes(lm, parrot, judge, monkeypatch):
    """Has the routes of the models that were `built`, and each route's `merits`. `before` is called for each model."""
    script = SimpleNamespace(built=[], models=[], merits={}, before=lambda route: None)
    build, measure = job.build, comparison.Comparison._measure

    def offer(large):
        others = [each for each in presets.PRESETS if not each.lm]
        offered = presets.Preset(instructed=True, lm=large), presets.Preset(lm=lm, why="it is small"), *others
        monkeypatch.setattr(presets, "PRESETS", offered)

    def building(plan, train):
        script.before(route_of(plan))
        script.built.append(route_of(plan))
        script.models.append(weakref.ref(model := build(plan, train)))
        return model

    def measuring(self, route, *others):
        merit = Merit(script.merits.get(route.name, 0.1), 1, 1, 1)
        monkeypatch.setattr(Merit, "of", lambda *_: merit)
        return measure(self, route, *others)

    script.offer = offer
    script.start_large = lambda: monkeypatch.setattr(likely, "SUPPORTED", 2)
    offer(parrot(SAID))
    monkeypatch.setattr(job, "build", building)
    monkeypatch.setattr(comparison.Comparison, "_measure", measuring)
    monkeypatch.setattr(likely, "FEWEST_TO_TUNE", 10)
    monkeypatch.setattr(presets, "TINY", 0)
    for key, value in {"epochs": 1, "summary_rows": 3, "decoding": {"max_new_tokens": 4}, "teach": False}.items():
        monkeypatch.setitem(likely.SMALL.settings, key, value)
    for route in (likely.SMALL, likely.TUNED):  # As challengers, they train on a part of the rows.
        monkeypatch.setitem(vars(route), "characters", 1000)
    return script


def train(out=None, rows=ROWS, **settings):
    return graftlm.train(rows, "text", out, **{"device": "cpu", "quiet": True} | settings)._model


def state_in(folder):
    return json.loads((folder / "graftlm.json").read_bytes())["training"]["comparison"]


def assert_same(model, other):
    assert model.spec == other.spec
    torch.testing.assert_close(model.trainable_state_dict(), other.trainable_state_dict())
    torch.testing.assert_close(model.adapter_state_dict(), other.adapter_state_dict())


@pytest.mark.parametrize(
    ("is_large_first", "winner", "built"),
    [
        pytest.param(False, "small", "small examples tuned", marks=slow),
        (False, "examples", "small examples tuned"),
        pytest.param(False, "tuned", "small examples tuned", marks=slow),
        pytest.param(True, "examples", "examples small tuned", marks=slow),
        pytest.param(True, "small", "examples small tuned small", marks=slow),
    ],
)
def test_each_route_can_win_and_is_not_compared_again(routes, tmp_path, capsys, is_large_first, winner, built):
    routes.merits[winner] = 0.5
    is_large_first and routes.start_large()
    model, said = train(tmp_path, quiet=False), capsys.readouterr().err
    assert routes.built == built.split() and model.record["comparison"] == state_in(tmp_path)
    assert (state_in(tmp_path)["chosen"], state_in(tmp_path)["untried"]) == (winner, [])
    assert (model.spec.tune == "none", model.record["settings"]["tune_layers"]) == (
        winner == "examples",
        8 if winner == "tuned" else None,
    )
    assert [likely.ROUTES[winner].title in line for line in said.splitlines() if line.endswith("  chosen")] == [True]
    assert all(f"  {route.title}: " in said for route in likely.ROUTES.values()) and SAID in said
    assert not any(word in json.dumps(state_in(tmp_path)) for word in ("seats", SAID))
    assert_same(model, graftlm.load(tmp_path)._model)
    assert_same(model, train(tmp_path, resume=True))
    assert routes.built == built.split()


def test_neither_an_empty_text_nor_a_copy_of_the_row_has_merit():
    rows, texts = [f"name: {row['name']}\nfood: {row['food']}" for row in ROWS], [row["text"] for row in ROWS]
    passed = [Assessment(1.0, [])] * len(rows)
    kinds = [()] * len(rows)
    overall = [Merit.of(rows, written, texts, passed, kinds).overall for written in (texts, [""] * len(rows), rows)]
    assert overall == pytest.approx([1, 0, 0])
    assert Merit.of(rows, texts, texts, [Assessment(0.0, [])] * len(rows), kinds).overall == 0


def test_the_style_of_another_kind_of_text_has_no_merit():
    rows, texts, passed = ["name: Aromi"] * 2, ["Try Aromi!", "Is Aromi good?"], [Assessment(1.0, [])] * 2
    styles = [Merit.of(rows, texts[::-1], texts, passed, kinds).style for kinds in ("aa", "ab")]
    assert styles == pytest.approx([1, 0])


def test_a_good_small_graft_spares_the_others_from_the_command_line(routes, cli, tmp_path):
    routes.merits["small"] = 0.9
    words = ["train", write_csv(tmp_path / "shops.csv", ROWS), "--target", "text", "--out", tmp_path / "model"]
    status, _, said = cli(*words)
    assert (status, routes.built) == (0, ["small"]) and "no larger LM is tried" in said


@slow
def test_a_challenger_needs_a_margin_and_no_folder_and_the_large_lm_is_let_go(routes):
    routes.start_large()
    routes.merits, alive = {"examples": 0.5, "small": 0.51, "tuned": 0.52}, []
    routes.before = lambda route: alive.extend(model for model in routes.models if model())
    model = train()
    assert model.record["comparison"]["chosen"] == "examples" and model.spec.frame.examples and not alive


def test_a_first_large_lm_that_runs_out_of_memory_gives_way_to_the_small_one(routes, tmp_path, capsys):
    def fail(route):
        if route == "examples":
            raise MemoryError

    routes.start_large()
    routes.before = fail
    assert train(tmp_path).record["comparison"]["chosen"] == state_in(tmp_path)["chosen"] == "small"
    assert "large LM are left out" in capsys.readouterr().err


@pytest.mark.parametrize("is_large_first", [pytest.param(False, marks=slow), True])
def test_without_a_large_lm_the_small_one_is_kept(routes, tmp_path, capsys, is_large_first):
    routes.offer(str(tmp_path / "absent"))
    is_large_first and routes.start_large()
    assert train().record["comparison"]["chosen"] == "small" and routes.built == ["small"]
    assert "absent could not be fetched" in capsys.readouterr().err


@slow
def test_a_challenger_that_runs_out_of_memory_is_left_out(routes, capsys):
    def allocate(route):
        if route != "small":
            raise MemoryError

    routes.before = allocate
    assert list(train().record["comparison"]["routes"]) == ["small"]
    assert capsys.readouterr().err.count("ran out of memory") == 2


@slow
def test_minutes_limit_the_routes(routes, monkeypatch, capsys):
    assert "comparison" not in train(minutes=5, quiet=False).record and "10 minutes or more" in capsys.readouterr().err
    monkeypatch.setattr(comparison, "TRIAL_SECONDS", 3600)
    assert list(train(minutes=20, quiet=False).record["comparison"]["routes"]) == ["small"]
    assert capsys.readouterr().err.count("no time left to try") == 2


@slow
@pytest.mark.parametrize(
    ("is_large_first", "winner", "stop", "held", "rest"),
    [
        (False, "tuned", 1, "small", "small examples tuned"),
        (False, "examples", 3, "examples", "tuned"),
        (True, "small", 3, "examples", "tuned small"),
        (True, "small", 4, "examples", "small"),
    ],
)
def test_a_stopped_run_goes_on_and_keeps_a_model(
    routes, tmp_path, monkeypatch, is_large_first, winner, stop, held, rest
):
    routes.merits[winner], after_step = 0.5, Checkpointer.after_step
    is_large_first and routes.start_large()

    def interrupting(*given):
        if len(routes.built) == stop:
            os.kill(os.getpid(), signal.SIGINT)
        return after_step(*given)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "after_step", interrupting)
        train(tmp_path)
    signal.signal(signal.SIGINT, before)
    assert graftlm.load(tmp_path)._model.record["run"]["comparison"]["chosen"] == held
    with pytest.raises(OutputError):
        train(tmp_path)
    model = train(tmp_path, resume=True, micro_batch_tokens=512)
    assert routes.built[stop:] == rest.split() and state_in(tmp_path)["chosen"] == winner
    assert len(state_in(tmp_path)["routes"]) == 3
    assert_same(model, graftlm.load(tmp_path)._model)


@slow
def test_a_run_that_dies_before_its_figures_measures_its_saved_model(routes, tmp_path, monkeypatch):
    routes.merits["small"] = 0.9
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job, "score", lambda *_: 1 / 0)
        train(tmp_path)
    assert list(train(tmp_path, resume=True).record["comparison"]["routes"]) == routes.built == ["small"]
    train(tmp_path, overwrite=True)
    assert routes.built == ["small"] * 2


@slow
def test_only_the_whole_run_is_logged_and_a_light_tuning_goes_on_in_its_layers(routes, tmp_path):
    routes.merits["tuned"] = 0.5
    train(tmp_path / "model", log_with="tensorboard", log_dir=str(tmp_path / "logs"))
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["model"]
    further = train(from_=tmp_path / "model", steps=1, summary_rows=0)
    assert further.record["settings"]["tune_layers"] == 8 and "comparison" not in further.record


@pytest.mark.parametrize(
    "setting",
    [
        *({"lm": "x"}, {"tune": "lora"}, {"method": "psa"}, {"steps": 3}, {"examples": 0}, {"teacher": "x"}),
        *({"summary_rows": 0}, {"for_facts": False}),  # The app and `compare` give these.
    ],
)
def test_a_setting_for_one_route_ends_the_comparison(setting):
    neutral = {"target": "text", "prompt": "Write.", "minutes": 30, "seed": 1, "ban": ["x"]}
    assert not likely.deciding(*parse_settings(neutral))
    assert likely.deciding(*parse_settings(neutral | setting))


def test_a_download_is_announced_before_the_weights_are_loaded(routes, tmp_path, monkeypatch, capsys):
    def absent(plan):
        printing.show_download(replace(plan, lm=SimpleNamespace(name="big/lm", folder=tmp_path)))

    monkeypatch.setattr(job, "show_download", absent)
    routes.before = lambda route: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(tune="none", quiet=False)
    assert "big/lm will be downloaded from the Hugging Face Hub: about 0.0 GB." in capsys.readouterr().err


def test_another_language_gets_a_warning_where_no_multilingual_lm_can_be_had(routes, capsys):
    text = "Das ist ein schönes Haus, und wir haben dort {seats} Plätze für die Gäste von {name}."
    train(rows=[row | {"text": text.format(**row)} for row in ROWS], tune="none", summary_rows=0)
    assert capsys.readouterr().err.count("The texts are not in English") == 1


def test_a_small_lm_on_a_part_of_the_rows_tries_no_searches(routes, monkeypatch):
    asked = []
    monkeypatch.setattr(job, "tries_decoding", lambda plan: asked.append(plan.settings.try_decoding) or False)
    routes.start_large()
    routes.merits["small"] = 0.5
    train()
    assert [tries for route, tries in zip(routes.built, asked, strict=True) if route == "small"] == [False, True]

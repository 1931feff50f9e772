"""Findings, training, and a round of learning from the review."""

import json
import signal
from contextlib import contextmanager

import pytest
from apps import THINGS, InThisThread, opened, thing
from media_samples import image_bytes, noise
from shops import shop_rows
from support import write_csv

import graftlm
from graftlm.app import jobs, trainer
from graftlm.app.processes import Stopped
from graftlm.training.plan import presets
from graftlm.training.routes import likely


def test_findings_are_in_plain_words_and_training_leaves_broken_rows_out(lm, tmp_path):
    rows = [thing("small", colour) | {"price": str(n), "shop": "north"} for n, colour in enumerate([*THINGS] * 4)]
    rows[0]["text"], rows[1]["price"] = "", "cheap"
    with opened(tmp_path / "workspace", write_csv(tmp_path / "a.csv", rows), lm=lm, steps=4) as app:
        choice = {"sheet": 1, "targets": [app.state["sheets"][0]["likely_target"]]}
        assert "constant" in app.post("columns", **choice)["left_out"]["shop"]
        app.post("inspect", **(choice := choice | {"inputs": ["colour", "price:number"]}))
        found = app.work()["jobs"]["inspect"]["result"]
        said = json.dumps(found)
        assert "1 row has no text yet" in said and "a.csv, row 2 (line 3), column 'price'" in said
        assert found["seconds"] >= 0 and "--" not in said and "sheets" not in said
        app.post("train", **choice)
        state = app.work()
        progress = state["jobs"]["train"]["progress"]
        assert (progress["done"], progress["total"], progress["samples"][-1]["step"]) == (4, 4, 4)
        assert state["models"][0]["about"].items() >= {"inputs": ["colour", "price"], "rows": 10, "lm": "llama"}.items()
        assert app.counts == {"empty": 1, "kept": 11}
        app.post("train", sheet=1, targets=["absent"])
        assert "has no column 'absent'" in app.state["jobs"]["train"]["error"]


@pytest.mark.slow
def test_a_round_learns_the_corrections_and_either_model_can_be_kept(app, monkeypatch):
    monkeypatch.setattr(trainer, "OF_THE_MACHINE", (*trainer.OF_THE_MACHINE, "lr"))  # A tiny LM needs a high rate.
    monkeypatch.setattr(trainer, "ROUND_STEPS", (30, 30))
    assert "Approve at least" in app.refused(f"{app.review}/learn")[1]
    app.write()
    corrections = {2: "the small blue sky.", 3: "the small green grass.", 5: "the large blue sky."}
    for number, text in corrections.items():
        app.edit(number, text, approve=True)
    app.post(f"{app.review}/learn")
    [comparison] = app.work()["comparisons"]
    # The old model may have seen row 1, which has a text, and the new one has seen the corrected rows.
    assert [row["number"] for row in comparison["rows"]] == [4, 6] and app.state["model"] == comparison["old"]
    assert [comparison["rows"][1][side]["texts"]["text"].split()[0] for side in ("old", "new")] == ["a", "the"]
    outcome = app.state["models"][1]["about"]["outcome"]
    assert outcome["rows"] == 2 and outcome["new"]["style"] > outcome["old"]["style"] and outcome["better"] == "new"
    assert app.send("DELETE", f"models/{comparison['old']}").status_code == 409
    app.post(f"models/{comparison['new']}/choose", keeps_new=False)
    new = graftlm.load(app.workspace.folder / app.state["models"][1]["folder"])
    assert 0 < new.decoding["min_new_tokens"] < len(new.score(thing("small", "blue"), corrections[2]).tokens)
    for side, word in (("new", "the"), ("old", "a")):
        app.post(f"models/{comparison[side]}/use")
        assert app.work()["comparisons"] == []
        app.write("unapproved")
        assert app.row(6)["texts"]["text"].split()[0] == word
        assert {number: app.row(number)["texts"]["text"] for number in corrections} == corrections
    assert app.send("DELETE", f"models/{comparison['new']}").status_code == 200
    assert list(app.workspace.folder.glob("models/*")) == []


def test_texts_that_would_be_cut_are_a_finding(lm, sheet, tmp_path):
    with opened(tmp_path / "workspace", sheet, lm=lm, max_target_tokens=2) as app:
        app.post("inspect", sheet=1, targets=["text"], inputs=["size"])
        assert "In 1 row, the model has room only" in json.dumps(app.work()["jobs"]["inspect"]["result"]["findings"])


@pytest.mark.slow
def test_a_round_takes_every_sheet_with_its_own_pictures_and_holds_rows_back(lm, tiny_encoder, tmp_path, monkeypatch):
    def load(first, texts):
        lines = "".join(f"{n}.png,{text}\n" for n, text in enumerate(texts))
        pictures = {f"photos/{n}.png": image_bytes(noise(first + n, (16, 16))) for n in range(len(texts))}
        app.post(app.upload({"a.csv": f"photo,text\n{lines}", **pictures}))

    monkeypatch.setattr(trainer, "ROUND_STEPS", (1, 1))
    with opened(tmp_path / "workspace", lm=lm, steps=1, kinds={"image": {"model": tiny_encoder("dinov2")}}) as app:
        load(0, ["one", "two", ""])
        app.post("train", sheet=1, targets=["text"])
        app.work()
        app.edit(3, "three", approve=True)
        load(10, [""] * 4)
        app.work()
        for number in range(1, 5):
            app.edit(number, f"dog {number}", approve=True)
        app.post(f"{app.review}/learn")
        state = app.work()
        [held] = state["comparisons"][0]["rows"]
        assert state["models"][1]["about"]["rows"] == 4
        assert held["new"]["texts"] is not None
        table = trainer._approved_table(
            app.workspace, app.workspace.get("jobs", state["jobs"]["learn"]["id"])["request"]
        )
        assert held["texts"]["text"] not in table.cells("text")
        assert len({path.rpartition("photos")[0] for path in table.cells("photo")}) == 2


@pytest.fixture
def cut(monkeypatch):
    """While `cut.error` is set, that ends a training after its second step. `cut.shown` has the steps shown."""
    progress = jobs.JobProgress.progress

    @contextmanager
    def stoppable():
        try:
            yield
        except KeyboardInterrupt:
            raise cut.error from None

    def cut(self, title, done, total):
        progress(self, title, done, total)
        if title == "Training":
            cut.shown.append(done)
            if done == 2 and cut.error:
                signal.raise_signal(signal.SIGINT)

    def run(app, route, **body):  # Only the main thread gets signals, and a route runs in another.
        job = app.post(route, **body)["job"]
        trainer.run_job(app.workspace, job, app.worker.settings, stoppable)
        return job

    cut.error, cut.shown, cut.run = None, [], run
    monkeypatch.setattr(jobs.JobProgress, "progress", cut)
    monkeypatch.setattr(InThisThread, "start_training", lambda *_: None)
    return cut


@pytest.mark.slow
def test_closing_the_app_keeps_the_checkpoint_and_the_model_in_use(judge, things, sheet, lm, tmp_path, cut):
    with opened(tmp_path / "workspace", sheet, things, lm=lm, steps=4) as app:
        app.edit(2, "a second text", approve=True)
        cut.error = KeyboardInterrupt
        job = cut.run(app, "train", sheet=1, targets=["text"], inputs=["size", "colour"])
        state = app.work()
        assert (state["jobs"]["train"]["error"], state["model"], len(state["models"])) == (trainer.PAUSED, 1, 1)
        cut.error = None
        app.edit(3, "approved meanwhile", approve=True)
        cut.run(app, f"training/{job}/retry")
        state = app.work()
        assert cut.shown == [0, 1, 2, 2, 3, 4] and state["models"][1]["about"]["rows"] == 2
        assert (state["model"], state["comparisons"][0]["new"]) == (1, 2)
        assert {row["number"] for row in state["comparisons"][0]["rows"]} == {3, 4, 5, 6}


@pytest.mark.slow
def test_a_training_whose_rows_have_changed_starts_again_and_says_so(things, sheet, lm, tmp_path, cut):
    with opened(tmp_path / "workspace", sheet, things, lm=lm, steps=3) as app:
        cut.error = KeyboardInterrupt
        job = cut.run(app, "train", sheet=1, targets=["text"], inputs=["size"])
        cut.error = None
        app.correct(1, size="large")
        cut.run(app, f"training/{job}/retry")
        assert cut.shown[3:] == [0, 1, 2, 3] and "starts again" in app.state["jobs"]["train"]["progress"]["warnings"][0]


@pytest.mark.slow
def test_a_stopped_round_says_how_far_it_got_and_a_later_training_leaves_its_comparison_open(app, lm, cut):
    app.write()
    for number in (2, 3):
        app.edit(number, f"my text {number}", approve=True)
    app.on_row(5, "approve")
    cut.error = Stopped
    cut.run(app, f"{app.review}/learn")
    assert app.work()["models"][1]["about"]["stopped"] == {"step": 2, "steps": 12}
    app.worker.settings.update(lm=lm)
    cut.run(app, "train", sheet=1, targets=["text"], inputs=["size"])
    assert [each["new"] for each in app.work()["comparisons"]] == [3, 2] and app.state["model"] == 1
    app.post("models/3/choose", keeps_new=True)
    assert [each["new"] for each in app.work()["comparisons"]] == [2] and app.state["model"] == 3


@pytest.mark.slow
def test_training_compares_its_candidates_as_the_command_does(judge, lm, parrot, tmp_path, monkeypatch):
    offered = presets.Preset(instructed=True, lm=parrot("Do come!")), presets.Preset(lm=lm, why="it is small")
    monkeypatch.setattr(presets, "PRESETS", (*offered, *(each for each in presets.PRESETS if not each.lm)))
    for key, value in {"steps": 2, "decoding": {"max_new_tokens": 4}, "teach": False}.items():
        monkeypatch.setitem(likely.SMALL.settings, key, value)
    monkeypatch.setattr("apps.TOY", {"device": "cpu"})
    with opened(tmp_path / "workspace", write_csv(tmp_path / "a.csv", shop_rows(30))) as app:
        app.post("train", sheet=1, targets=["text"])
        comparison = app.work()["models"][0]["about"]["comparison"]
        assert comparison["routes"].keys() == {"small", "examples"} and comparison["chosen"] in comparison["routes"]

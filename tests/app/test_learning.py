"""Findings, training, and a round of learning from the review."""

import json

import pytest
from apps import THINGS, opened, thing
from media_samples import image_bytes, noise
from support import write_csv

import graftlm
from graftlm.app import trainer


def test_findings_are_in_plain_words_and_training_leaves_broken_rows_out(lm, tmp_path):
    rows = [thing("small", colour) | {"price": str(n), "shop": "north"} for n, colour in enumerate([*THINGS] * 4)]
    rows[0]["text"], rows[1]["price"] = "", "cheap"
    with opened(tmp_path / "workspace", write_csv(tmp_path / "a.csv", rows), lm=lm, steps=4) as app:
        choice = {"sheet": 1, "targets": [app.state["sheets"][0]["likely_target"]]}
        app.post("inspect", **choice)
        assert "constant" in app.work()["jobs"]["inspect"]["result"]["left_out"]["shop"]
        app.post("inspect", **(choice := choice | {"inputs": ["colour", "price:number"]}))
        found = app.work()["jobs"]["inspect"]["result"]
        said = json.dumps(found)
        assert "1 row has no text yet" in said and "a.csv, row 2 (line 3), column 'price'" in said
        assert found["seconds"] >= 0 and "--" not in said and "sheets" not in said
        app.post("train", **choice)
        state = app.work()
        progress = state["jobs"]["train"]["progress"]
        assert (progress["done"], progress["total"], progress["samples"][-1]["step"]) == (4, 4, 4)
        assert state["models"][0]["about"] == {"inputs": ["colour", "price"], "targets": ["text"], "rows": 10}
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
    comparison = app.work()["comparison"]
    # The old model may have seen row 1, which has a text, and the new one has seen the corrected rows.
    assert [row["number"] for row in comparison["rows"]] == [4, 6] and app.state["model"] == comparison["old"]
    assert [comparison["rows"][1][side]["texts"]["text"].split()[0] for side in ("old", "new")] == ["a", "the"]
    assert app.send("DELETE", f"models/{comparison['new']}").status_code == 409
    new = graftlm.load(app.workspace.folder / app.state["models"][1]["folder"])
    assert 0 < new.decoding["min_new_tokens"] < len(new.score(thing("small", "blue"), corrections[2]).tokens)
    for side, word in (("new", "the"), ("old", "a")):
        app.post(f"models/{comparison[side]}/use")
        assert app.work()["comparison"] is None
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
        [held] = state["comparison"]["rows"]
        assert (state["comparison"]["learned"], state["models"][1]["about"]["rows"]) == (4, 4)
        assert held["new"]["texts"] is not None
        table = trainer._approved_table(app.workspace, state["jobs"]["learn"]["request"])
        assert held["texts"]["text"] not in table.cells("text")
        assert len({path.rpartition("photos")[0] for path in table.cells("photo")}) == 2

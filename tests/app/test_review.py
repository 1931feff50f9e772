import sqlite3

import pytest
from apps import NASTY, opened
from support import COLOURS, train, write_csv

import graftlm
from graftlm.app import rows
from graftlm.app.workspace import Workspace
from graftlm.app.writer import Writer
from graftlm.engine.check import Selection
from graftlm.evaluation.intervals import wilson

pytestmark = pytest.mark.slow


def test_it_writes_what_the_command_does_and_rows_to_look_at_come_first(app, things, sheet):
    assert app.counts == {"empty": 5, "kept": 1}
    app.post(f"{app.review}/write")
    assert app.worker.step() and app.counts == {"pass": 1, "waiting": 4, "kept": 1}  # The first text comes alone.
    app.work()
    assert [(row["number"], row["state"]) for row in app.rows()][:3] == [(4, "look"), (2, "pass"), (3, "pass")]
    for result in graftlm.load(things).generate(sheet, only_missing=True, check=True, quiet=True):
        row = app.row(result.row + 1)
        assert (row["texts"]["text"], row["problems"]) == (result.text, [each.as_json() for each in result.problems])
    assert app.row(1)["texts"] is None and app.state["review"]["pass_means"] == [result.pass_means]


def test_a_newly_required_phrase_supports_the_texts_that_have_it(app):
    app.edit(2, "a small blue sky. Parking is free.")
    app.work()
    assert app.row(2)["state"] == "look"
    app.set_rules(require=["Parking is free."])
    app.work()
    assert app.row(2)["problems"] == []


def test_an_undo_brings_back_no_pass_that_rested_on_a_dropped_phrase(app):
    app.write()
    app.set_rules(require=["Parking is free."])
    app.work()
    app.edit(2, "a small blue sky. Parking is free.")
    app.work()
    assert app.row(2)["state"] == "pass"
    app.on_row(2, "approve")
    app.set_rules()
    app.work()
    app.post(f"{app.review}/undo")
    app.work()
    assert app.row(2)["state"] == "look"


def test_a_text_shows_before_its_verdict_and_does_not_pass_until_then(app, monkeypatch):
    seen = []

    def stop_meanwhile(check, *args):
        app.post(f"{app.review}/stop")
        seen.append(app.row(2))
        return after(check, *args)

    after = Selection.after
    monkeypatch.setattr(Selection, "after", stop_meanwhile)
    app.write()
    assert [(row["texts"]["text"], row["state"]) for row in seen] == [("a small blue sky.", "checking")]
    assert app.counts == {"pass": 1, "empty": 4, "kept": 1}


def test_filters_and_pages(app, monkeypatch):
    app.write()
    app.edit(2, "Straße 100% " + NASTY)
    app.work()

    def numbers(**query):
        return [row["number"] for row in app.rows(**query)]

    assert numbers(state="pass") == [3, 5, 6]
    assert numbers(search="STRASSE") == numbers(search="%") == numbers(search=NASTY) == [2]
    assert numbers(search="green large") == [6] and numbers(search="own words") == [1] == numbers(search="001")
    assert 4 in numbers(kind=app.row(4)["problems"][0]["kind"]) and numbers(kind="rule") == []
    monkeypatch.setattr(rows, "PAGE_ROWS", 4)
    first = app.get(f"{app.review}/rows")
    app.on_row(4, "approve")  # It moves behind the rows that are still to come, and none of those is skipped.
    assert (first["total"], numbers(seen=",".join(str(row["id"]) for row in first["rows"]))) == (6, [6, 1])


def test_an_edit_is_checked_and_its_problem_is_marked(app):
    assert app.edit(2, "a small blue sky for 12 days.")["state"] == "checking"
    assert app.post(f"{app.review}/approve-passed")["count"] == 0
    app.work()
    row = app.row(2)
    assert "12 days" in [row["texts"]["text"][slice(*problem["span"])] for problem in row["problems"]]
    for texts, advice in (({"text": " "}, "is empty"), ({"text": "x" * 40_000}, "Shorten"), ({"other": "x"}, "text")):
        assert advice in app.refused(f"rows/{row['id']}/edit", revision=row["revision"], texts=texts)[1]


def test_two_edits_of_one_row_do_not_overwrite_each_other(app):
    seen = app.row(2)
    app.edit(2, "first")
    app.tab = "second"
    for action, body in (("edit", {"texts": {"text": "second"}}), ("approve", {}), ("write", {})):
        response = app.send("POST", f"rows/{seen['id']}/{action}", json={"revision": seen["revision"], **body})
        assert (response.status_code, response.json()["error"]["row"]["texts"]) == (409, {"text": "first"})
    app.edit(2, "second")
    app.tab = "first"
    assert "changed in another tab" in app.post(f"{app.review}/undo")["message"]
    assert app.row(2)["texts"] == {"text": "second"}


def test_approved_and_edited_texts_are_never_overwritten(app, monkeypatch):
    write = Writer.write

    def approve_meanwhile(writer, numbers, *args):
        if 2 in numbers:
            app.edit(2, "typed while it wrote", approve=True)
        return write(writer, numbers, *args)

    monkeypatch.setattr(Writer, "write", approve_meanwhile)
    app.write()
    app.edit(3, "only edited")
    app.write("unapproved")
    row = app.row(2)
    assert app.refused(f"rows/{row['id']}/write", revision=row["revision"])[0] == 409
    assert [app.row(number)["texts"]["text"] for number in (2, 3)] == ["typed while it wrote", "only edited"]


def test_candidates_writing_again_and_undo_step_by_step(app):
    app.write()
    first = app.row(2)["texts"]
    app.on_row(2, "candidates")
    app.work()
    others = [candidate["texts"]["text"] for candidate in app.row(2)["candidates"]]
    assert len({first["text"], *others}) == 4
    seen = [first]
    for _ in range(2):
        app.on_row(2, "write")
        app.work()
        assert app.row(2)["texts"] not in seen
        seen.append(app.row(2)["texts"])
    approved = app.post(f"{app.review}/approve-passed")["count"]
    assert app.counts["approved"] == approved >= 3 and app.row(4)["state"] == "look"
    for texts in (seen[2], seen[1], seen[0]):
        app.post(f"{app.review}/undo")
        assert app.row(2)["texts"] == texts and "approved" not in app.counts
    assert app.refused(f"{app.review}/undo")[0] == 409


def test_rules_flag_old_texts_and_bind_new_ones(app):
    app.write()
    app.on_row(5, "approve")
    app.edit(2, "no banned word")
    app.set_rules(ban=["sky"])
    assert app.work()["review"]["rules"] == {"text": {"ban": ["sky"]}}
    app.post(f"{app.review}/undo")  # The text that comes back was never checked against the rule.
    app.work()
    for number, state in ((2, "look"), (5, "approved")):
        row = app.row(number)
        assert (row["state"], row["texts"]["text"][slice(*row["problems"][0]["span"])]) == (state, "sky")
    app.write("look")
    assert "sky" not in app.row(2)["texts"]["text"]
    for rules, advice in (({"require": ["{absent}"]}, "no such column"), ({"ban": ["a"], "require": ["a"]}, "ban")):
        app.set_rules(**rules)
        state = app.work()
        assert advice in state["jobs"]["rules"]["error"] and "--" not in state["jobs"]["rules"]["error"]
        assert state["review"]["rules"] == {"text": {"ban": ["sky"]}}


def test_the_sample_cannot_be_skipped_and_shows_texts_as_the_model_wrote_them(app):
    app.write()
    app.edit(2, "corrected before it was drawn")
    read = {}
    while sample := app.post(f"{app.review}/sample")["sample"]:
        assert app.post(f"{app.review}/sample")["sample"] == sample
        read[sample["number"]] = sample["texts"]["text"]
        app.post(f"samples/{sample['id']}", is_right=sample["number"] not in (2, 3))
    assert read.keys() == {2, 3, 5, 6} and read[2] == "a small blue sky."
    assert [app.row(number)["state"] for number in (3, 5)] == ["look", "approved"]
    app.write("look")  # Writing the wrong text again does not take it out of the sample.
    assert app.state["review"]["trust"] == {"passed": 4, "read": 4, "right": 2, "interval": list(wilson(0.5, 4))}
    app.post(f"{app.review}/undo"), app.post(f"{app.review}/undo")
    assert app.state["review"]["trust"]["read"] == 3


def test_wilsons_interval_is_the_published_one():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998, table 1.
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_a_full_disk_refuses_the_edit_and_loses_nothing(app, monkeypatch):
    app.edit(2, "saved")
    connect = Workspace.connect

    def without_room(workspace):
        (connection := connect(workspace)).execute("PRAGMA max_page_count = 1")
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "connect", without_room)
        row = app.row(2)
        status, message = app.refused(f"rows/{row['id']}/edit", revision=row["revision"], texts={"text": "x" * 30_000})
        assert (status, "Free some space" in message, app.row(2)) == (507, True, row)
    assert app.edit(2, "x" * 30_000)["revision"] == row["revision"] + 1
    with sqlite3.connect(app.workspace.folder / "workspace.sqlite") as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_several_targets_keep_their_kinds_and_a_broken_row_is_flagged(lm, tmp_path):
    known = [{"weight": "1,5", "count": "7", "text": "a cat"}, {"weight": "20,5", "count": "12", "text": "a dog"}]
    train(
        known * 4,
        lm,
        target=["count:number", "text"],
        input="weight:number",
        out=tmp_path / "model",
        steps=20,
        summary_rows=0,
    )
    new = [
        {"weight": weight, "count": count, "text": ""} for weight, count in (("1.250", "3"), ("heavy", ""), ("2,5", ""))
    ]
    with opened(tmp_path / "workspace", write_csv(tmp_path / "new.csv", new), tmp_path / "model") as app:
        assert (
            app.worker.wanted.writer._parse([1], True)[0][1]["weight"] == "1250"
        )  # The third row shows the decimal mark.
        app.write()
        assert app.row(1)["texts"]["count"] == "3"
        [problem] = app.row(2)["problems"]
        assert problem["kind"] == "broken" and problem["message"].startswith("new.csv, row 2 (line 3), column 'weight'")
        row = app.row(3)
        texts = {"count": "12,5", "text": "a cat"}
        assert "no plain number" in app.refused(f"rows/{row['id']}/edit", revision=row["revision"], texts=texts)[1]
        app.on_row(3, "edit", texts=texts | {"count": "5"}, approve=True)
        app.work()
        assert app.download()[0].decode().splitlines()[3] == '"2,5",5,a cat'


def test_a_cell_with_only_a_picture_is_the_sheets_own_text(lm, tmp_path):
    train(COLOURS, lm, out=tmp_path / "model", strip_html=True, steps=1, summary_rows=0, decoding={"max_new_tokens": 2})
    picture = "<p><img src=a.png></p>"
    sheet = write_csv(tmp_path / "a.csv", [{"colour": "red", "text": picture}, {"colour": "blue", "text": "<p></p>"}])
    with opened(tmp_path / "workspace", sheet, tmp_path / "model") as app:
        assert app.counts == {"empty": 1, "kept": 1}
        app.write()
        app.on_row(1, "approve")
        assert f"red,{picture}" in app.download()[0].decode()

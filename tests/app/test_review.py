import re
import sqlite3

import pytest
from apps import NASTY, opened
from support import COLOURS, train, write_csv

import graftlm
from graftlm.app import rows
from graftlm.app.workspace import Workspace
from graftlm.app.writer import Writer
from graftlm.engine.check import Selection

pytestmark = pytest.mark.slow


def test_it_writes_what_the_command_does_and_rows_to_look_at_come_first(app, things, sheet):
    assert app.counts == {"empty": 5, "kept": 1}
    app.post(f"{app.review}/write")
    assert app.worker.step() and app.counts == {"pass": 1, "waiting": 4, "kept": 1}  # The first text comes alone.
    app.work()
    assert [(row["number"], row["state"]) for row in app.rows()][:2] == [(4, "look"), (2, "pass")]
    for result in graftlm.load(things).generate(sheet, only_missing=True, check=True, quiet=True):
        row = app.row(result.row + 1)
        assert row["texts"]["text"] == result.text
        assert [each["message"] for each in row["problems"]] == [each.message for each in result.problems]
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
    assert app.sweep() == 0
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
    approved = app.sweep()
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


def test_a_text_that_was_marked_wrong_never_comes_back_as_passed(app, monkeypatch):
    app.write()
    wrong = app.on_row(2, "reject")["texts"]
    app.write("look")
    assert app.row(2)["texts"] != wrong
    monkeypatch.setattr(Writer, "others", lambda *_: [])  # The model has no other text.
    app.write("unapproved")
    assert (app.row(2)["texts"], app.row(2)["problems"][0]["kind"]) == (wrong, "rejected")
    assert app.on_row(2, "approve")["problems"] == []


def test_a_doubted_claim_has_its_closest_cell_and_its_sentence_is_written_again(app):
    app.edit(2, text := "a small blue sky. Its colour is green. The end.")
    app.work()
    [(index, found)] = [each for each in enumerate(app.row(2)["problems"]) if "sentence" in each[1]]
    assert (text[slice(*found["sentence"])], found["closest"]) == (
        "Its colour is green.",
        {"column": "colour", "text": "blue"},
    )
    app.on_row(2, "candidates", problem=index)
    app.work()
    row = app.row(2)
    *rewritten, shortened = (each["texts"]["text"] for each in row["candidates"])
    assert (row["texts"]["text"], shortened) == (text, "a small blue sky. The end.")
    assert rewritten and all(
        re.fullmatch(r"a small blue sky\. .+ The end\.", each) and each != text for each in rewritten
    )
    assert app.edit(2, "a small blue sky.")["candidates"] is None
    assert app.refused(f"rows/{row['id']}/candidates", revision=row["revision"] + 1, problem=index)[0] == 409


def test_rules_flag_the_sheets_own_texts_and_the_download_names_approved_ones_that_break_them(app):
    app.write()
    app.on_row(2, "approve")
    app.set_rules(ban=["own", "sky"])
    assert app.work()["review"]["breaking"] == 1 and (app.row(1)["state"], app.row(1)["texts"]) == ("flagged", None)
    assert "breaks one of your rules in row 2." in app.download()[1]["notes"][0]
    app.set_rules()
    app.work()
    assert (app.row(1)["state"], app.row(5)["state"], app.download()[1]["notes"]) == ("kept", "pass", [])
    assert app.workspace.all("SELECT score FROM rows WHERE number = 5")[0]["score"] > 0.5


def test_one_tabs_rules_are_not_overwritten_by_anothers(app):
    app.set_rules(ban=["sky"])
    for _ in ("while they are checked", "once they are saved"):
        assert app.refused(f"{app.review}/rules", rules={"text": {"max_chars": 9}}, seen={})[0] == 409
        app.work()
    app.set_rules(max_chars=3, require=["grass"])
    assert "max_chars" not in (error := app.work()["jobs"]["rules"]["error"]) and "limit is 3" in error


def test_no_unapproved_text_takes_the_place_of_the_sheets_own(app):
    app.write("kept"), app.write()
    content, made = app.download(unapproved=True)
    assert content.decode().splitlines()[1] == "001,small,red,my own words,"
    assert made["texts"] == 5 and "own text stays in row 1," in made["notes"][0]
    assert "my own words,a small red apple.,pass" in app.download(unapproved=True, new_column=True)[0].decode()
    app.on_row(1, "approve")
    assert "my own words" not in app.download(unapproved=True)[0].decode()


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
        assert app.counts["failed"] == 1  # It does not count as written.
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

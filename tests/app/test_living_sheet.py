"""Corrected cells, newer copies of a sheet, and sheets and models that are named or removed."""

import datetime
import io

import openpyxl
import pyarrow.parquet
import pytest
from apps import NASTY, opened, workbook
from media_samples import image_bytes, noise
from support import train

from graftlm.app.copies import matched

HEADER = "code,size,colour,text\n"


def messages(row):
    return " ".join(problem["message"] for problem in row["problems"])


def test_a_corrected_cell_reopens_its_row_alone_and_reaches_the_model_and_the_download(app):
    app.write()
    app.sweep()
    seen = app.row(2)
    app.correct(2, colour="green")
    assert "corrected cell" in app.refused(f"{app.review}/download")[1]
    app.correct(3, code=NASTY)  # The model does not read it.
    app.work()
    assert [app.row(number)["state"] for number in (2, 3, 5)] == ["look", "approved", "approved"]
    assert "“colour” was “blue”" in messages(row := app.row(2)) and row["cells"]["colour"] == "green"
    assert app.refused(f"rows/{seen['id']}/approve", revision=seen["revision"])[0] == 409
    app.post(f"{app.review}/undo"), app.on_row(2, "write")
    app.work()
    assert (app.on_row(2, "approve")["texts"]["text"], app.row(2)["problems"]) == ("a small green grass.", [])
    assert "002,small,green,a small green grass." in (lines := app.download()[0].decode()) and "DROP TABLE" in lines


def test_one_tabs_correction_is_not_overwritten_by_anothers(app):
    app.correct(2, colour="green")
    response = app.send("POST", "sheets/1/rows/2", json={"cells": {"colour": "red"}, "seen": {"colour": "blue"}})
    assert (response.status_code, response.json()["error"]["cells"]["colour"]) == (409, "green")
    assert app.refused("sheets/1/rows/9", cells={"colour": "red"}, seen={})[0] == 404


def test_a_workbooks_cells_keep_their_types_and_a_formula_is_refused(app):
    day = datetime.datetime(2026, 1, 2)
    content = workbook(["size", "colour", "price", "day", "sum", "text"], ["small", "red", 3, day, "=1+1"])
    app.post(app.upload({"a.xlsx": content}))
    app.correct(1, price="4.5", day="2026-02-03", size="=large")
    with pytest.raises(AssertionError, match="formula"):
        app.correct(1, sum="3")
    app.work()
    app.edit(1, "mine", approve=True)
    cells = openpyxl.load_workbook(io.BytesIO(app.download()[0])).active[2]
    assert [cell.value for cell in cells] == ["=large", "red", 4.5, day.replace(month=2, day=3), "=1+1", "mine"]
    app.correct(1, day="2026-02-04")
    assert app.get("sheets/2/rows")["rows"][0]["cells"]["day"] == "2026-02-04" and app.work()["review"]
    assert [cell.data_type for cell in cells[::4]] == ["s", "f"]


def test_a_newer_copy_keeps_the_approvals_of_unchanged_rows_and_marks_the_others(app):
    app.write()
    app.edit(3, "my small green one", approve=True)
    app.sweep()
    lines = [
        "007,large,red,",  # It is new.
        "006,large,green,a large green grass.",  # It has the approved text, as in a download.
        "003,small,green,",
        "002,large,blue,",
        "005,large,blue,typed in the sheet",
    ]
    app.post(app.upload({"things (1).csv": HEADER + "\n".join(lines)}))
    state = app.work()
    assert [app.row(number)["state"] for number in range(1, 6)] == ["empty", "approved", "approved", "look", "look"]
    assert app.row(3)["texts"]["text"] == "my small green one" and "“size” was “small”" in messages(app.row(4))
    assert "keep 2 texts and 2 approvals, and 2 rows were marked" in state["review"]["notes"][0]
    assert state["review"]["lesson"]["corrected"] == 1
    assert "typed in the sheet" in app.download(unapproved=True)[0].decode()
    app.post("sheets/1/use")
    assert app.work()["review"]["newer"] == 2 and app.counts["approved"] == 4


def test_an_excerpt_in_between_loses_no_approval_and_adds_its_own(app, sheet):
    app.write()
    app.edit(6, "corrected", approve=True), app.sweep()
    lines = sheet.read_text().splitlines()
    app.post(app.upload({"excerpt.csv": "\n".join([lines[0], lines[4]])}))
    assert app.work()["review"]["lesson"]["corrected"] == 1
    app.edit(1, "mended in the excerpt", approve=True)
    app.post(app.upload({"whole.csv": "\n".join(lines)}))
    assert app.work()["review"]["lesson"]["corrected"] == 2 and app.counts == {"approved": 5, "kept": 1}
    assert app.row(4)["texts"]["text"] == "mended in the excerpt"


def test_a_deleted_text_does_not_come_back_and_a_row_cannot_be_emptied(app):
    app.on_row(1, "approve")
    app.correct(1, text="")
    app.work()
    assert app.row(1)["state"] == "look"
    with pytest.raises(AssertionError, match="would empty row 6"):
        app.correct(6, code="", size="", colour="")


def test_an_emptied_cell_leaves_a_parquet_column_its_type(app):
    table = pyarrow.table({"size": ["small"] * 2, "colour": ["red"] * 2, "price": [3, 4], "text": ["", ""]})
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    app.post(app.upload({"a.parquet": content.getvalue()}))
    app.correct(1, price=""), app.correct(2, price="5")
    app.work()
    app.edit(1, "mine", approve=True)
    assert pyarrow.parquet.read_table(io.BytesIO(app.download()[0]))["price"].to_pylist() == [None, 5]


def test_another_sheet_with_the_same_ids_takes_nothing(app):
    app.write()
    app.post(app.upload({"other.csv": HEADER + "".join(f"00{n},huge,pink,\n" for n in range(1, 7))}))
    assert app.work()["review"]["notes"] == [] and app.counts == {"empty": 6}


def test_rows_without_a_key_are_paired_in_order_and_then_by_their_place():
    old = {1: {"a": "x", "b": "1"}, 2: {"a": "x", "b": "1"}, 3: {"a": "x", "b": "2"}, 4: {"a": "x", "b": "2"}}
    assert matched(old, old | {3: old[1] | {"b": "3"}}) == {1: 1, 2: 2, 4: 3}
    assert matched(old, old | {4: old[1] | {"b": "3"}}) == {1: 1, 2: 2, 3: 3, 4: 4}


@pytest.mark.slow
def test_a_picture_has_changed_if_its_content_has(lm, tiny_encoder, tmp_path):
    def load(*seeds):
        pictures = {f"{n}.png": image_bytes(noise(seed, (16, 16))) for n, seed in enumerate(seeds)}
        app.post(app.upload({"a.csv": "photo,code,text\n0.png,a,one\n1.png,b,two\n", **pictures}))

    with opened(tmp_path / "workspace", lm=lm, steps=1, kinds={"image": {"model": tiny_encoder("dinov2")}}) as app:
        load(1, 2)
        app.post("train", sheet=1, targets=["text"])
        app.work()
        app.edit(1, "first", approve=True), app.edit(2, "second", approve=True)
        load(1, 3)
        app.work()
        assert app.row(1)["state"] == "approved" and "was another file" in messages(app.row(2))


def test_sheets_and_models_are_named_and_removed(app, things):
    app.edit(2, "mine", approve=True)
    seen, folder = app.row(3), app.workspace.folder
    app.post("sheets/1/name", name=NASTY), app.post("models/1/name", name=" Shop ")
    assert [app.state[key][0]["name"] for key in ("sheets", "models")] == [NASTY, "Shop"]
    assert app.download()[1]["name"] == "things.csv" and app.refused("sheets/1/name", name=" ")[0] == 422
    assert app.send("DELETE", "sheets/1").status_code == 200
    assert (app.work()["sheet"], app.state["review"], list(folder.glob("sheets/*"))) == (None, None, [])
    assert not any(
        app.workspace.all(f"SELECT 1 FROM {table}") for table in ("rows", "actions", "changes", "sheet_rows")
    )
    app.post(app.upload({"new.csv": HEADER + "1,small,red,\n" * 3}))
    app.work()
    assert app.refused(f"rows/{seen['id']}/write", revision=seen["revision"])[0] == 404  # No new row has its id.
    assert app.send("DELETE", "models/1").status_code == 200
    assert (app.work()["models"], app.state["model"], (things / "graftlm.json").exists()) == ([], None, True)


@pytest.mark.parametrize(
    ("sheet", "target"),
    [
        ("SKU,price\nAB 1,3\n", ""),
        ("SKU,blurb\nAB 1,A light shoe for long runs in summer.\n", "blurb"),
        ("SKU,story,Description\nAB 1,A light shoe for long runs in summer.,\n", "Description"),
    ],
)
def test_only_a_column_of_texts_is_proposed_for_writing(sheet, target, tmp_path):
    with opened(tmp_path / "workspace") as app:
        app.post(app.upload({"a.csv": sheet}))
        assert app.state["sheets"][0]["likely_target"] == target


def test_a_corrected_cell_inside_a_packed_column_is_unpacked_again(lm, tmp_path):
    rows = [{"about": f"size={size},colour={c}", "text": c} for size in ("s", "l") for c in ("red", "blue")] * 3
    train(rows, lm, out=tmp_path / "model", steps=1, summary_rows=0)
    (sheet := tmp_path / "a.csv").write_text('about,text\n"size=s,colour=red",\n')
    with opened(tmp_path / "workspace", sheet, tmp_path / "model") as app:
        app.correct(1, about="size=l,colour=red")
        app.work()
        assert app.row(1)["cells"]["size"] == "l" and "size=s" in sheet.read_text()

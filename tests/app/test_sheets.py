"""Bringing a sheet in, and getting it back."""

import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest
from apps import NASTY, opened, workbook
from media_samples import image_bytes, noise, sound_bytes, tone
from PIL import Image

import graftlm
from graftlm.app import sheets, uploads
from graftlm.app.wording import FIXES, worded
from graftlm.core.errors import DataError, Remark

SHEET = b"size,colour,text\nsmall,red,\n"


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.fixture
def empty(tmp_path):
    with opened(tmp_path / "inner" / "workspace") as app:
        yield app


def test_pictures_and_sounds_come_as_a_zip_or_a_folder(empty, tmp_path):
    (outside := tmp_path / "private.png").write_bytes(image_bytes(noise(2)))
    table = f"photo,clip,text\na.png,a.wav,one\nb.png,a.wav,two\nb.png,a.wav,three\n{outside},a.wav,four\n".encode()
    files = {"shop/x/a.png": image_bytes(noise(1, (30, 20))), "shop/x/b.png": b"no picture", "__MACOSX/._a.csv": b""}
    files["sounds/a.wav"] = sound_bytes(tone(0.1))
    for upload in ({"all.zip": zipped(files | {"shop/a.csv": table})}, files | {"a.csv": table}):
        rows = empty.get(f"sheets/{empty.post(empty.upload(upload))['sheet']}/rows")["rows"]
        (photo, broken), clip = (row["cells"]["photo"]["files"][0] for row in rows[:2]), rows[0]["cells"]["clip"]
        assert Image.open(io.BytesIO(empty.send("GET", f"media/{photo}").content)).size == (30, 20)
        assert empty.send("GET", f"media/{clip['files'][0]}").content == files["sounds/a.wav"]
        assert "not an image" in empty.send("GET", f"media/{broken}").text
        assert rows[3]["cells"]["photo"] == str(outside)  # It is shown as text, and has no address.


@pytest.mark.parametrize(
    "name", ["../x.csv", "a/../../../../x.csv", "..\\x.csv", "C:x.csv", "a/NUL.csv", "{tmp}/x.csv"]
)
def test_no_name_leads_out_of_the_upload(empty, tmp_path, name):
    name = name.format(tmp=tmp_path)
    assert "no safe name" in empty.refused(empty.upload({"a.zip": zipped({"a.csv": SHEET, name: b"x"})}))[1]
    response = empty.send("PUT", f"uploads/{empty.post('uploads')['id']}", params={"name": name}, content=b"x")
    assert response.status_code == 422 and list(tmp_path.rglob("*.csv")) == []


def test_the_limits_hold_for_what_a_zip_unpacks_to(empty, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BYTES", 10_000)
    monkeypatch.setattr(sheets, "MAX_ROWS", 3)
    assert empty.refused(empty.upload({"a.zip": zipped({"a.csv": b"x" * 20_000})}))[0] == 413
    place = f"uploads/{empty.post('uploads')['id']}"
    assert empty.send("PUT", place, params={"name": "a.csv"}, content=iter([b"x" * 6000] * 2)).status_code == 413
    assert list(empty.workspace.folder.rglob("*.csv")) == []
    assert empty.refused(empty.upload({"a.csv": b"a,b\n" + b"1,2\n" * 4})) == (
        413,
        "a.csv has 4 rows, and the limit is 3. Split it.",
    )


def test_errors_say_what_to_do_on_the_page_and_keep_the_upload(empty):
    book = openpyxl.Workbook()
    for tab in (book.active, book.create_sheet("Winter")):
        tab.append(["size", "text"]), tab.append(["small", tab.title])
    book.save(content := io.BytesIO())
    load = empty.upload({"book.xlsx": content.getvalue(), "other.csv": SHEET})
    assert empty.refused(load)[1] == "There are several sheets: book.xlsx, other.csv. Choose one."
    message = empty.refused(load, file="book.xlsx")[1]
    assert message.startswith("book.xlsx has several") and message.endswith("“Tab” under Reading options.")
    sheet = empty.post(load, file="book.xlsx", reading={"sheet": "Winter"})["sheet"]
    assert empty.get(f"sheets/{sheet}/rows")["rows"][0]["cells"]["text"] == "Winter"
    empty.post(empty.upload({"two.csv": b"Details,Values,\n" + SHEET}), reading={"column": "size"})
    assert empty.state["sheets"][-1]["columns"] == ["size", "colour", "text"]
    assert "no sheet among" in empty.refused(empty.upload({"a.png": b"x"}))[1]
    assert "Make the zip again" in empty.refused(empty.upload({"a.zip": b"x"}))[1]


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Cannot read {}/sheets/0123456789abcdef/a.csv: it is gone.", "Cannot read a.csv: it is gone."),
        ("Saved to {0}/models/1. {0} is full.", "Saved to models/1. The workspace is full."),
        ("It is offline. Connect once. Or run `graftlm export`. Bring that folder.", "It is offline. Connect once."),
        ("--input does not name it", ""),
        ("It was unpacked (a guess: --kind a:text keeps it). --as-is packed turns that off.", "It was unpacked."),
        ("It is unclear. Write it as 1250, or train with --kind COL:label.", "It is unclear. Write it as 1250."),
        ("The disk is full. Set GRAFTLM_CACHE. See `graftlm inspect`.", "The disk is full."),
        (
            DataError("Row 2: '--x' is no number.", "Mend it. Or add --skip-broken."),
            "Row 2: '--x' is no number. Mend it.",
        ),
        (
            DataError("There is no a.png.", "Add --media.", "missing_file"),
            f"There is no a.png. {FIXES['missing_file']}",
        ),
        (
            Remark("It has ; between cells.", "Pass --separator.", "separator"),
            f"It has ; between cells. {FIXES['separator']}",
        ),
    ],
)
def test_messages_get_the_pages_own_fix_and_lose_folders_and_flags(message, shown, tmp_path):
    folder = tmp_path / "a (b)"
    assert worded(message.format(folder) if type(message) is str else message, folder) == shown


@pytest.mark.parametrize(
    "fault",
    [
        "Row 2: 'a cable (see --help) in red' is no number.",
        "Row 2: 'Use it. --force wipes all; or, or --not' is no number.",
        r"""Row 2: 'it\'s 5" (--x), or --y' is no number.""",
        "Row 2 is wrong. It has 'a long text; --all of it cut sh... as its size.",
        "“size. --x” is no list.",
        "--new.csv has no rows.",
        "shop --final (--b).csv has no rows.",
        "There is no {0}.csv, and no {0}-pictures.",
    ],
)
def test_a_users_own_words_stay_as_they_are(fault, tmp_path):
    error = DataError(fault := fault.format(tmp_path), "Mend it, or add --skip-broken.")
    assert worded(error, tmp_path) == f"{fault} Mend it."


def test_the_library_has_each_code_that_the_page_words():
    files = [path for path in Path(graftlm.__file__).parent.rglob("*.py") if path.name != "wording.py"]
    source = "".join(path.read_text("utf-8") for path in files)
    assert [code for code in FIXES if f'"{code}"' not in source] == []


def test_the_pages_own_fixes_arrive_with_notes_findings_and_broken_rows(lm, tiny_encoder, tmp_path):
    photos = [*(f"{n}.png" for n in range(6)), "https://127.0.0.1/a.png"]
    lines = "".join(f"{photo},wörd {n % 2},a text {n}\n" for n, photo in enumerate(photos))
    pictures = {f"{n}.png": image_bytes(noise(n, (4, 4))) for n in range(5)}
    with opened(tmp_path / "workspace", lm=lm, kinds={"image": {"model": tiny_encoder("dinov2")}}) as app:
        app.post(app.upload({"a.csv": f"photo,word,text\n{lines}".encode("cp1252"), **pictures}))
        assert FIXES["encoding"] in app.state["sheets"][0]["notes"][0]
        app.post("inspect", sheet=1, targets=["text"], inputs=["photo:image", "word"])
        said = json.dumps(app.work()["jobs"]["inspect"])
    assert FIXES["missing_file"] in said and FIXES["url"] in said
    assert "--" not in said and str(tmp_path) not in said


def test_a_sheet_that_lacks_an_input_is_named(app):
    app.post(app.upload({"new.csv": b"size,color,text\nsmall,red,\n"}))
    state = app.work()
    assert state["review"] is None and state["jobs"]["prepare"]["error"].startswith("new.csv has no column 'colour'")


def test_a_csv_comes_back_with_only_its_approved_cells_changed(app):
    lines = [
        "code;size;colour;text",
        "007;small;red;<p>mine</p>",
        "1,50;small;blue;",
        ";;;",
        "=1+1;large;red;",
        "NA;large;blue;",
    ]
    app.post(app.upload({"new.csv": "\r\n".join([*lines, ""]).encode()}))
    app.work()
    app.write()
    assert "No text is approved" in app.refused(f"{app.review}/download")[1]
    app.on_row(1, "approve"), app.on_row(2, "approve"), app.edit(4, "=SUM(A1)", approve=True)
    content, made = app.download()
    lines[2], lines[4] = lines[2] + "a small blue sky.", lines[4] + "'=SUM(A1)"
    assert (content.decode(), made["name"]) == ("\r\n".join([*lines, ""]), "new.csv")
    assert "apostrophe" in made["notes"][0]
    content = app.download(unapproved=True, new_column=True)[0].decode().splitlines()
    assert (content[0], content[5]) == (f"{lines[0]};text_generated;text_status", f"{lines[5]};a large blue sky.;pass")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_csv_keeps_its_titles_quotes_and_encoding(app, encoding):
    before = 'Früh,,,\n\n"note","size","colour","text"\n"é, ""x""\nmore","small","red",""\n"","large","red",\n\n'
    app.post(app.upload({"new.csv": before.encode(encoding)}))
    app.work()
    app.edit(1, 'a "grün", one', approve=True)
    after = before.replace('"red",""', '"red","a ""grün"", one"')
    assert app.download()[0] == after.encode(encoding)
    app.edit(2, "猫", approve=True)
    content, made = app.download()
    assert content == after.replace('"red",\n', '"red",猫\n').encode("utf-8-sig" if made["notes"] else encoding)
    assert bool(made["notes"]) == (encoding == "cp1252")


def test_an_approved_answer_takes_the_place_of_a_conversations_own(lm, tmp_path):
    def talk(answer):
        turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": answer}]
        return json.dumps({"messages": turns}) + "\n"

    (tmp_path / "talks.jsonl").write_text(talk("apple") + talk("rose").replace("red", "blue"))
    with opened(tmp_path / "workspace", tmp_path / "talks.jsonl", lm=lm, steps=1) as app:
        app.post("train", sheet=1, targets=["messages"])
        app.work()
        app.on_row(1, "edit", texts={"messages": "cherry"}, approve=True)
        assert app.download()[0].decode() == talk("cherry") + talk("rose").replace("red", "blue")


def test_a_workbook_comes_back_with_its_other_parts_byte_for_byte(app):
    book = openpyxl.Workbook()
    for row in (["Spring range"], [], ["size", "colour", "text"], ["small", "red"], ["large", "blue"]):
        book.active.append(row)
    book.active["A4"].font = openpyxl.styles.Font(bold=True)
    book.create_sheet("Notes").append(["=1+1"])
    book.save(before := io.BytesIO())
    app.post(app.upload({"range.xlsx": before.getvalue()}), reading={"sheet": "Sheet"})
    app.work()
    app.edit(2, "=" + NASTY, approve=True)
    after = io.BytesIO(app.download()[0])
    cells = openpyxl.load_workbook(after).active
    assert [cells[at].value for at in ("A1", "C4", "C5")] == ["Spring range", None, "=" + NASTY]
    assert cells["A4"].font.bold and cells["C5"].data_type == "s"
    old, new = zipfile.ZipFile(before), zipfile.ZipFile(after)
    changed = {name for name in old.namelist() if old.read(name) != new.read(name)}
    assert changed <= {"xl/worksheets/sheet1.xml", "xl/workbook.xml"}


def test_a_zip_from_a_mac_keeps_its_names(empty):
    files = {"cafXX.png": image_bytes(noise(1)), "a.csv": "photo,text\ncafé.png,one\n".encode()}
    upload = {"all.zip": zipped(files).replace(b"cafXX", "café".encode())}
    [row] = empty.get(f"sheets/{empty.post(empty.upload(upload))['sheet']}/rows")["rows"]
    assert empty.send("GET", f"media/{row['cells']['photo']['files'][0]}").headers["content-type"].startswith("image/")


def test_a_formula_in_a_target_cell_leaves_only_its_row_out_of_the_download(app):
    app.post(app.upload({"a.xlsx": workbook(["size", "colour", "text"], ["small", "red", "=A2"], ["large", "blue"])}))
    app.work()
    app.edit(1, "one", approve=True), app.edit(2, "two", approve=True)
    content, made = app.download()
    assert [cell.value for cell in openpyxl.load_workbook(io.BytesIO(content)).active["C"]] == ["text", "=A2", "two"]
    assert made["texts"] == 1 and FIXES["protected_cell"] in made["notes"][0]

import datetime
import decimal
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.styles import Font

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import check_writable, write_table

EXTENSIONS = ["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "csv.gz", "jsonl.xz"]
PIECES = [*"a ,;|\t\n\r\"'=é猫🙂\0\x1b\u2028<&", "\r\n", "_x000D_", "_x0041_", "007", "NA"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def rewrite(folder, name, content, columns, out=None):
    (folder / name).write_bytes(content.encode())
    write_table(read_table(folder / name), folder / (out or name), columns)
    return (folder / (out or name)).read_bytes().decode()


@pytest.mark.parametrize("extension", EXTENSIONS)
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(cells=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4))
def test_text_survives_a_round_trip(tmp_path_factory, extension, cells):
    path = tmp_path_factory.getbasetemp() / f"round-trip.{extension}"
    rows = [{"first": first, "second": second} for first, second in cells]
    write_table(read_table(rows), path, {"new": ["x"] * len(rows)})
    found = [{column: cell or "" for column, cell in row.items()} for row in read_table(path).rows]
    assert found == [row | {"new": "x"} for row in rows]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_none_leaves_a_cell_as_it_is(tmp_path, extension):
    path = tmp_path / f"t.{extension}"
    write_table(read_table([{"a": "1", "text": "old"}, {"a": "2"}]), path, {})
    write_table(read_table(path), path, {"text": [None, "new"]})
    assert read_table(path).cells("text") == ["old", "new"]
    assert list(tmp_path.iterdir()) == [path]


def test_csv_keeps_its_layout(tmp_path):
    found = rewrite(tmp_path, "t.csv", "\ufeff;price\r\n0;59,90\r\n\r\n1;007\r\n", {"text": ["a;b", None, "c"]})
    assert found == '\ufeff;price;text\r\n0;59,90;"a;b"\r\n\r\n1;007;c\r\n'
    assert rewrite(tmp_path, "t.tsv", "a\tb\n1\t2\n", {}, out="o.csv") == "a,b\n1,2\n"


def test_csv_guards_only_new_formulas(tmp_path, capsys):
    found = rewrite(tmp_path, "t.csv", "a\n=1\n2\n3\n", {"text": ["=SUM(A1)", "-5", "@home"]})
    assert found == "a,text\n=1,'=SUM(A1)\n2,-5\n3,'@home\n"
    assert "2 new cell(s)" in capsys.readouterr().err


def test_json_keeps_digits_absent_keys_and_wrapper(tmp_path):
    row = '{"a": 0.12345678901234567890, "b": [1.50, 1e400, 123456789012345678901], "c": "\\ud83d"'
    found = rewrite(tmp_path, "t.jsonl", row + "}\n{}\n", {"text": ["=x", None]})
    assert found == row + ', "text": "=x"}\n{"text": null}\n'
    found = rewrite(tmp_path, "t.json", '{"v": 1, "rows": [{"a": 1}]}', {"text": ["x"]})
    assert found == '{"v": 1, "rows": [{"a": 1, "text": "x"}]}'


def test_parquet_keeps_types(tmp_path):
    path = tmp_path / "t.parquet"
    arrow = pa.table(
        {
            "small": pa.array([1], pa.int8()),
            "weight": pa.array([59.9], pa.float32()),
            "price": [decimal.Decimal("1.50")],
            "photo": [{"bytes": b"raw", "path": "a.jpg"}],
        }
    )
    pq.write_table(arrow, path)
    assert read_table(path).cells("weight") == [59.9]
    write_table(read_table(path), path, {"text": ["x"]})
    assert pq.ParquetFile(path).read().equals(arrow.append_column("text", pa.array(["x"])))


def test_parquet_writes_a_mixed_column_as_text(tmp_path, capsys):
    write_table(read_table([{"a": 1}, {"a": "x"}, {}]), tmp_path / "t.parquet", {})
    assert read_table(tmp_path / "t.parquet").cells("a") == ["1", "x", None]
    assert "column 'a'" in capsys.readouterr().err


def test_new_workbook_keeps_values_and_runs_nothing(tmp_path):
    row = {"a": 0.1 + 0.2, "b": True, "c": datetime.datetime(2024, 1, 2), "d": "=1+1", "e": "#N/A", "id": 10**18 + 1}
    write_table(read_table([row]), tmp_path / "t.xlsx", {})
    table = read_table(tmp_path / "t.xlsx")
    assert (table.rows, table.notes) == ([row | {"id": str(row["id"])}], [])


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    page = book.active
    for row in (["Range"], [], ["price", "double"], [2, "=A4*2"], [], [3, '=""']):
        page.append(row)
    page["B3"].font = Font(bold=True)
    book.create_sheet("Notes")["A1"] = "keep"
    book.save(tmp_path / "draft.xlsx")
    # openpyxl stores no results of formulas, so they are put in as Excel would.
    with zipfile.ZipFile(tmp_path / "draft.xlsx") as draft, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as final:
        for name in draft.namelist():
            part = draft.read(name).replace(b"<v/>", b"<v></v>").replace(b"<v />", b"<v></v>")
            part = part.replace(b"A4*2</f><v>", b"A4*2</f><v>4").replace(b'<c r="B6"', b'<c r="B6" t="str"')
            final.writestr(name, part)
    return tmp_path / "t.xlsx"


def test_workbook_keeps_everything_else(workbook):
    write_table(read_table(workbook, Reading(sheet="Sheet")), workbook, {"text": ["=1+1", "gap", " a\r\n"]})
    assert read_table(workbook, Reading(sheet="Sheet")).rows == [
        {"price": 2, "double": 4, "text": "=1+1"},
        {"price": None, "double": None, "text": "gap"},
        {"price": 3, "double": None, "text": " a\r\n"},
    ]
    book = openpyxl.load_workbook(workbook)
    page = book["Sheet"]
    assert (page["A1"].value, page["B4"].value, book["Notes"]["A1"].value) == ("Range", "=A4*2", "keep")
    assert page["C4"].data_type == "s"
    assert page["C3"].font.bold
    streamed = openpyxl.load_workbook(workbook, read_only=True)
    assert streamed["Sheet"].max_column == 3
    streamed.close()


def test_a_formula_is_not_overwritten(workbook):
    with pytest.raises(GraftError, match=r"line 4.*formula"):
        write_table(read_table(workbook, Reading(sheet="Sheet")), workbook, {"double": ["x", None, None]})


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("t.xlsx", "x" * 32_768, "32,768 characters"),
        ("t.csv", b"raw", "bytes"),
        ("t.csv", "\ud83d", "half of a character"),
        ("t.jsonl", object(), "cannot hold"),
        ("t.parquet", object(), "cannot hold"),
    ],
    ids=["long", "bytes", "surrogate", "object in json", "object in parquet"],
)
def test_an_unfit_cell_is_named_and_the_old_file_stays(tmp_path, name, cell, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(GraftError, match=f"row 1, column 'a'.*{message}"):
        write_table(read_table([{"a": cell}]), tmp_path / name, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_failed_rename_leaves_nothing_behind(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(GraftError, match="Permission denied"):
        write_table(read_table([{"a": 1}]), tmp_path / "t.csv", {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("t.doc", "extension"), ("t.xlsx.gz", "extension"), ("no/t.csv", "no folder"), ("", "a folder")],
)
def test_check_writable(tmp_path, name, message):
    with pytest.raises(GraftError, match=message):
        check_writable(tmp_path / name)


def test_a_filled_key_comes_before_the_added_ones(tmp_path):
    written = rewrite(tmp_path, "t.jsonl", '{"a": 1, "b": "x"}\n{"a": 2}\n', {"b": [None, "y"], "c": [None, "z"]})
    assert written == '{"a": 1, "b": "x", "c": null}\n{"a": 2, "b": "y", "c": "z"}\n'

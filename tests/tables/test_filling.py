"""Filling a user's file changes the asked cells, and nothing else."""

import gzip
import json
import random
import re
import zipfile

import openpyxl
import pytest
from chunking import in_chunks
from openpyxl.worksheet.formula import ArrayFormula

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.destination import Destination
from graftlm.tables.io import writers
from graftlm.tables.io.readers import read_table
from graftlm.tables.layouts.base import Wanted
from graftlm.tables.shaping import open_table

NAMES = ["name", "note", "text"]
WORDS = {
    "utf-8": ["猫🙂", "Mütze", "25 €"],
    "utf-8-sig": ["猫🙂", "Mütze"],
    "utf-16": ["猫🙂", "Mütze"],
    "utf-16-be": ["Mütze"],
    "cp1252": ["Mütze für Kinder", "große Tasche"],
    "cp1251": ["Шерстяная шапка", "Кожаная сумка"],
    "cp932": ["黄色い長袖のシャツ", "ポーチと表"],
}
ODD = ["007", "NA", " padded ", 'a "b" c', "a,b;c", "tab\there", "two\nlines", "two\r\nlines", "{[", "\\", "x|y"]


def fill(path, columns, out=None, during=lambda: None, **options):
    destination = Destination(read_table(path, Reading(**options), NAMES, whole=False), out or path)
    during()
    return destination.write(columns)


def random_cells(rng, words):
    """Returns rows, a text for some of their blanks, and perhaps a new column."""
    cell = lambda: " ".join([rng.choice(words), *rng.sample(ODD, rng.randrange(3))])  # noqa: E731
    rows = [[f"item {n}", cell(), rng.choice([cell(), ""])] for n in range(rng.randint(3, 9))]
    columns = {"text": [cell() if not row[2] and rng.random() < 0.8 else None for row in rows]}
    return rows, columns | ({"new": [rng.choice([cell(), None]) for _ in rows]} if rng.random() < 0.5 else {})


def untidy_csv(rng):
    """Returns a file, the columns to write into it, and the file as it must then be."""
    encoding, separator, end = rng.choice(list(WORDS)), rng.choice(",;\t"), rng.choice(["\n", "\r\n", "\r\r\n"])
    rows, columns = random_cells(rng, WORDS[encoding])

    def typed(cell, always=False):
        needs = always or any(character in cell for character in f'{separator}"\r\n')
        return '"' + cell.replace('"', '""') + '"' if needs else cell

    top = rng.choice(["", f"Spring range{end}", f"Info{separator}Version=1{end}{end}", f"sep={separator}{end}"])
    always, added = rng.random() < 0.3, ["new"] * ("new" in columns)
    header = [typed(name, always) for name in NAMES]
    old, new = [header], [header + added]
    for index, row in enumerate(rows):
        if index and rng.random() < 0.15:
            old, new = [*old, header], [*new, header + added]
        old.append(cells := [typed(cell, always or (bool(cell) and rng.random() < 0.2)) for cell in row])
        text = cells[2] if columns["text"][index] is None else typed(columns["text"][index])
        new.append([*cells[:2], text, *(typed(columns[name][index] or "") for name in added)])
    bottom = rng.choice(["", end, end * 3, f"{end}\x1a"])
    old, new = ((top + end.join(map(separator.join, lines)) + bottom).encode(encoding) for lines in (old, new))
    return rng.choice(["a.csv", "a.tsv"]), old, columns, new


def untidy_json(rng):
    rows, columns = random_cells(rng, WORDS["utf-8"])
    style = rng.choice([{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])
    shapes = {
        "lines": lambda rows: rows,
        "list": lambda rows: rows,
        "wrapped": lambda rows: {"version": 1.5, "result": {"items": rows, "next": None}},
        "keyed": lambda rows: {f"k{n}": row for n, row in enumerate(rows)},
        "columns": lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
        "pandas": lambda rows: {key: {str(n): row[key] for n, row in enumerate(rows)} for key in rows[0]},
        "split": lambda rows: {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]},
    }
    shape, end, encoding = rng.choice(list(shapes)), rng.choice(["\n", "\r\n"]), rng.choice(["utf-8-sig", "utf-16"])
    old = [dict(zip(NAMES, row, strict=True)) | {"price": "PRICE"} for row in rows]
    new = [
        row | {name: cells[n] for name, cells in columns.items() if cells[n] is not None or name == "new"}
        for n, row in enumerate(old)
    ]
    if shape in ("columns", "pandas") and "new" in columns:  # A whole new column has no neighbour to be spaced like.
        style = {}

    def spelled(rows):
        values = rows if shape == "lines" else [shapes[shape](rows)]
        text = "".join(json.dumps(value, ensure_ascii=False, **style) + "\n" for value in values)
        return text.replace('"PRICE"', "59.900").replace("\n", end).encode(encoding)

    return "a.jsonl" if shape == "lines" else "a.json", spelled(old), columns, spelled(new)


@pytest.mark.parametrize("untidy", [untidy_csv, untidy_json])
def test_a_fill_keeps_every_other_byte(tmp_path, untidy):
    for seed in range(80):
        name, old, columns, new = untidy(rng := random.Random(seed))
        pack, unpack, suffix = rng.choice([(bytes, bytes, "")] * 4 + [(gzip.compress, gzip.decompress, ".gz")])
        (path := tmp_path / f"{seed}{name}{suffix}").write_bytes(pack(old))
        with in_chunks(2, large_above=rng.choice([0, 1000])):
            fill(path, columns)
        assert unpack(path.read_bytes()) == new, seed


def test_a_fill_keeps_the_rest_of_a_workbook(tmp_path):
    for seed in range(10):
        rows, columns = random_cells(rng := random.Random(seed), WORDS["utf-8"])
        book, top = openpyxl.Workbook(), rng.choice([[], [["Spring range"], []]])
        for row in [*top, NAMES, *rows]:
            book.active.append([cell.replace("\r", "") or None for cell in row])
        book.create_sheet("Notes")["B2"] = "keep"
        book.save(path := tmp_path / f"{seed}.xlsx")
        before, old = read_table(path, expect=NAMES).rows, path.read_bytes()
        fill(path, columns)
        for name, cells in columns.items():
            for row, cell in zip(before, cells, strict=True):
                row[name] = cell or row.get(name)
        assert read_table(path, expect=NAMES).rows == before
        (tmp_path / "old").write_bytes(old)
        with zipfile.ZipFile(tmp_path / "old") as first, zipfile.ZipFile(path) as second:
            changed = {name for name in first.namelist() if first.read(name) != second.read(name)}
        assert changed <= {"xl/workbook.xml", "xl/worksheets/sheet1.xml"}
        assert openpyxl.load_workbook(path).active["A1"].value == (top or [NAMES])[0][0]


@pytest.mark.parametrize(
    ("name", "old", "text", "new"),
    [
        ("a.csv", b"name,text\nhat,\n", "schön", "\ufeffname,text\nhat,schön\n".encode()),
        ("a.csv", "name,text\nöl,\n".encode(), "schön", "name,text\nöl,schön\n".encode()),
        ("a.csv", b"name,text\rhat,\r", "x", b"name,text\rhat,x\r"),
        ("a.csv", b"name,size\nhat,1,\n", "x", b"name,size,text\nhat,1,x,\n"),
        ("a.csv", b"name\nhat, red\n", "x", b'name,text\n"hat, red",x\n'),
        ("a.csv", b'name, size, text\nhat, "S, M", ""\n', "x", b'name, size, text\nhat, "S, M",x\n'),
        ("a.csv", b"```csv\nname,text\nhat,\n```\n", "x", b"```csv\nname,text\nhat,x\n```\n"),
        ("a.tsv", b'name\ttext\n"Big" hat\t\n', 'a "b"', b'name\ttext\n"Big" hat\ta "b"\n'),
        ("a.tsv", b'name\ttext\n"Big" hat\t\n', "a\tb", b'name\ttext\n"""Big"" hat"\t"a\tb"\n'),
        ("a.csv", b'{"name": "hat"}\n', "x", b'{"name": "hat", "text": "x"}\n'),
        ("a.jsonl", b'{" text ":null, "n":NaN}', "x", b'{" text ":"x", "n":NaN}'),
        ("a.jsonl", b'{"name": "Gr\xf6\xdfe"}', "猫", b'{"name": "Gr\xf6\xdfe", "text": "\\u732b"}'),
    ],
)
def test_rarer_files_keep_their_form(tmp_path, name, old, text, new):
    (path := tmp_path / name).write_bytes(old)
    fill(path, {"text": [text]})
    assert path.read_bytes() == new
    assert read_table(path).cells("text") == [text]


def test_a_file_without_a_header_gets_one_only_with_a_new_column(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"hat,\r\ncap,\r\n")
    fill(path, {"text": [None, "x"]}, header=["name", "text"])
    assert path.read_bytes() == b"hat,\r\ncap,x\r\n"
    fill(path, {"new": ["y", None]}, header=["name", "text"])
    assert path.read_bytes() == b"name,text,new\r\nhat,,y\r\ncap,x,\r\n"


def test_a_character_with_two_spellings_keeps_its_own(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"name,text\n\xfb\xfc,a\nb,\n")
    fill(path, {"text": [None, "x"]}, encoding="cp932")
    assert path.read_bytes() == b"name,text\n\xfb\xfc,a\nb,x\n"


def test_coco_gains_an_annotation(tmp_path):
    images, note = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}], {"id": 7, "image_id": 1}
    coco = {"info": {}, "images": images, "annotations": [note | {"caption": "A cat"}]}
    (path := tmp_path / "a.json").write_text(json.dumps(coco))
    fill(path, {"caption": [None, "A dog"]})
    coco["annotations"].append({"id": 8, "image_id": 2, "caption": "A dog"})
    assert path.read_text() == json.dumps(coco)


def test_a_guessed_encoding_is_not_converted_in_place(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(old := "name;Größe;text\nhat;M;\n".encode("cp1252"))
    with pytest.raises(GraftError, match=r"'猫', which cp1252 lacks.*--encoding cp1252"):
        fill(path, {"text": ["猫"]})
    assert path.read_bytes() == old
    fill(path, {"text": ["猫"]}, encoding="cp1252")
    assert path.read_bytes() == "name;Größe;text\nhat;M;猫\n".encode("utf-8-sig")


@pytest.fixture
def sheet(tmp_path):
    (path := tmp_path / "a.csv").write_text("name,note,text\nhat,,\ncap,,\nbag,,\n")
    return path


@pytest.mark.parametrize("is_large", [False, True])
def test_changes_during_a_job_are_kept(sheet, monkeypatch, is_large):
    monkeypatch.setattr("graftlm.tables.io.table_file.START_BYTES", 32 if is_large else 1000)
    with in_chunks(2, large_above=0 if is_large else 1000):
        changed = "Title\nname,note,text,stock\nnew,,,1\nbag,soft,,2\nhat,,,\ncap,,,\n"
        fill(sheet, {"text": ["H", None, "B"]}, during=lambda: sheet.write_text(changed))
    assert sheet.read_text() == "Title\nname,note,text,stock\nnew,,,1\nbag,soft,B,2\nhat,,H,\ncap,,,\n"
    assert list(sheet.parent.glob("*.*")) == [sheet]


def test_texts_that_lost_their_place_are_set_aside(sheet, capsys):
    changed = "name,note,text\nhat,,Mine\ncap,,\nbelt,,\n"
    fill(sheet, {"text": ["H", "C", "B"]}, during=lambda: sheet.write_text(changed))
    assert sheet.read_text() == changed.replace("cap,,", "cap,,C")
    assert sheet.with_name("unplaced-a.csv").read_text() == "name,note,text\nhat,,H\nbag,,B\n"
    assert "unplaced-a.csv" in capsys.readouterr().err


def test_a_file_that_was_broken_meanwhile_is_left_alone(sheet):
    with pytest.raises(GraftError, match=r"changed during this job.*unplaced-a\.csv"):
        fill(sheet, {"text": ["H", None, None]}, during=lambda: sheet.write_text('name,text\n"hat'))
    assert sheet.read_text() == 'name,text\n"hat'
    assert read_table(sheet.with_name("unplaced-a.csv")).cells("text") == ["H"]


def test_a_row_that_arrives_while_the_copy_is_written_is_kept(sheet, monkeypatch):
    late, sync = ["belt,,\n"], writers.os.fsync

    def append(descriptor):
        with sheet.open("a") as file:
            file.writelines([late.pop()] if late else [])
        sync(descriptor)

    monkeypatch.setattr(writers.os, "fsync", append)
    fill(sheet, {"text": ["H", None, None]})
    assert read_table(sheet).cells("text") == ["H", "", "", ""]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "xlsx", "parquet"])
@pytest.mark.parametrize("column", ["text", "new"])
def test_two_jobs_on_one_file_keep_both_their_texts(sheet, suffix, column):
    fill(sheet, {}, path := sheet.with_name(f"b.{suffix}"))
    fill(path, {column: ["H", None, None]}, during=lambda: fill(path, {column: [None, "C", None], "note": [*"123"]}))
    assert [(row["note"], row.get(column) or "") for row in read_table(path).rows] == [
        ("1", "H"),
        ("2", "C"),
        ("3", ""),
    ]


def test_only_an_unchanged_output_is_replaced_unasked(sheet):
    out, columns = sheet.with_name("out.csv"), {"text": ["H", "C", "B"]}
    fill(sheet, columns, out)
    fill(out, {"verdict": [*"abc"]})
    fill(sheet, columns, out)
    out.write_text(corrected := out.read_text().replace("H", "Hat"))
    with pytest.raises(GraftError, match=r"out\.csv exists.*--overwrite"):
        fill(sheet, columns, out)
    assert out.read_text() == corrected


def test_a_table_that_was_filled_in_place_is_no_output(sheet):
    fill(sheet, {"text": ["H", "C", "B"]})
    with pytest.raises(GraftError, match="--overwrite"):
        Destination(read_table([{"name": "other"}]), sheet)


def test_an_output_that_someone_else_wrote_meanwhile_stays(sheet):
    out = sheet.with_name("out.csv")
    path = fill(sheet, {"text": ["H", "C", "B"]}, out, during=lambda: out.write_text("theirs"))
    assert (out.read_text(), path.name, read_table(path).cells("text")) == ("theirs", "new-out.csv", ["H", "C", "B"])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_text_goes_into_its_item_of_a_nested_list(tmp_path, suffix):
    def pages(first, second, third):
        return [
            {"title": "A", "parts": [{"qas": [{"answer": "a", "question": "Why?"}, {"answer": "b"} | first]}]},
            {"title": "B", "parts": [{"qas": [{"answer": "c"} | second]}, {"qas": third}]},
        ]

    blank, target = {"question": None}, "parts.qas.question"
    Destination(read_table(pages(blank, blank, [])), path := tmp_path / f"a.{suffix}").write({})
    table, columns = open_table(path, Reading(), [target], Wanted(target)), {target: [None, "b?", "c?", "new?"]}
    Destination(table, flat := tmp_path / "flat.csv").write(columns)
    assert read_table(flat).cells(target) == ["Why?", "b?", "c?", "new?"]
    Destination(table, path).write(columns)
    new = {"question": "new?"} | ({"answer": None} if suffix == "parquet" else {})
    assert read_table(path).rows == pages({"question": "b?"}, {"question": "c?"}, [new])


def fill_field(path, cell):
    path.write_text(json.dumps({"out": {"text": "a"}}) + "\n" + json.dumps({"out": cell}) + "\n")
    Destination(open_table(path, Reading(), [], Wanted("out.text")), path).write({"out.text": [None, "b"]})
    return read_table(path).rows[1]["out"]


def test_a_field_is_not_written_over_something_else(tmp_path):
    with pytest.raises(GraftError, match=r"row 2.*'out' holds something other than an object"):
        fill_field(tmp_path / "a.jsonl", "hand-written")
    assert "hand-written" in (tmp_path / "a.jsonl").read_text()


def test_an_object_that_is_stored_as_text_stays_text(tmp_path):
    assert fill_field(tmp_path / "a.jsonl", '{"price": 1.10}') == '{"price": 1.10, "text": "b"}'
    assert fill_field(tmp_path / "a.jsonl", "{'size': 'M'}") == '{"size": "M", "text": "b"}'


def test_another_file_gets_the_format_of_its_extension(tmp_path):
    (path := tmp_path / "lines.json").write_text('{"name": "hat"}\n{"name": "cap"}\n')
    assert len(json.loads(fill(path, {"text": ["a", "b"]}, tmp_path / "out.json").read_text())) == 2


@pytest.fixture
def guarded(tmp_path):
    """A workbook whose texts have a formula in row 2, a merge over row 4, and an array formula in rows 5 and 6."""
    book = openpyxl.Workbook()
    for row in (["name", "text"], *([f"item {n}"] for n in range(1, 8))):
        book.active.append(row)
    book.active["B3"], book.active["B6"] = '=""', ArrayFormula("B6:B7", '=""')
    book.active.merge_cells("B4:B5")
    book.save(tmp_path / "draft.xlsx")
    with zipfile.ZipFile(tmp_path / "draft.xlsx") as draft, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as final:
        for name in draft.namelist():  # Excel marks a formula whose result is an empty text.
            final.writestr(name, re.sub(rb'<c r="B[36]"', rb'\g<0> t="str"', draft.read(name)))
    return tmp_path / "t.xlsx"


@pytest.mark.parametrize("name", ["t.xlsx", "other.xlsx"])
@pytest.mark.parametrize("is_only_copy", [True, False])
def test_rows_with_protected_cells_are_left_and_named(guarded, capsys, is_only_copy, name):
    destination = Destination(read_table(guarded), out := guarded.with_name(name))
    destination.try_out(columns := {"text": list("abcdefg"), "status": ["new"] * 7})
    destination.write(columns, is_only_copy)
    assert destination.left == [2, 4, 5, 6] and "row 2 (line 3), row 4 (line 5)" in capsys.readouterr().err
    table = read_table(out)
    assert table.cells("text") == ["a", None, "c", "c", None, None, "g"]
    assert table.cells("status") == ["new", None, "new", None, None, None, "new"]
    assert openpyxl.load_workbook(out).active["B3"].value == '=""'
    unplaced = [read_table(path).cells("text") for path in guarded.parent.glob("unplaced-*")]
    assert unplaced == [list("bdef")] * is_only_copy


def test_a_job_that_could_fill_no_row_is_refused_early_and_another_format_takes_all(guarded):
    columns = {"text": [None, "b", *[None] * 5]}
    with pytest.raises(GraftError, match=r"row 2.*formula"):
        Destination(read_table(guarded), guarded).try_out(columns)
    destination = Destination(read_table(guarded), guarded.with_suffix(".csv"))
    assert read_table(destination.write(columns)).cells("text")[1] == "b" and destination.left == []

"""Files that are small on the disk and huge when read, and a disk that is full."""

import errno
import gzip
import json
import os
import tracemalloc
import zipfile

import openpyxl
import pytest
from exports import write
from support import prepare

import graftlm
from graftlm.core.errors import GraftError
from graftlm.engine import table_job
from graftlm.tables.io import table_file
from graftlm.tables.io.binary import xlsx
from graftlm.tables.io.formats import csv
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import write_table


def workbook(path, rows=2, far=None, merged=""):
    sheet = (book := openpyxl.Workbook()).active
    for row in [["a", "text"], *([n, "x"] for n in range(rows))]:
        sheet.append(row)
    if far:
        sheet["XFD1048576"] = far
    book.save(path)
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        merge = f'</sheetData><mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else "</sheetData>"
        for name, content in parts.items():
            new.writestr(name, content.replace(b"</sheetData>", merge.encode()))
    return path


def test_what_lies_far_from_a_sheets_table_is_ignored_or_named(tmp_path):
    assert read_table(workbook(tmp_path / "t.xlsx", far=" ")).length == 2
    assert read_table(workbook(tmp_path / "t.xlsx", merged="G1:Z1048576")).length == 2
    with pytest.raises(GraftError, match="reach to XFD1048576, which spans over the limit"):
        read_table(workbook(tmp_path / "t.xlsx", far="x"))


def test_too_many_cells_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_CELLS", 100)
    monkeypatch.setattr(xlsx, "_parse", None)
    with pytest.raises(GraftError, match="a sheet of over 100 cells"):
        read_table(workbook(tmp_path / "t.xlsx", rows=60))


def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "FREE_UNPACKED_BYTES", 2**20)
    with pytest.raises(GraftError, match=r"t\.csv\.gz unpacks to more than the limit"):
        read_table(write(tmp_path / "t.csv.gz", gzip.compress(b"a,text\n" + b"1,x\n" * 2**21)))
    with zipfile.ZipFile(workbook(tmp_path / "t.xlsx"), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", bytes(2**23))
    with pytest.raises(GraftError, match=r"t\.xlsx unpacks to more than the limit"):
        read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize("cell", ["x" * 300_000, '"' + "x\n" * 150_000 + '"'], ids=["line", "lines"])
def test_a_huge_cell_is_refused_with_its_line(tmp_path, monkeypatch, cell):
    monkeypatch.setattr(csv, "MAX_LINE", 100_000)
    with pytest.raises(GraftError, match=r"line 3.* over 100,000 characters, which is the limit"):
        read_table(write(tmp_path / "t.csv", f"a,text\n1,x\n2,{cell}\n"))


def test_too_many_columns_are_refused(tmp_path):
    names = [f"c{n}" for n in range(17_000)]
    for name, text in {"t.csv": ",".join(names) + "\n1", "t.jsonl": json.dumps(dict.fromkeys(names, 1))}.items():
        with pytest.raises(GraftError, match="over 16,384 columns"):
            read_table(write(tmp_path / name, text))


def test_only_the_start_of_a_long_cell_is_tokenized_and_it_gives_the_same_ids(lm, monkeypatch):
    long = "one two three " * 20_000
    model, plan, _ = prepare(
        [{"a": long, "b": "cat", "text": long[4:] + "x"}],
        lm,
        input=["a", "b"],
        max_source_tokens=20,
        max_target_tokens=9,
    )
    template, lengths, encode = model.template, [], model.template.tokenizer.encode
    monkeypatch.setattr(
        template.tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more)
    )
    item = model.preprocessor.example(plan.dataset.train[0])
    assert max(lengths) < 60_000
    assert item.example.inputs.ids == template.source({"a": long[:999], "b": "cat"}, 20)[0]
    assert item.targets == [template.target(long[4:999])[:9]]
    assert template.target_length(long) == pytest.approx(len(template.target(long)), rel=0.01)


def test_adding_a_column_to_a_workbook_holds_little_for_each_row(tmp_path):
    table = read_table(workbook(tmp_path / "t.xlsx", rows=2000))
    tracemalloc.start()
    write_table(table, tmp_path / "o.xlsx", {"new": ["y"] * 2000})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 2000 and read_table(tmp_path / "o.xlsx").cells("new") == ["y"] * 2000


@pytest.mark.parametrize("name", ["o.csv", "o.xlsx"])
def test_a_full_disk_shows_before_any_text_is_generated(tmp_path, colours, monkeypatch, name):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(table_job, "generate", None)
    with pytest.raises(GraftError, match=r"No space left on device\. Free some space"):
        graftlm.load(colours).generate([{"colour": "red"}], out=tmp_path / name)
    assert list(tmp_path.glob("*o.*")) + list(tmp_path.glob(".graftlm*")) == []

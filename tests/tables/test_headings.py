"""Tables with several heading lines: none is read as a row, and no row is read as one."""

import csv
import re

import openpyxl
import pytest

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import write_table

KEYS = ["item_sku", "colour_name", "width_cm", "height_cm", "long_text"]
LABELS = ["Article", "Shade", "Width", "Height", "Description"]
ROWS = [
    [f"L-{n}", colour, str(20 + n), f"{31 + n}.5", f"This {colour} lamp is {20 + n} cm wide, and lights a desk."]
    for n, colour in enumerate(["red", "blue", "green"] * 3)
]
TITLE, GROUPS = ["Template=lamps", "Version=3", "Keep these rows."], ["Product", "", "Size", "", "Copy"]
PARTS = ["", "", "Width", "Height", ""]
HEADINGS = {
    "title of several cells": ([TITLE, LABELS], LABELS),
    "title as wide as the table": ([["Lamps", "exported", "2024-05-01", "by", "Ann"], LABELS], LABELS),
    "titles and groups": ([["Lamps"], ["Exported", "2024-05-01"], GROUPS, LABELS], LABELS),
    "groups": ([GROUPS, LABELS], LABELS),
    "labels above keys": ([TITLE, LABELS, KEYS], KEYS),
    "labels below keys": ([KEYS, LABELS], KEYS),
    "labels named above keys": ([LABELS, KEYS], LABELS),
    "labels named below keys": ([TITLE, KEYS, LABELS], LABELS),
    "labels in another script": ([KEYS, ["货号", "颜色", "宽度", "高度", "描述"]], KEYS),
    "repeated label": ([TITLE, ["Article", "Shade", "Size", "Size", "Long Text"], KEYS], KEYS),
    "advice": (
        [LABELS, ["Required"] * 5, ["Your code", "Pick one", "A number", "A number", "Say what it is."]],
        LABELS,
    ),
    "units": ([LABELS, ["", "-", "cm", "cm", ""]], LABELS),
    "one group among names": ([["Article", "Shade", "Size", "", "Description"], PARTS], LABELS),
    "names repeated in groups": (
        [["", "Outer", "", "Inner", ""], ["Article", "Shade", "Size", "Size", "Description"]],
        ["Article", "Shade", "Outer Size", "Inner Size", "Description"],
    ),
}


@pytest.fixture(params=["csv", "tsv", "xlsx"])
def save(request, tmp_path):
    def save(lines):
        path = tmp_path / f"lamps.{request.param}"
        if request.param == "xlsx":
            return save_book(path, lines)
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if request.param == "tsv" else ",").writerows(lines)
        return path

    return save


def save_book(path, lines, *merges):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append([cell or None for cell in line])
    for cells in merges:
        book.active.merge_cells(cells)
    book.save(path)
    return path


@pytest.mark.parametrize("name", HEADINGS)
def test_no_heading_is_a_row(save, name):
    headings, columns = HEADINGS[name]
    path = save(headings + ROWS)
    assert read_table(path, expect=columns[-1:]).columns == columns
    for expect in ([], columns[-1:], columns):
        table = read_table(path, expect=expect)
        assert [list(row.values()) for row in table.rows] == ROWS
        assert table.lines[0] == len(headings) + 1


@pytest.mark.parametrize(
    "first",
    [
        ["GIFT", "none", "n/a", "TBD", "Gift card"],
        ["gift_card", "red", "varies", "varies", "Gift card"],
        ["Sample", "gold", "12", "", "Description"],
        ["Article one", "gold", "on request", "", "This lamp is made to order, in any size that you like."],
        ["Shade", "", "", "", ""],
    ],
)
def test_an_odd_first_row_is_a_row(save, first):
    for expect in ([], ["Description"]):
        assert read_table(save([LABELS, first, *ROWS]), expect=expect).lines[0] == 2


@pytest.mark.parametrize(
    ("header", "first", "other"),
    [
        ("street,rooms,floor,text", "Mill Lane,Studio,Ground,", "{} Road,3,2,The {} flat is bright and near the park."),
        ("question,answer", "Hi,Hello", "Where can I buy the {} mug?,The {} mug is sold in all of our shops."),
        ("hotel,city,slogan", "Grand Hotel,Mexico City,Sleep well", "{} Inn,Paris,Stay at {}"),
        ("plan,price,support,text", "Free plan,Free,Forum support,Try it", "{},$9,Email,{} has all that a team needs."),
        ("term,definition", "term,A word with a precise meaning.", "{},{} is a tree that grows by rivers."),
    ],
)
def test_a_first_row_with_a_few_odd_cells_is_a_row(save, header, first, other):
    lines = [header, first, *(other.format(name, name) for name in ("Alder", "Birch", "Cedar", "Elm", "Fir"))]
    assert len(read_table(save([line.split(",") for line in lines]), expect=header.split(",")[-1:]).rows) == 6


def test_a_short_first_text_is_a_row(save):
    reviews = [[name, f"{name} wrote a review that goes on for a good while."] for name in ("Bo", "Cy", "Di")]
    for header in (["name", "review"], ["", "review"]):
        assert len(read_table(save([header, ["Al", "Nice review"], *reviews])).rows) == 4


def test_headings_over_rows_that_lack_their_texts(save):
    table = read_table(save([TITLE, LABELS, KEYS, [*ROWS[0][:-1], ""]]), expect=KEYS[:-1])
    assert (table.columns, table.lines) == (KEYS, [4])


@pytest.mark.parametrize("expect", [[], ["Description"]])
def test_names_merged_down_beside_a_group(tmp_path, expect):
    lines = [["Article", "Shade", "Size", "", "Description"], PARTS, *ROWS]
    table = read_table(save_book(tmp_path / "t.xlsx", lines, "A1:A2", "B1:B2", "C1:D1", "E1:E2"), expect=expect)
    assert (table.columns, table.lines[0], len(table.rows)) == (LABELS, 3, len(ROWS))


def test_the_skipped_heading_is_noted_and_can_be_kept(save):
    path = save([KEYS, LABELS, *ROWS])
    assert "--as-is headings" in read_table(path).notes[0]
    assert read_table(path, Reading(as_is=["headings"])).lines[0] == 2


def test_one_known_name_finds_the_header_below_a_title_of_its_width(save):
    table = read_table(save([["Info", "Version=1"], ["colour", "text"], ["red", ""]]), expect=["colour"])
    assert (table.columns, table.lines) == (["colour", "text"], [3])


def test_headings_stay_headings_once_a_column_is_added(save):
    path = save([TITLE, KEYS, LABELS, *ROWS[:5], KEYS, LABELS, *ROWS[5:]])
    write_table(read_table(path), out := path.with_stem("more"), {"note": ["new"] * len(ROWS)})
    assert [list(row.values()) for row in read_table(out).rows] == [[*row, "new"] for row in ROWS]


UNWRITTEN = [["Alder shoe", "red", ""], ["Birch shoe", "blue", ""], ["Cedar shoe", "green", ""]]


@pytest.mark.parametrize("header", [["name", "colour", "description"], ["Artikel", "Farbe", "Beschreibung"]])
@pytest.mark.parametrize(
    "above",
    [
        [["Spring catalogue", "", "Exported 2026-03-01"]],
        [["Spring catalogue", "Acme Ltd", "Exported 2026-03-01"]],
        [["Spring catalogue", "Draft"]],
        [["Product", "", "Copy"]],
        [["Spring catalogue"], [], ["Product", "", "Copy"]],
    ],
)
def test_titles_over_words_and_missing_texts_are_skipped_and_written_back(save, above, header):
    table = read_table(path := save([*above, header, *UNWRITTEN]))
    assert table.columns == header and "title row(s)" in table.notes[0]
    write_table(table, path, {header[-1]: ["A shoe."] * 3})
    kept = read_table(path, Reading(header=["a", "b", "c"])) if path.suffix == ".xlsx" else None
    first = (
        [cell or "" for cell in kept.rows[0].values()] if kept else re.split("[,\t]", path.read_text().split("\n")[0])
    )
    assert first[: len(above[0])] == above[0]
    assert read_table(path, expect=header[:1]).lines == table.lines


def test_a_group_that_is_named_over_each_of_its_columns(save):
    header = ["name", "colour", "description"]
    assert read_table(save([["Product", "Product", "Copy"], header, *UNWRITTEN])).columns == header


def test_a_merged_title_and_merged_groups(tmp_path):
    lines = [["Spring catalogue", "", "Draft"], [], ["Product", "", "Copy"], ["name", "colour", "text"], *UNWRITTEN]
    table = read_table(save_book(tmp_path / "t.xlsx", lines, "A1:B2", "A3:B3"))
    assert (table.columns, table.lines) == (lines[3], [5, 6, 7])


@pytest.mark.parametrize("other", ["", "This shoe is made for long walks in the hills."])
def test_a_header_with_a_blank_or_repeated_name_is_not_passed_over(save, other):
    rows = [[*row[:2], other if place else "Nice shoe"] for place, row in enumerate(UNWRITTEN)]
    for header in (["name", "", "description"], ["name", "colour", ""], ["name", "at 2026-03-01", "description"]):
        assert read_table(save([header, *rows])).lines == [2, 3, 4]
    for header in (["name", "name", "description"], ["Tuote", "Tuote", "Kuvaus"]):
        with pytest.raises(GraftError, match="two columns are called"):
            read_table(save([header, *rows]))

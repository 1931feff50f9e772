"""Cells reach the LM as people see them, and still count as numbers or dates."""

import datetime

import openpyxl
import pytest
from exports import dataset, pairs
from support import read_csv, train

import graftlm
from graftlm.tables.values.dates import read_date
from graftlm.tables.values.number_formats import shown

MARCH = datetime.datetime(2024, 3, 5, 14, 7, 9)


def column(cells, **settings):
    return dataset([{"x": cell, "text": f"text {n}"} for n, cell in enumerate(cells)], **settings)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$1,300.50", "$5", "-$2.25", "($3.00)", "7"], [1300.5, 5, -2.25, -3, 7]),
        (["1.300,50 €", "5 €", "1.200 €", "9,- €"], [1300.5, 5, 1200, 9]),
        (["$1,200", "$3,400"], [1200, 3400]),
        (["CHF 1'200.50", "CHF 5"], [1200.5, 5]),
        (["13%", "2,5 %", "100%"], [0.13, 0.025, 1]),
        (["2.5 kg", "12kg", "1 KG"], [2.5, 12, 1]),
        (["5 € to 9 €", "7 €"], [5, 7]),
        (["1 star", "4 stars"], [1, 4]),
        (["80 km/h", "5 km/h"], [80, 5]),
    ],
)
def test_a_number_with_a_unit_is_read_as_shown(cells, numbers):
    read = column(cells)
    values = [example.inputs["x"] for example in read.parsed.examples]
    assert (read.schema.inputs["x"][0], values, list(map(float, values))) == ("number", cells, numbers)
    assert column(cells, as_is="formats").schema.inputs["x"][0] != "number"


@pytest.mark.parametrize(
    "cells", [["500 g", "2 kg"], ["$5", "5 €"], ["007", "8"], ["1.2.10", "1.3.11"], ["10-12", "8"]]
)
def test_what_cannot_be_compared_stays_text(cells):
    assert column(cells).schema.inputs["x"][0] in ("label", "text")


def test_a_gap_leaves_a_column_one_of_numbers_and_a_stray_word_is_named(capsys):
    read = column(["1", "2.5", "n/a", "7", "-", "3"])
    assert [example.inputs.get("x") for example in read.parsed.examples] == ["1", "2.5", None, "7", None, "3"]
    assert "'n/a' is read as an empty cell" in capsys.readouterr().err
    [doubt] = column(["1", "2.5", "about 5", "7", "4", "3"]).schema.doubts
    assert "row 3, column 'x': 'about 5' is not a number" in doubt and "--kind x:number" in doubt


def test_labels_that_are_spelled_in_two_ways_are_remarked_on():
    [doubt] = column(["Red", "red.", "Blue", "Red"] * 3).schema.doubts
    assert "'Red' and 'red.' differ only in case" in doubt


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-05",
        "2024-03-05T14:07:09Z",
        "5.3.2024",
        "05/03/24",
        "March 5th, 2024",
        "5. März 2024",
        "5-Mar-24",
        "2024年3月5日",
    ],
)
def test_dates_are_read_as_shown(text):
    assert read_date(text) == MARCH.date()
    assert pairs([{"x": text, "text": "a"}]) == [({"x": text}, ["a"])]
    assert column([text]).schema.inputs["x"][0] == "date"


def test_the_order_of_day_and_month_follows_the_column_or_is_a_marked_guess():
    def first(read):
        [(_, encoder)] = read.columns
        return encoder.describe(["01/02/2024"])["min"], len(read.schema.doubts)

    assert first(column(["01/02/2024", "12/25/2024"])) == ("2024-01-02", 0)
    assert first(unsure := column(["01/02/2024", "03/04/2024"])) == ("2024-02-01", 1)
    assert "--set columns.x.day_first=false" in unsure.schema.doubts[0]
    assert first(column(["01/02/2024", "03/04/2024"], columns={"x": {"day_first": False}})) == ("2024-01-02", 0)
    assert "'30.02.2024' is not a date" in column(["30.02.2024"], kind="x:date").parsed.broken[0].message


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.125, "0%", "13%"),
        (1300.5, '"$"#,##0.00', "$1,300.50"),
        (1300.5, "#,##0.00\\ [$€-407]", "1,300.50 €"),
        (-3, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$(3.00)"),
        (0, '0.00;-0.00;"-"', 0),
        (-2, "0.0;[Red]0.0", "-2.0"),
        (2.675, '0.00 "kg"', "2.68 kg"),
        (5, 'General" cm"', "5 cm"),
        (0.5, "#.0#", ".5"),
        (1234567, '0.0,,"M"', "1.2M"),
        (1500, '[>=1000]0.0,"k";0', "1.5k"),
        (5551234, "000-0000", "555-1234"),
        (12345, "0.00E+00", "1.23E+04"),
        (7.5, "# ?/?", "7 1/2"),
        (0.25, "# ?/16", "4/16"),
        (7, "0", 7),
        (MARCH, "d mmmm yyyy", "5 March 2024"),
        (MARCH, "ddd, dd/mm/yy h:mm AM/PM", "Tue, 05/03/24 2:07 PM"),
        (MARCH, "mm-dd-yy", MARCH),
        (MARCH.time(), "mm:ss", "07:09"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
)
def test_number_formats(value, number_format, text):
    assert shown(value, number_format) == text


def test_a_model_of_a_sheet_shows_new_values_alike_and_writes_the_stored_ones(tmp_path, lm):
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(["off", "until", "text"])
    for n in range(12):
        sheet.append([0.134 + n / 100, datetime.date(2024, 3, 1 + n), f"{13 + n}% off"])
        sheet.cell(n + 2, 1).number_format, sheet.cell(n + 2, 2).number_format = "0%", "d mmm yyyy"
    book.save(path := tmp_path / "t.xlsx")
    assert pairs(path)[0][0] == {"off": "13%", "until": "1 Mar 2024"}
    problems = graftlm.check(path, "text", must_state="off")[0]["problems"]
    assert [problem["kind"] for problem in problems] == ["unchecked"]
    train(path, lm, steps=2, out=tmp_path / "m", for_facts=False)
    model = graftlm.load(tmp_path / "m")
    assert model.inputs == {"off": "number", "until": "date"}
    typed = model.score({"off": 0.134, "until": "2024-03-01"}, "a").logprob
    assert typed == pytest.approx(model.score(path, ["a"] * 12)[0].logprob, abs=1e-4)
    model.generate(path, out=tmp_path / "o.csv", max_new_tokens=1)
    assert list(read_csv(tmp_path / "o.csv")[0].values())[:2] == ["0.134", "2024-03-01"]


def test_entities_in_inputs_are_decoded():
    rows = [{"x": "Tea &amp; cake&trade; ?a=1&copy=2", "text": "a &amp; b"}]
    assert pairs(rows) == [({"x": "Tea & cake™ ?a=1&copy=2"}, ["a &amp; b"])]
    assert pairs(rows, as_is="entities")[0][0]["x"] == rows[0]["x"]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["7, 7.5, 8, 8.5", "8, 8.5, 9, 9.5, 10"], "text"),
        (["7, 7.5, 8, 8.5", "8, 8.5, 9, 9.5", "S, M, L"], "text"),
        (["0.1, 0.7, 0.3, 0.2", "0.5, 0.4, 0.9, 0.1"], "vector"),
        (["[7, 7.5, 8, 8.5]", "[8, 8.5, 9, 9.5, 10]"], "series"),
    ],
)
def test_a_list_of_sizes_is_text(cells, kind):
    assert column(cells).schema.inputs["x"][0] == kind

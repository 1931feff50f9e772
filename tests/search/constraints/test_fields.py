"""Models with several targets."""

import csv
import json
import random

import openpyxl
import pandas as pd
import pytest
from briefly import train_briefly
from records import AIR, APPLE, FRUIT, FRUIT_TARGETS, PLUM, SEARCHES, memorise
from support import EXACT, prepare, train

import graftlm
from graftlm import GraftError
from graftlm.core.records import Codec
from graftlm.evaluation.faithfulness import MetricInputs
from graftlm.evaluation.fields import judge_fields
from graftlm.evaluation.report import Report
from graftlm.tables.schema.fields import Field

pytestmark = pytest.mark.slow

KEYS = [{"key": key} for key in ("one", "two", "three")]


def test_kinds_are_inferred(fruit):
    assert fruit.targets == {"colour": "label", "price": "number", "tags": "list", "size": "object", "text": "text"}
    assert (fruit.target, fruit.inputs) == ("colour", {"key": "text"})


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_every_kind_is_written(fruit, search):
    results = fruit.generate(KEYS, **search)
    assert [result.fields for result in results] == [APPLE, PLUM, AIR]
    assert [result.text for result in results] == ["red", "dark blue", ""]
    assert results[1].probabilities == {
        "colour": pytest.approx(2.718282 ** fruit.score(KEYS[1], "dark blue").logprob, abs=1e-3)
    }


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_pieces_join_to_the_fields(fruit, search):
    texts = {}
    for name, piece in fruit.stream(KEYS[0], fields=True, max_chars=15, **search):
        texts[name] = texts.get(name, "") + piece
    assert texts == {
        "colour": "red",
        "price": "1.5",
        "tags": '["small", "sweet"]',
        "size": '{"w": 7}',
        "text": "A red apple.",
    }
    assert "".join(fruit.stream(KEYS[1], **search)) == "dark blue"


def test_an_untrained_model_writes_only_valid_values(lm):
    model = train_briefly(FRUIT, lm, target=["colour", "price", "tags"], input="key", blank="unknown")
    for result in model.generate(KEYS[0], temperature=1.0, n=12, seed=0, max_new_tokens=200).candidates:
        assert result.fields["colour"] in ("red", "dark blue") and isinstance(result.fields["price"], int | float)
        assert result.verdict == "review" or set(result.fields["tags"]) <= {"small", "sweet", "large"}


def test_rules_go_to_their_targets(fruit):
    result = fruit.generate(KEYS[0], ban=["colour=red"], pattern={"price": "[3-9]"}, max_new_tokens=200)
    assert result.fields["colour"] != "red" and result.fields["price"] in (None, *range(3, 10))
    with pytest.raises(GraftError, match="'colour' cannot all be met: none of its labels"):
        fruit.generate(KEYS[0], pattern="colour=green")
    with pytest.raises(GraftError, match="would cut off the later targets"):
        fruit.generate(KEYS[0], stop=".")


def test_a_field_that_is_too_long_does_not_lose_those_after_it(lm):
    rows = [{"a": key, "one": "The cat is small. It is red.", "two": "A dog."} for key in "xy"]
    model = memorise(rows, lm, target=["one:text", "two:text"], steps=50)
    assert model.generate({"a": "x"}, max_chars={"one": 20}).fields["one"] == "The cat is small."
    result = model.generate({"a": "x"}, max_chars="one=1")
    assert result.fields == {"one": rows[0]["one"], "two": "A dog."}
    assert [(problem.kind, problem["field"]) for problem in result.problems] == [("rule", "one")]


def test_fields_that_the_limit_cuts_are_flagged(fruit):
    result = fruit.generate(KEYS[0], max_new_tokens=12)
    assert (result.fields["size"], result.verdict, result.finish_reason) == (None, "review", "length")


def test_only_missing_keeps_cells_and_writes_the_rest_to_agree(lm, tmp_path):
    pairs = [("cat", "small"), ("dog", "large")]
    rows = [{"a": key, "pet": pet, "size": size} for pet, size in pairs for key in "xy"] * 4
    model = memorise(rows, lm, target=["pet", "size"], steps=100, batch_size=8)
    lines = ["a,pet,size", "x,cat,", "x,dog,", "x,,large", "x,,small", "x,newt,tiny", "y,newt,"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    results = model.generate(tmp_path / "in.csv", only_missing=True, out=tmp_path / "out.csv")
    written = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    assert written[:6] == ["a,pet,size", "x,cat,small", "x,dog,large", "x,dog,large", "x,cat,small", "x,newt,tiny"]
    assert [result.row for result in results] == [0, 1, 2, 3, 5] and results[-1].fields["pet"] == "newt"


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_out_has_a_column_for_each_and_evaluates_as_right(fruit, tmp_path, suffix):
    fruit.generate(KEYS, out=(out := tmp_path / f"out.{suffix}"))
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": pd.read_excel}
    assert list(read[suffix](out).columns) == ["key", *FRUIT_TARGETS]
    scores = fruit.evaluate(out, metric=["accuracy", "rouge1"])["metrics"]
    assert (scores["all_right"], scores["colour f1"], scores["price absolute_error"], scores["text rouge1"]) == (
        100,
        100,
        0,
        100,
    )


def test_a_number_keeps_the_unit_and_mark_of_its_column(lm, tmp_path):
    (tmp_path / "in.csv").write_text("a;price;share\n" + "x;1.200,50 €;13%\ny;-3,25 €;7%\n" * 4 + "x;;\n", "utf-8")
    model = memorise(tmp_path / "in.csv", lm, target=["price", "share"], steps=45, batch_size=2)
    [result] = model.generate(tmp_path / "in.csv", only_missing=True, out=tmp_path / "out.csv")
    assert result.fields == {"price": 1200.5, "share": 13}
    assert (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[-1] == "x;1200,50 €;13%"


def test_a_number_keeps_its_digits_and_stays_a_number_in_a_sheet(lm, tmp_path):
    book = openpyxl.Workbook()
    for row in [["a", "share", "price"], *[["x", 0.13, 10.5], ["y", 0.25, 7]] * 4, ["x", None, None]]:
        book.active.append(row)
        book.active.cell(book.active.max_row, 2).number_format = "0%"
        book.active.cell(book.active.max_row, 3).number_format = "0.00"
    book.save(tmp_path / "in.xlsx")
    model = memorise(tmp_path / "in.xlsx", lm, target=["share", "price"], steps=40, batch_size=2)
    model.generate(tmp_path / "in.xlsx", only_missing=True, out=tmp_path / "out.xlsx")
    assert list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[-1] == ("x", 0.13, 10.5)
    model = memorise([{"a": "x", "price": "10.50"}, {"a": "y", "price": "7.25"}], lm, target="price:number", steps=1)
    model.generate([{"a": "x"}], pattern=r"price=10\.50", out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[-1] == "x,10.50"


def test_phrases_are_labels_and_telephone_numbers_are_text(lm):
    milk = ["a little bit of skim milk today", "a whole lot of almond milk please"]
    rows = [{"a": f"x {n}", "milk": milk[n % 2], "phone": f"+4477009001{n:02}"} for n in range(24)]
    targets = graftlm.inspect(rows, ["milk", "phone"], lm=lm)["targets"]
    assert [target["kind"] for target in targets.values()] == ["label", "text"]


def test_a_lone_label_may_be_empty(lm):
    rows = [{"a": "x", "pet": "cat"}, {"a": "y", "pet": ""}] * 4
    results = memorise(rows, lm, target="pet:label", blank="empty", steps=30).generate(rows[:2])
    assert [result.fields for result in results] == [{"pet": "cat"}, {"pet": None}]


def test_fields_of_one_object_go_back_into_it(lm, tmp_path):
    rows = [
        {"a": key, "seo": {"title": title, "rank": rank}} for key, title, rank in (("x", "cat", 1), ("y", "dog", 2))
    ] * 4
    model = train(rows, lm, target=["seo.title", "seo.rank"], steps=1, summary_rows=0)
    values = {"seo.title": "dog", "seo.rank": "2"}
    model.generate([{"a": "y", "seo": {"note": "n"}}], only_missing=True, pattern=values, out=tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["seo"] == {"note": "n", "title": "dog", "rank": 2}


def test_an_unsure_label_is_for_review(lm, judge):
    rows = [{"a": "x", "pet": "cat"}, {"a": "x", "pet": "dog"}, {"a": "y", "pet": "cat"}, {"a": "y", "pet": "cat"}] * 4
    unsure, sure = memorise(rows, lm, target="pet:label", batch_size=16, steps=40).generate(rows[1:3], check=True)
    assert (unsure.verdict, unsure.problems[0].kind, unsure.problems[0].field, sure.verdict) == (
        "review",
        "unchecked",
        "pet",
        "pass",
    )


def meaning(lm, blank_if, value="yes", **settings):
    rng = random.Random(0)
    rows = [{"a": rng.choice(["cat", "dog"]), "b": f"A text {number}."} for number in range(60)]
    rows = [
        row | {"c": "" if blank_if(number, row, rng) else rng.choice([value, "no"])} for number, row in enumerate(rows)
    ]
    report = graftlm.inspect(rows, ["b", "c"], lm=lm, **settings)["targets"]["c"]
    return report["blank"], report["reason"]


def test_what_a_blank_means_is_inferred_said_and_can_be_set(lm):
    by_input = meaning(lm, lambda number, row, rng: row["a"] == "cat")
    assert by_input[0] == "empty" and "--blank c=unknown" in by_input[1]
    assert meaning(lm, lambda number, row, rng: rng.random() < 0.4)[0] == "unknown"
    assert "one part of the table" in meaning(lm, lambda number, row, rng: number > 40)[1]
    assert meaning(lm, lambda number, row, rng: row["a"] == "cat", "none")[0] == "unknown"
    assert meaning(lm, lambda number, row, rng: number > 40, blank={"c": "empty"})[0] == "empty"


@pytest.mark.parametrize(("blank", "record"), [("unknown", "b: dog\n"), ("empty", "b: dog\nc:\n")])
def test_an_unknown_cell_gives_no_loss(lm, blank, record):
    rows = [{"a": "x", "b": "cat", "c": "red"}, {"a": "y", "b": "dog", "c": ""}, {"a": "z", "b": "", "c": ""}]
    model, plan, _ = prepare(rows, lm, target=["b", "c"], input="a", blank=blank)
    assert [model.template.text(item.targets[0]) for item in plan.train] == ["b: cat\nc: red\n", record]


def test_values_that_look_like_fields_stay_values():
    breaks, values = {"a": 3, "a: b": 1, "c": 1}, {"a": "x\nc: y\n\nc: z", "a: b": "", "c": "a: 1"}
    assert Codec(breaks).split_growing(Codec(breaks).join(values)) == (values, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": ["colour", "colour"]}, "named twice"),
        ({"target": ["colour", "text:number"]}, "row 1, column 'text'.* is no number"),
        ({"target": ["colour", "text:picture"]}, "cannot be of the kind 'picture'"),
        ({"target": ["colour", "price"], "blank": "size=empty"}, "names no target"),
        ({"target": ["colour", "price"], "blank": "maybe"}, "empty or unknown"),
        ({"target": ["colour", "price"], "ban": "x"}, "No target is a text"),
        ({"target": ["colour", "text"], "unpaired": ["A text."]}, "one target"),
        ({"target": "text", "blank": "empty"}, "for several targets"),
    ],
)
def test_mistakes_are_named(lm, settings, message):
    with pytest.raises(GraftError, match=message):
        train(FRUIT, lm, input="key", **settings)


def test_training_further_adds_labels(made, lm):
    rows = [FRUIT[0] | {"colour": "green", "size": {"d": 1}}]
    model = graftlm.train(rows, from_=made("fruit"), steps=30, lr=1e-2, valid_share=0, summary_rows=0, **EXACT)
    assert model.generate(KEYS[0]).fields == APPLE | {"colour": "green", "size": {"d": 1}}
    with pytest.raises(GraftError, match="cannot learn other targets"):
        graftlm.train(rows, "text", from_=made("fruit"))


def test_each_kind_has_its_scores():
    fields = [Field(name="l", kind="label"), Field(name="n", kind="number"), Field(name="t", kind="list")]
    written = ["l: a\nn: 1\nt: [1, 2]\n", "l: a\nn: 5.0\nt: [1]\n", "l: b\nn: 9\nt: []\n"]
    wanted = [["l: a\nn: 4\nt: [2, 3]\n"], ["l: b\nn: 5\nt: [1]\n"], ["l: b\n"]]
    judge_fields(report := Report(3), fields, [], written, wanted, MetricInputs([], {}, None, []))
    expected = {"l accuracy": 200 / 3, "l f1": 200 / 3, "n accuracy": 50, "n absolute_error": 1.5, "t accuracy": 50}
    assert report["metrics"] == pytest.approx(expected | {"t f1": 200 / 3, "all_right": 100 / 3})


def test_the_report_and_a_comparison_score_each_field(fruit, lm, tmp_path):
    fruit.evaluate(FRUIT[:3], report=tmp_path / "report.html", check=True)
    assert "price absolute_error" in (page := (tmp_path / "report.html").read_text()) and "colour: dark blue" in page
    settings = {"lm": lm, "steps": 2, "input": "key:text", "blank": "empty", "valid_share": 0, **EXACT}
    results = graftlm.compare(
        FRUIT, ["colour", "text:text"], test=FRUIT[:3], out=tmp_path / "c", method="psa", **settings
    )
    assert [entry["errors"] for entry in results["summary"]] == [[]] * 3
    assert results["summary"][-1]["metrics"]["all_right"] == 100 and "text rouge1" in results["summary"][0]["metrics"]


def test_the_commands_take_several_targets(made, lm, cli, tmp_path):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["key", "colour", "price"], *([row["key"], row["colour"], row["price"]] for row in FRUIT)]
        )
    words = ["--target", "colour", "--target", "price", "--lm", lm, "--steps", "2", "--blank", "empty"]
    status, _, notes = cli("train", tmp_path / "t.csv", *words, "--out", tmp_path / "m")
    assert not status and "Target 'price': number" in notes and "all_right" in notes
    assert "colour: label" in cli("inspect", tmp_path / "t.csv", *words)[1]
    lines = 'colour: dark blue\nprice: 20\ntags: []\nsize: {"w": 3, "h": 4}\ntext: A blue plum.\n'
    assert (
        cli("generate", made("fruit"), "key=two")[1]
        == cli("generate", made("fruit"), "key=two", "--stream")[1]
        == lines
    )
    assert json.loads(cli("generate", made("fruit"), "key=two", "--json")[1])["fields"] == PLUM

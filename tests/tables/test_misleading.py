"""Columns that would mislead as inputs, rows that would give validation away, and --where."""

import hashlib
import random

import pytest
from chunking import in_chunks
from exports import NAMES, caps, dataset, pairs
from support import read_csv, train, write_csv

import graftlm
from graftlm.core.errors import GraftError

ROWS = [{"name": name, "text": f"A warm {name} cap by Norra."} for name in NAMES]


def with_column(name, cell):
    return [row | {name: cell(n, row)} for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("locale", lambda n, row: "en", "constant"),
        ("title", lambda n, row: row["name"].upper(), "duplicate of 'name'"),
        ("client", lambda n, row: hashlib.sha1(bytes(n % 2)).hexdigest(), "hashes"),
        ("ref", lambda n, row: f"INV-{7 * n + 3:04}", "(a guess: --kind ref:text keeps it)"),
        ("updated_at", lambda n, row: f"2024-03-{n + 1}", "(a guess: --kind updated_at:date keeps it)"),
        ("full", lambda n, row: f"### Answer:\n{row['text']}<|im_end|>", "contains the target"),
        ("page", lambda n, row: f"<b>{row['text'].upper()}</b> Buy it now", "contains the target (a guess"),
        ("tokens", lambda n, row: ["<s>", *row["text"].split()], "contains the target"),
    ],
)
def test_a_misleading_column_is_left_out_with_the_reason_unless_it_is_named(name, cell, reason):
    rows = with_column(name, cell)
    schema = dataset(rows).schema
    assert list(schema.inputs) == ["name"] and reason in schema.left_out[name]
    assert name in dataset(rows, input=["name", name]).schema.inputs
    assert name in dataset(rows, kind=f"{name}:text").schema.inputs


def test_an_input_that_an_answer_is_found_in_stays():
    rows = [
        {"ask": f"Who was number {n}?", "story": f"Then {name} came in.", "text": name} for n, name in enumerate(NAMES)
    ]
    schema = dataset(rows).schema
    assert "story" in schema.inputs and "--ignore story" in schema.doubts[0]
    rows = [
        {"n": 7 * n % 5, "ask": f"Is {name} good or bad", "text": ["good", "bad"][n % 2]}
        for n, name in enumerate(NAMES)
    ]
    assert (list(dataset(rows).schema.inputs), dataset(rows).schema.doubts) == (["n", "ask"], [])
    alone = dataset([{"article": f"{row['text']} And more.", "text": row["text"]} for row in ROWS]).schema
    assert "article" in alone.inputs and "for want of a better one" in alone.doubts[0]


def test_a_duplicate_or_a_constant_is_the_last_to_stay_for_want_of_an_input():
    hashes = [hashlib.sha1(bytes(n % 2)).hexdigest() for n in range(len(ROWS))]
    rows = [{"a": cell, "b": cell, "c": "en", "text": row["text"]} for cell, row in zip(hashes, ROWS, strict=True)]
    schema = dataset(rows, as_is="ids").schema
    assert (list(schema.inputs), list(schema.left_out)) == (["a"], ["b", "c"])


def test_a_large_table_shows_a_column_that_is_constant_but_for_one_row(tmp_path):
    rows = [{"n": n % 7, "note": "the same long note in nearly every row", "text": f"t{n}"} for n in range(300)]
    rows[250]["note"] = "another long note in just one of the rows"
    with in_chunks():
        assert "note" in dataset(write_csv(tmp_path / "t.csv", rows)).schema.inputs


def test_a_constant_that_texts_quote_supports_them_and_a_change_is_remarked_on(judge, lm, capsys):
    model = train(with_column("brand", lambda n, row: "Norra"), lm, steps=1)
    assert list(model.inputs) == ["name"]
    [found] = graftlm.check([{"name": "Ash", "text": "Ash is by Norra."}], "text", model=model)
    assert found["verdict"] == "pass" and "Norra" in judge.asked[-1].evidence
    model.generate({"name": "Ash", "brand": "Sodra"}, max_new_tokens=1)
    assert "which was 'Norra' in every training row" in capsys.readouterr().err


@pytest.mark.parametrize("side", ["text", "story"])
@pytest.mark.parametrize(
    "change", [str.upper, lambda text: f"{text} Really.", lambda text: text.replace(" ", " big ", 1)]
)
def test_near_duplicates_stay_on_one_side(side, change):
    rng = random.Random(0)

    def prose():
        return " ".join("".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(40))

    firsts = [{"family": n, "text": prose(), "story": prose()} for n in range(40)]
    seconds = [row | {"text": prose(), "story": prose(), side: change(row[side])} for row in firsts]
    rows = [row | {"story": f"{row['family']} {row['story']}"} for row in firsts + seconds]

    def shared(**settings):
        read = dataset(rows, input="story", valid_share=0.25, **settings)
        train, valid = ({example.inputs["story"].split()[0] for example in part} for part in (read.train, read.valid))
        assert len(read.valid) == 20
        return train & valid

    assert not shared() and shared(as_is="duplicates")


def test_rows_that_share_a_text_stay_together_unless_it_is_a_class():
    read = dataset([row | {"size": size} for row in ROWS for size in "SMLX"])
    assert len(read.valid) % 4 == 0 and len({example.references[0] for example in read.valid}) == len(read.valid) / 4
    read = dataset([{"ask": f"Question {n}", "text": NAMES[n % 12]} for n in range(300)])
    assert len(read.valid) == 30 and len({example.references[0] for example in read.valid}) > 5
    templated = [
        {"n": 3 * n, "text": f"The weather will be the same as on any other day, about {n}."} for n in range(200)
    ]
    assert len(dataset(templated).valid) == 20


SHOES = [
    {
        "name": "Ash",
        "Price (EUR)": "9,50 €",
        "in stock": True,
        "code": "007",
        "day": "05.03.2024",
        "colour": "dark red",
    },
    {"name": "Bay", "Price (EUR)": "20 €", "in stock": False, "code": "7", "day": "01.04.2024", "colour": "it's; blue"},
    {"name": "Cove", "Price (EUR)": "n/a", "in stock": True, "code": "8", "day": "", "colour": ""},
]


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("Price (EUR) > 10", "Bay"),
        ("`price (eur)`<=9.5", "Ash"),
        ("in stock == True and not name = Ash", "Cove"),
        ("code = 7", "Ash Bay"),
        ("code == '007'", "Ash"),
        ("day >= 2024-03-06", "Bay"),
        ("colour = dark red or colour is empty", "Ash Cove"),
        ("colour = 'it''s; blue'", "Bay"),
        ("name not in ['Ash', Bay] or (colour contains RED && code != 8)", "Ash Cove"),
        ("name = Cove or name = Ash and code = 8", "Cove"),
    ],
)
def test_where_picks_rows(where, names):
    assert [texts[0] for _, texts in pairs(SHOES, "name", where=where, input="code")] == names.split()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("color = red", "Did you mean 'colour'"),
        ("name", "expected a comparison"),
        ("name = Ash or", "expected a column at its end"),
        ("name = 'Ash", "quote before 'Ash' is not closed"),
        ("name > 3", r"row 1, column 'name': the condition cannot compare 'Ash' with 3"),
        ("name = Zed", "No row of the data meets"),
        ("__import__('os').getpid() > 0", "has no column '__import__'"),
        ("(" * 500, "fewer brackets"),
    ],
)
def test_a_bad_condition_is_explained(where, message):
    with pytest.raises(GraftError, match=message):
        dataset(SHOES, "name", where=where)


@pytest.mark.parametrize("large_above", [4, 100])
def test_where_leaves_the_other_rows_in_the_written_table(tmp_path, colours, cli, large_above):
    table = write_csv(tmp_path / "t.csv", [row | {"colour": "red"} for row in caps()])
    with in_chunks(5, large_above):
        assert (
            cli("generate", colours, "--data", table, "--where", "name contains e", "--out", tmp_path / "o.csv")[0] == 0
        )
    assert [row["text_generated"] for row in read_csv(tmp_path / "o.csv")] == [
        "apple" * ("e" in n.lower()) for n in NAMES
    ]


def test_a_column_that_may_be_the_task_itself_is_kept_or_marked_as_a_guess():
    assert "a guess" in dataset(with_column("raw", lambda n, row: row["text"][:-1].lower())).schema.left_out["raw"]
    rows = with_column("story", lambda n, row: f"She wore {row['text']} Then she left.")
    assert "story" in dataset([row | {"ask": f"What did {row['name']} wear?"} for row in rows]).schema.inputs
    rows = [{"ask": row["name"], "chosen": row["text"], "rejected": f"No {row['name']}"} for row in ROWS]
    assert list(dataset(rows, "chosen").schema.inputs) == ["ask"]


def test_another_unit_is_not_taken_for_the_usual_one(lm, capsys):
    rows = [row | {"weight": f"{n} kg", "off": f"{2 * n}%"} for n, row in enumerate(ROWS)]
    model = train(rows, lm, steps=1)
    model.generate({"name": "Ash", "weight": "7 kg", "off": 0.13}, max_new_tokens=1)
    assert "not in the unit" not in capsys.readouterr().err
    model.generate({"name": "Ash", "weight": "500 g", "off": 13}, max_new_tokens=1)
    assert capsys.readouterr().err.count("is not in the unit of training's numbers") == 2
    with pytest.raises(GraftError, match=r"row 13, column 'weight': the condition cannot compare '200 g' with 5 kg"):
        dataset([*rows, rows[0] | {"weight": "200 g"}], where="weight > 5 kg")

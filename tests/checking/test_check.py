import json

import pytest
from support import read_csv, train, write_csv

import graftlm
from graftlm.checking.claims import Claims
from graftlm.facts.words import states

CLAIMS = Claims(
    {"food": ["Italian", "Fast food"], "area": ["riverside", "city centre"], "kids": ["yes", "no"]}, "For Acme"
)
ROW = {"name": "The Gilded Fox", "food": "Fast food", "area": "riverside", "price": "1250.50", "stars": "five"}


@pytest.mark.parametrize(
    ("text", "unsupported"),
    [
        ("The Gilded Fox serves fast food by the riverside. I like it: Acme has no match.", []),
        ("It costs 1,250.5 and has 5 stars.", []),
        ("It costs 1250 and has 3 stars.", ["1250", "3"]),
        ("Try the Gilded Fox's menu near The Rice Boat.", ["The Rice Boat"]),
        ("The Golden Curry is good. Good, really.", ["Golden Curry"]),
        ("Italian dishes in the City Centre.", ["city centre", "Italian"]),
        ("It costs 1250,50 or .5 at O'Brien.", [".5", "O'Brien"]),
        ("Nothing italianate here.", []),
    ],
)
def test_what_no_input_gave_is_listed(text, unsupported):
    assert CLAIMS.unsupported(text, ROW) == unsupported


@pytest.mark.parametrize("cell", ["vegan", "non-vegan"])
@pytest.mark.parametrize("said", ["vegan", "non-vegan"])
def test_a_label_inside_another_of_its_column_is_a_different_claim(cell, said):
    assert Claims({"diet": ["vegan", "non-vegan"]})(f"It is {said}.", {"diet": cell}) == {said: said == cell}


def test_a_value_is_stated_as_whole_words_or_as_the_same_number():
    assert [states("A low-cost pub, for 7.50 or two.", own) for own in ("Low cost", "7.5", "2", "pu", "7")] == [
        True
    ] * 3 + [False] * 2


def test_scripts_without_spaces_and_split_accents_are_matched():
    assert states("这双鞋是红色的", "红色") and states("At Cafe\u0301 Rouge", "Café Rouge")
    assert Claims({"colour": ["红色", "蓝色"]}).unsupported("这双鞋是红色的", {"colour": "蓝色"}) == ["红色"]


def test_the_metrics_count_values_claims_and_texts():
    rows = [
        {"name": "Zizzi", "price": "20", "ref": "r", "ours": "Visit Zizzi for 30 or 40."},
        {"name": "Aromi", "price": "25", "ref": "r", "ours": "Visit Aromi for 25."},
    ]
    found = graftlm.measure(rows, "ref", "ours", input=["name", "price"], metric="faithfulness")["metrics"]
    assert found == {"values_stated": 75, "unsupported": 40, "unsupported_texts": 50}


def test_check_prefers_a_supported_text_and_lists_what_remains(lm, cli, tmp_path):
    rows = [{"n": "1", "text": text} for text in ("size 7", "size 7", "size 7", "size 1")]
    model = train(rows, lm, input="n:text", decoding={"beams": 1}, null_share=0, out=tmp_path / "model")
    plain, checked = (model.generate({"n": "1"}, check=check) for check in (False, True))
    assert (plain.text, plain.unsupported, checked.text, checked.unsupported) == ("size 7", None, "size 1", [])
    scores = [model.evaluate(rows, metric="unsupported_texts", check=check)["metrics"] for check in (False, True)]
    assert scores == [{"unsupported_texts": 100}, {"unsupported_texts": 0}]

    words = ["generate", tmp_path / "model", "--check", "--temperature", "0.01"]
    _, out, err = cli(*words, "n=1")
    assert out == "size 7\n" and err.startswith("Warning: Row 1 needs review. unsupported: No input gives '7'.")
    assert json.loads(cli(*words, "n=1", "--json")[1])["unsupported"] == ["7"]
    cli(*words, "--data", write_csv(tmp_path / "new.csv", [{"n": "1"}, {"n": "7"}]), "--out", tmp_path / "out.csv")
    assert [row["text_unsupported"] for row in read_csv(tmp_path / "out.csv")] == ["7", ""]
    assert cli(*words, "n=1", "--stream")[0] == 2

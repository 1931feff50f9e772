import json

from support import overfit, read_csv, write_csv

import graftlm
from graftlm.facts.words import states


def test_a_value_is_stated_as_whole_words_or_as_the_same_number():
    assert [states("A low-cost pub, for 7.50 or two.", own) for own in ("Low cost", "7.5", "2", "pu", "70")] == [
        True
    ] * 3 + [False] * 2


def test_scripts_without_spaces_and_split_accents_are_matched():
    assert states("这双鞋是红色的", "红色") and states("At Cafe\u0301 Rouge", "Café Rouge")


def test_the_metrics_count_values_claims_and_texts(judge):
    rows = [
        {"name": "Zizzi", "price": "20", "ref": "r", "ours": "Visit Zizzi for 30 or 40."},
        {"name": "Aromi", "price": "25", "ref": "r", "ours": "Visit Aromi for 25."},
    ]
    found = graftlm.measure(rows, "ref", "ours", input=["name", "price"], metric="faithfulness")["metrics"]
    assert found == {"values_stated": 75, "unsupported": 50, "unsupported_texts": 50}


def test_check_prefers_a_supported_text_and_lists_what_remains(lm, cli, tmp_path):
    rows = [{"n": "1", "text": text} for text in ("size 70", "size 70", "size 70", "size 1")]
    model = overfit(rows, lm, input="n:text", decoding={"beams": 1}, null_share=0, steps=40, out=tmp_path / "model")
    plain, checked = (model.generate({"n": "1"}, check=check) for check in (False, True))
    assert (plain.text, plain.unsupported, checked.text, checked.unsupported) == ("size 70", None, "size 1", [])
    scores = [model.evaluate(rows, metric="unsupported_texts", check=check)["metrics"] for check in (False, True)]
    assert scores == [{"unsupported_texts": 100}, {"unsupported_texts": 0}]

    words = ["generate", tmp_path / "model", "--check", "--temperature", "0.01"]
    _, out, err = cli(*words, "n=1")
    assert out == "size 70\n" and err.startswith("Warning: Row 1 needs review. unsupported: No input gives '70'.")
    assert json.loads(cli(*words, "n=1", "--json")[1])["unsupported"] == ["70"]
    cli(*words, "--data", write_csv(tmp_path / "new.csv", [{"n": "1"}, {"n": "70"}]), "--out", tmp_path / "out.csv")
    assert [row["text_unsupported"] for row in read_csv(tmp_path / "out.csv")] == ["70", ""]
    assert cli(*words, "n=1", "--stream")[0] == 2

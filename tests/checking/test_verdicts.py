import json

import pytest
import torch
from shops import INVENTED, shop_rows
from support import read_csv, train, write_csv
from tiny_lms import make_tokenizer
from transformers import AutoModelForSequenceClassification, DebertaV2Config

import graftlm
from graftlm.checking import entailment
from graftlm.checking.claims import Claims
from graftlm.checking.entailment import closest, load_entailment
from graftlm.checking.verdict import Checker
from graftlm.facts.alignment import runs_of
from graftlm.facts.lexicon import Lexicon

ROW = {"name": "Zizzi", "food": "Italian", "kids": "yes"}
GOOD = "Zizzi serves Italian food. Children are welcome."
LABELS = Claims({"food": ["Italian", "French"]})


def problems(text, lexicon=None, row=ROW, **more):
    found = Checker(lexicon or Lexicon(english=True, punctuated=True), LABELS)(text, row, **more)
    return [(problem.kind, problem.column, problem.span and text[slice(*problem.span)]) for problem in found]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GOOD, []),
        ("Zizzi serves Italian food.", [("missing", "kids", None)]),
        (f"{GOOD} {INVENTED}", [("unsupported", None, "Parking is free")]),
        (f"{GOOD} It has 40 seats.", [("unsupported", None, "40")]),
        (GOOD.replace("Italian", "French"), [("missing", "food", None), ("unsupported", "food", "French")]),
        (f"{GOOD} Children are welcome.", [("repeated", None, "Children are welcome.")]),
        (f"{GOOD} So very very very good.", [("repeated", None, "very very")]),
        (f"{GOOD} It also has", [("unfinished", None, "It also has")]),
    ],
)
def test_a_problem_has_its_kind_column_and_span(judge, text, expected):
    assert problems(text) == expected


def test_a_contradiction_names_its_column_and_sentence(judge):
    assert ("contradicted", "kids", "Adults only.") in problems("Zizzi serves Italian food. Adults only.")


@pytest.mark.parametrize(
    ("cells", "right", "wrong"),
    [
        ({"low": "-5"}, "It fell to -5.", "It fell to 5."),
        ({"low": "5"}, "It fell to 5.", "It fell to -5."),
        ({"cut": "20%"}, "Save 20%.", "Save $20."),
        ({"day": "2024-03-05"}, "Come on March 5th, 2024.", "Come on 2024-05-03."),
        ({"size": "S"}, "It comes in S.", "It's here."),
        ({"grade": "A"}, "It got an A.", "A boot is here."),
        ({"name": "Max 90", "price": "90"}, "Max 90 costs 90.", "Max 90 is here."),
        ({"beds": "2", "baths": "2"}, "It has 2 beds and 2 baths.", "It has 2 beds."),
    ],
)
def test_a_look_alike_is_not_the_value_however_lenient_the_model(judge, monkeypatch, cells, right, wrong):
    monkeypatch.setattr(entailment, "_load", lambda _: lambda *pair: entailment.Judgement(0.5, 0))
    assert problems(right, row=cells) == []
    assert "missing" in [kind for kind, _, _ in problems(wrong, row=cells)]


def test_a_tables_standard_sentence_needs_no_support_but_may_be_contradicted(judge):
    lexicon = Lexicon(english=True, must_state=[], formulas={"parking is free": [["", ""]], "adults only": [["", ""]]})
    assert problems(f"{INVENTED} Adults only.", lexicon) == [("contradicted", None, "Adults only.")]


def test_other_texts_of_the_row_are_no_evidence(judge):
    texts = dict.fromkeys(("text", "text_generated", "text_generated_2"), f"{GOOD} {INVENTED}")
    assert graftlm.check([ROW | texts], "text_generated")[0]["verdict"] == "review"


def test_a_fact_can_be_stated_in_other_words(judge):
    assert problems("Zizzi serves dishes from italy. Children are welcome.") == []


def test_a_summary_may_retell_its_prose_but_not_change_a_number(judge, monkeypatch):
    monkeypatch.setattr(entailment, "_load", lambda _: lambda *pair: entailment.Judgement(0, 0))
    row = {"talk": "Well, I quit smoking in nineteen ninety six, when I was forty two."}
    assert problems("She quit smoking in 1996, at 42.", row=row) == []
    assert problems("She quit smoking at 45.", row=row) == [("unsupported", None, "45")]
    assert problems("She takes insulin daily.", row=row) == [("unsupported", None, "She takes insulin daily")]


def test_an_empty_or_cut_text_is_unfinished(judge):
    assert problems("")[-1] == ("unfinished", None, None)
    assert problems(GOOD, cut=True) == [("unfinished", None, "Children are welcome.")]


def test_a_training_text_is_a_copy_only_if_it_is_long(judge):
    long = f"{GOOD} We like to go and eat there."
    lexicon = Lexicon(english=True, runs=runs_of([GOOD, long]))
    assert (problems(GOOD, lexicon), problems(long, lexicon)) == ([], [("copied", None, long[:-1])])


def test_a_pasted_record_is_a_copy(judge):
    assert problems("We have fabric=wool.", row={"details": "fabric=wool"}) == [("copied", "details", "fabric=wool")]


def test_what_cannot_be_checked_never_passes(judge, monkeypatch):
    assert problems(f"{GOOD} {INVENTED}", unread=["photo"]) == [("unchecked", "photo", "Parking is free")]
    assert "unchecked" in [kind for kind, _, _ in problems(f"{GOOD} It is {' '.join(map(chr, range(97, 1200)))}.")]
    monkeypatch.setenv("GRAFTLM_CHECKER", "none")
    assert {kind for kind, _, _ in problems(GOOD)} == {"unchecked"}


def test_a_checker_that_cannot_be_loaded_gives_a_warning_and_no_pass(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAFTLM_CHECKER", str(tmp_path / "absent"))
    status, out, err = cli("check", write_csv(tmp_path / "t.csv", [ROW | {"text": GOOD}]), "--output", "text")
    assert status == 0 and "0 of 1 texts pass" in out and "cannot be checked by meaning" in err


def test_the_entailment_model_gives_the_librarys_probabilities(monkeypatch, tmp_path):
    tokenizer, labels = make_tokenizer(), dict(enumerate(["contradiction", "ENTAILMENT", "neutral"]))
    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    relative = {"relative_attention": True, "share_att_key": True, "position_buckets": 4, "pos_att_type": "p2c|c2p"}
    config = DebertaV2Config(vocab_size=len(tokenizer), id2label=labels, initializer_range=0.5, **sizes, **relative)
    plain = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path)
    monkeypatch.setenv("GRAFTLM_CHECKER", str(tmp_path))
    model = load_entailment(english=True)
    for count in range(1, 10):  # One of these pairs has as many tokens as the table of positions.
        with torch.no_grad():
            expected = plain(**tokenizer(" red" * count, " blue", return_tensors="pt")).logits[0].softmax(0)
        assert model(" red" * count, " blue") == pytest.approx(expected[[1, 0]].tolist(), abs=1e-6)
    assert model(" red" * 600, " blue") is None


def test_of_a_long_row_the_closest_passages_are_read_in_order():
    assert closest(["aaa", "bbb", "ccc", "ddd", "eee"], [0, 0, 0, 2, 0], 11) == "ccc ddd eee"


def test_the_command_checks_texts_from_anywhere(judge, cli, tmp_path):
    texts = [GOOD, f"{GOOD} Parking <b>is</b> free.", "Zizzi serves Italian food."]
    table = write_csv(tmp_path / "t.csv", [ROW | {"text": text} for text in texts])
    rows = [json.loads(line) for line in cli("check", table, "--output", "text", "--json")[1].splitlines()]
    assert [row["verdict"] for row in rows] == ["pass", "review", "review"] and rows == graftlm.check(table, "text")
    assert rows[2]["problems"] == [
        {"kind": "missing", "column": "kids", "span": None, "message": "The text does not state 'yes' (kids)."}
    ]
    assert graftlm.check(table, "text", must_state="name")[2]["verdict"] == "pass"

    out, page = tmp_path / "out.csv", tmp_path / "page.html"
    assert cli("check", table, "--output", "text", "--out", out, "--report", page)[1] == "1 of 3 texts pass.\n"
    assert [(row["text"], row["text_verdict"]) for row in read_csv(out)] == [(r["text"], r["verdict"]) for r in rows]
    assert "<mark>Parking &lt;b&gt;is&lt;/b&gt; free</mark>" in page.read_text()
    assert graftlm.check(out, "text") == rows  # The earlier verdicts are no inputs.


def test_a_column_to_state_must_exist(cli, tmp_path):
    table = write_csv(tmp_path / "t.csv", [ROW | {"text": GOOD}])
    status, _, err = cli("check", table, "--output", "text", "--must-state", "fod")
    assert status == 2 and "'food'" in err


def test_a_model_says_what_must_be_stated(judge, lm, cli, tmp_path):
    rows = shop_rows()
    model = train(rows, lm, steps=1, ground=False, out=tmp_path / "model")
    assert [problem["column"] for problem in graftlm.check(rows[:1], "text")[0]["problems"]] == ["owner"]
    assert [graftlm.check(rows[:1], "text", model=m)[0]["verdict"] for m in (model, tmp_path / "model")] == ["pass"] * 2

    result = model.generate(rows[0], check=True, max_new_tokens=2)
    assert result.verdict == "review" and {"missing", "unfinished"} <= {problem.kind for problem in result.problems}
    assert model.generate(rows[0], max_new_tokens=2).verdict is None
    assert model.evaluate(rows[:2], max_new_tokens=2)["metrics"]["passed"] == 0
    words = ["generate", tmp_path / "model", "--data", write_csv(tmp_path / "t.csv", rows[:1]), "--check"]
    printed = json.loads(cli(*words, "--max-new-tokens", 2, "--json", "--out", tmp_path / "out.csv")[1])
    assert printed["problems"] == [problem.as_json() for problem in result.problems]
    assert read_csv(tmp_path / "out.csv")[0]["text_generated_verdict"] == "review"

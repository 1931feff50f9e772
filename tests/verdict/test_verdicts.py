"""The verdict's own logic, with a judge that goes by a rule."""

import json

import pytest
from shops import INVENTED, by_words, shop_rows
from support import read_csv, train, write_csv

import graftlm
from graftlm.config.judging import Judging
from graftlm.facts.alignment import runs_of
from graftlm.facts.lexicon import Lexicon
from graftlm.facts.words import CELL_CHARACTERS
from graftlm.verdict import checker
from graftlm.verdict.checker import Checker
from graftlm.verdict.claims import claims_of
from graftlm.verdict.evidence import Evidence
from graftlm.verdict.fits import Fit, fit_of
from graftlm.verdict.judges.panel import Panel
from graftlm.verdict.wording import passages_of

ROW = {"name": "Zizzi", "food": "Italian", "kids": "yes"}
GOOD = "Zizzi serves Italian food. Children are welcome."
OPEN = Lexicon(english=True, must_state=[])


def problems(text, lexicon=None, row=ROW, reached_limit=False, **more):
    found = Checker(lexicon or Lexicon(english=True, punctuated=True))(text, Evidence(row, **more), reached_limit)
    assert (found.score >= 0.5) == (not found.problems)
    return [(problem.kind, problem.column, problem.span and text[slice(*problem.span)]) for problem in found.problems]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GOOD, []),
        ("Zizzi serves Italian food.", [("missing", "kids", None)]),
        (f"{GOOD} {INVENTED}", [("unsupported", None, "Parking is free")]),
        (f"{GOOD} It has 40 seats.", [("unsupported", None, "40")]),
        (GOOD.replace("serves Italian", "is French"), [("missing", "food", None), ("unsupported", None, "French")]),
        (f"{GOOD} Children are welcome.", [("repeated", None, "Children are welcome.")]),
        (f"{GOOD} So very very very good.", [("repeated", None, "very very")]),
        (f"{GOOD} It also has", [("unfinished", None, "It also has")]),
    ],
)
def test_a_problem_has_its_kind_column_and_span(judge, text, expected):
    assert problems(text) == expected


def test_a_contradiction_names_its_column_and_sentence(judge):
    assert ("contradicted", None, "Adults only.") in problems("Zizzi serves Italian food. Adults only.")
    assert ("contradicted", "kids", "No kids.") in problems("Zizzi serves Italian food. No kids.")


def test_a_judge_with_two_classes_is_asked_for_the_denial(judge):
    judge.rule = lambda evidence, claim: (0.9 if claim == "It is false that It serves sushi." else 0.01,)
    assert [kind for kind, *_ in problems("It serves sushi. It has a pool.", OPEN)] == ["contradicted", "unsupported"]


def test_a_text_whose_claims_are_all_supported_only_omits_a_fact(judge):
    judge.rule = lambda evidence, claim: (0.9 if claim.startswith(("It is false", "Zizzi")) else 0.01,)
    assert {kind for kind, *_ in problems("Zizzi serves Italian food.")} == {"missing"}


@pytest.mark.parametrize(
    ("sizes", "missing"), [("XS to XL", 0), ("XS–XL", 0), ("XS to M", 4), ("XXS to XL", 4), ("XS and XL", 4)]
)
def test_a_range_from_the_first_item_to_the_last_states_a_list(judge, sizes, missing):
    judge.rule = lambda evidence, claim: (0.01,)
    checker, evidence = Checker(Lexicon(english=True, must_state=["size"])), Evidence({"size": "XS; S; M; XL"})
    assert len(checker.facts(f"It comes in {sizes}.", evidence)) == missing


def test_the_score_is_the_weakest_answer_and_the_threshold_only_decides(judge, monkeypatch):
    monkeypatch.setattr(checker, "fit_of", lambda name: Fit())
    judge.rule = lambda evidence, claim: (0.7 if "welcome" in claim else 0.9, 0)
    found = [Checker(OPEN, Panel(judging=Judging(threshold=t)))(GOOD, Evidence(ROW)) for t in (None, 0.8, 0.95)]
    assert [each.score for each in found] == pytest.approx([0.7] * 3)
    assert [len(each.problems) for each in found] == [0, 1, 2]
    assert "not measured" in found[0].pass_means and "0.8" in found[1].pass_means


def test_a_fitted_threshold_is_the_score_one_half():
    assert Fit({"summary": 3.0}).score("summary", 3.0) == 0.5 > Fit({"summary": 3.0}).score("summary", 2.9) > 0


def test_every_default_judge_has_its_thresholds_and_says_what_a_pass_means(monkeypatch):
    monkeypatch.delenv("GRAFTLM_CHECKER")
    monkeypatch.delenv("GRAFTLM_PICTURE_CHECKER")
    assert "summary" in fit_of(Panel().name("summaries")).thresholds
    for role in ("english", "multilingual"):
        assert fit_of(Panel().name(role)).thresholds.keys() == {"facts", "summary", "quoted", "unquoted"}
    assert "of false texts passed" in fit_of(Panel().name("pictures")).pass_means("picture")


@pytest.mark.parametrize(
    "sentence",
    [
        "Hello again!",
        "Thank you very much.",
        "Do you like parking?",
        "Oh, do you know any parks?",
        "Dear Customer,",
        "Hi Zizzi!",
    ],
)
def test_what_claims_nothing_needs_no_support(judge, sentence):
    judge.rule = lambda evidence, claim: (0.999 if claim == "It is here." else 0.001, 0)
    assert problems(f"{sentence}\nIt is here.", OPEN) == []


@pytest.mark.parametrize(
    "sentence",
    [
        "Hello, parking is free!",
        "Enjoy free parking!",
        "Did you know that parking is free?",
        "Parking is free, isn't it?",
        "Parking is free, so why wait?",
        "Have you been to Lisbon?",
        "Is it worth 300 euros?",
        "It has a pool and these rooms:",
        "Is parking free? Of course!",
        "Why not enjoy free parking?",
        "It is solid gold 😍 Want one?",
        "Hi Lisbon!",
        "**Free parking:**\n- Zizzi",
    ],
)
def test_a_question_or_a_greeting_carries_no_claim_through(judge, sentence):
    judge.rule = lambda evidence, claim: (0.001, 0)
    assert "unsupported" in [kind for kind, *_ in problems(sentence, OPEN)]


def test_a_sentence_is_read_with_its_heading_and_a_reply_with_its_question():
    text = "Yes.\n## Rooms\n\n**Not included:**\n- Towels\n- Soap\n\nIt is quiet."
    found = [claim.text for claim in claims_of(text, True, "Is it open?")]
    assert found == ["Is it open? Yes.", "Rooms: Not included: Towels", "Rooms: Not included: Soap", "It is quiet."]
    assert [claim.text for claim in claims_of("Sie ist aus Gold, worauf warten Sie?", False)] == ["Sie ist aus Gold."]


def test_the_judge_reads_no_markup(judge):
    assert problems('<ul><li>Zizzi is <a href="/parking">Italian</a></li><li>It is near.</li></ul>', OPEN) == []
    assert [pair.claim.split() for pair in judge.asked] == [["Zizzi", "is", "Italian"], ["It", "is", "near."]]


def test_a_text_may_repeat_a_questions_number_and_a_title_may_be_a_question(judge):
    judge.rule = lambda evidence, claim: (0.999, 0)
    assert problems("Order 4417 is late.", OPEN, {"question": "Where is order 4417?", "status": "late"}) == []
    assert list(Evidence({"title": "Who Moved My Cheese?", "year": "1998"}).row.cells) == ["title", "year"]


def test_what_the_search_matches_is_no_proof(judge):
    lexicon = Lexicon(english=True, phrases={"kids": {"yes": ["parking is free"]}})
    assert [kind for kind, *_ in problems(f"Zizzi serves Italian food. {INVENTED}", lexicon)] == [
        "missing",
        "unsupported",
    ]
    judge.rule = lambda evidence, claim: (1e-6, 0)
    assert [column for kind, column, _ in problems(GOOD) if kind == "missing"] == list(ROW)


def test_a_tables_standard_sentence_needs_no_support_but_may_be_contradicted(judge):
    lexicon = OPEN.replace(standard=["parking is free", "adults only"])
    assert problems(f"{INVENTED} Adults only.", lexicon) == [("contradicted", None, "Adults only.")]


def test_standard_wording_carries_no_invention_through(judge):
    lexicon = OPEN.replace(standard=["parking is free"])
    assert problems("French cooking, parking is free.", lexicon) and problems(f"It is French. {INVENTED}", lexicon)


def test_other_texts_of_the_row_are_no_evidence(judge):
    texts = dict.fromkeys(("text", "text_generated", "text_generated_2"), f"{GOOD} {INVENTED}")
    assert graftlm.check([ROW | texts], "text_generated")[0]["verdict"] == "review"


def test_a_question_in_a_cell_is_no_evidence(judge):
    row = {"question": "Is parking free?", "context": "The inn lies by the river. It is old."}
    assert problems(INVENTED, OPEN, row) == [("unsupported", None, INVENTED)]


def test_a_list_of_passages_is_prose_and_need_not_be_stated(judge):
    passages = ["Parking is free, all year.", "Zizzi lies to the north."]
    texts = (INVENTED, "Zizzi lies to the south.")
    found = graftlm.check([{"contexts": passages, "answer": text} for text in texts], "answer")
    assert [[problem["kind"] for problem in each["problems"]] for each in found] == [[], ["unsupported"]]


@pytest.mark.parametrize(
    ("cells", "english", "expected"),
    [
        ({"width_cm": "80", "price_usd": "9"}, True, "The width is 80 cm. The price is $9."),
        ({"vegan?": "n", "hasLift": "no", "nuts": "none"}, True, "It is not vegan. It has no lift. It has no nuts."),
        ({"vegan": "1"}, True, "The vegan is 1 (yes)."),
        ({"a.home.score": "1:0", "a.hall": "Elm"}, True, "The home.score is 1:0. The hall is Elm."),
        ({"Max. speed": "low", "Max. load": "high"}, True, "The max. speed is low. The max. load is high."),
        ({"wasserdicht": "ja"}, False, "wasserdicht: ja."),
        ({"c": "Ann | birthPlace | Cork"}, True, "The birth place of Ann is Cork."),
        ({"c": '{"t": [{"id": "A", "wins": 2}, {"id": "B", "ties": null}]}'}, True, "t: id: A; wins: 2.\nt: id: B."),
        ({"c": '[["", "Men", "Women"], ["2008", 53, 68]]'}, True, "2008; Men: 53; Women: 68."),
    ],
)
def test_a_row_is_worded_so_that_each_value_keeps_its_place(cells, english, expected):
    assert "".join(passages_of(Evidence(cells).row, [], english)).strip() == expected


@pytest.mark.parametrize(("facts", "prose", "role"), [(3, 1, "english"), (3, 30, "summaries"), (20, 30, "english")])
def test_only_a_row_that_is_mostly_prose_takes_the_larger_judge(judge, monkeypatch, facts, prose, role):
    asked = set()
    monkeypatch.setattr(Panel, "for_texts", lambda self, role: asked.add(role) or judge)
    problems("It is here.", OPEN, {f"c{n}": "red" for n in range(facts)} | {"note": "The door was left open. " * prose})
    assert asked == {role}


FILLER = [f"The clerk filed paper {chr(97 + a)}{chr(97 + b)} on time." for a in range(26) for b in range(26)]


@pytest.mark.parametrize("place", [0, 300, len(FILLER)])
def test_a_claim_finds_its_support_anywhere_in_long_evidence(judge, place):
    row = {"report": " ".join([*FILLER[:place], "Guests get parking.", *FILLER[place:]])}
    assert problems(INVENTED, OPEN, row) == []
    assert len(judge.asked) == 1 and len(judge.asked[0].evidence) <= judge.capacity


def test_evidence_without_a_word_of_the_claim_is_read_too(judge):
    judge.rule = lambda evidence, claim: (0.999 if "Cars cost nothing" in evidence else 0.001, 0)
    assert problems("Parking gratis.", OPEN, {"report": " ".join([*FILLER[:8], "Cars cost nothing."])}) == []
    assert len(judge.asked) == 2


def test_the_judge_reads_a_bounded_amount_for_each_sentence(judge):
    judge.rule = lambda evidence, claim: (0.001, 0)
    problems(" ".join(FILLER[:50]), OPEN, {"report": " ".join(FILLER)})
    assert len(judge.asked) == 3 * 50


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{GOOD} {INVENTED} It has 40 seats. Have you been to Lisbon?", []),
        ("Zizzi serves Italian food.", ["missing"]),
        (f"{GOOD} Adults only.", ["contradicted", "contradicted"]),
        (f"{GOOD} It also has", ["unfinished"]),
    ],
)
def test_an_open_task_needs_no_support_but_all_else_counts(judge, text, expected):
    assert [kind for kind, *_ in problems(text, given_task="open", unread=["photo"])] == expected


def test_an_open_task_says_what_was_not_checked_and_still_needs_a_judge(judge, monkeypatch):
    evidence = Evidence({"seats": "12"}, given_task="open")
    assert "claims was not checked" in Checker(OPEN)(INVENTED, evidence).pass_means
    assert [problem.kind for problem in Checker(OPEN)("It has 40 seats.", evidence).problems] == ["contradicted"]
    judge.rule = lambda evidence, claim: None if claim.startswith("It is false") else (0.01,)
    evidence.answers.clear()
    assert [problem.kind for problem in Checker(OPEN)(INVENTED, evidence).problems] == ["unchecked"]
    monkeypatch.setenv("GRAFTLM_CHECKER", "none")
    assert Checker(OPEN)(INVENTED, evidence).verdict == "review"


def test_a_given_task_overrules_the_rows_own():
    prose = {"note": "The door was left open. " * 30}
    assert [Evidence(prose, given_task=task).task for task in (None, "facts")] == ["summary", "facts"]
    assert [Evidence(ROW, given_task=task).task for task in (None, "summary")] == ["facts", "summary"]


def test_an_empty_or_cut_text_is_unfinished(judge):
    assert problems("")[-1] == ("unfinished", None, None)
    assert problems(GOOD, reached_limit=True) == [("unfinished", None, "Children are welcome.")]


def test_a_training_text_is_a_copy_only_if_it_is_long(judge):
    long = f"{GOOD} We like to go and eat there."
    lexicon = Lexicon(english=True, runs=runs_of([GOOD, long]))
    assert (problems(GOOD, lexicon), problems(long, lexicon)) == ([], [("copied", None, long[:-1])])


def test_a_pasted_record_is_a_copy(judge):
    assert problems("We have fabric=wool.", row={"details": "fabric=wool"}) == [("copied", "details", "fabric=wool")]


def test_what_cannot_be_checked_never_passes(judge, monkeypatch):
    assert problems(f"{GOOD} {INVENTED}", unread=["photo"]) == [("unchecked", "photo", "Parking is free")]
    long = ROW | {"notes": "It is fine. " * (CELL_CHARACTERS // 10)}
    assert problems(GOOD, row=long) == [("unchecked", "notes", None)]
    judge.rule = lambda *pair: None if "welcome" in pair[1] else by_words(*pair)
    assert problems(GOOD) == [("unchecked", None, "Children are welcome.")]
    monkeypatch.setenv("GRAFTLM_CHECKER", "none")
    assert {kind for kind, _, _ in problems(GOOD)} == {"unchecked"}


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
    model = train(rows, lm, steps=1, ground=False, summary_rows=0, out=tmp_path / "model")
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

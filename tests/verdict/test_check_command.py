"""What `check` takes for evidence and for required facts when it has no model, and what it writes."""

import pytest
from shops import INVENTED, shop_rows
from support import read_csv, write_csv

import graftlm
from graftlm.checking import check
from graftlm.checking.outside_texts import required_fields, standard_of
from graftlm.config.settings import TrainSettings
from graftlm.facts.rows import RowFacts
from graftlm.model.columns import Columns
from graftlm.model.spec import ColumnSpec

STORY = "The ferry leaves the north quay every hour. It takes bicycles, and dogs travel free on the upper deck. " * 3
SAID = "The ferry leaves every hour."


@pytest.fixture
def cells_of(monkeypatch):
    """Gives the cells that the checker gets as the first row's evidence."""
    seen, evidence_of = [], check.evidence_of
    monkeypatch.setattr(check, "evidence_of", lambda *args: seen.append(evidence_of(*args)) or seen[-1])
    return lambda *args, **settings: graftlm.check(*args, **settings) and seen[0].cells


def test_columns_that_the_texts_never_state_are_not_required(judge, capsys):
    rows = [row | {"shots": at % 4 + 100} for at, row in enumerate(shop_rows(30))]
    rows[0]["text"] = rows[0]["text"].replace(f"{rows[0]['food']} ", "")
    found = graftlm.check(rows, "text")
    assert [(each["kind"], each["column"]) for row in found for each in row["problems"]] == [("missing", "food")]
    assert "Each text must state 'name', 'food', " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "required"),
    [
        ({}, ["name", "food"]),
        ({"n_pictures": "3", "updated_at": "2024-03-05", "shopId": "17"}, ["name", "food"]),
        ({"reviews": STORY}, []),
        ({"question": "Who cooks?"}, []),
        ({"sales": '[["year", "meals"], [2020, 5]]'}, []),
        ({"hours": "; ".join(f"day{day}=open" for day in range(14))}, []),
    ],
)
def test_one_text_must_state_only_a_short_plain_row(more, required):
    assert required_fields([RowFacts.of({"name": "Aromi", "food": "Italian"} | more)], ["Aromi is open."]) == required


def test_the_topic_of_an_article_is_not_required_because_some_words_go_with_it():
    topics = {"travel": SAID, "sport": "Rovers won away.", "money": "Shares fell again."}
    rows = [RowFacts.of({"article": STORY, "desk": topic}) for topic in topics] * 20
    assert required_fields(rows, [*topics.values()] * 20) == []


def test_measure_gives_the_verdicts_of_check(judge):
    rows = [row | {"ref": row["text"], "price": "$1,200.50"} for row in shop_rows(20)]
    rows[0]["text"] = rows[0]["text"].replace(f"{rows[0]['food']} ", "")
    rows[1]["text"] += " It costs $1,200.50."
    inputs = ["name", "food", "kids", "seats", "owner", "price"]  # No text states the owner.
    found = graftlm.check(rows, "text", input=inputs)
    assert [each["verdict"] for each in found] == ["review"] + ["pass"] * 19
    metrics = graftlm.measure(rows, "ref", "text", input=inputs, metric=["passed", "score"])["metrics"]
    assert metrics == pytest.approx({"passed": 95, "score": sum(each["score"] for each in found) / 20})


def test_measure_faults_a_system_that_always_omits_what_the_references_state(judge):
    rows = [row | {"ours": row["text"].replace(f"{row['food']} ", "")} for row in shop_rows(20)]
    found = graftlm.measure(rows, "text", "ours", input=["name", "food", "kids", "seats"], metric="passed")
    assert found["metrics"] == {"passed": 0}


@pytest.mark.parametrize(("task", "kinds"), [(None, ["missing", "unsupported"]), ("open", [])])
def test_a_comparison_holds_its_runs_to_the_task_that_was_given(judge, task, kinds):
    columns = Columns([ColumnSpec(name=name, kind="text", options={}) for name in ("name", "food")])
    rows, references = [{"name": "Aromi", "food": "Italian"}], [["Aromi serves Italian food."]]
    assess = standard_of(columns, rows, references, TrainSettings(task=task), {})
    assert [problem.kind for problem in assess(0, f"Aromi serves food. {INVENTED}").problems] == kinds


def test_an_id_supports_a_text_and_need_not_be_stated(judge):
    rows = [row | {"shop_id": 70410 + at} for at, row in enumerate(shop_rows(30))]
    rows[0]["text"] += " It is shop 70410."
    assert [each for row in graftlm.check(rows, "text") for each in row["problems"]] == []


def test_rows_may_have_different_fields_and_a_label(judge):
    rows = [
        {"source": {"name": "Aromi", "food": "Italian"}, "text": "Aromi serves Italian food.", "faithful": True},
        {"source": {"name": "Cotto", "seats": 30}, "text": "Cotto is open.", "faithful": False},
    ]
    whole, short = graftlm.check(rows, "text")
    assert whole["verdict"] == "pass" and "missing" in [each["kind"] for each in short["problems"]]
    assert not any("faithful" in pair.evidence + pair.claim for pair in judge.asked)


@pytest.mark.parametrize(
    ("output", "others"),
    [
        ("answer", {"ground_truth": "Hourly", "references": [SAID + " Yes."], "gpt4_answer": "It is hourly."}),
        ("response", {"expectedOutput": "Hourly", "model_b_response": "It is hourly.", "is_correct": "yes"}),
        ("summary_a", {"summary_b": "It leaves once an hour.", "gold": "A ferry runs each hour.", "mine": "wrong"}),
        ("text", {"text_score": 0.9, "old_verdict": "pass", "old_problems": "none", "old_score": 1}),
    ],
)
def test_other_versions_and_opinions_of_a_text_are_no_evidence(cells_of, capsys, output, others):
    assert list(cells_of([{"context": STORY, output: SAID} | others], output)) == ["context"]
    assert all(f"{name!r} (an" in capsys.readouterr().err for name in list(others)[:1])


def test_facts_and_sources_under_such_names_are_evidence(cells_of):
    row = {"reference": STORY, "ref": "AB-12", "output": "500 W", "target": "women", "model": "Air Max 90 Pro"}
    row |= {"gold": "18 carat", "approved": "yes", "source_text": "It sails from the north quay."}
    assert list(cells_of([row | {"text": "The ferry is approved for dogs."}], "text")) == list(row)


def test_cells_reach_the_checker_as_typed(cells_of, tmp_path):
    row = {"width_cm": "80.50", "price": "$1,200", "preis": "1.234,50", "code": "007", "vegan": "N", "sold": "1,234"}
    row |= {"weight (kg)": "1.250", "day": "03/04/2024"}
    assert (
        cells_of(
            write_csv(
                tmp_path / "t.csv",
                [row | {"text": SAID}],
            ),
            "text",
        )
        == row
    )


def test_scores_are_written_and_the_threshold_decides(judge, cli, tmp_path):
    judge.rule = lambda evidence, claim: (0.97 if "Parking" in claim else 0.9999, 0)
    row, out, page = shop_rows(1)[0], tmp_path / "o.csv", tmp_path / "p.html"
    table = write_csv(tmp_path / "t.csv", [row, row | {"text": f"{row['text']} {INVENTED}"}])
    high, low = found = graftlm.check(table, "text")
    assert high["score"] > low["score"] and low["verdict"] == "pass"
    words = ["--threshold", (high["score"] + low["score"]) / 2, "--out", out, "--report", page]
    assert cli("check", table, "--output", "text", *words)[1] == "1 of 2 texts pass.\n"
    score = read_csv(out)[1]["text_score"]
    assert float(score) == pytest.approx(low["score"], abs=1e-4) and f"score {score}" in page.read_text()
    assert graftlm.check(out, "text") == found and low["pass_means"]

"""Whose figure a number is, where a row lists named records."""

import json

import pytest

from graftlm.facts.lexicon import Lexicon
from graftlm.facts.rows import RowFacts
from graftlm.verdict.checker import Checker
from graftlm.verdict.evidence import Evidence
from graftlm.verdict.owners import about_named, misplaced_figures, records_of, stated_figures
from graftlm.verdict.wording import passages_of

BRANCHES = [{"name": "Eastgate", "orders": 212, "returns": 9}, {"name": "Mill Bank", "orders": 187, "returns": 4}]
STAFF = [
    {"name": "Ines Kovac", "calls": "31", "sales": "14", "sales in 2nd week": "5"},
    {"name": "Tom Reddy", "sales": "8"},
    {"name": "Lea Reddy", "calls": "22", "sales": "11"},
]
CELLS = {"branches": json.dumps(BRANCHES), "staff": json.dumps(STAFF)}
ROW = RowFacts.of(CELLS)


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("Eastgate took 212 orders, and Mill Bank had 187 orders and four returns.", []),
        ("Eastgate took 187 orders.", ["187"]),
        ("Of Eastgate and Mill Bank, Eastgate took 187 orders.", ["187"]),
        ("Eastgate took 187.", ["187"]),
        ("Kovac made 22 calls, while Lea Reddy made 31 calls.", ["22", "31"]),
        ("Ines Kovac made 14 calls.", ["14"]),
        ("Tom Reddy made three calls.", ["three"]),
        ("Tom Reddy made 11 sales.", ["11"]),
        ("Reddy made 11 sales.", []),
        ("Kovac was busy. She made 31 calls for Eastgate, and 8 sales.", ["8"]),
        ("Eastgate (9 returns) beat Mill Bank (4 returns), 212-187.", []),
        ("Eastgate led, 212-187.", []),
        ("Eastgate got 14 sales from Kovac and 22 calls and 11 sales from Lea Reddy.", []),
        ("Kovac and Tom Reddy made 22 sales together, and Eastgate led Mill Bank by 25 orders.", []),
        ("Kovac made over 30 calls, and did well in the second week.", []),
        ("Three people work at Eastgate, which has 2 floors.", []),
        ("There were 187 orders.", []),
    ],
)
def test_a_figure_must_be_that_of_the_record_it_is_said_of(text, wrong):
    assert [text[slice(*problem.span)] for problem in misplaced_figures(text, ROW, "en")] == wrong


LINES = [
    {"sku": "A-100", "room": "Home", "product": "Lamp", "price": 40},
    {"room": "Home", "product": "Stuhl", "price": 15},
]


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("For your home: lamps at $40, and Stühle at $15.", []),
        ("The lamps cost $15.", ["$15"]),
        ("The lamp is bright. At $15, the other one is cheaper.", []),
        ("With the lamp, the order comes to 74 total price.", []),
    ],
)
def test_records_are_known_by_inflected_names_and_other_cells_have_figures_too(text, wrong):
    row = RowFacts.of({"lines": json.dumps(LINES), "total": "74"})
    assert [text[slice(*problem.span)] for problem in misplaced_figures(text, row, "en")] == wrong


def test_rows_without_several_named_records_are_left_to_the_judge():
    for cell in (BRANCHES[:1], [{"orders": 212}, {"orders": 187}], BRANCHES[0], [[1, 2], [3, 4]], []):
        assert not records_of(RowFacts.of({"branches": json.dumps(cell)}), "en")
    assert len(records_of(RowFacts.of({"all": json.dumps({"shop": {"branches": BRANCHES}})}), "en")) == 2


def test_a_figure_is_stated_only_of_its_own_record():
    found = stated_figures("Eastgate took 212 orders. Kovac made 22 calls and 14 sales.", ROW, "en")
    assert {fact.value for fact, is_stated in found.items() if is_stated} == {"Eastgate", "212", "Ines Kovac", "14"}
    settled = {fact.value: is_stated for fact, is_stated in found.items()}
    assert settled["187"] is False and not {"22", "Mill Bank"} & settled.keys()


def test_the_judge_reads_the_named_records_and_how_they_compare():
    def window(claim):
        return "".join(about_named(claim, records_of(ROW, "en"), passages_of(ROW, ["It rained."], True)) or [])

    both = window("Mill Bank beat Eastgate, 212-187.")
    assert "In orders, Eastgate is ahead of Mill Bank, 212 to 187." in both and "Kovac" not in both
    assert "It rained." in both and "orders: 187" in both
    assert "returns, Eastgate is ahead" not in both and window("It was a good week.") == ""
    assert "Ines Kovac has the most sales." in window("Kovac led with 14 sales.")
    assert "most" not in window("Lea Reddy led with 11 sales.")


def test_the_verdict_names_the_figure_and_its_record(judge):
    found = Checker(Lexicon(english=True, must_state=["branches.orders"]))("Eastgate took 187 orders.", Evidence(CELLS))
    assert [problem.kind for problem in found.problems][-1] == "unsupported" and found.score == 0
    assert found.problems[-1].message == "No input gives '187 orders' for Eastgate."

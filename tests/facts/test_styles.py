import json
import random

import pytest
from shops import by_words, shop_rows
from support import prepare, write_csv

from graftlm.checking.outside_texts import required_fields
from graftlm.facts.rows import RowFacts
from graftlm.facts.styles import learn_styles
from graftlm.facts.words import words
from graftlm.training.plan.profile import Profile
from graftlm.training.prepare.grounding import grounded_example

MOVES = {
    "tell": ["{name} serves {food} food.", "There is {food} food at {name}."],
    "ask": ["Have you tried the {food} food at {name}?", "Do you like {food} food, as at {name}?"],
    "urge": ["I really think you would enjoy {name}. It serves {food} food.", "You would love {food} food at {name}."],
}
COLOURS = {"BLK": "Black", "WHT": "White", "LBL": "Light blue"}


def labelled(wordings, column="move", count=60):
    rng, rows = random.Random(0), []
    for shop in shop_rows(count):
        row = {column: rng.choice(list(wordings)), "name": f"{shop['name']} {shop['seats']}", "food": shop["food"]}
        rows.append(row | {"text": rng.choice(wordings[row[column]]).format(**row)})
    return rows


def styles(rows):
    cells = [RowFacts.of({name: cell for name, cell in row.items() if name != "text"}) for row in rows]
    return learn_styles(cells, [row["text"] for row in rows])


@pytest.mark.parametrize(
    "wordings",
    [
        MOVES,
        {"yes": ["{name} serves {food} food?"], "no": ["{name} serves {food} food."]},
        {"A": ["Wir freuen uns sehr, {name} vorzustellen."], "B": ["Schau doch mal bei {name} vorbei."]},
        {"S": ["{name} serves {food} food."], "L": ["{name} serves {food} food" + ", and does so well" * 3 + "."]},
    ],
)
def test_a_label_that_tells_the_marks_the_opening_or_the_length_is_a_style(wordings):
    assert list(styles(labelled(wordings))) == ["move"]


@pytest.mark.parametrize(
    "wordings",
    [
        {code: [colour + " walls surround you at {name}."] for code, colour in COLOURS.items()},
        {"yes": ["{name} serves {food} food. Children are welcome."], "no": ["{name} serves {food} food."]},
        {"brunch": ["Fancy a brunch at {name}?"], "dinner": ["Come for dinner to {name}."]},
        {key: [text for some in MOVES.values() for text in some] for key in "ABC"},
    ],
)
def test_a_fact_in_any_words_and_a_label_that_tells_nothing_are_none(wordings):
    assert styles(labelled(wordings)) == {}


def test_a_few_texts_show_nothing_but_a_name_may():
    assert styles(labelled(MOVES, count=5)) == {} and list(styles(labelled(MOVES, "Tone", 5))) == ["Tone"]


def test_the_words_of_a_style_are_none_of_a_cell_or_a_summary():
    rows = labelled(MOVES | {"urge": ["You would love {name}, unlike most Italian places."]})
    found = styles(rows)["move"]["urge"]
    assert {"love", "places"} <= set(found) and "italian" not in found
    talk = "We spoke for a long time about the place, and about what it serves. Then we left."
    assert styles([row | {"talk": talk} for row in rows]) == {"move": {}}


def test_a_style_label_is_neither_required_nor_steered(lm):
    plan = prepare(labelled(MOVES), lm)[1]
    lexicon = plan.spec.main_lexicon
    assert Profile(plan.dataset).style_labels == ["move"] and lexicon.must_state == ["name", "food"]
    assert "move" not in lexicon.phrases
    assert prepare(labelled(MOVES), lm, must_state="move")[1].spec.main_lexicon.must_state == ["move"]


def strictly(evidence, claim):
    """An opinion too needs evidence."""
    is_new = (set(words(claim)) - set(words(evidence))) & {"think", "enjoy", "love"}
    return (1e-6, 0.001) if is_new else by_words(evidence, claim)


def test_the_words_of_its_own_label_are_not_held_against_a_text_but_an_invention_is(judge, lm):
    judge.rule, plan = strictly, prepare(labelled(MOVES), lm)[1]
    assert all(grounded_example(plan, example, 1) == example for example in plan.dataset.train)

    def problems(move, text):
        row = {"move": move, "name": "Aromi 20", "food": "Indian"}
        return [each.kind for each in plan.assessor.text(row, f"{text}. It serves Indian food.").problems]

    assert problems("urge", "I think you would enjoy Aromi 20") == []
    assert problems("tell", "I think you would enjoy Aromi 20") == ["unsupported"]
    for invented in ("parking", "French food"):
        assert problems("urge", f"I think you would enjoy the {invented} at Aromi 20") == ["unsupported"]


def test_a_question_may_be_led_in_and_may_abbreviate_its_row_but_brings_in_no_other_name(judge, lm):
    judge.rule = lambda evidence, claim: (0.4 if "SUVs" in claim else 1e-6, 0.001)
    assessor, row = prepare(labelled(MOVES), lm)[1].assessor, {"move": "tell", "name": "sport utility vehicle"}
    assert not assessor.unsound(row, "I'm just curious, do you like SUVs?", False)
    assert assessor.unsound(row, "Do you like BMW?", False) and assessor.unsound(row, "I'm a pilot, are you?", False)


def test_inspect_names_a_style_label(lm, cli, tmp_path):
    command = ["inspect", write_csv(tmp_path / "t.csv", labelled(MOVES)), "--target", "text", "--lm", lm]
    assert json.loads(cli(*command, "--json")[1])["facts"]["style_labels"] == ["move"]
    assert "'move' sets the kind or tone of a text" in cli(*command)[1]


def test_check_requires_no_style_label():
    rows = labelled(MOVES)
    cells = [RowFacts.of({name: row[name] for name in ("move", "name", "food")}) for row in rows]
    assert required_fields(cells, [row["text"] for row in rows]) in (["name", "food"], ["food", "name"])

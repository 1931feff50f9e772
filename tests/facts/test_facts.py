import pytest
from shops import shop_rows

from graftlm.facts.alignment import learn_lexicon
from graftlm.facts.lexicon import Lexicon, Reader
from graftlm.facts.rows import RowFacts, facts_in
from graftlm.facts.words import is_english, sentence_spans, words


def split(rows):
    return [RowFacts.of({k: v for k, v in row.items() if k != "text"}) for row in rows], [row["text"] for row in rows]


@pytest.mark.parametrize(
    ("cell", "facts"),
    [
        ("dark red", [("c", "dark red")]),
        ("1,250.50", [("c", "1,250.50")]),
        ("name[Zizzi], price[low]", [("c.name", "Zizzi"), ("c.price", "low")]),
        ("fabric=Cotton|Wool,new=No", [("c.fabric", "Cotton"), ("c.fabric", "Wool"), ("c.new", "No")]),
        ('{"size": 4, "tags": ["a b", "c"]}', [("c.size", "4"), ("c.tags", "a b"), ("c.tags", "c")]),
        ("wool; silk", [("c", "wool"), ("c", "silk")]),
        ("Alan_Bean | birthPlace | Texas", [("c", "Alan Bean"), ("c", "Texas")]),
        ("Cotton|silk|wool", [("c", "Cotton"), ("c", "silk"), ("c", "wool")]),
        ("unknown", []),
    ],
)
def test_a_cell_is_split_into_its_facts(cell, facts):
    assert [(fact.field, fact.value) for fact in facts_in("c", cell)] == facts


def test_prose_has_no_facts_to_state():
    assert facts_in("c", "The patient came in on Monday; she has had a cough for a week or more.") is None


def test_a_long_value_in_a_record_is_prose_and_leaves_the_others_facts():
    care = "Wash it by hand in cold water and then leave it to dry flat in the shade, away from heat"
    row = RowFacts.of({"c": f"size=L,care={care}"})
    assert ([fact.value for fact in row.facts], row.prose) == (["L"], [care])


def test_words_are_folded_and_sentences_keep_their_places():
    assert words("CAFÉ, 1,250.50 or two") == words("cafe 1250.5 or 2")
    text = "J. Smith lives in St. Ives. It costs 2.50.\n• Warm\n• 红色。好"
    found = [text[start:end] for start, end in sentence_spans(text)]
    assert found == ["J. Smith lives in St. Ives.", "It costs 2.50.", "Warm", "红色。", "好"]


def test_names_do_not_make_a_text_foreign():
    assert is_english("Zizzi is near Café Sicilia.")
    assert not is_english("Das Restaurant liegt am Fluss und ist für Kinder nicht geeignet.")


def test_training_learns_which_columns_are_stated_and_in_which_words():
    lexicon = learn_lexicon(*split(shop_rows()))
    assert lexicon.must_state == ["name", "food", "kids", "seats"] and lexicon.stated["owner"] == 0
    reader = Reader(lexicon, RowFacts.of({"name": "Juniper", "food": "French", "kids": "no", "owner": "north"}))
    assert reader.count(words("Juniper serves French food. Adults only.")) == (0, 0)
    assert reader.count(words("Juniper serves Indian food. Children are welcome.")) == (2, 2)


def test_the_longest_phrase_counts():
    lexicon = Lexicon(phrases={"kids": {"yes": ["friendly"], "no": ["not friendly"]}})
    assert Reader(lexicon, RowFacts.of({"kids": "yes"})).count(words("It is not friendly.")) == (1, 1)


@pytest.mark.parametrize(("text", "says"), [("It is pet friendly.", "yes"), ("It isn't a pet-friendly inn.", "no")])
def test_a_negation_turns_a_yes_into_a_no(text, says):
    for value in ("yes", "no"):
        reader = Reader(Lexicon(english=True), RowFacts.of({"petFriendly": value}))
        assert reader.count(words(text)) == ((0, 0) if value == says else (1, 1))


def test_a_value_that_is_denied_is_not_stated():
    reader = Reader(Lexicon(english=True), RowFacts.of({"area": "old town"}))
    assert [reader.count(words(f"It is not {where} the old town.")) for where in ("in", "far from")] == [(1, 1), (0, 0)]


def test_a_loop_is_charged_for_but_a_long_name_may_come_twice():
    reader = Reader(Lexicon(), RowFacts.of({"name": "The Old Red Lion Inn"}))
    assert reader.faults("The Old Red Lion Inn is old. The Old Red Lion Inn is good.", [""]) == [(0, 0)]
    assert reader.faults("The Old Red Lion Inn: you will love it here, you will love it here.", [""]) == [(0, 0.5)]


def test_the_quick_count_of_an_ending_is_that_of_the_whole_text():
    rows, texts = split(shop_rows())
    reader, endings = Reader(learn_lexicon(rows, texts), rows[0]), [" French", "n", " only", ".", "", "0", " 20", "i"]
    for text in (whole[:end] for whole in texts[:5] for end in range(len(whole))):
        assert reader.faults(text, endings) == [reader.count(words(text + ending)) for ending in endings]

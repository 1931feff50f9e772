"""Loops, pasted cells and missing ends are found in any language, and English words count only in English."""

import pytest

from graftlm.facts.lexicon import Lexicon
from graftlm.facts.rows import RowFacts
from graftlm.facts.words import words
from graftlm.verdict.fluency import may_end, pasted, repeated, unfinished


@pytest.mark.parametrize("english", [None, False])
@pytest.mark.parametrize("text", ["Der Zug kommt pünktlich um acht Uhr an", "Cette très jolie bague est faite en or"])
def test_an_english_word_leaves_no_other_language_open(text, english):
    assert unfinished(text, Lexicon(english=english), False) == []


@pytest.mark.parametrize(("text", "english"), [("The lamp comes with", None), ("A lamp and", True), ("Rot,", False)])
def test_an_open_end_is_unfinished(text, english):
    assert [problem.kind for problem in unfinished(text, Lexicon(english=english), False)] == ["unfinished"]


@pytest.mark.parametrize("sentence", ["यह मेज़ भारी है।", "یہ میز بھاری ہے۔", "这张桌子很重。"])
def test_a_sentence_that_comes_twice_is_repeated_in_any_script(sentence):
    text = f"{sentence} {sentence}"
    assert [problem.span for problem in repeated(text, set())] == [(len(sentence) + 1, len(text))]


@pytest.mark.parametrize("end", ["\n- Legs of dark oiled oak", "\n| Oak | 80 cm |", " #oak #desk", "\n\nBest regards"])
def test_a_last_line_that_is_no_sentence_needs_no_mark(end):
    assert unfinished(f"The desk is new.{end}", Lexicon(punctuated=True), False) == []
    assert unfinished(f"The desk is new.{end}\nIts legs are made of dark", Lexicon(punctuated=True), False)
    assert not may_end(f"The desk is new.{end}", punctuated=True)


def test_the_polish_ten_is_no_number():
    assert repeated("Wybierz ten model. Wybierz 10 model.", set()) == []
    assert repeated("Kup ten ten ten stół.", set())


def test_a_long_name_may_come_twice():
    name = "Café Três Irmãos Über Ten Élan Señor"
    assert repeated(f"{name} is new. We like {name} a lot.", set(words(name))) == []


def test_a_pasted_cell_is_copied():
    facts = RowFacts.of({"spec": "colour=red, size=M"}).facts
    assert [problem.span for problem in pasted("It has size=M.", facts)] == [(7, 13)]
    assert pasted("It is red, in size M.", facts) == []

"""An exported pattern admits what graftlm's own rule admits, or is named as left out."""

import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from

from graftlm.search.constraints.parts import Part
from graftlm.search.constraints.text_rules import TextRules
from graftlm.storage.llama_cpp.grammar import Grammar
from graftlm.tables.schema.fields import Field

LETTERS = "aZkß_7é жЖёΩσςΣ猫한بשक\u093eไ٣５²-!।€🙂\t\u00a0\u3000\u212a"
CLASSES = [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", r"[^\w]", r"[\w-]", r"[^\W\d]", r"[^\s!]", r"[\S\t]", "[^ж]"]
CLASSES += ["(?i:ж)", "(?i:[а-яa-z])", "(?i:[^σk])", "(?i:ß)"]


def exported(pattern):
    rules = TextRules(Field(name="text"), patterns=(pattern,))
    return rules, Grammar([Part(rules, (), (0,), "")])


@pytest.mark.parametrize("members", CLASSES)
def test_a_class_has_the_same_letters_in_every_script(members):
    rules, grammar = exported(f"<{members}>")
    start = LLMatcher(LLTokenizer("byte"), grammar_from("gbnf", str(grammar)), log_level=0)

    def admits(letter):
        matcher, data = start.deep_copy(), list(f"<{letter}>".encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    assert grammar.left_out == []
    assert list(filter(admits, LETTERS)) == [letter for letter in LETTERS if not rules.broken(f"<{letter}>")]


@pytest.mark.parametrize("pattern", [r"[\w&&[^a]]+", r"[\w--\d]+", "[a[bc]]", "a{1, 3}", r"\p{Greek}+", "(?x)[a b]"])
def test_a_pattern_that_python_reads_otherwise_is_left_out(pattern):
    assert exported(pattern)[1].left_out == ["pattern for 'text'"]

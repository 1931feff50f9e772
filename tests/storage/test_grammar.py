"""An exported pattern admits what graftlm's own rule admits, or is named as left out."""

import re
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from

from graftlm.search.constraints.parts import Part
from graftlm.search.constraints.text_rules import TextRules
from graftlm.storage.llama_cpp.grammar import Grammar
from graftlm.tables.schema.fields import Field

LETTERS = "aZkß_7é жЖёΩσςΣ猫한بשक\u093eไ٣５²-!।€🙂\t\u00a0\u3000\u212a"
CLASSES = [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", r"[^\w]", r"[\w-]", r"[^\W\d]", r"[^\s!]", r"[\S\t]", "[^ж]"]
CLASSES += ["(?i:ж)", "(?i:[а-яa-z])", "(?i:[^σk])", "(?i:ß)", r"\U0001F642"]


def exported(pattern):
    rules = TextRules(Field(name="text"), patterns=(pattern,))
    return rules, Grammar([Part(rules, (), (0,), "")])


def admitted(grammar, texts):
    start = LLMatcher(LLTokenizer("byte"), grammar_from("gbnf", str(grammar)), log_level=0)
    assert not start.is_error(), start.get_error()

    def admits(text):
        matcher, data = start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    return list(filter(admits, texts))


@pytest.mark.parametrize(
    "pattern",
    [r"^a{2,3}(b|)\.?$", "(?i)a(?-i:b)c*?", "(?P<x>a|bc)+B{2}", r"a.\x2e?[]b-]{1,}", "(?:a|(?i:b)c){0,2}a"],
)
def test_groups_counts_and_flags_mean_the_same(pattern):
    _, grammar = exported(pattern)
    texts = ["".join(letters) for count in range(1, 5) for letters in product("aAbBc.]", repeat=count)]
    assert admitted(grammar, texts) == [text for text in texts if re.fullmatch(pattern, text)] != []


@pytest.mark.parametrize("members", CLASSES)
def test_a_class_has_the_same_letters_in_every_script(members):
    rules, grammar = exported(f"<{members}>")
    texts = [f"<{letter}>" for letter in LETTERS]
    assert grammar.left_out == []
    assert admitted(grammar, texts) == [text for text in texts if not rules.broken(text)]


@pytest.mark.parametrize(
    "pattern",
    [
        "a{2}{2}",
        "a**",
        r"[\w&&[^a]]+",
        r"[\w--\d]+",
        "[a[bc]]",
        "a{1, 3}",
        r"\p{Greek}+",
        "(?x)[a b]",
        r"a\b",
        "a{1001}",
    ],
)
def test_a_pattern_that_gbnf_cannot_express_is_left_out(pattern):
    assert exported(pattern)[1].left_out == ["pattern for 'text'"]

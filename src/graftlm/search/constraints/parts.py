"""What a model is to write under given rules, as one part for each target."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from graftlm.config.rules import Rules
from graftlm.config.settings import Decoding
from graftlm.core.errors import GraftError
from graftlm.core.messages import shorten
from graftlm.lm.tokenizer import Template
from graftlm.search.constraints.clashes import check_rules, narrowed
from graftlm.search.constraints.grammar import Cursor, Vocabulary, json_grammar, term, text_grammar
from graftlm.search.constraints.scopes import rules_by_target
from graftlm.search.constraints.text_rules import TextRules
from graftlm.tables.schema.fields import Field

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    rules: TextRules
    opening: Tokens  # The field's name.
    closing: Tokens
    terminator: str  # The text of `closing`. It is empty for a lone text, which the end token closes.
    choices: Sequence[Tokens] = ()  # If it is one of a few values: their tokens, each with the closing.
    grammar: str = ""
    given: str | None = None  # The row's own cell, which is kept.

    @property
    def field(self) -> Field:
        return self.rules.field

    @property
    def may_fail(self) -> bool:
        """A length or a required phrase can be missed by a text whose every token was allowed."""
        return bool(self.rules.max_chars or self.rules.require) and not self.choices

    @cached_property
    def may_be_empty(self) -> bool:
        return self.rules.may_be_empty if self.terminator else not (self.rules.require or self.rules.max_chars)


def checked_rules(
    settings: Decoding, fields: Sequence[Field], punctuated: Mapping[str, bool], is_record: bool
) -> dict[str, TextRules]:
    """Returns each target's rules, or raises why they cannot be met."""
    if is_record and settings.has_stops:
        raise GraftError("stop and max_sentences would cut off the later targets. Use max_chars, with a target's name.")
    rules = rules_by_target(settings, fields, punctuated)
    for each in filter(None, rules.values()):
        check_rules(each, settings, is_record)
    return rules


class PartMaker:
    """It belongs to a model, and remembers the parts for the rules that were last used."""

    def __init__(self, template: Template, fields: Sequence[Field], punctuated: Mapping[str, bool], size: int) -> None:
        self.template, self.fields, self.punctuated, self._size = template, fields, punctuated, size
        self._vocabulary: Vocabulary | None = None
        self._lock, self._parts = threading.Lock(), lru_cache(64)(self._made)

    @property
    def vocabulary(self) -> Vocabulary:
        with self._lock:  # It takes a second to make.
            self._vocabulary = self._vocabulary or Vocabulary(self.template, self._size)
            return self._vocabulary

    def parts(self, settings: Decoding) -> list[Part]:
        return self._parts(settings.model_dump_json(include={*Rules.model_fields, "stop", "max_sentences"}))

    def for_row(self, settings: Decoding, cells: Mapping[str, str], given: Mapping[str, str]) -> list[Part]:
        """The given fields come first, so that all the others are written to agree with them."""
        kept, written = [], []
        for part in self.parts(settings):
            if (text := given.get(part.field.name)) is not None:
                tokens = (*self.template.value(part.field.fitted(text)), *part.closing)
                kept.append(replace(part, rules=TextRules(part.field), choices=[tokens], grammar="", given=text))
            elif part.rules.require:
                rules = part.rules.for_row(cells)
                written.append(replace(part, rules=rules, choices=self._choices(rules, part.closing) or part.choices))
            else:
                written.append(part)
        return kept + written

    def _made(self, settings: str) -> list[Part]:
        is_record = bool(self.template.frame.fields)
        found = checked_rules(Decoding.model_validate_json(settings), self.fields, self.punctuated, is_record)
        if not is_record:
            return self._compiled(
                [
                    Part(rules, (), (self.template.end_token,), "", grammar=_grammar(rules, ""))
                    for rules in found.values()
                ]
            )
        parts = []
        for name, rules in found.items():
            opening, closing = map(tuple, self.template.around(name))
            end, fixed = "\n" * rules.field.breaks, rules.for_row({})
            parts.append(Part(rules, opening, closing, end, self._choices(fixed, closing), _grammar(fixed, end)))
        return self._compiled(parts)

    def _compiled(self, parts: list[Part]) -> list[Part]:
        """Does the slow work now, since the server asks for the parts on another thread than the one that steps."""
        vocabulary = self.vocabulary
        for part in (part for part in parts if part.grammar):
            if (matcher := Cursor(vocabulary, part.grammar).matcher).is_error():
                raise GraftError(f"The form of {part.field.name!r} cannot be used: {shorten(matcher.get_error(), 200)}")
        return parts

    def _choices(self, rules: TextRules, closing: Tokens) -> list[Tokens]:
        values = [value for value in rules.field.values if not rules.broken(value)]
        values += [""] * (bool(values) and rules.may_be_empty)
        return [(*self.template.value(value), *closing) for value in values]


def _grammar(rules: TextRules, end: str) -> str:
    kind, optional = rules.field.kind, bool(end) and rules.may_be_empty
    if kind in ("list", "object"):
        own = {"type": "array" if kind == "list" else "object"}
        return json_grammar(narrowed(rules.schema, own) if rules.schema else rules.field.shape, end, optional)
    if kind == "number" and rules.value_schema and not rules.patterns:
        own = {"type": "number" if rules.field.digits[1] else "integer"}
        return json_grammar(narrowed(rules.value_schema, own), end, optional)
    if rules.schema:
        return json_grammar(rules.schema, end, optional)
    patterns = [*rules.patterns, *[rules.field.number_pattern] * (kind == "number")]
    return text_grammar(list(map(term, patterns)), end, optional) if patterns and kind != "label" else ""

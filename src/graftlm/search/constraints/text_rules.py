"""The rules for one target's text, and the ways in which a text breaks them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import regex

from graftlm.core.messages import shorten
from graftlm.core.result import Problem
from graftlm.search.constraints.bans import ban_pattern, folded
from graftlm.search.constraints.grammar import fits, json_grammar, term, text_grammar
from graftlm.tables.schema.fields import Field
from graftlm.verdict.fluency import may_end

CELL = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
JSON_TYPES = {"list": "array", "object": "object"}  # Those of the kinds of field that are written as JSON.
_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+')


@dataclass(frozen=True)
class TextRules:
    field: Field
    is_punctuated: bool = False  # Whether the target's texts end with a full stop or the like.
    max_chars: int = 0
    require: tuple[str, ...] = ()
    ban: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None  # The text is JSON that fits it.
    value_schema: Mapping[str, Any] | None = None  # The field's value fits it, as part of the object of all fields.

    def __bool__(self) -> bool:
        return bool(self.max_chars or self.require or self.ban or self.patterns or self.schema or self.value_schema)

    @property
    def cells(self) -> list[str]:
        """The columns that the required phrases name."""
        return [match[1] for phrase in self.require for match in CELL.finditer(phrase) if match[1]]

    def for_row(self, cells: Mapping[str, str]) -> "TextRules":
        """Fills the cells into the required phrases. A phrase that names an empty cell is not required."""
        phrases = (
            CELL.sub(lambda match: cells[match[1]] if match[1] else match[0][0], phrase)
            for phrase in self.require
            if all(cells.get(name) for name in CELL.findall(phrase) if name)
        )
        return replace(self, require=tuple(dict.fromkeys(phrases))) if self.require else self

    @cached_property
    def banned(self) -> regex.Pattern[str]:
        """It finds a banned phrase in a whole text, which must be folded."""
        return ban_pattern(self.ban)

    @cached_property
    def banned_so_far(self) -> regex.Pattern[str]:
        """The same for a growing text, whose last word may yet become another."""
        return ban_pattern(self.ban, is_growing=True)

    @property
    def is_json(self) -> bool:
        return bool(self.schema) or self.field.kind in JSON_TYPES

    @property
    def terms(self) -> list[str]:
        """The patterns that the text must match, as terms of a grammar."""
        own = [self.field.number_pattern] if self.field.kind == "number" else []
        return [term(pattern) for pattern in (*self.patterns, *own)]

    @cached_property
    def phrases(self) -> list[str]:
        """The required phrases as they are written, which in JSON is with escapes."""
        return [json.dumps(phrase, ensure_ascii=False)[1:-1] if self.is_json else phrase for phrase in self.require]

    def lacks_phrase(self, text: str) -> bool:
        return any(phrase not in text for phrase in self.phrases)

    def unescaped(self, text: str) -> str:
        """Returns a text with JSON's escapes undone, so that none hides a phrase."""
        return _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text) if "\\" in text and self.is_json else text

    @property
    def is_prose(self) -> bool:
        """A pattern or a schema says for itself how the text ends."""
        return self.field.kind == "text" and not (self.patterns or self.schema)

    @property
    def may_be_empty(self) -> bool:
        allows_null = not self.value_schema or fits(json_grammar(self.value_schema), "null")
        return self.field.blank == "empty" and not self.require and allows_null

    def broken(self, text: str, external: bool = False) -> list[Problem]:
        """An `external` text was not written under the rules, so its JSON may have any spacing and order of keys."""
        if not self or (not text and self.may_be_empty):
            return []
        found: list[tuple[tuple[int, int] | None, str]] = []
        if self.max_chars and len(text) > self.max_chars:
            found += [((self.max_chars, len(text)), f"It has {len(text)} characters, and may have {self.max_chars}.")]
        elif self.max_chars and self.is_prose and not may_end(text, self.is_punctuated):
            found += [(None, "It does not end on a whole sentence.")]
        plain = folded(unescaped := self.unescaped(text))
        found += [(None, f"It lacks the required {shorten(part)!r}.") for part in self.require if part not in unescaped]
        for match in {match[0]: match for match in self.banned.finditer(plain)}.values():
            found += [(match.span() if len(plain) == len(text) else None, f"It has the banned {match[0]!r}.")]
        unmatched = (pattern for pattern in self.patterns if not fits(text_grammar([term(pattern)]), text))
        found += [(None, f"It does not match the pattern {shorten(pattern)!r}.") for pattern in unmatched]
        is_unquoted = self.field.kind not in ("text", "label") or self.field.is_typed
        as_value = "null" if not text else text if is_unquoted else json.dumps(text, ensure_ascii=False)
        for schema, value in ((self.schema, text), (self.value_schema, as_value)):
            if schema and not (_is_valid(schema, value) if external else fits(json_grammar(schema), value)):
                found += [(None, "It does not fit the schema.")]
        return [Problem("rule", None, span, message) for span, message in found]


def _is_valid(schema: Mapping[str, Any], text: str) -> bool:
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        validator = validator_for(schema)(schema, registry=Registry())  # With an empty registry, it fetches nothing.
        return validator.is_valid(json.loads(text))
    except (ValueError, RecursionError):
        return False
    except re.error:  # The schema has a pattern in a syntax that Python lacks.
        return fits(json_grammar(schema), text)

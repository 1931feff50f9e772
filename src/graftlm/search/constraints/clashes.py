"""Finds the rules that cannot all be met, before any text is searched for."""

import json
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from graftlm.config.settings import Decoding
from graftlm.core.errors import SettingError
from graftlm.core.messages import shorten
from graftlm.core.sequences import overlap_length
from graftlm.search.constraints import trial
from graftlm.search.constraints.bans import folded, is_short_word
from graftlm.search.constraints.grammar import ANYTHING, faults_of, json_grammar, literal, term, text_grammar
from graftlm.search.constraints.text_rules import CELL, JSON_TYPES, TextRules


def check_rules(rules: TextRules, settings: Decoding, is_field: bool) -> None:
    """Raises what is wrong with the rules whatever the row. A clash that is too hard to prove is left to search."""
    field, fixed = rules.field, rules.for_row({})
    clash = phrase_clash(fixed) or next(_other_clashes(rules, fixed, settings, is_field), None)
    clash = clash or _grammar_clash(fixed) or _label_clash(fixed)
    if clash:
        raise SettingError(f"The rules for {field.name!r} cannot all be met: {clash}.", "Change or drop one of them.")


def phrase_clash(rules: TextRules) -> str | None:
    """The rules must have their row's cells filled in."""
    for phrase in rules.require:
        if match := rules.banned.search(folded(phrase)):
            return f"the required {shorten(phrase)!r} has the banned {match[0]!r}"
    if rules.field.values and not (rules.patterns or rules.value_schema):
        return _label_clash(rules)
    phrases = [phrase for phrase in rules.require if not any(phrase in other != phrase for other in rules.require)]
    if rules.max_chars and sum(map(len, phrases)) > rules.max_chars:
        # Phrases may overlap, so this is a length that no text can undercut.
        overlaps = [max((overlap_length(a, b) for a in phrases if a != b), default=0) for b in phrases]
        if (least := sum(map(len, phrases)) - sum(overlaps) + min(overlaps)) > rules.max_chars:
            listed = " and ".join(repr(shorten(phrase)) for phrase in phrases[:5])
            return f"requiring {listed} takes {least} characters, and the limit is {rules.max_chars}"
    return None


def _label_clash(rules: TextRules) -> str | None:
    """It also takes a schema that lists its values."""
    if rules.field.values and all(map(rules.broken, rules.field.values)):
        return "none of its labels obeys them"
    listed = (rules.schema or {}).get("enum")
    if isinstance(listed, list) and all(rules.broken(json.dumps(value, ensure_ascii=False)) for value in listed):
        return "none of the schema's values obeys them"
    return None


def _other_clashes(rules: TextRules, fixed: TextRules, settings: Decoding, is_field: bool) -> Iterator[str]:
    kind = rules.field.kind
    if rules.patterns and (rules.schema or kind in JSON_TYPES):
        yield "a pattern cannot be combined with JSON, though a schema's strings may have patterns"
    if rules.schema and kind in ("label", "number"):
        yield f"a {kind} is no JSON text, so put its rules under its name in a schema for all targets"
    if (rules.patterns or rules.schema) and settings.has_stops:
        yield "stop and max_sentences would cut a text that a pattern or a schema shapes"
    for phrase in rules.require:
        if match := rules.banned_so_far.search(folded(CELL.sub("_", phrase))):
            yield f"the required {shorten(phrase)!r} has the banned {match[0]!r}"
    if is_field and any("\n" * rules.field.breaks in phrase for phrase in fixed.phrases):
        yield "a required phrase has more line breaks in a row than any training text"
    for phrase, stop in product(fixed.require, settings.stop):
        if stop in phrase:
            yield f"the required {shorten(phrase)!r} has the stop string {stop!r}"
    if rules.schema:
        least = _shortest(rules.schema)
        if rules.max_chars and len(least) > rules.max_chars:
            yield f"the schema needs {len(least)} characters, and the limit is {rules.max_chars}"
        if match := rules.banned.search(folded(least)):
            yield f"the schema needs the banned {match[0]!r}"


def _shortest(schema: Any) -> str:
    """Returns what every value of the schema has, with a null character for each that may be anything."""
    if not isinstance(schema, Mapping):
        return "\0"
    if "const" in schema:
        return json.dumps(schema["const"], ensure_ascii=False)
    if isinstance(values := schema.get("enum"), list) and values:
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        return texts[0] if len(texts) == 1 else "\0" * min(map(len, texts))
    kind = schema.get("type")
    count = schema.get("minLength" if schema.get("type") == "string" else "minItems")
    count = min(count, 10_000) if isinstance(count, int) else 0
    if kind == "string":
        return '"' + "\0" * count + '"'
    if kind == "array":
        item = _shortest(None if "prefixItems" in schema else schema.get("items"))[:200]
        return f"[{', '.join([item] * min(count, 200))}]"
    if kind == "object" and isinstance(keys := schema.get("required", []), list):
        known = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        pairs = (f"{literal(key)}: {_shortest(known.get(key))}" for key in dict.fromkeys(map(str, keys)))
        return "{" + ", ".join(pairs) + "}"
    return "\0"


def _grammar_clash(rules: TextRules) -> str | None:
    """Raises if a pattern or a schema cannot be used at all."""
    alone = [(f"pattern {shorten(pattern)!r}", text_grammar([term(pattern)])) for pattern in rules.patterns]
    alone += [("schema", json_grammar(schema)) for schema in (rules.schema, rules.value_schema) if schema]
    joint = list(_joint_grammars(rules))
    faults = faults_of(*(grammar for _, grammar in alone + joint)) if alone or joint else ()
    for (name, _), fault in zip(alone, faults, strict=False):
        if fault:
            fault = f"The {name} for {rules.field.name!r} cannot be used: {fault.rstrip('.')}."
            raise SettingError(fault, "Change it.")
    pairs = zip(joint, faults[len(alone) :], strict=True)
    return next((clash for (clash, _), fault in pairs if fault == trial.EMPTY or "Unsatisfiable" in fault), None)


def _joint_grammars(rules: TextRules) -> Iterator[tuple[str, str]]:
    """Yields grammars that join several rules, each after the clash that there is if nothing fits it."""
    kind = rules.field.kind
    terms = rules.terms
    what = "its pattern" if rules.patterns else "a number"
    if terms and rules:
        others = {f"the required {shorten(text)!r}": f"{ANYTHING} {literal(text)} {ANYTHING}" for text in rules.require}
        if most := rules.max_chars:
            others[f"at most {most} characters"] = f"/(?s:.{{0,{most}}})/"
        others |= {f"the ban on {phrase!r}": f"~({_with_word(phrase)})" for phrase in rules.ban}
        yield f"{what} leaves no {kind}", text_grammar(terms)
        for name, other in others.items():
            yield f"{what} leaves no text with {name}", text_grammar([*terms, other])
        if len(others) > 1:
            yield f"{what} leaves no text with {' and '.join(others)}", text_grammar([*terms, *others.values()])
    if kind != "label" and (schema := rules.schema if kind in JSON_TYPES else rules.value_schema):
        json_type = JSON_TYPES.get(kind, "number" if kind == "number" else "string")
        yield f"the schema allows no {kind}", json_grammar(narrowed(schema, json_type))


def narrowed(schema: Mapping[str, Any], json_type: str) -> dict[str, Any]:
    others = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    return {**schema, "allOf": [*others, {"type": json_type}]}


def _with_word(phrase: str) -> str:
    spelled = "".join(letter if letter.isalnum() else f"\\x{{{ord(letter):x}}}" for letter in phrase)
    if not is_short_word(phrase):
        return term(f"(?is:.*{spelled}.*)")
    return term(rf"(?is:(.*[^a-z0-9_\x{{80}}-\x{{10ffff}}])?{spelled}([^a-z0-9_\x{{80}}-\x{{10ffff}}].*)?)")

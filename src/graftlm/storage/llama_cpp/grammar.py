"""A model's fields and rules as a grammar in llama.cpp's GBNF, with a list of what that leaves out.

llama.cpp can turn a schema into a grammar, but that has no place for a field's name, nor for the space that a trained
text starts with.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import regex

from graftlm.search.constraints.parts import Part
from graftlm.search.constraints.text_rules import TextRules

MOST_REPEATS = 1000  # llama.cpp refuses a grammar that repeats something much more often.
JSON_RULES = r"""
json ::= string | number | "true" | "false" | "null" | "[" (json (", " json)*)? "]" | "{" (pair (", " pair)*)? "}"
pair ::= string ": " json
string ::= "\"" letter* "\""
letter ::= [^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})
integer ::= "-"? ("0" | [1-9] [0-9]{0,29})
number ::= integer ("." [0-9]{1,30})? ([eE] [-+]? [0-9]{1,3})?
"""
_SCALARS = {"integer": "integer", "number": "number", "boolean": '("true" | "false")', "null": '"null"'}
_FOLLOWED = {"type", "enum", "const", "anyOf", "$ref", "$defs", "definitions", "properties", "required", "items"}
_FOLLOWED |= {"additionalProperties", "minItems", "maxItems", "minLength", "maxLength"}
_FOLLOWED |= {"title", "description", "default", "examples", "$schema"}
# These are the classes of graftlm's own patterns, in search/constraints/grammar.py.
_CLASSES = {"d": "[0-9]", "w": r"[\p{L}\p{N}_]", "W": r"[^\p{L}\p{N}_]", "s": r"[\s\x1c-\x1f]", "S": r"[^\s\x1c-\x1f]"}
_ESCAPE = r"\\(?:[dDsSwWanrtfv\W_]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"
# The parts of a regular expression that GBNF can express. The first that matches counts.
_TOKENS = {
    "flags": r"\(\?(?P<on>[ims]*)(?:-(?P<off>[ims]+))?[:)]",
    "open": r"\((?:\?P<\w+>)?(?!\?)",
    "count": r"(?:(?P<sign>[*+?])|\{(?P<least>\d*)(?:,(?P<most>\d*))?\})[?+]?+(?![*+?{])",  # No count may follow one.
    "anchor": r"[$^]|\\[AZ]",
    "set": rf"\[\^?\]?(?:{_ESCAPE}|(?!&&|--|~~|\|\|)[^][\\])*\]|{_ESCAPE}",
    "character": r"[^\\(\[{*+?]",
    "other": ".",
}
_TOKEN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _TOKENS.items()), re.DOTALL)


class Grammar:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.left_out: list[str] = []
        self._rules: dict[str, str] = {}
        self._references: dict[tuple[str, str], str] = {}
        self._rules["root"] = " ".join(map(self._part, parts))

    def __str__(self) -> str:
        return "\n".join(f"{name} ::= {body}" for name, body in reversed(self._rules.items())) + JSON_RULES

    def _part(self, part: Part) -> str:
        rules, name = part.rules, part.field.name
        value = self._value(rules, len(part.terminator))
        if not part.terminator:
            return f'" "? {value}'
        spaced = _group(f'" " {value}', optional=part.may_be_empty)
        return f"{_literal(f'{name}:')} {spaced} {_literal(part.terminator)}"

    def _value(self, rules: TextRules, breaks: int) -> str:
        field, unmet = rules.field, {"require": rules.require, "ban": rules.ban, "max_chars": rules.max_chars}
        patterns = [*rules.patterns, field.number_pattern] if field.kind == "number" else rules.patterns
        if field.kind == "label":
            allowed = [value for value in field.values if not rules.for_row({}).broken(value)]
            value, unmet = _either([_literal(value) for value in allowed]), {"require": rules.cells}
        elif rules.is_json:
            schema = rules.schema or field.shape
            value, unmet = self._json(schema, schema, field.name), unmet | {"pattern": patterns}
        elif patterns and (value := _pattern(patterns[0], breaks, self._named)):
            unmet |= {"pattern": rules.patterns[1:], "schema": field.kind == "number" and rules.value_schema}
        else:
            is_cut = 0 < rules.max_chars <= MOST_REPEATS
            value = f"[^ \\t\\r\\n] {_letter(breaks)}{_count(0, rules.max_chars - 1 if is_cut else None)}"
            unmet |= {"pattern": patterns} | ({"max_chars": 0} if is_cut else {})
            if is_cut:
                self.left_out.append(f"ending {field.name!r} on a whole sentence, where max_chars cuts it off")
        self.left_out += [f"{rule} for {field.name!r}" for rule, given in unmet.items() if given]
        return value

    def _json(self, schema: Any, root: Mapping[str, Any], target: str) -> str:
        if not isinstance(schema, Mapping):
            return "json"
        self.left_out += [f"the schema's {key} for {target!r}" for key in schema if key not in _FOLLOWED]
        if "$ref" in schema:
            return self._reference(schema["$ref"], root, target)
        if "const" in schema or "enum" in schema:
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            return _either([_literal(json.dumps(value, ensure_ascii=False)) for value in values])
        if "anyOf" in schema:
            return _either([self._json(option, root, target) for option in schema["anyOf"]])
        kind = schema.get("type", "object" if "properties" in schema else None)
        if isinstance(kind, list):
            return _either([self._json({**schema, "type": each}, root, target) for each in kind])
        if kind == "string":
            return f'"\\"" letter{self._bounds(schema, "Length", target)} "\\""'
        if kind == "array":
            item, least = self._named(self._json(schema.get("items"), root, target)), schema.get("minItems", 0)
            items = _group(f'{item} (", " {item}){self._bounds(schema, "Items", target, 1)}', optional=not least)
            return '"[]"' if schema.get("maxItems") == 0 else f'"[" {items} "]"'
        return self._object(schema, root, target) if kind == "object" else _SCALARS.get(kind, "json")

    def _object(self, schema: Mapping[str, Any], root: Mapping[str, Any], target: str) -> str:
        """The keys come in the schema's order, as in graftlm's own search."""
        if not schema.get("properties"):
            pair = self._named(f'string ": " {self._json(schema.get("additionalProperties"), root, target)}')
            return f'"{{" ({pair} (", " {pair})*)? "}}"'
        first = later = '""'  # What may follow the brace, and what may follow an earlier key.
        for key, part in reversed(schema["properties"].items()):
            name, optional = json.dumps(key, ensure_ascii=False), key not in schema.get("required", ())
            pair = self._named(f"{_literal(f'{name}: ')} {self._json(part, root, target)}")
            first = self._named(f"{pair} {later} | {first}" if optional else f"{pair} {later}")
            later = self._named(_group(f'", " {pair}', optional) + f" {later}")
        return f'"{{" {first} "}}"'

    def _reference(self, path: str, root: Mapping[str, Any], target: str) -> str:
        if (target, path) not in self._references:
            found: Any = root
            for key in path.split("/")[1:]:
                found = found.get(key) if isinstance(found, Mapping) else None
            name = self._references[target, path] = self._named("json")  # The schema may refer to itself.
            self._rules[name] = self._json(found, root, target)
        return self._references[target, path]

    def _bounds(self, schema: Mapping[str, Any], unit: str, target: str, written: int = 0) -> str:
        least, most = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
        if max(least, most or 0) > MOST_REPEATS:
            self.left_out.append(f"the schema's min{unit} and max{unit} for {target!r}")
            return "*"
        return _count(max(0, least - written), None if most is None else max(0, most - written))

    def _named(self, body: str) -> str:
        self._rules[name := f"part{len(self._rules)}"] = body
        return name


def _pattern(pattern: str, breaks: int, named: Callable[[str], str]) -> str:
    """Translates a regular expression, token by token. It returns nothing for one that GBNF cannot express."""
    written, flags = '(""', [set[str]()]  # Each open group has its flags. No alternative is left without a term.
    for token in _TOKEN.finditer(pattern):
        kind, text = token.lastgroup, token[0]
        if kind == "other" or max(int(token["least"] or 0), int(token["most"] or 0)) > MOST_REPEATS:
            return ""
        if kind in ("flags", "open"):
            active = flags[-1].union(token["on"] or "").difference(token["off"] or "")
            if text.endswith(")"):  # These flags hold for the rest of the group that they stand in.
                flags[-1] = active
            else:
                flags.append(active)
                written += ' (""'
        elif text == ")":
            flags.pop()
            written += ")"
        elif kind == "count":
            most = token["least"] if token["most"] is None else token["most"]
            written += token["sign"] or f"{{{token['least'] or 0},{most}}}"
        elif kind == "anchor" or text == "|":
            written += ' | ""' if text == "|" else ' ""'
        elif term := _term(text, flags[-1], breaks):
            # llama.cpp copies a term for each of its repeats, and a set may have hundreds of ranges.
            written += f" {named(term) if kind == 'set' else term}"
        else:
            return ""
    return f"{written})"


def _term(text: str, flags: set[str], breaks: int) -> str:
    if text == ".":
        return _letter(breaks if "s" in flags else 1)
    if len(text) == 1 and "i" not in flags:
        return _literal(text)
    return _characters(regex.escape(text) if len(text) == 1 else text, "i" in flags)


def _group(body: str, optional: bool) -> str:
    return f"({body})?" if optional else f"({body})"


def _literal(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02X}", text) + '"'


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def _count(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _letter(breaks: int) -> str:
    """Returns any character but those that would end a field of so many line breaks."""
    return "." if not breaks else r"[^\n]" if breaks == 1 else rf'("\n"{{0,{breaks - 1}}} [^\n])'


def _escaped(code: int) -> str:
    if code <= 0xA0 and not chr(code).isalnum():
        return f"\\x{code:02X}"
    return f"\\u{code:04X}" if 0xD800 <= code <= 0xDFFF else chr(code)


@cache
def _characters(members: str, ignores_case: bool) -> str:
    """Spells a set out as ranges, since GBNF has no names for classes, and no way to ignore case. It may be empty."""
    members = re.sub(r"(?s)\\(.)", lambda escape: _CLASSES.get(escape[1], escape[0]), members)
    runs = regex.finditer(f"(?V1-f){members}+", _every_character(), regex.IGNORECASE if ignores_case else 0)
    spans = "".join("-".join(map(_escaped, sorted({run.start(), run.end() - 1}))) for run in runs)
    return spans and f"[{spans}]"


@cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))

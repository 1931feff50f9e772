"""A model's fields and rules as a grammar in llama.cpp's GBNF, with a list of what that leaves out.

llama.cpp can turn a schema into a grammar, but that has no place for a field's name, nor for the space that a trained
text starts with.
"""

import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from re import _parser as regex_parser  # type: ignore[attr-defined]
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
_CLASSES = {"DIGIT": "0-9", "SPACE": r"\s\x1c-\x1f", "WORD": r"\p{L}\p{N}_"}
_CLASSES |= {"NOT_DIGIT": r"\P{Nd}", "NOT_SPACE": r"[^\s\x1c-\x1f]", "NOT_WORD": r"[^\p{L}\p{N}_]"}
# Python's parser would read these in another way than Rust's: a class in a class, and spaces in a count.
_RUST_ONLY = re.compile(r"\[\^?\]?[^]]*\[|\{[\d,]*\s[\d,\s]*\}")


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
        return f'{_literal(f"{name}:")} (" " {value}){"?" * part.may_be_empty} {_literal(part.terminator)}'

    def _value(self, rules: TextRules, breaks: int) -> str:
        field, unmet = rules.field, {"require": rules.require, "ban": rules.ban, "max_chars": rules.max_chars}
        patterns = [*rules.patterns, *[field.number_pattern] * (field.kind == "number")]
        if field.kind == "label":
            allowed = [value for value in field.values if not rules.for_row({}).broken(value)]
            value, unmet = _either([_literal(value) for value in allowed]), {"require": rules.cells}
        elif rules.is_json:
            value, unmet = (
                self._json(schema := rules.schema or field.shape, schema, field.name),
                unmet | {"pattern": patterns},
            )
        elif patterns and (value := self._pattern(patterns[0], breaks)):
            unmet |= {"pattern": rules.patterns[1:], "schema": field.kind == "number" and rules.value_schema}
        else:
            is_cut = 0 < rules.max_chars <= MOST_REPEATS
            letter = _letter(breaks)
            value = f"[^ \\t\\r\\n] {letter}{_count(0, rules.max_chars - 1 if is_cut else None)}"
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
            items = f'({item} (", " {item}){self._bounds(schema, "Items", target, 1)}){"?" * (not least)}'
            return '"[]"' if schema.get("maxItems") == 0 else f'"[" {items} "]"'
        return self._object(schema, root, target) if kind == "object" else _SCALARS.get(kind, "json")

    def _object(self, schema: Mapping[str, Any], root: Mapping[str, Any], target: str) -> str:
        """The keys come in the schema's order, as in graftlm's own search."""
        if not schema.get("properties"):
            pair = self._named(f'string ": " {self._json(schema.get("additionalProperties"), root, target)}')
            return f'"{{" ({pair} (", " {pair})*)? "}}"'
        first = later = '""'  # What may follow the brace, and what may follow an earlier key.
        for key, part in reversed(schema["properties"].items()):
            pair = self._named(
                f"{_literal(json.dumps(key, ensure_ascii=False) + ': ')} {self._json(part, root, target)}"
            )
            optional = key not in schema.get("required", ())
            first = self._named(f"{pair} {later}" + f" | {first}" * optional)
            later = self._named(f'(", " {pair}){"?" * optional} {later}')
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

    def _pattern(self, pattern: str, breaks: int) -> str:
        """Returns nothing for a regular expression that GBNF cannot express."""
        if _RUST_ONLY.search(re.sub(r"(?s)\\.", "x", pattern)):
            return ""
        try:
            with warnings.catch_warnings(action="error"):  # It warns of the operations on classes, which it lacks.
                parsed = regex_parser.parse(pattern)
            return self._sequence(parsed, parsed.state.flags, breaks)
        except (re.error, KeyError, FutureWarning):
            return ""

    def _sequence(self, nodes: Any, flags: int, breaks: int) -> str:
        return f"({' '.join(self._node(str(kind), value, flags, breaks) for kind, value in nodes) or _literal('')})"

    def _node(self, kind: str, value: Any, flags: int, breaks: int) -> str:
        if kind == "LITERAL" and not flags & re.IGNORECASE:
            return _literal(chr(value))
        if kind in ("LITERAL", "NOT_LITERAL", "IN") and not flags & re.VERBOSE:
            members = value if kind == "IN" else [("NEGATE", None)] * (kind == "NOT_LITERAL") + [("LITERAL", value)]
            spelled = "".join(_member(str(member), given) for member, given in members)
            return self._named(_characters(spelled, bool(flags & re.IGNORECASE)))
        if kind == "ANY":
            return _letter(breaks if flags & re.DOTALL else 1)
        if kind == "AT" and "BOUNDARY" not in str(value):
            return '""'
        if kind == "BRANCH":
            return _either([self._sequence(option, flags, breaks) for option in value[1]])
        if kind == "SUBPATTERN":
            return self._sequence(value[3], (flags | value[1]) & ~value[2], breaks)
        if kind.endswith("_REPEAT"):
            least, most = value[0], None if value[1] == regex_parser.MAXREPEAT else value[1]
            if max(least, most or 0) <= MOST_REPEATS:
                return self._sequence(value[2], flags, breaks) + _count(least, most)
        raise KeyError(kind)

    def _named(self, body: str) -> str:
        self._rules[name := f"part{len(self._rules)}"] = body
        return name


def _literal(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02X}", text) + '"'


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def _count(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _letter(breaks: int) -> str:
    """Returns any character but those that would end a field of so many line breaks."""
    return "." if not breaks else r"[^\n]" if breaks == 1 else rf'("\n"{{0,{breaks - 1}}} [^\n])'


def _member(kind: str, value: Any) -> str:
    if kind == "CATEGORY":
        return _CLASSES[str(value).removeprefix("CATEGORY_")]
    return "^" if kind == "NEGATE" else _span(*(value if kind == "RANGE" else [value] * 2))


def _span(first: int, last: int) -> str:
    return "-".join(map(_escaped, dict.fromkeys([first, last])))


def _escaped(code: int) -> str:
    if code <= 0xA0 and not chr(code).isalnum():
        return f"\\x{code:02X}"
    return f"\\u{code:04X}" if 0xD800 <= code <= 0xDFFF else chr(code)


@cache
def _characters(members: str, ignores_case: bool) -> str:
    """Spells a class out as ranges, since GBNF has no names for classes, and no way to ignore case."""
    runs = regex.compile(f"(?V1-f)[{members}]+", regex.IGNORECASE * ignores_case).finditer(_every_character())
    if not (spans := "".join(_span(run.start(), run.end() - 1) for run in runs)):
        raise KeyError(members)
    return f"[{spans}]"


@cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))

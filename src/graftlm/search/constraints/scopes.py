"""Shares the rules of the settings out among a model's targets."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graftlm.config.rules import Rules
from graftlm.core.errors import SettingError, choices, nearest
from graftlm.search.constraints.text_rules import JSON_TYPES, TextRules
from graftlm.tables.schema.fields import Field
from graftlm.tables.table import match_column

DEFINITIONS = ("$defs", "definitions")
_NOTES = {"type", "title", "description", "default", "examples", "$schema", *DEFINITIONS}
_OF_TEXT = {"const", "enum", "pattern", "minLength", "maxLength", *_NOTES}
_OF_RECORD = {"properties", "required", "additionalProperties", *_NOTES}


def rules_by_target(settings: Rules, fields: Sequence[Field], punctuated: Mapping[str, bool]) -> dict[str, TextRules]:
    """A rule without a name is for every text. Of two limits, patterns or schemas, a named or else a later one wins."""
    rules = {field.name: TextRules(field, punctuated.get(field.name, False)) for field in fields}
    for kind, items in settings.rules.items():
        scoped = [_scoped(kind, item, list(rules)) for item in items]
        for named, value in scoped if kind in ("require", "ban") else sorted(scoped, key=lambda pair: bool(pair[0])):
            if kind == "schema" and not named and is_of_record(value, fields):
                rules |= {name: _with_property(rules[name], part) for name, part in _properties(value, list(rules))}
                continue
            for name in [named] if named else _unnamed(kind, fields):
                rules[name] = _with_rule(rules[name], kind, value)
    if own := next((name for each in rules.values() for name in each.cells if match_column(name, list(rules))), None):
        fault = f"A required phrase names the cell {{{own}}}, which is yet to be written."
        raise SettingError(fault, "Name one that rows have.")
    return rules


def _with_rule(rules: TextRules, kind: str, value: Any) -> TextRules:
    """An empty value lifts the rules of its kind."""
    if kind == "pattern":
        return replace(rules, patterns=(value,) if value else ())
    if kind in ("require", "ban"):
        value = (*getattr(rules, kind), value) if value else ()
    return replace(rules, **{kind: value})


def _scoped(kind: str, item: Any, targets: list[str]) -> tuple[str | None, Any]:
    if isinstance(item, tuple):
        return _target(item[0], targets, f"The rule {kind} names"), item[1]
    for sign in re.finditer("=", item) if isinstance(item, str) else ():
        if name := match_column(before := item[: sign.start()], targets):
            return name, item[sign.end() :] if kind == "pattern" else item[sign.end() :].strip()
        if before.isidentifier() and (meant := nearest(before, targets)):
            fix = f"If the sign is part of the rule, put the target first, as in {meant}={item[:80]}"
            raise SettingError(f"The rule {kind} {item[:80]!r} names no target. Did you mean {meant!r}?", fix)
    return None, item


def _target(name: str, targets: list[str], subject: str) -> str:
    if (found := match_column(name, targets)) is None:
        raise SettingError(f"{subject} {name[:80]!r}, which is no target.", choices(name, targets))
    return found


def _unnamed(kind: str, fields: Sequence[Field]) -> list[str]:
    structured = [field.name for field in fields if field.kind in JSON_TYPES] if kind == "schema" else []
    if names := structured or [field.name for field in fields if field.kind == "text"]:
        return names
    raise SettingError("No target is a text.", f"Name one for --{kind.replace('_', '-')}, as in {fields[0].name}=...")


def is_of_record(schema: Mapping[str, Any], fields: Sequence[Field]) -> bool:
    """Whether a schema is for the object of all fields, and not for one field's JSON."""
    names = [field.name for field in fields]
    properties = schema.get("properties")
    is_no_json = len(fields) > 1 or fields[0].kind in ("label", "number")
    return is_no_json and isinstance(properties, dict) and any(match_column(key, names) for key in properties)


def _properties(schema: Mapping[str, Any], targets: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    if other := min(schema.keys() - _OF_RECORD, default=None):
        fault = f"A schema for several targets cannot have {other[:80]!r}."
        raise SettingError(fault, "Put each rule under its property.")
    for key, part in schema["properties"].items():
        name = _target(key, targets, "The schema has the property")
        if not isinstance(part, dict):
            raise SettingError(f"The schema's property {key!r} must be an object.")
        yield name, part | {shared: schema[shared] for shared in DEFINITIONS if shared in schema}


def _with_property(rules: TextRules, schema: dict[str, Any]) -> TextRules:
    """A text is written without quotes and escapes, so what its schema says becomes the rules for plain text."""
    if rules.field.kind in JSON_TYPES and rules.field.blank != "empty":
        return replace(rules, schema=schema)
    rules = replace(rules, value_schema=schema)
    part = _without_null(schema, schema)
    if rules.field.kind in JSON_TYPES:
        return replace(rules, schema=part | {key: schema[key] for key in DEFINITIONS if key in schema})
    if rules.field.kind != "text":
        return rules
    if other := min(part.keys() - _OF_TEXT, default=None):
        fault = f"The schema's {other[:80]!r} cannot be enforced on the text {rules.field.name!r}."
        raise SettingError(fault, "Use a pattern.")
    limits = [limit for limit in (rules.max_chars, part.get("maxLength")) if isinstance(limit, int) and limit > 0]
    return replace(rules, max_chars=min(limits, default=0), patterns=(*rules.patterns, *filter(None, _patterns(part))))


def _patterns(schema: Mapping[str, Any]) -> Iterator[str]:
    """Yields the patterns that a string of the schema matches as a whole."""
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        texts = (value for value in values if isinstance(value, str))
        yield "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)
    if isinstance(pattern := schema.get("pattern"), str):  # In a schema, it may match anywhere unless it is anchored.
        start = f"(?:{pattern[1:]}" if pattern.startswith("^") else f"(?s:.*)(?:{pattern}"
        yield f"{start[:-1]})" if pattern.endswith("$") and not pattern.endswith("\\$") else f"{start})(?s:.*)"
    if isinstance(least := schema.get("minLength"), int) and least > 1:
        yield f"(?s:.{{{least},}})"


def _without_null(part: Any, root: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Looks through a reference, and through the choice between a value and null, as pydantic writes them."""
    if not isinstance(part, dict) or depth > 4:
        return {}
    if isinstance(path := part.get("$ref"), str) and len(keys := path.split("/")) == 3:
        found = root[keys[1]].get(keys[2]) if isinstance(root.get(keys[1]), dict) else None
        return _without_null(found, root, depth + 1)
    alternatives = part["anyOf"] if isinstance(part.get("anyOf"), list) else []
    options = [each for each in alternatives if each != {"type": "null"}]
    return _without_null(options[0], root, depth + 1) if len(options) == 1 else part

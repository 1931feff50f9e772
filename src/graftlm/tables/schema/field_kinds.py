"""Learns from a table what each target holds, and what its blank cells mean."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import regex

from graftlm.core.cells import Formatted, is_empty, to_text
from graftlm.core.errors import DataError, SettingError, choices
from graftlm.tables.schema.fields import Field, structured
from graftlm.tables.schema.kinds import infer_kind
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.numbers import canonical_numbers, decimal_mark

MAX_VALUES, LONGEST_LABEL = 5000, 60
UNSEEN = 0.1  # The share of values that occur once estimates how often a new row has a new one (Good 1953).
MAX_KEYS, MAX_TAGS = 50, 100  # With more, an object may have any keys, and a string inside it any value.
_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}\n>]\W*$|\n")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
FEWEST, JUDGED_ROWS, JUDGED_CHARACTERS = 6, 2000, 2000
FORESEEN = 0.75  # The area under the ROC curve from which the inputs count as telling the blank cells apart.
_NOTHING = re.compile(r"(?i)none|nothing|n/?a|-|\[\]|\{\}")
_READABLE = ("text", "label", "number", "date")


def learn_fields(
    table: Table,
    kinds: Mapping[str, str | None],
    inputs: Mapping[str, str],
    blanks: Sequence[str],
    strip: bool,
    known: Sequence[Field] = (),
) -> dict[str, tuple[Field, str]]:
    """Returns each target with a sentence about it. `kinds` are the user's, and `known` those of a model to extend."""
    fields = {}
    stated = _stated_blanks(blanks, list(kinds))
    for place, (name, given) in enumerate(kinds.items()):
        old = known[place] if known else None
        kind, reason = (old.kind, "as in the model") if old else (given, "as given") if given else _kind(table, name)
        field = _measured(table, name, old or Field.parse({"name": name, "kind": kind}), strip, is_new=not old)
        blank = [texts == [] for texts in field.texts(table, name, strip)]
        if all(blank) and not (old or table.is_large):
            fault = f"{table.name}, column {name!r}: every cell is blank, so there is nothing to learn."
            raise DataError(fault, "Fill some in. Only a lone target that is a text can do without.")
        text = f"{kind} ({reason})"
        if any(blank):
            meaning = stated.get(name, "empty" if old and old.blank == "empty" else None)
            why = "as given"
            fix = ""
            if meaning is None:
                others = [other for other in kinds if other != name]
                meaning, why = _blank_meaning(table, name, kind, blank, inputs, others)
                fix = f"; --blank {name}={'unknown' if meaning == 'empty' else 'empty'} changes that"
            field = field.replace(blank=meaning)
            effect = "are learned as empty" if meaning == "empty" else "count as not known, and are not learned"
            text += f". Its blank cells {effect} ({why}){fix}"
        fields[name] = field.replace(blank=stated[name]) if name in stated else field, text
    return fields


def _stated_blanks(words: Sequence[str], targets: list[str]) -> dict[str, str]:
    stated: dict[str, str] = {}
    for column, _, meaning in sorted((word.rpartition("=") for word in words), key=lambda parts: bool(parts[0])):
        if column and not match_column(column, targets):
            raise SettingError(f"{column}={meaning} names no target.", f"Correct --blank. {choices(column, targets)}")
        stated |= dict.fromkeys([match_column(column, targets) or ""] if column else targets, meaning)
    return stated


def _kind(table: Table, name: str) -> tuple[str, str]:
    cells = list(table.filled(name).values())
    for kind, python in (("list", list), ("object", dict)):
        with suppress(ValueError):
            if cells and all(isinstance(structured(cell), python) for cell in cells):
                return kind, f"every value is {'an' if kind == 'object' else 'a'} {kind}"
    found = infer_kind(table, name)
    # A range would lose its end, and a telephone number its sign.
    if found.kind == "number" and not any(re.search(r" to |^\s*\+\d{5}", str(cell)) for cell in cells):
        return "number", found.reason
    counts = Counter(map(str, cells))
    if found.kind == "label" and (_is_closed(counts) or len(counts) <= 10):
        return "label", found.reason
    are_phrases = all(len(value) <= LONGEST_LABEL and not _SENTENCE.search(value) for value in counts)
    if found.kind == "text" and are_phrases and _is_closed(counts) and 4 * len(counts) <= len(cells):
        return "label", f"{len(counts)} distinct phrases"
    return "text", found.reason if found.kind == "text" else f"{len(counts)} distinct values in {len(cells)} rows"


def _is_closed(counts: Counter[str]) -> bool:
    return list(counts.values()).count(1) <= UNSEEN * counts.total()


def _measured(table: Table, column: str, field: Field, strip: bool, is_new: bool) -> Field:
    """Fits the field to every row, even of a large table, so that it can write each of its training values."""
    cells = list(table.filled(column).values())
    if field.kind == "number" and is_new:
        formats = (cell.number_format for cell in cells if isinstance(cell, Formatted))
        unit = _unit(canonical_numbers(table, column))
        sheet = next(filter(None, formats), "")
        field = field.replace(decimal_mark=decimal_mark(cells), unit=unit, number_format=sheet)
    labels = dict.fromkeys(field.values)
    breaks = field.breaks
    digits = field.digits
    is_signed = field.is_signed
    values: list[Any] = []
    for chunk in table.chunks():
        texts = [text for found in field.texts(chunk, column, strip) if isinstance(found, list) for text in found]
        if field.kind == "label":
            labels |= dict.fromkeys(texts)
        elif field.kind == "text" and is_new:
            breaks = max([breaks, *(len(run) + 1 for text in texts for run in re.findall("\n+", text))])
        elif field.kind == "number":
            for whole, _, fraction in (text.partition(".") for text in texts):
                digits = max(digits[0], len(whole)), max(digits[1], len(fraction))
                is_signed |= "-" in whole
        elif field.kind != "text":
            values += [field.value(text) for text in texts[:: 1 + table.length // 50_000]]
    if len(labels) > MAX_VALUES:
        fault = f"{column!r} has {len(labels):,} values, and a label may have {MAX_VALUES:,}."
        raise DataError(fault, f"Use {column}:text.")
    if field.kind == "label" and is_new:
        field = field.replace(is_typed=all(isinstance(cell, bool | int) for cell in cells))
    is_typed = field.is_typed and all(re.fullmatch(r"true|false|0|-?[1-9][0-9]*", label) for label in labels)
    shape = field.shape if not values else shape_of(values) if is_new else _widened(field.shape, shape_of(values))
    return field.replace(
        values=sorted(labels), is_typed=is_typed, breaks=breaks, digits=digits, is_signed=is_signed, shape=shape
    )


def _unit(cells: Iterable[Any]) -> tuple[str, str]:
    around = (re.fullmatch(r"(\D*)\d(?:.*\d)?(\D*)", cell) for cell in cells if isinstance(cell, Formatted))
    units = Counter((match[1].strip("(-+−."), match[2].rstrip(")")) for match in around if match)
    return units.most_common(1)[0][0] if units else ("", "")


def shape_of(values: Sequence[Any]) -> dict[str, Any]:
    """Returns a JSON Schema that all the values fit."""
    types = {_JSON_TYPES.get(type(value), "null") for value in values}
    types -= {"integer"} if "number" in types else set()
    shape: dict[str, Any] = {"type": sorted(types)} if types else {}
    if lists := [value for value in values if isinstance(value, list)]:
        shape["items"] = shape_of([item for items in lists for item in items])
    objects = [value for value in values if isinstance(value, dict)]
    if objects and len(keys := list(dict.fromkeys(key for value in objects for key in value))) <= MAX_KEYS:
        shape["properties"] = {key: shape_of([value[key] for value in objects if key in value]) for key in keys}
        shape["required"] = [key for key in keys if all(key in value for value in objects)]
        shape["additionalProperties"] = False
    if types == {"string"} and len(counts := Counter(values)) <= MAX_TAGS and min(counts.values()) > 1:
        shape["enum"] = sorted(counts, key=to_text)
    return shape


def _widened(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a shape that fits the values of both."""
    shape = {**new, **old, "type": sorted({*old.get("type", ()), *new.get("type", ())})} if old and new else {}
    if "items" in old and "items" in new:
        shape["items"] = _widened(old["items"], new["items"])
    if "properties" in old and "properties" in new:
        both = {key: _widened(old["properties"].get(key, {}), found) for key, found in new["properties"].items()}
        shape["properties"] = old["properties"] | both
        shape["required"] = [key for key in old["required"] if key in new["required"]]
    if shape.pop("enum", None) and "enum" in old and "enum" in new:
        shape["enum"] = sorted({*old["enum"], *new["enum"]})
    return shape or dict(old or new)


def _blank_meaning(
    table: Table, name: str, kind: str, blank: Sequence[bool], inputs: Mapping[str, str], targets: Sequence[str]
) -> tuple[str, str]:
    """Returns "empty" or "unknown", and why. `inputs` have their kinds, and `targets` are the other ones.

    A cell is empty for a reason, which the row's inputs give. One that nobody got round to has no reason there.
    """
    # A row with no target at all is skipped, and says nothing of this one.
    rows = [
        (row, is_blank)
        for row, is_blank in zip(table.rows, blank, strict=True)
        if not is_blank or not all(is_empty(row.get(other)) for other in targets)
    ]
    blanks = np.array([is_blank for _, is_blank in rows])
    if not blanks.any():
        return "unknown", "their rows have no target at all"
    cells = (row.get(name) for row, is_blank in rows if not is_blank)
    if (word := next((cell for cell in cells if _NOTHING.fullmatch(str(cell).strip())), None)) is not None:
        return "unknown", f"other cells say {word!r} for none"
    readable = list(table.present(column for column in inputs if inputs[column] in _READABLE))
    some = slice(None, None, 1 + len(rows) // JUDGED_ROWS)
    can_judge = min(blanks[some].sum(), (~blanks[some]).sum()) >= FEWEST
    if can_judge and readable and _foreseen([row for row, _ in rows[some]], readable, blanks[some]):
        return "empty", "the inputs tell which they are"
    if can_judge and np.count_nonzero(np.diff(blanks)) <= 2:
        return "unknown", "they are all in one part of the table"
    if can_judge and len(readable) == len(inputs):
        return "unknown", "the inputs do not tell which they are"
    return ("unknown", "as is usual for a text") if kind == "text" else ("empty", f"as is usual for the kind {kind}")


def _foreseen(rows: Sequence[Mapping[str, object]], columns: Sequence[str], blanks: np.ndarray) -> bool:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    def terms(row: Mapping[str, object]) -> list[str]:
        cells = {name: "" if is_empty(row.get(name)) else str(row[name])[:JUDGED_CHARACTERS] for name in columns}
        return [f"{name} {word}" for name, cell in cells.items() for word in re.findall(r"\w+|^$", cell.lower())] + [""]

    features = TfidfVectorizer(analyzer=terms, binary=True).fit_transform(rows)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    model = LogisticRegression(C=10, solver="liblinear")
    # Among a few cells, a high score may be luck.
    luck = 0.5 + 0.8 / np.sqrt(min(blanks.sum(), (~blanks).sum()))
    return bool(cross_val_score(model, features, blanks, cv=folds, scoring="roc_auc").mean() >= max(FORESEEN, luck))

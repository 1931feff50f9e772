"""Scores each target by its kind. A row counts for a target only where its reference is known."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from graftlm.core.records import Codec
from graftlm.core.result import Problem, Result
from graftlm.core.views import mapped, picked
from graftlm.evaluation.faithfulness import MetricInputs
from graftlm.evaluation.metrics import References, percentage
from graftlm.evaluation.report import OF_FIELDS, Report, make_metric
from graftlm.tables.schema.fields import Field

OF_ROWS = ("passed", "score")  # These metrics are of all the targets together.


def record_of(result: Result, fields: Sequence[Field]) -> str:
    """Returns all that a result has written as one text, in the form of the references."""
    return Codec.of(fields).join({name: each.text for name, each in result._texts.items()})


def judge_fields(
    report: Report,
    fields: Sequence[Field],
    names: Sequence[str],
    texts: Sequence[str],
    references: References,
    inputs: MetricInputs,
) -> None:
    """The report has each score under its field's name, except those of a lone text."""
    if (codec := Codec.of(fields)).is_bare:
        return report.judge(names, texts, references, inputs)
    inputs, all_right = report.assess(names, texts, inputs), np.ones(len(texts), bool)
    for field in fields:
        wanted = mapped(references, partial(_values, codec, field.name))
        if not len(known := np.flatnonzero(list(map(bool, wanted)))):
            report["warnings"].append(f"No row has a reference for {field.name!r}, so it is not scored.")
            continue
        written, wanted = mapped(picked(texts, known), partial(_value, codec, field.name)), picked(wanted, known)
        is_right = np.array(list(map(partial(_is_right, field), written, wanted)))
        all_right[known] &= is_right
        if field.kind == "text":
            _judge_text(report, field.name, names, written, wanted, known, inputs)
        else:
            _judge_value(report, field, written, wanted, known, is_right)
    measure = {"measure": "share of the rows in which every known field equals a reference"}
    report.record("metrics", "all_right", np.c_[all_right, np.ones(len(texts))], percentage, measure)
    report.judge([name for name in names if name in OF_ROWS], texts, references, inputs)


def wrong_values(fields: Sequence[Field], result: Result, references: Sequence[str]) -> list[Problem]:
    """Returns a problem for each label, number, list or object that equals none of its references."""
    found = []
    for field in (field for field in fields if field.kind != "text"):
        text, wanted = result._texts[field.name].text, _values(Codec.of(fields), field.name, references)
        if wanted and not _is_right(field, text, wanted):
            message = f"The table has {repr(wanted[0][:80]) if wanted[0] else 'an empty cell'}."
            found.append(Problem("contradicted", None, (0, len(text)), message).of_field(field.name))
    return found


def _value(codec: Codec, name: str, record: str) -> str:
    return codec.split(record).get(name, "")


def _values(codec: Codec, name: str, records: Sequence[str]) -> list[str]:
    return [values[name] for values in map(codec.split, records) if name in values]


def _is_right(field: Field, text: str, wanted: Sequence[str]) -> bool:
    return _key(field, text) in [_key(field, each) for each in wanted]


def _key(field: Field, text: str) -> Any:
    """Returns what is equal for equal values. Parquet gives an object every key of its column, so a null is no key."""
    if field.kind in ("text", "label"):
        return " ".join(text.casefold().split()) if field.kind == "text" else text
    return json.loads(text or "null", object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None})


def _record(report: Report, known: np.ndarray, name: str, counts: Any, score: Any, **settings: Any) -> None:
    """`counts` are those of the `known` examples. The others count nothing, and a resample may have only those."""
    places = csr_array((np.ones(len(known)), (known, range(len(known)))), shape=(report["examples"], len(known)))
    settings = {"examples": len(known)} | settings
    report.record("metrics", name, places @ counts, lambda sums: score(sums) if sums.any() else 0.0, settings)


def _judge_text(
    report: Report,
    field: str,
    names: Sequence[str],
    texts: Sequence[str],
    references: References,
    known: np.ndarray,
    inputs: MetricInputs,
) -> None:
    own = {
        place: replace(found, problems=[problem for problem in found.problems if problem.field == field])
        for place, index in enumerate(known)
        if (found := inputs.assessments.get(index))
    }
    inputs = replace(inputs, cells=picked(inputs.cells, known), assessments=own)
    for name in (name for name in names if name not in (OF_FIELDS, *OF_ROWS)):
        metric = make_metric(name, inputs)
        counts = metric.counts(texts, references)
        _record(report, known, f"{field} {name}", counts, metric.score, **metric.settings)
        report["warnings"] += [f"{field}: {warning}" for warning in metric.warnings(counts)]


def _judge_value(
    report: Report, field: Field, texts: Sequence[str], references: References, known: np.ndarray, is_right: np.ndarray
) -> None:
    record, hits = partial(_record, report, known), np.c_[is_right, np.ones(len(known))]
    record(f"{field.name} accuracy", hits, percentage, measure="share of the values that equal a reference")
    pairs = [(text, text if right else some[0]) for text, some, right in zip(texts, references, is_right, strict=True)]
    if field.kind == "number":
        errors = [(abs(float(ours) - float(theirs)), 1) if ours and theirs else (0, 0) for ours, theirs in pairs]
        measure = "mean, where neither number is empty"
        record(f"{field.name} absolute_error", np.array(errors), lambda sums: float(sums[0] / sums[1]), measure=measure)
    elif field.kind == "label":
        record(f"{field.name} f1", _confusions(pairs), _macro_f1, measure="mean over the labels, empty included")
    else:
        items = [(_items(_key(field, ours)), _items(_key(field, theirs))) for ours, theirs in pairs]
        counts = np.array([(2 * (ours & theirs).total(), ours.total() + theirs.total()) for ours, theirs in items])
        record(f"{field.name} f1", counts, percentage, measure="over all items, in any order")


def _items(value: Any) -> Counter[str]:
    items = value.items() if isinstance(value, dict) else value or ()
    return Counter(json.dumps(item, sort_keys=True) for item in items)


def _confusions(pairs: Sequence[tuple[str, str]]) -> Any:
    """Each label has two counts: how often it was given rightly, and how often it was given or wanted."""
    labels = {label: place for place, label in enumerate(dict.fromkeys(label for pair in pairs for label in pair))}
    places = [
        (row, 2 * labels[label] + column)
        for row, pair in enumerate(pairs)
        for label in pair
        for column in ((0, 1) if pair[0] == pair[1] else (1,))
    ]
    return csr_array((np.ones(len(places)), tuple(np.array(places).T)), shape=(len(pairs), 2 * len(labels)))


def _macro_f1(sums: np.ndarray) -> float:
    right, all_ = np.asarray(sums).reshape(-1, 2).T
    return float(100 * np.mean(right[all_ > 0] / all_[all_ > 0]))

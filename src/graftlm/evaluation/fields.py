"""Scores each of several targets by its kind. A row counts for a target only where its reference is known."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from graftlm.core.records import Codec, split_record
from graftlm.core.result import Problem, Result
from graftlm.core.views import mapped, picked
from graftlm.evaluation.faithfulness import MetricInputs, row_metrics
from graftlm.evaluation.metrics import References, metrics, percentage
from graftlm.evaluation.report import Report
from graftlm.tables.schema.fields import Field, breaks_of

OF_ROWS = ("passed", "score")  # These metrics are of all the targets together.
OF_FIELDS = "fields"  # Among the names of metrics, it asks for those that follow from the fields' kinds.


def record_of(result: Result, fields: Sequence[Field]) -> str:
    """Returns all that a result has written as one text, in the form of the references."""
    return Codec.of(fields).join({name: each.text for name, each in result._texts.items()})


def names_for_fields(names: Sequence[str], classifier: Any) -> list[str]:
    """Without a classifier, `accuracy` is that of the labels."""
    return [OF_FIELDS if name == "accuracy" and classifier is None else name for name in names]


def judge_fields(
    report: Report,
    fields: Sequence[Field],
    names: Sequence[str],
    texts: Sequence[str],
    references: References,
    inputs: MetricInputs,
) -> None:
    breaks, all_right = breaks_of(fields), np.ones(len(texts), bool)
    inputs = report.assess(names, texts, inputs)
    for field in fields:

        def values(records: Sequence[str], name: str = field.name) -> list[str]:
            return [found[name] for record in records if name in (found := split_record(record, breaks)[0])]

        known = np.flatnonzero([bool(values(records)) for records in references])
        written = mapped(picked(texts, known), lambda text, values=values: "".join(values([text])))  # type: ignore[misc]
        wanted = mapped(picked(references, known), values)
        is_right = np.array(
            [
                _key(field, text) in [_key(field, each) for each in some]
                for text, some in zip(written, wanted, strict=True)
            ],
            bool,
        )
        all_right[known] &= is_right
        if not len(known):
            report["warnings"].append(f"No row has a reference for {field.name!r}, so it is not scored.")
        elif field.kind == "text":
            _judge_text(report, field.name, names, written, wanted, known, inputs)
        else:
            _judge_value(report, field, written, wanted, known, is_right)
    report.record("metrics", "all_right", np.c_[all_right, np.ones(len(texts))], percentage)
    report["settings"]["all_right"] = {"measure": "share of the rows in which every known field equals a reference"}
    report.judge([name for name in names if name in OF_ROWS], texts, references, inputs)


def wrong_values(fields: Sequence[Field], result: Result, references: Sequence[str]) -> list[Problem]:
    """Returns a problem for each label, number, list or object that equals none of its references."""
    records, found = [split_record(record, breaks_of(fields))[0] for record in references] if fields else [], []
    for field in (field for field in fields if field.kind != "text"):
        text, wanted = result._texts[field.name].text, [each[field.name] for each in records if field.name in each]
        if wanted and _key(field, text) not in [_key(field, each) for each in wanted]:
            message = f"The table has {repr(wanted[0][:80]) if wanted[0] else 'an empty cell'}."
            found.append(Problem("contradicted", None, (0, len(text)), message).of_field(field.name))
    return found


def _key(field: Field, text: str) -> Any:
    """Returns what is equal for equal values."""
    if field.kind in ("text", "label"):
        return " ".join(text.casefold().split()) if field.kind == "text" else text
    return json.loads(text or "null", object_pairs_hook=_without_nulls)


def _without_nulls(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parquet gives an object every key of its column, so a null counts as no key."""
    return {key: value for key, value in pairs if value is not None}


def _record(
    report: Report, name: str, counts: np.ndarray, known: np.ndarray, score: Any, settings: dict[str, Any]
) -> None:
    spread = np.zeros((report["examples"], counts.shape[1]))
    spread[known] = counts
    report.record("metrics", name, spread, lambda sums: score(sums) if sums.any() else 0.0)
    report["settings"][name] = {"examples": len(known)} | settings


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
        metric = metrics[name]() if name in metrics.items else row_metrics[name](inputs)
        counts = metric.counts(texts, references)
        _record(report, f"{field} {name}", counts, known, metric.score, dict(metric.settings))
        report["warnings"] += [f"{field}: {warning}" for warning in metric.warnings(counts)]


def _judge_value(
    report: Report, field: Field, texts: Sequence[str], references: References, known: np.ndarray, is_right: np.ndarray
) -> None:
    measure = {"measure": "share of the values that equal a reference"}
    _record(report, f"{field.name} accuracy", np.c_[is_right, np.ones(len(known))], known, percentage, measure)
    pairs = [(text, text if right else some[0]) for text, some, right in zip(texts, references, is_right, strict=True)]
    if field.kind == "number":
        errors = np.array(
            [(abs(float(ours) - float(theirs)), 1) if ours and theirs else (0, 0) for ours, theirs in pairs]
        )
        measure = {"measure": "mean, where neither number is empty"}
        _record(report, f"{field.name} absolute_error", errors, known, lambda sums: float(sums[0] / sums[1]), measure)
    elif field.kind == "label":
        report.record("metrics", f"{field.name} f1", _confusions(pairs, known, report["examples"]), _macro_f1)
        report["settings"][f"{field.name} f1"] = {
            "measure": "mean over the labels, empty included",
            "examples": len(known),
        }
    else:
        items = [(_items(_key(field, ours)), _items(_key(field, theirs))) for ours, theirs in pairs]
        counts = np.array([(2 * (ours & theirs).total(), ours.total() + theirs.total()) for ours, theirs in items])
        _record(report, f"{field.name} f1", counts, known, percentage, {"measure": "over all items, in any order"})


def _items(value: Any) -> Counter[str]:
    return Counter(
        json.dumps(item, sort_keys=True) for item in (value.items() if isinstance(value, dict) else value or ())
    )


def _confusions(pairs: Sequence[tuple[str, str]], known: np.ndarray, examples: int) -> Any:
    """Each label has two counts: how often it was given rightly, and how often it was given or wanted."""
    labels = {label: place for place, label in enumerate(dict.fromkeys(label for pair in pairs for label in pair))}
    places = [
        (row, 2 * labels[label] + column)
        for row, pair in zip(known, pairs, strict=True)
        for label in pair
        for column in ((0, 1) if pair[0] == pair[1] else (1,))
    ]
    return csr_array((np.ones(len(places)), tuple(np.array(places).T)), shape=(examples, 2 * len(labels)))


def _macro_f1(sums: np.ndarray) -> float:
    right, all_ = np.asarray(sums).reshape(-1, 2).T
    return float(100 * np.mean(right[all_ > 0] / all_[all_ > 0])) if all_.any() else 0.0

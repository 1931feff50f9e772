"""What training would make of a table. It loads the LM's config and tokenizer, and no weights."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.console import warn
from graftlm.core.hardware import choose_device
from graftlm.core.pretrained import Unavailable
from graftlm.data.markup import has_html
from graftlm.inspection.estimate import estimate
from graftlm.methods.base import Method
from graftlm.model.columns import filled
from graftlm.storage.export import why_not_exportable
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, make_plan


def inspect_table(data: Any, valid: Any, settings: TrainSettings, options: Method.Options) -> dict[str, Any]:
    device = choose_device(settings.device)
    dataset = read_dataset(data, valid, settings, lenient=True)
    labelled, inputs = dataset.labelled, _inputs(dataset)
    texts = {(example.key, *example.references) for example in labelled.examples}
    distinct = len({example.key for example in labelled.examples})
    report = {
        "rows": sum(not dataset.table.is_blank(index) for index in range(len(dataset.table.rows))),
        "target": dataset.schema.target,
        "inputs": inputs,
        "left_out": dataset.schema.left_out,
        "usable_rows": len(labelled.examples),
        "blank_targets": len(labelled.blank),
        "html_targets": sum(any(map(has_html, example.references)) for example in labelled.examples),
        "broken": [asdict(cell) for cell in labelled.broken],
        "duplicates": {"rows": len(labelled.examples) - len(texts), "inputs": len(labelled.examples) - distinct},
        **dict.fromkeys(("tokens", "training", "estimate", "export")),
    }
    if not labelled.examples:
        return report
    try:
        plan = make_plan(dataset, settings, options)
    except Unavailable as error:
        if "lm" in settings.model_fields_set:
            raise
        warn(f"Lengths in tokens and the estimate are left out. {error}")
        return report
    return report | {
        "tokens": _tokens(plan),
        "training": {
            **{key: getattr(plan.spec, key) for key in ("lm", "method", "tune")},
            **{"train_rows": len(plan.train), "valid_rows": len(plan.valid)},
            **{key: getattr(plan.schedule, key) for key in ("batch_size", "steps", "epochs")},
        },
        "export": _export(plan, dataset),
        "estimate": estimate(plan, settings, list(inputs.values()), device),
    }


def _export(plan: Plan, dataset: Dataset) -> dict[str, Any]:
    now, flagged = (why_not_exportable(plan.spec, plan.needs, dataset.columns, as_text) for as_text in (False, True))
    return {"possible": flagged is None, "needs_as_text": bool(now) and not flagged, "reason": flagged}


def _inputs(dataset: Dataset) -> dict[str, dict[str, Any]]:
    rows = [example.inputs for example in dataset.labelled.examples]
    described = {}
    for column, (_, encoder) in zip(dataset.schema.inputs, dataset.columns, strict=True):
        values = filled(column.name, rows)
        facts = encoder.describe(values) if values else {}
        described[column.name] = {
            "kind": column.kind,
            "reason": column.reason,
            "empty": len(rows) - len(values),
        } | facts
    return described


def _tokens(plan: Plan) -> dict[str, Any]:
    """Lengths before any cut, without the prompt, the cue and the end token."""
    spelled, template = plan.train + plan.valid, plan.template
    spell = plan.speller.columns.spell
    sources = [
        (len(template.source(spell(item.example.inputs))[0]) if item.source_cut else item.source_length)
        - template.overhead
        for item in spelled
    ]
    targets = [
        len(template.target(text)) if item.targets_cut else len(ids) - 1
        for item in spelled
        for text, ids in zip(item.example.references, item.targets, strict=True)
    ]
    return {
        "source": _lengths(sources, plan.spec.max_source_tokens, sum(item.source_cut for item in spelled)),
        "target": _lengths(targets, plan.spec.max_target_tokens, sum(item.targets_cut > 0 for item in spelled)),
    }


def _lengths(lengths: Sequence[int], limit: int, cut_rows: int) -> dict[str, int]:
    ordered = sorted(lengths)
    summary = {"min": ordered[0], "median": ordered[len(ordered) // 2], "max": ordered[-1]}
    return summary | {"limit": limit, "cut_rows": cut_rows}

"""What training would make of a table, as JSON and as text. It loads none of the LM's weights."""

from array import array
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from graftlm.config.settings import TrainSettings
from graftlm.core.hardware import choose_device
from graftlm.core.messages import shorten, warn
from graftlm.core.pretrained import Unavailable
from graftlm.core.views import FITTED_ROWS, chained, sample
from graftlm.data.examples import inputs_of, keys_of
from graftlm.data.targets import has_html
from graftlm.lm import families
from graftlm.methods.base import Method
from graftlm.model.columns import column_values
from graftlm.storage.export import why_not_exportable
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.inspect.estimate import estimate
from graftlm.training.inspect.facts import facts_report, format_facts
from graftlm.training.plan import Plan, make_plan

SHOWN_VALUES = 8
SHOWN_BROKEN = 20
_UNSHOWN = ("kind", "reason", "slots", "encoder_tokens")


def inspect_table(data: Any, valid: Any, settings: TrainSettings, options: Method.Options) -> dict[str, Any]:
    device = choose_device(settings.device)
    dataset = read_dataset(data, valid, settings, lenient=True)
    parsed, inputs = dataset.parsed, _inputs(dataset)
    rows = np.fromiter((hash((example.key, *example.references)) for example in parsed.examples), np.int64)
    texts, distinct = np.unique(rows), len(np.unique(keys_of(parsed.examples)))
    report = {
        "rows": parsed.rows,
        "target": dataset.schema.target,
        "inputs": inputs,
        "left_out": dataset.schema.left_out,
        "usable_rows": len(parsed.examples),
        "blank_targets": parsed.blank,
        "html_targets": sum(any(map(has_html, example.references)) for example in parsed.examples),
        "broken": [asdict(cell) for cell in parsed.broken],
        "duplicates": {"rows": len(parsed.examples) - len(texts), "inputs": len(parsed.examples) - distinct},
        **dict.fromkeys(("tokens", "training", "estimate", "export", "facts")),
    }
    if not parsed.examples:
        return report
    try:
        plan = make_plan(dataset, settings, options)
    except Unavailable as error:
        if "lm" in settings.model_fields_set:
            raise
        warn(f"Lengths in tokens and the estimate are left out. {error}")
        return report
    width = plan.method_spec.vector_width or families.embedding_width(plan.lm_config)
    some = sample(inputs_of(parsed.examples), FITTED_ROWS)
    for name, counts in dataset.columns.measure_vector_counts(some, width, device).items():
        inputs[name]["slots"] = round(float(np.mean(counts)), 2)
    return report | {
        "tokens": _tokens(plan),
        "training": {
            **{key: getattr(plan.spec, key) for key in ("lm", "method", "tune")},
            **{"train_rows": len(plan.train), "valid_rows": len(plan.valid)},
            **{key: getattr(plan.schedule, key) for key in ("batch_size", "steps", "epochs")},
        },
        "export": _export(plan),
        "facts": facts_report(plan),
        "estimate": estimate(plan, list(inputs.values()), device),
    }


def _export(plan: Plan) -> dict[str, Any]:
    why_not = partial(why_not_exportable, plan.spec, plan.method_spec, plan.dataset.columns)
    reason = why_not(as_text=True)
    return {"possible": reason is None, "needs_as_text": bool(why_not()) and not reason, "reason": reason}


def _inputs(dataset: Dataset) -> dict[str, dict[str, Any]]:
    rows = inputs_of(dataset.parsed.examples)
    described = {}
    for spec, encoder in dataset.columns:
        values = column_values(spec.name, rows)
        facts = encoder.describe(values) if values else {}
        if values and (count := encoder.expected_vector_count(values)) is not None:
            facts = facts | {"slots": count}
        kind, reason = dataset.schema.inputs[spec.name]
        described[spec.name] = {"kind": kind, "reason": reason, "empty": len(rows) - len(values)} | facts
    return described


def _tokens(plan: Plan) -> dict[str, Any]:
    """Returns the lengths before any cut, without the prompt, the cue and the end token."""
    template, to_text = plan.train.preprocessor.template, plan.dataset.columns.to_text
    sources, targets, cut = array("i"), array("i"), [0, 0]
    for item in chained(plan.train, plan.valid):
        whole = len(template.source(to_text(item.example.inputs))[0]) if item.source_cut else item.source_length
        sources.append(whole - template.overhead)
        for text, ids in zip(item.example.references, item.targets, strict=True):
            targets.append(len(template.target(text)) if item.targets_cut else len(ids) - 1)
        cut = [cut[0] + item.source_cut, cut[1] + bool(item.targets_cut)]
    return {
        "source": _lengths(sources, plan.spec.max_source_tokens, cut[0]),
        "target": _lengths(targets, plan.spec.max_target_tokens, cut[1]),
    }


def _lengths(lengths: Sequence[int], limit: int, cut_rows: int) -> dict[str, int]:
    ordered = np.sort(lengths)
    summary = {"min": int(ordered[0]), "median": int(ordered[len(ordered) // 2]), "max": int(ordered[-1])}
    return summary | {"limit": limit, "cut_rows": cut_rows}


def summarise(report: dict[str, Any]) -> str:
    """Returns the report as lines for a person to read."""
    lines = [f"{report['rows']} rows, {report['usable_rows']} of them usable. Target: {report['target']}", "", "Inputs"]
    for name, column in report["inputs"].items():
        lines.append(f"  {name}: {column['kind']} ({column['reason']})")
        facts = {key: value for key, value in column.items() if key not in _UNSHOWN and (value or key != "empty")}
        lines += [f"      {key.replace('_', ' ')}: {_format_fact(value)}" for key, value in facts.items()]
    lines += [f"  {name}: left out, since {reason}" for name, reason in report["left_out"].items()]
    lines += ["", "Rows", *(f"  {line}" for line in _findings(report))]
    if tokens := report["tokens"]:
        lines += ["", "Facts", *(f"  {line}" for line in format_facts(report["facts"])), "", "Tokens"]
        for part, lengths in tokens.items():
            cut = f"{lengths['cut_rows']} row(s)" if lengths["cut_rows"] else "no row"
            spread = "{min} to {max}, median {median}".format(**lengths)
            lines.append(f"  {part}: {spread}; {cut} would be cut at {lengths['limit']}")
        lines += ["", "Training", *(f"  {line}" for line in _training(report["training"], report["estimate"]))]
        lines.append(f"  {_format_export(report['export'])}")
    return "\n".join(lines)


def _format_export(export: dict[str, Any]) -> str:
    if not export["possible"]:
        return f"The model cannot be exported: {export['reason']}."
    return f"The model can be exported to other engines{', if it is trained with --as-text' * export['needs_as_text']}."


def _findings(report: dict[str, Any]) -> list[str]:
    duplicates = report["duplicates"]
    counts = {
        "have a blank target, and are skipped": report["blank_targets"],
        "repeat an earlier row": duplicates["rows"],
        "repeat an earlier row's inputs with another target": duplicates["inputs"] - duplicates["rows"],
        "have HTML in the target, which --strip-html removes": report["html_targets"],
        "are broken; mend them, or add --skip-broken:": len({cell["row"] for cell in report["broken"]}),
    }
    found = [f"{count} {what}" for what, count in counts.items() if count]
    found += [f"  {cell['message']}" for cell in report["broken"][:SHOWN_BROKEN]]
    if (more := len(report["broken"]) - SHOWN_BROKEN) > 0:
        found.append(f"  and {more} more cells, which --json lists")
    return found or ["No blank, repeated or broken ones."]


def _training(plan: dict[str, Any], estimate: dict[str, Any]) -> list[str]:
    minutes = estimate["minutes"]
    duration = f"{minutes} min" if minutes < 120 else f"{round(minutes / 60)} hours"
    lines = [
        f"{plan['method']} on {plan['lm']}, tune {plan['tune']}",
        f"{plan['train_rows']} training and {plan['valid_rows']} validation rows; "
        f"{plan['steps']} steps of {plan['batch_size']} ({plan['epochs']:.3g} epochs)",
        f"About {duration} on {estimate['device']}, and {estimate['memory_gb']} GB of its "
        f"{estimate['device_memory_gb']} GB of memory",
    ]
    if estimate["memory_gb"] > estimate["device_memory_gb"]:
        lines.append("That does not fit. Try --tune lora, --set gradient_checkpointing=true, or a smaller --lm.")
    return lines


def _format_fact(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"min", "mean", "max"}:
        return f"{value['min']}" if value["min"] == value["max"] else "{min} to {max}, mean {mean}".format(**value)
    if isinstance(value, list):
        more = f" and {len(value) - SHOWN_VALUES} more" if len(value) > SHOWN_VALUES else ""
        return ", ".join(shorten(str(item), 30) for item in value[:SHOWN_VALUES]) + more
    return str(value)

"""What training would make of a table, as JSON and as text. It loads none of the LM's weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from graftlm.config.settings import TrainSettings
from graftlm.core.hardware import choose_device
from graftlm.core.messages import shorten, warn
from graftlm.core.pretrained import Unavailable
from graftlm.core.views import FITTED_ROWS, chained, rare_collections, sample
from graftlm.lm import families
from graftlm.methods.base import Method
from graftlm.storage.export import why_not_exportable
from graftlm.tables.duplicates import count_distinct
from graftlm.tables.examples import inputs_of
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.inspect.estimate import estimate
from graftlm.training.inspect.example import example_of, first_taught, format_example
from graftlm.training.inspect.support import facts_report, format_facts
from graftlm.training.inspect.survey import EXTREMES, Survey
from graftlm.training.memory import fit_memory
from graftlm.training.plan import Plan, make_plan
from graftlm.training.rule_breaks import format_breaks, rule_breaks

SHOWN_VALUES = 8
SHOWN_BROKEN = 20
_UNSHOWN = ("kind", "reason", "slots", "encoder_tokens")


@rare_collections()
def inspect_table(data: Any, valid: Any, settings: TrainSettings, options: Method.Options) -> dict[str, Any]:
    device = choose_device(settings.device)
    dataset = read_dataset(data, valid, settings, lenient=True, survey=(survey := Survey()))
    parsed, marks, held, inputs = dataset.parsed, dataset.marks, dataset.split.held, _inputs(dataset, survey)
    report = {
        "rows": parsed.rows,
        "target": dataset.schema.target,
        "inputs": inputs,
        "left_out": dataset.schema.left_out,
        "doubts": dataset.schema.doubts,
        "layouts": list(dataset.recipe.layouts),
        "usable_rows": marks.count,
        "blank_targets": parsed.blank,
        "bad_targets": parsed.bad,
        "html_targets": survey.with_html,
        "broken": [asdict(cell) for cell in parsed.broken],
        "duplicates": {
            "rows": marks.count - count_distinct(marks["rows"]),
            "inputs": marks.count - marks.distinct_inputs,
        },
        "near_duplicates": dataset.split.alike,
        **dict.fromkeys(("tokens", "training", "estimate", "export", "facts", "example")),
    }
    if not dataset.codec.is_bare:
        shown = {"kind", "blank", "values", "shape"}
        report["targets"] = {
            each.name: each.model_dump(include=shown) | {"reason": dataset.described[each.name]}
            for each in dataset.fields
        }
    if not parsed.examples:
        return report
    try:
        plan = replace(make_plan(dataset, settings, options, roughly=True), samples=int(marks["counts"][~held].sum()))
    except Unavailable as error:
        if "lm" in settings.model_fields_set:
            raise
        warn(f"Lengths in tokens and the estimate are left out. {error}")
        return report
    plan = fit_memory(plan, device)
    if plan.spec.decoding.rules:
        report["rules"] = rule_breaks(plan.spec, dataset.columns, parsed.examples)
    for spec, _ in dataset.columns.perceived:  # No encoder of their own runs for these.
        inputs[spec.name] = {
            key: fact for key, fact in inputs[spec.name].items() if key not in ("model", *_UNSHOWN[2:])
        }
    width = plan.method_spec.vector_width or families.embedding_width(plan.lm_config)
    some = sample(inputs_of(parsed.examples), FITTED_ROWS)
    for name, counts in dataset.columns.measure_vector_counts(some, width, device).items():
        inputs[name]["slots"] = round(float(np.mean(counts)), 2)
    return report | {
        "tokens": _tokens(plan, survey),
        "training": {
            **{key: getattr(plan.spec, key) for key in ("lm", "method", "tune")},
            **{"lm_reason": plan.lm_reason, "choices": list(plan.choices)},
            **{"train_rows": int((~held).sum()), "valid_rows": int(held.sum()) or len(plan.valid)},
            **{key: getattr(plan.schedule, key) for key in ("batch_size", "steps", "epochs")},
        },
        "export": _export(plan),
        "facts": (facts := facts_report(plan)),
        "estimate": estimate(plan, list(inputs.values()), device, facts["unsupported"]),
        "example": example_of(plan, first_taught(plan, facts["unsupported"])),
    }


def _export(plan: Plan) -> dict[str, Any]:
    why_not = partial(why_not_exportable, plan.spec, plan.method_spec, plan.dataset.columns)
    reason = why_not(as_text=True)
    return {"possible": reason is None, "needs_as_text": bool(why_not()) and not reason, "reason": reason}


def _inputs(dataset: Dataset, survey: Survey) -> dict[str, dict[str, Any]]:
    described = {}
    for spec, encoder in dataset.columns:
        values = survey.values[spec.name] if dataset.table.is_large else list(survey.values[spec.name])
        facts = encoder.describe(values) if values else {}
        if values and (count := encoder.expected_vector_count(values)) is not None:
            facts = facts | {"slots": count}
        kind, reason = dataset.schema.inputs[spec.name]
        described[spec.name] = {"kind": kind, "reason": reason, "empty": survey.count - len(values)} | facts
    return described


def _tokens(plan: Plan, survey: Survey) -> dict[str, Any]:
    """Returns the lengths before any cut, without the prompt, the cue and the end token."""
    template, to_text = plan.train.preprocessor.template, plan.dataset.columns.to_text
    sources, targets = [], []
    for item in chained(plan.train, plan.valid):
        example = item.example
        whole = (
            template.source_length(to_text(example.inputs))
            if item.source_cut
            else item.source_length - template.overhead
        )
        sources.append((example.place, [whole], item.source_cut))
        lengths = (
            map(template.target_length, example.references)
            if item.targets_cut
            else (len(ids) - 1 for ids in item.targets)
        )
        targets.append((example.place, list(lengths), bool(item.targets_cut)))
    return {
        "source": _lengths(sources, plan.spec.max_source_tokens, survey, "source"),
        "target": _lengths(targets, plan.spec.max_target_tokens, survey, "target"),
    }


def _lengths(rows: Sequence[tuple[str, list[int], bool]], limit: int, survey: Survey, part: str) -> dict[str, int]:
    """Each row has its place, its lengths, and whether it is cut. Of a sampled table, the drawn rows stand for all."""
    every, cut = [length for _, lengths, _ in rows for length in lengths], sum(is_cut for _, _, is_cut in rows)
    drawn, longest = survey.places("drawn"), survey.places(part)
    usual = [row for row in rows if row[0] in drawn] if survey.is_sampled else rows
    ordered = sorted(length for _, lengths, _ in usual for length in lengths)
    summary = {"min": min(every), "median": ordered[len(ordered) // 2], "max": max(every), "limit": limit}
    # While most of the longest rows fit, the others do too.
    if not survey.is_sampled or 2 * sum(is_cut for place, _, is_cut in rows if place in longest) <= EXTREMES:
        return summary | {"cut_rows": cut}
    share = sum(is_cut for _, _, is_cut in usual) / len(usual)
    return summary | {"cut_rows": max(cut, round(share * survey.count)), "estimated": True}


def summarise(report: dict[str, Any]) -> str:
    """Returns the report as lines for a person to read."""
    targets = report.get("targets", {})
    names = ", ".join(targets) or report["target"]
    lines = [f"{report['rows']} rows, {report['usable_rows']} of them usable. Target: {names}"]
    lines += ["", "Targets", *(f"  {name}: {each['reason']}" for name, each in targets.items())] if targets else []
    lines += ["", "Inputs"]
    for name, column in report["inputs"].items():
        lines.append(f"  {name}: {column['kind']} ({column['reason']})")
        facts = {key: value for key, value in column.items() if key not in _UNSHOWN and (value or key != "empty")}
        lines += [f"      {key.replace('_', ' ')}: {_format_fact(value)}" for key, value in facts.items()]
    left_out = defaultdict(list)
    for name, reason in report["left_out"].items():
        left_out[reason].append(name)
    lines += [f"  {', '.join(names)}: left out, since {reason}" for reason, names in left_out.items()]
    lines += ["", "Doubts", *(f"  {doubt}" for doubt in report["doubts"])] if report["doubts"] else []
    lines += ["", "Rows", *(f"  {line}" for line in _findings(report))]
    lines += ["", "Rules", *(f"  {line}" for line in format_breaks(report["rules"]))] if "rules" in report else []
    if tokens := report["tokens"]:
        lines += ["", "Facts", *(f"  {line}" for line in format_facts(report["facts"])), "", "Tokens"]
        for part, lengths in tokens.items():
            cut = f"{lengths['cut_rows']} row(s)" if lengths["cut_rows"] else "no row"
            cut = f"about {cut}" if lengths.get("estimated") else cut
            spread = "{min} to {max}, median {median}".format(**lengths)
            lines.append(f"  {part}: {spread}; {cut} would be cut at {lengths['limit']}")
        lines += ["", "Training", *(f"  {line}" for line in _training(report["training"], report["estimate"]))]
        lines.append(f"  {_format_export(report['export'])}")
    lines += ["", *format_example(report["example"])] if report["example"] else []
    return "\n".join(lines)


def _format_export(export: dict[str, Any]) -> str:
    if not export["possible"]:
        return f"The model cannot be exported: {export['reason']}."
    tuning = ", after a short tuning that --as-text spares" * export["needs_as_text"]
    return f"The model can be exported to other engines{tuning}."


def _findings(report: dict[str, Any]) -> list[str]:
    duplicates = report["duplicates"]
    counts = {
        "have a blank target, and are skipped": report["blank_targets"],
        "are marked as bad or cancelled, and are left out; --as-is ratings keeps them": report["bad_targets"],
        "repeat an earlier row": duplicates["rows"],
        "repeat an earlier row's inputs with another target": duplicates["inputs"] - duplicates["rows"],
        "share a text with another row or nearly repeat it, and stay on its side of the split": report[
            "near_duplicates"
        ],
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
        *[f"That LM was chosen since {plan['lm_reason']}."] * (not plan["lm_reason"].startswith("as ")),
        *plan["choices"],
        f"{plan['train_rows']} training and {plan['valid_rows']} validation rows; "
        f"{plan['steps']} steps of {plan['batch_size']} ({plan['epochs']:.3g} epochs)",
        f"About {duration} on {estimate['device']}, and {estimate['memory_gb']} GB of its "
        f"{estimate['device_memory_gb']} GB of memory, of which {estimate['free_memory_gb']} GB are free",
    ]
    if estimate["memory_gb"] > estimate["free_memory_gb"]:
        lines.append("That does not fit. Close other programs, or try --tune lora or a smaller --lm.")
    return lines


def _format_fact(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"min", "mean", "max"}:
        return f"{value['min']}" if value["min"] == value["max"] else "{min} to {max}, mean {mean}".format(**value)
    if isinstance(value, list):
        more = f" and {len(value) - SHOWN_VALUES} more" if len(value) > SHOWN_VALUES else ""
        return ", ".join(shorten(str(item), 30) for item in value[:SHOWN_VALUES]) + more
    return str(value)

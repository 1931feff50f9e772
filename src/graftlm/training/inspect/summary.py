"""An inspection as lines for a person to read."""

from typing import Any

from graftlm.core.console import shorten

SHOWN_VALUES = 8
SHOWN_BROKEN = 20
_UNSHOWN = ("kind", "reason", "slots", "encoder_tokens")


def summarise(report: dict[str, Any]) -> str:
    lines = [f"{report['rows']} rows, {report['usable_rows']} of them usable. Target: {report['target']}", "", "Inputs"]
    for name, column in report["inputs"].items():
        lines.append(f"  {name}: {column['kind']} ({column['reason']})")
        facts = {key: value for key, value in column.items() if key not in _UNSHOWN and (value or key != "empty")}
        lines += [f"      {key.replace('_', ' ')}: {_spell(value)}" for key, value in facts.items()]
    lines += [f"  {name}: left out, since {reason}" for name, reason in report["left_out"].items()]
    lines += ["", "Rows", *(f"  {line}" for line in _findings(report))]
    if tokens := report["tokens"]:
        lines += ["", "Tokens"]
        for part, own in tokens.items():
            cut = f"{own['cut_rows']} row(s) would be cut" if own["cut_rows"] else "no row would be cut"
            lines.append(f"  {part}: {own['min']} to {own['max']}, median {own['median']}; {cut} at {own['limit']}")
        lines += ["", "Training", *(f"  {line}" for line in _training(report["training"], report["estimate"]))]
        lines.append(f"  {_export(report['export'])}")
    return "\n".join(lines)


def _export(export: dict[str, Any]) -> str:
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


def _spell(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"min", "mean", "max"}:
        return f"{value['min']}" if value["min"] == value["max"] else "{min} to {max}, mean {mean}".format(**value)
    if isinstance(value, list):
        more = f" and {len(value) - SHOWN_VALUES} more" if len(value) > SHOWN_VALUES else ""
        return ", ".join(shorten(str(item), 30) for item in value[:SHOWN_VALUES]) + more
    return str(value)

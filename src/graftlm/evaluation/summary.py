"""An evaluation as lines for a person to read."""

from typing import Any


def summarise(report: dict[str, Any]) -> str:
    rows = [(name, "metrics", name, 2) for name in report["metrics"]]
    rows += [(f"input_use {name}", "input_use", name, 4) for name in report["input_use"]]
    width = max(len(row[0]) for row in rows)
    lines = [f"{report['examples']} examples; 95% intervals in brackets"]
    for title, section, name, digits in rows:
        bounds = report["intervals"][section][name]
        spread = f"  [{bounds[0]:.{digits}f}, {bounds[1]:.{digits}f}]" if bounds else ""
        lines.append(f"  {title:<{width}}  {report[section][name]:9.{digits}f}{spread}")
    if any(name.startswith("rouge") for name in report["metrics"]):
        lines.append("ROUGE is F1 with Porter stemming, against the best reference.")
    if classified := report["settings"].get("accuracy"):
        lines.append(f"The classifier is right on {classified['on_real_texts']:.1f}% of the real texts.")
    if report["input_use"]:
        lines.append("input_use is the rise of the loss, in nats per token, when that column is shuffled between rows.")
    if report.get("unfinished"):
        lines.append(f"{report['unfinished']} text(s) reached the length limit.")
    return "\n".join(lines)

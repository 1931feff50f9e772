"""A comparison's results: averaged over seeds, tested for significance, and written as tables and a page."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.evaluation.pages.render import line_chart, shown_inputs, write_page
from graftlm.research.compare.plan import Comparison
from graftlm.tables.io.writers import replace_file, write_table
from graftlm.tables.table import Table
from graftlm.web.pages import render

Entry = dict[str, Any]  # A run, or the summary of the runs that differ only in their seed.

SIGNIFICANT, MAX_EXAMPLES = 0.05, 5
LEGEND = (
    "* differs from the first method that ran with the same rows and LM, "
    "at p < 0.05 by a paired bootstrap over the examples."
)
COSTS = {  # Each has its heading, its unit and its format.
    "training_seconds": ("Training, s", 1, ",.0f"),
    "texts_per_second": ("Texts/s", 1, ",.1f"),
    "trained_weights": ("Trained, M", 1e6, ",.2f"),
    "disk_bytes": ("Disk, MB", 1e6, ",.1f"),
}
_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {"±": r"$\pm$", "\\": r"\textbackslash{}"}
_LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def paired_p(ours: np.ndarray, theirs: np.ndarray, difference: float) -> float:
    """Returns the two-sided p-value of a paired bootstrap (Koehn 2004; Berg-Kirkpatrick et al. 2012)."""
    centred = ours - theirs - np.mean(ours - theirs)
    return float((1 + np.sum(np.abs(centred) >= abs(difference) - 1e-12)) / (1 + len(centred)))


def summarise_runs(runs: Sequence[Entry]) -> list[Entry]:
    """Returns an entry for each method, LM and number of rows. Intervals and tests are over examples, not seeds."""
    groups: dict[tuple, list[dict[str, Any]]] = {}
    for run in runs:
        groups.setdefault((run["rows"], run["lm"], run["method"]), []).append(run)
    entries: list[dict[str, Any]] = []
    # An entry is tested against the first that ran with its rows and LM. The nearest row is grouped with the first LM.
    firsts: dict[tuple, tuple[dict[str, Any], dict[str, np.ndarray]]] = {}
    for (rows, lm, method), tried in groups.items():
        done = [run for run in tried if "error" not in run]
        names = list(done[0]["metrics"]) if done else []
        scores = {name: [run["metrics"][name] for run in done] for name in names}
        resamples = {name: np.mean([run["resamples"][name] for run in done], 0) for name in names}
        entry = {"method": method, "lm": lm, "rows": rows, "seeds": [run["seed"] for run in done]}
        entry["metrics"] = {name: float(np.mean(values)) for name, values in scores.items()}
        entry["intervals"] = {name: np.percentile(resamples[name], [2.5, 97.5]).tolist() for name in names}
        entry["seed_deviations"] = {name: float(np.std(scores[name], ddof=1)) for name in names if len(done) > 1}
        peers = (rows, lm or runs[0]["lm"])
        first, theirs = firsts.setdefault(peers, (entry, resamples)) if done else (entry, {})
        entry["p_values"] = {
            name: paired_p(resamples[name], theirs[name], entry["metrics"][name] - first["metrics"][name])
            for name in names
            if first is not entry and name in theirs
        }
        for cost in COSTS:
            costs = [run[cost] for run in done if run.get(cost) is not None]
            entry[cost] = float(np.mean(costs)) if costs else None
        entries.append(entry | {"errors": [run["error"] for run in tried if "error" in run]})
    return entries


def _varies(entries: Sequence[Entry], key: str) -> bool:
    return len({entry[key] for entry in entries} - {None}) > 1


def _title(entry: Entry, entries: Sequence[Entry], keys: Sequence[str] = ("lm", "rows")) -> str:
    """Names an entry by its method, and by those of `keys` that differ between the entries."""
    parts = {"lm": entry["lm"], "rows": f"{entry['rows']} rows"}
    return ", ".join([entry["method"], *(parts[key] for key in keys if _varies(entries, key) and parts[key])])


def _full_title(run: Entry) -> str:
    """Names a run in a way that stays the same when other runs are added."""
    return ", ".join(filter(None, [run["method"], run["lm"], f"{run['rows']} rows", f"seed {run['seed']}"]))


def _names(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry["metrics"]))


def _score(entry: Entry, name: str) -> str:
    if name not in entry["metrics"]:
        return "" if entry["seeds"] else "failed"
    spread = f" ±{entry['seed_deviations'][name]:.2f}" if name in entry["seed_deviations"] else ""
    star = "*" if entry["p_values"].get(name, 1) < SIGNIFICANT else ""
    return f"{entry['metrics'][name]:.2f}{spread}{star}"


def _grid(entries: Sequence[Entry]) -> list[list[str]]:
    """Returns the table's header, and then a row for each entry."""
    names = _names(entries)
    rows = [["Method", *names, *(heading for heading, _, _ in COSTS.values())]]
    for entry in entries:
        costs = ["" if entry[key] is None else f"{entry[key] / unit:{form}}" for key, (_, unit, form) in COSTS.items()]
        rows.append([_title(entry, entries), *(_score(entry, name) for name in names), *costs])
    return rows


def as_text(entries: Sequence[Entry]) -> str:
    """Returns the table with a line for each metric, since they do not fit across, and with four entries to a block."""
    lines = list(zip(*_grid(entries), strict=True))
    blocks = []
    for start in range(1, len(entries) + 1, 4):
        part = [[line[0], *line[start : start + 4]] for line in lines]
        widths = [max(map(len, column)) for column in zip(*part, strict=True)]
        blocks.append("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in part))
    spread = " ± is the standard deviation over seeds." if any(entry["seed_deviations"] for entry in entries) else ""
    return "\n\n".join([*blocks, LEGEND + spread])


def as_latex(entries: Sequence[Entry]) -> str:
    head, *rows = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in _grid(entries))
    start = r"\begin{tabular}{l" + "r" * (len(_names(entries)) + len(COSTS)) + "}"
    return "\n".join([f"% {LEGEND}", start, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def _csv_row(entry: Entry, names: Sequence[str]) -> dict[str, Any]:
    row = {key: entry[key] for key in ("method", "lm", "rows")} | {"seed_count": len(entry["seeds"])}
    for name in names:
        low, high = entry["intervals"].get(name, (None, None))
        row |= {name: entry["metrics"].get(name), f"{name}_low": low, f"{name}_high": high}
        row |= {f"{name}_seed_deviation": entry["seed_deviations"].get(name), f"{name}_p": entry["p_values"].get(name)}
    return row | {key: entry[key] for key in COSTS} | {"errors": " ".join(entry["errors"])}


def _curve(entries: Sequence[Entry], metric: str, axis: str, lm_weights: dict[str, int]) -> Any:
    """Charts a metric against `axis`, which is "rows" or "lm"."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for entry in entries:
        if metric in entry["metrics"] and (axis == "rows" or entry["lm"] in lm_weights):
            x = entry["rows"] if axis == "rows" else float(f"{lm_weights[entry['lm']] / 1e6:.3g}")
            title = _title(entry, entries, ["lm" if axis == "rows" else "rows"])
            lines.setdefault(title, []).append((x, entry["metrics"][metric]))
    return line_chart(lines, "training rows" if axis == "rows" else "million weights", log_x=True)


def _page(results: dict[str, Any], runs: Sequence[Entry], comparison: Comparison) -> str:
    entries, names, test = results["summary"], _names(results["summary"]), comparison.test
    curves = {
        heading: {name: _curve(entries, name, axis, results["lm_weights"]) for name in names}
        for axis, heading in (("rows", "Low-data curve"), ("lm", "Model-size curve"))
        if _varies(entries, axis)
    }
    texts: dict[str, list[str]] = {}  # Those of each method's first seed, with the most training rows.
    for run in runs:
        if run["rows"] == runs[-1]["rows"] and run.get("texts"):
            texts.setdefault(_title(run, entries), run["texts"])
    indices = range(0, len(test), math.ceil(len(test) / MAX_EXAMPLES))
    examples = [(i, shown_inputs(comparison.dataset.columns, test[i].inputs), test[i].references[0]) for i in indices]
    values = {"grid": _grid(entries), "curves": curves, "texts": texts, "examples": examples, "legend": LEGEND}
    return render("research/compare/report.html", results=results, **values)


def write_outputs(out: Path, results: dict[str, Any], runs: Sequence[Entry], comparison: Comparison) -> None:
    """Writes the tables and the page. Unlike the runs in `results`, `runs` have their texts."""
    entries, target = results["summary"], results["target"]
    as_json = json.dumps(results, indent=2, ensure_ascii=False) + "\n"
    replace_file(out / "results.json", as_json.encode(errors="replace"))
    replace_file(out / "results.tex", as_latex(entries).encode(errors="replace"))
    rows = [_csv_row(entry, _names(entries)) for entry in entries]
    write_table(Table("results", list(rows[0]), rows), out / "results.csv", {})
    # texts.jsonl has all runs' texts side by side, for `graftlm rate` and `graftlm measure`.
    texts = {_full_title(run): run["texts"] for run in runs if run.get("texts")}
    inputs = [name for name in comparison.dataset.columns.names if any(name in row for row in comparison.test_rows)]
    write_table(Table("texts", [*inputs, target], comparison.test_rows), out / "texts.jsonl", texts)
    write_page(out / "report.html", _page(results, runs, comparison))

"""A comparison as text, JSON, CSV, LaTeX and a page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graftlm.data.examples import Example
from graftlm.data.table import Table
from graftlm.data.writers import write_table
from graftlm.data.writers.files import replace_file
from graftlm.evaluation.pages import html
from graftlm.evaluation.pages.cells import entry, input_entries
from graftlm.evaluation.pages.charts import line_chart
from graftlm.evaluation.pages.html import tag
from graftlm.experiments.compare.plan import Comparison
from graftlm.experiments.compare.summary import COSTS
from graftlm.model.columns import Columns

Entry = dict[str, Any]

SIGNIFICANT, SHOWN = 0.05, 5
LEGEND = (
    "* differs from the first method that ran with the same rows and LM, "
    "at p < 0.05 by a paired bootstrap over the examples."
)
_COSTS = {"Training, s": (1, ",.0f"), "Texts/s": (1, ",.1f"), "Trained, M": (1e6, ",.2f"), "Disk, MB": (1e6, ",.1f")}
_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {"±": r"$\pm$", "\\": r"\textbackslash{}"}
_LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def _varies(entries: Sequence[Entry], key: str) -> bool:
    return len({own[key] for own in entries} - {None}) > 1


def _title(own: Entry, entries: Sequence[Entry], keys: Sequence[str] = ("lm", "rows")) -> str:
    parts = {"lm": own["lm"], "rows": f"{own['rows']} rows"}
    return ", ".join([own["method"], *(parts[key] for key in keys if _varies(entries, key) and parts[key])])


def _whole_title(run: Entry) -> str:
    """It stays the same when other runs are added."""
    return ", ".join(filter(None, [run["method"], run["lm"], f"{run['rows']} rows", f"seed {run['seed']}"]))


def _names(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(name for own in entries for name in own["metrics"]))


def _score(own: Entry, name: str) -> str:
    if name not in own["metrics"]:
        return "" if own["seeds"] else "failed"
    spread = f" ±{own['seed_deviations'][name]:.2f}" if name in own["seed_deviations"] else ""
    return f"{own['metrics'][name]:.2f}{spread}{'*' * (own['p_values'].get(name, 1) < SIGNIFICANT)}"


def _grid(entries: Sequence[Entry]) -> list[list[str]]:
    """The header, and a row for each entry."""
    names = _names(entries)
    rows = [
        [_title(own, entries), *(_score(own, name) for name in names)]
        + [
            "" if own[key] is None else f"{own[key] / unit:{form}}"
            for key, (unit, form) in zip(COSTS, _COSTS.values(), strict=True)
        ]
        for own in entries
    ]
    return [["Method", *names, *_COSTS], *rows]


def as_text(entries: Sequence[Entry]) -> str:
    """Metrics go down the page, since there are more of them than fit across."""
    lines = [list(own) for own in zip(*_grid(entries), strict=True)]
    blocks = []
    for start in range(1, len(entries) + 1, 4):
        part = [[line[0], *line[start : start + 4]] for line in lines]
        widths = [max(map(len, column)) for column in zip(*part, strict=True)]
        blocks.append("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in part))
    spread = " ± is the standard deviation over seeds." * any(own["seed_deviations"] for own in entries)
    return "\n\n".join([*blocks, LEGEND + spread])


def as_latex(entries: Sequence[Entry]) -> str:
    head, *rows = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in _grid(entries))
    start = r"\begin{tabular}{l" + "r" * (len(_names(entries)) + len(COSTS)) + "}"
    return "\n".join([f"% {LEGEND}", start, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def _flat(own: Entry, names: Sequence[str]) -> dict[str, Any]:
    row = {key: own[key] for key in ("method", "lm", "rows")} | {"seed_count": len(own["seeds"])}
    for name in names:
        low, high = own["intervals"].get(name, (None, None))
        row |= {name: own["metrics"].get(name), f"{name}_low": low, f"{name}_high": high}
        row |= {f"{name}_seed_deviation": own["seed_deviations"].get(name), f"{name}_p": own["p_values"].get(name)}
    return row | {key: own[key] for key in COSTS} | {"errors": " ".join(own["errors"])}


def _curves(entries: Sequence[Entry], sizes: dict[str, int]) -> list[Any]:
    made: list[Any] = []
    axes = {"rows": ("Low-data curve", "training rows", "lm"), "lm": ("Model-size curve", "million weights", "rows")}
    for key, (heading, across, other) in axes.items():
        charts = []
        for name in _names(entries) if _varies(entries, key) else ():
            lines: dict[str, list[tuple[float, float]]] = {}
            for own in entries:
                if name in own["metrics"] and (key == "rows" or own["lm"] in sizes):
                    x = own["rows"] if key == "rows" else float(f"{sizes[own['lm']] / 1e6:.3g}")
                    lines.setdefault(_title(own, entries, [other]), []).append((x, own["metrics"][name]))
            charts.append(line_chart(name, across, lines, log=True))
        made += charts and [tag("h2", heading), charts]
    return made


def _page(results: dict[str, Any], runs: Sequence[Entry], columns: Columns, examples: Sequence[Example]) -> str:
    entries = results["summary"]
    head, *rows = _grid(entries)
    for row, own in zip(rows, entries, strict=True):
        for place, name in enumerate(_names(entries), 1):
            if bounds := own["intervals"].get(name):
                row[place] = tag("div", row[place], tag("div", tag("small", "{:.2f} to {:.2f}".format(*bounds))))
    most = max(own["rows"] for own in entries)
    written = {_title(run, entries): run["texts"] for run in reversed(runs) if run["rows"] == most and run.get("texts")}
    articles = []
    for index in range(len(examples))[:: -(-len(examples) // SHOWN)]:
        texts = [entry(name, own[index]) for name, own in reversed(written.items())]
        given = input_entries(columns, examples[index].inputs)
        articles.append(tag("article", tag("dl", given, entry("Reference", examples[index].references[0]), texts)))
    return html.page(
        f"Methods for {results['target']}",
        tag("p", f"{len(examples)} test examples. Small figures are 95% intervals, and ± is over seeds. {LEGEND}"),
        [
            tag("p", f"{_title(own, entries)} failed: {error}", class_="warning")
            for own in entries
            for error in own["errors"]
        ],
        html.table(head, rows),
        _curves(entries, results["lm_weights"]),
        tag("h2", "Examples"),
        articles,
    )


def write_outputs(out: Path, results: dict[str, Any], runs: Sequence[Entry], comparison: Comparison) -> None:
    """`runs` still have their texts."""
    entries, columns, examples = results["summary"], comparison.dataset.columns, comparison.test
    replace_file(
        out / "results.json", json.dumps(results, indent=2, ensure_ascii=False).encode(errors="replace") + b"\n"
    )
    replace_file(out / "results.tex", as_latex(entries).encode(errors="replace"))
    rows = [_flat(own, _names(entries)) for own in entries]
    write_table(Table("results", list(rows[0]), rows), out / "results.csv", {})
    # Each run's texts side by side, for `graftlm rate` and `graftlm measure`.
    texts = {_whole_title(run): run["texts"] for run in runs if run.get("texts")}
    rows = [
        cells | {results["target"]: own.references} for cells, own in zip(comparison.test_cells, examples, strict=True)
    ]
    names = [*(name for name in columns.names if any(name in row for row in rows)), results["target"]]
    write_table(Table("texts", names, rows), out / "texts.jsonl", texts)
    html.write_page(out / "report.html", _page(results, runs, columns, examples))

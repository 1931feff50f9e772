"""Saves a report, and turns its pictures, sounds and charts into data: URIs."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graftlm.core.cells import Inputs
from graftlm.core.messages import note
from graftlm.encoders.base import Encoder
from graftlm.model.columns import Columns
from graftlm.tables.io.writers import replace_file

COLOURS = ("#1f6fb4", "#c2571a", "#2a8445", "#8650b0", "#b02a5b", "#59636e")


def write_page(path: Path, text: str) -> None:
    replace_file(path, text.encode(errors="replace"))
    note(f"Wrote {path}.")


def shown_inputs(columns: Columns, row: Inputs, with_media: bool = True) -> dict[str, dict[str, Any]]:
    """Returns a row's cells in the form that the macro `inputs` of web/page.html takes."""
    texts = columns.all_to_text(row)
    return {
        spec.name: {"text": texts[spec.name]}
        if texts.get(spec.name)
        else _preview(encoder, spec.kind, row[spec.name])
        if with_media
        else {"note": f"The {spec.kind} is left out, to keep this page small."}
        for spec, encoder in columns
        if spec.name in row
    }


def _preview(encoder: Encoder, kind: str, value: Any) -> dict[str, Any]:
    if not (preview := encoder.preview_for_pages(value)):
        return {"note": f"A {kind}" + (f" of shape {list(value.shape)}" if hasattr(value, "shape") else "")}
    images = [_data_uri("image/jpeg", image) for image in preview.get("images", ())]
    sound = {"sound": _data_uri("audio/wav", preview["sound"])} if "sound" in preview else {}
    return {"images": images, "note": preview.get("note"), **sound}


def line_chart(lines: Mapping[str, Sequence[tuple[float, float]]], x_label: str, log_x: bool = False) -> Any:
    """Returns a chart for the macro `figure` of web/page.html, or None if there is no finite point.

    The lines' names are users' text, so the legend is HTML: matplotlib's font lacks many scripts.
    """
    from matplotlib.figure import Figure

    figure, legend, xs = Figure((4.7, 2.5), layout="constrained"), [], set()
    axes = figure.add_subplot(xlabel=x_label, xscale="log" if log_x else "linear")
    for index, (name, line) in enumerate(lines.items()):
        if points := sorted((x, y) for x, y in line if math.isfinite(y)):
            colour, dashed = COLOURS[index % len(COLOURS)], index >= len(COLOURS)
            axes.plot(*zip(*points, strict=True), "o--" if dashed else "o-", color=colour, markersize=4)
            legend.append((name, colour, dashed))
            xs |= {x for x, _ in points}
    if not legend:
        return None
    ticks = sorted(xs)[:: math.ceil(len(xs) / 6)]
    axes.set_xticks(ticks, [f"{x:,.10g}" for x in ticks])
    axes.minorticks_off()
    axes.grid(axis="y", color="#dde1e5")
    figure.savefig(content := io.BytesIO(), format="svg")
    return {"uri": _data_uri("image/svg+xml", content.getvalue()), "legend": legend}


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

"""A line chart, as inline SVG."""

import math
from collections.abc import Mapping, Sequence

from graftlm.evaluation.pages.html import Markup, tag

COLOURS = ("#1f6fb4", "#c2571a", "#2a8445", "#8650b0", "#b02a5b", "#59636e")
WIDTH, HEIGHT, LEFT, TOP, BOTTOM, RIGHT = 470, 250, 52, 12, 40, 24


def line_chart(
    title: str, across: str, lines: Mapping[str, Sequence[tuple[float, float]]], log: bool = False
) -> Markup:
    """With `log`, the horizontal axis is logarithmic, and marked at the points."""
    lines = {name: [(x, y) for x, y in own if math.isfinite(y)] for name, own in lines.items()}
    if not (points := [point for own in lines.values() for point in own]):
        return Markup()
    xs, ys = (sorted(set(own)) for own in zip(*points, strict=True))
    scale = math.log if log else float

    def place(x: float, y: float) -> tuple[float, float]:
        right = (scale(x) - scale(xs[0])) / (scale(xs[-1]) - scale(xs[0]) or 1)
        up = (y - ys[0]) / (ys[-1] - ys[0] or 1)
        return round(LEFT + right * (WIDTH - LEFT - RIGHT), 1), round(HEIGHT - BOTTOM - up * (HEIGHT - BOTTOM - TOP), 1)

    parts = [tag("text", across, x=WIDTH / 2, y=HEIGHT - 4, text_anchor="middle")]
    for y in {ys[0] + (ys[-1] - ys[0]) * share / 4 for share in range(5)}:
        level = place(xs[0], y)[1]
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=level, y2=level, stroke="#dde1e5"))
        parts.append(tag("text", f"{y:.3g}", x=LEFT - 8, y=level + 4, text_anchor="end"))
    for x in xs[:: -(-len(xs) // 6)]:
        parts.append(tag("text", f"{x:,.10g}", x=place(x, ys[0])[0], y=HEIGHT - BOTTOM + 18, text_anchor="middle"))
    legend = []
    for index, (name, own) in enumerate(lines.items()):
        colour, placed = COLOURS[index % len(COLOURS)], [place(*point) for point in sorted(own)]
        path, dashes = " ".join(f"{x},{y}" for x, y in placed), "5 3" if index >= len(COLOURS) else None
        parts.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2, stroke_dasharray=dashes))
        parts += [tag("circle", cx=x, cy=y, r=3, fill=colour) for x, y in placed]
        legend += [tag("span", f" {'╌' if dashes else '●'} {name}", style=f"color: {colour}")] * bool(own)
    chart = tag(
        "svg", parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", width=WIDTH, role="img", aria_label=title, class_="chart"
    )
    return tag("figure", tag("figcaption", tag("b", title), legend), chart, style=f"width: {WIDTH}px")

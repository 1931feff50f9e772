"""Shows results, verdicts, scores and progress in a notebook. A user's text is always escaped."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import Any

SHOWN_ROWS, REDRAW_SECONDS = 50, 0.2


@cache
def _macros() -> Any:
    from jinja2 import Environment

    source = files(__package__).joinpath("notebook.html").read_text("utf-8")
    return Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source).module


def _pieces(text: str, problems: Iterable[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Returns the text in parts, each with the messages that are about it."""
    spans = [(*problem["span"], problem["message"]) for problem in problems if problem["span"]]
    bounds = sorted({0, len(text), *(min(place, len(text)) for span in spans for place in span[:2])})
    return [(text[a:b], " ".join(why for start, end, why in spans if start <= a < end)) for a, b in pairwise(bounds)]


def texts_html(rows: Sequence[Mapping[str, Any]], total: int, passed: int | None) -> str:
    """Each row has `row`, `texts` by target, and the keys of a verdict. `problems` is None unless it was checked."""
    shown = []
    for row in rows:
        problems = row["problems"] or []
        texts = {
            name: _pieces(text, (each for each in problems if each.get("field", name) == name))
            for name, text in row["texts"].items()
        }
        shown.append({**row, "texts": texts})
    has_verdicts = any(row["problems"] is not None for row in rows)
    meanings = dict.fromkeys(row["pass_means"] for row in rows if "pass_means" in row)
    return str(_macros().texts(shown, total, passed, has_verdicts, meanings))


class Scores(dict[str, Any]):
    """What `evaluate` and `measure` return: a dict, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        rows = [
            (f"{prefix}{name}", f"{value:.{digits}f}", " to ".join(f"{bound:.{digits}f}" for bound in bounds or ()))
            for section, prefix, digits in (("metrics", "", 2), ("input_use", "input_use ", 4))
            for name, value in self[section].items()
            for bounds in [self["intervals"][section].get(name)]
        ]
        return str(_macros().scores(rows, self["examples"], self["warnings"]))


class Bar:
    """A progress bar in a cell's output. rich's own would need ipywidgets there."""

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total, self.began = title, total, time.monotonic()
        self._drawn = 0.0
        self._handle: Any = None

    def draw(self, done: int, status: str) -> None:
        from IPython.display import HTML, display

        if (now := time.monotonic()) - self._drawn < REDRAW_SECONDS:
            return
        left = timedelta(seconds=round((now - self.began) * max(0, self.total - done) / max(1, done)))
        html = HTML(str(_macros().bar(self.title, done, self.total, left, status)))
        if self._drawn:
            self._handle.update(html)
        else:
            self._handle = display(html, display_id=True)
        self._drawn = now

    def close(self) -> None:
        if self._drawn:
            self._handle.update({"text/plain": ""}, raw=True)

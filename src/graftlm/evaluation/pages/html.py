"""Markup that escapes by default, and the frame that every page has."""

import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from graftlm.core.console import note
from graftlm.core.errors import GraftError
from graftlm.data.writers.files import check_place, replace_file

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:; form-action 'self'"
_VOID = ("img", "input", "meta")


class Markup(str):
    """Text that is already HTML. Any other is escaped."""


def joined(parts: Iterable[Any]) -> Markup:
    """Lists are flattened, and None is left out."""
    return Markup("".join(_markup(part) for part in parts if part is not None))


def _markup(part: Any) -> str:
    if isinstance(part, Markup):
        return part
    return joined(part) if isinstance(part, Iterable) and not isinstance(part, str) else html.escape(str(part))


def tag(element: str, /, *children: Any, **attributes: Any) -> Markup:
    """An underscore in an attribute's name is a hyphen, or at its end nothing."""
    named = {name.rstrip("_").replace("_", "-"): own for name, own in attributes.items() if own is not None}
    start = element + "".join(f' {name}="{html.escape(str(own))}"' for name, own in named.items())
    return Markup(f"<{start}>" if element in _VOID else f"<{start}>{joined(children)}</{element}>")


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    body = (tag("tr", tag("th", row[0], scope="row"), (tag("td", cell) for cell in row[1:])) for row in rows)
    top = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in head)))
    return tag("div", tag("table", top, tag("tbody", body)), class_="wide", tabindex=0)


def with_interval(value: float, bounds: Sequence[float] | None, digits: int = 2) -> Markup:
    spread = bounds and tag("small", f" {bounds[0]:.{digits}f} to {bounds[1]:.{digits}f}")
    return joined([f"{value:.{digits}f}", spread])


def page(title: str, *body: Any) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("title", title),
        tag("style", Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', tag('h1', title), body), lang='en')}\n"


def check_page(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise GraftError(f"The report is a web page, and {path} is not named like one. End its name in .html.")
    check_place(path)


def write_page(path: Path, text: str) -> None:
    replace_file(path, text.encode(errors="replace"))
    note(f"Wrote {path}.")

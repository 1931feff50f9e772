"""Renders every page from a Jinja2 template that extends page.html, and serves a page with its styles and scripts."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.applications import Starlette
from starlette.responses import Response

from graftlm.core.messages import shorten
from graftlm.core.result import Problem

PACKAGE = Path(__file__).parents[1]
MEDIA_TYPES = {"": "text/html", ".css": "text/css", ".js": "text/javascript"}
PROBLEMS = {
    "missing": "Fact missing",
    "contradicted": "Wrong fact",
    "unsupported": "Not in the row",
    "repeated": "Repeats itself",
    "copied": "Copied",
    "unfinished": "Unfinished",
    "rule": "Breaks a rule",
    "unchecked": "Not checked",
}


def pieces_of(text: str, target: str, problems: Sequence[Problem]) -> list[tuple[str, bool]]:
    """Returns a target's text in parts, each with whether a problem is about it."""
    spans = [problem.span for problem in problems if problem.span and problem.field in (None, target)]
    bounds = sorted({0, len(text), *(min(place, len(text)) for span in spans for place in span)})
    return [(text[a:b], any(start <= a < end for start, end in spans)) for a, b in pairwise(bounds)]


_templates = Environment(loader=FileSystemLoader(PACKAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
_templates.filters |= {"shorten": shorten, "pieces": pieces_of}
_templates.globals["PROBLEMS"] = PROBLEMS


def render(template: str, /, **values: Any) -> str:
    """Returns a page. `template` is a path inside the package `graftlm`, and the values are escaped."""
    return _templates.get_template(template).render(values)


def page_files(folder: str) -> dict[str, bytes]:
    """Returns by route the page of a folder inside the package, its styles and scripts, and those that all share."""
    files = {"/": render(f"{folder}/index.html").encode()}
    for root in (PACKAGE / "web/static", PACKAGE / folder):
        for path in (*root.rglob("*.css"), *root.rglob("*.js")):
            files[f"/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    # Each request delays the first screen, so the libraries go as one file.
    libraries = [files.pop(f"/vendor/{name}.js") for name in ("preact", "hooks", "htm")]
    return files | {"/vendor.js": b"\n".join(libraries)}


def serve_files(app: Starlette, files: Mapping[str, bytes], headers: Mapping[str, str] | None = None) -> None:
    """They are held in memory, which serves the first screen sooner than reading each one in a thread."""
    for route, content in files.items():
        answer: Any = Response(content, headers=headers, media_type=MEDIA_TYPES[Path(route).suffix])
        app.add_route(route, answer, ["GET"], include_in_schema=False)  # A response is an ASGI app.

"""The files of the form that the server shows at /."""

from importlib.resources import files

_FILES = {
    "/": ("server/page/index.html", "text/html"),
    "/page.js": ("server/page/page.js", "text/javascript"),
    "/page.css": ("server/page/page.css", "text/css"),
}
# The app has these too.
SHARED_FILES = {
    "/look.css": ("evaluation/pages/page.css", "text/css"),
    "/parts.js": ("server/page/parts.js", "text/javascript"),
}


def read_files(places: dict[str, tuple[str, str]]) -> dict[str, tuple[bytes, str]]:
    """Returns the content and the media type for each route, from its file's place in the package."""
    return {route: (files("graftlm").joinpath(place).read_bytes(), kind) for route, (place, kind) in places.items()}


def page_files() -> dict[str, tuple[bytes, str]]:
    return read_files(_FILES | SHARED_FILES)

"""`graftlm app`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from graftlm.cli.arguments import SheetFlags, flag_values
from graftlm.config.base import merge, read_assignments, read_config
from graftlm.core.paths import user_path


def app(
    data: str | None = None,
    /,
    *,
    model: str | None = None,
    workspace: str = "graftlm-workspace",
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    allow_host: list[str] | None = None,
    no_browser: bool = False,
    config: Annotated[str | None, Parameter(help="A TOML file of training settings.")] = None,
    assignments: Annotated[
        list[str] | None, Parameter(name="--set", help="A training setting, as KEY=VALUE. Repeatable.")
    ] = None,
    reading: SheetFlags = None,
) -> None:
    """Go from a sheet to approved texts in a browser: train, write, review, learn from the review, and download.

    Args:
        data: A sheet, or a zip or a folder with one. The page can load one too.
        model: A model folder to write with, or its name on the Hugging Face Hub.
        workspace: The folder in which all work is saved. Default: graftlm-workspace.
        host: The address to listen on. Any but loopback needs a key, and gets a random one. Default: 127.0.0.1.
        port: 0 takes a free one. Default: 8000.
        api_key: The key that the page asks for. By default GRAFTLM_API_KEY, which other users cannot see.
        allow_host: Another name by which browsers reach the app. Repeatable.
        no_browser: Do not open the page in a browser.
    """
    from graftlm.app.server import run_app

    settings = merge(read_config(config) if config else {}, read_assignments(assignments or []))
    settings |= flag_values(reading)
    sheet: Path | None = user_path(data) if data else None
    # Without a screen, Python would start a text browser in this terminal.
    has_screen = sys.platform in ("win32", "darwin") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    opens_browser = has_screen and sys.stderr.isatty() and not no_browser
    run_app(sheet, model, user_path(workspace), (host, port), api_key, allow_host or [], settings, opens_browser)

"""The `graftlm` command. Only this package exits, and neither `--help` nor a mistake waits for torch."""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

import graftlm
from graftlm.cli.arguments import STRAY_WORD
from graftlm.cli.commands import COMMANDS
from graftlm.cli.startup import own_process
from graftlm.core.errors import GraftError
from graftlm.core.messages import printable

USER_ERROR, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def make_app() -> App:
    app = App(
        name="graftlm",
        help="Turn a pretrained language model into a generator of text from any input.",
        version=lambda: graftlm.__version__,
        help_format="plaintext",
        # By default, cyclopts would parse a value that looks like JSON.
        default_parameter=Parameter(negative=(), json_list=False, json_dict=False, show_default=False),
        result_action="return_value",
    )
    for order, command in enumerate(COMMANDS):
        app.command(command, sort_key=order)
    return app


def main(words: Sequence[str] | None = None) -> None:
    if words is None:
        own_process()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # On Windows, a pipe would get a legacy code page.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        make_app()(words, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (GraftError, CycloptsError) as error:  # The text of one of ours is its fault and then its fix.
        message = f"{str(error).rstrip('.')}. {STRAY_WORD}" if isinstance(error, UnusedCliTokensError) else str(error)
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(USER_ERROR)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python's flush at exit would fail too.
        sys.exit(PIPE_CLOSED)

"""The `graftlm` command. Only this package exits, and `--help` imports no torch."""

import io
import os
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

import graftlm
from graftlm.cli import commands, judging
from graftlm.core.console import printable
from graftlm.core.errors import GraftError

USER_ERROR, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def make_app() -> App:
    app = App(
        name="graftlm",
        help="Turn a pretrained language model into a generator of text from any input.",
        version=lambda: graftlm.__version__,
        help_format="plaintext",
        # Without these, a value that looks like JSON would be parsed as that.
        default_parameter=Parameter(negative=(), json_list=False, json_dict=False, show_default=False),
        result_action="return_value",
    )
    making: tuple[Callable[..., None], ...] = (
        commands.demo,
        commands.inspect,
        commands.train,
        commands.generate,
        commands.serve,
        commands.export,
    )
    scoring: tuple[Callable[..., None], ...] = (
        judging.evaluate,
        judging.compare,
        judging.measure,
        judging.rate,
        judging.lambada,
    )
    for order, command in enumerate((*making, *scoring)):
        app.command(command, sort_key=order)
    return app


def main(words: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would get a code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        make_app()(words, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except UnusedCliTokensError as error:
        advice = "Quote a value that has spaces, and repeat a flag for each of its values."
        print(f"Error: {printable(str(error)).rstrip('.')}. {advice}", file=sys.stderr)
        sys.exit(USER_ERROR)
    except (GraftError, CycloptsError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(USER_ERROR)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        sys.exit(PIPE_CLOSED)

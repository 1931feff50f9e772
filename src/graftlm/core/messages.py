"""What graftlm tells its user: warnings, notes and progress. It goes to stderr, or to a listener."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from graftlm.core.notebook import Bar

_hidden = ContextVar("hidden", default=frozenset[str]())  # It may hold "notes" and "warnings".

LINE_EVERY_SECONDS = 20  # A log file cannot redraw a bar, so it gets a line this often.
BAR_AFTER_SECONDS = 1  # Quicker work shows nothing.

Advance = Callable[..., None]
_open_bar = ContextVar[tuple[str, Advance] | None]("open_bar", default=None)


class Listener:
    """Takes the messages in place of stderr, so that the app can show them. By itself, it drops them."""

    def note(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def sample(self, inputs: str, text: str) -> None: ...
    def progress(self, title: str, done: int, total: int) -> None: ...


_listener = ContextVar[Listener | None]("listener", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def quiet(on: bool = True, warnings_too: bool = False) -> Iterator[None]:
    """Hides notes and progress. Hide `warnings_too` where they would only repeat those of another process or pass."""
    wanted = {"notes", "warnings"} if warnings_too else {"notes"}
    token = _hidden.set(_hidden.get().union(wanted if on else ()))
    try:
        yield
    finally:
        _hidden.reset(token)


def printable(text: str) -> str:
    """Escapes control characters, so that a cell cannot command the terminal."""
    return "".join(repr(c)[1:-1] if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in text)


def shorten(text: str, limit: int = 80) -> str:
    """Puts `text` on one line of at most `limit` characters."""
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def note(message: str) -> None:
    if "notes" in _hidden.get():
        return
    if listener := _listener.get():
        return listener.note(message)
    print(printable(message), file=sys.stderr, flush=True)


def show_lines(lines: Iterable[str]) -> None:
    """Shows a note whose layout matters. A listener would reword it, and so does not get it."""
    if not _listener.get():
        note("\n".join(lines))


def shows_samples() -> bool:
    """Whether anyone would see a sample, which takes time to write."""
    return "notes" not in _hidden.get() or _listener.get() is not None


def show_sample(inputs: str, text: str) -> None:
    """Shows what a model in training writes for a row."""
    if listener := _listener.get():
        return listener.sample(inputs, text)
    note(f"  {shorten(inputs, 160)}\n  -> {shorten(text, 200)}")


def warn(message: str, every_rank: bool = False) -> None:
    """Of several processes, only the first shows a warning. `every_rank` is for what the first would not know."""
    if not every_rank and "warnings" in _hidden.get():
        return
    if listener := _listener.get():
        return listener.warn(message)
    print(f"Warning: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Yields `advance(count=1, status="")`, which shows the time left. Only the outermost bar is shown.

    Work inside a bar of the same title counts as part of it, so that a table's chunks move one bar row by row.
    `done` is where work that resumes starts.
    """
    if (outer := _open_bar.get()) or "notes" in _hidden.get():
        yield outer[1] if outer and outer[0] == title else lambda count=1, status="": None
        return
    console = Console(stderr=True)
    columns = (TextColumn(printable(title), markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(
        *columns, TextColumn("left {task.description}"), console=console, transient=True, redirect_stdout=False
    )
    task, in_cell = bar.add_task("", total=total, completed=done), Bar(title, total)
    start = shown = time.monotonic()
    first = done
    if listener := _listener.get():
        listener.progress(title, done, total)

    def advance(count: int = 1, status: str = "") -> None:
        nonlocal done, shown
        done += count
        now = time.monotonic()
        bar.update(task, advance=count, description=status)
        if listener:
            listener.progress(title, done, total)
        elif console.is_jupyter:
            if now - start > BAR_AFTER_SECONDS:
                in_cell.draw(done, status)
        elif console.is_terminal:
            if now - start > BAR_AFTER_SECONDS:
                bar.start()
        elif now - shown > LINE_EVERY_SECONDS and first < done < total:
            shown = now
            left = timedelta(seconds=round((now - start) * (total - done) / (done - first)))
            note(f"{title} {done}/{total}, {left} left {status}".rstrip())

    token = _open_bar.set((title, advance))
    try:
        yield advance
    finally:
        _open_bar.reset(token)
        in_cell.close()
        if bar.live.is_started:
            bar.stop()

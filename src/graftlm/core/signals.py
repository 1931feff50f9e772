"""Holds Ctrl-C and SIGTERM back until there is a moment to save."""

import signal
import threading
from typing import Any, NoReturn, Self


class Signals:
    """A context, whose end releases them. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.pending = 0  # the signal's number
        self._before: dict[int, Any] = {}

    def hold(self) -> None:
        if not self._before and threading.current_thread() is threading.main_thread():
            heeded = (
                own for own in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(own) not in (signal.SIG_IGN, None)
            )
            self._before = {number: signal.signal(number, self._note) for number in heeded}

    def _note(self, number: int, _: Any) -> None:
        if self.pending and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.pending = number

    def release(self) -> None:
        self._restore()
        if self.pending:
            stop(self.pending)

    def _restore(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self._restore() if failure else self.release()


def stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

"""The mistakes that a user can mend, and the parts that their messages share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self


class GraftError(ValueError):
    """A mistake that a user can mend.

    The `fault` says what is wrong and where. The `fix` says what to do about it, in a command or in Python. The app has
    no flags, so it words the fix by the `code`. An error takes the code of its class unless it is given a narrower one.
    """

    code = "invalid"

    def __init__(self, fault: str, fix: str = "", code: str | None = None) -> None:
        super().__init__(f"{fault} {fix}".strip())
        self.fault, self.fix, self.code = fault, fix, code or self.code


class SettingError(GraftError):
    """A setting or an argument is unknown or out of range, or it does not suit the model or the table."""

    code = "setting"


class DataError(GraftError):
    """A table, one of its cells or a file that a cell names cannot be used."""

    code = "data"


class ModelError(GraftError):
    """A model, its folder or its checkpoint is damaged, has changed, or cannot do what is asked."""

    code = "model"


class OutputError(GraftError):
    """A result cannot be written, or writing it would lose something."""

    code = "output"


class ResourceError(GraftError):
    """The machine lacks something, such as memory, a device, a library or a download."""

    code = "resource"


class Remark(str):
    """The text of a note, a warning or a broken cell, which keeps its parts so that the app can word it as an error.

    It goes wherever a string goes. Joining it to other text gives a plain string.
    """

    __slots__ = ("code", "fault", "fix")
    fault: str
    fix: str
    code: str

    def __new__(cls, fault: str, fix: str = "", code: str = "") -> Self:
        remark = super().__new__(cls, f"{fault} {fix}".strip())
        remark.fault, remark.fix, remark.code = fault, fix, code
        return remark


@contextmanager
def reworded(kind: type[GraftError], fault: str, fix: str, *caught: type[Exception]) -> Iterator[None]:
    """Raises a `caught` error of another library as one of ours, whose `fault` goes on with that error's words."""
    try:
        yield
    except GraftError:
        raise
    except caught as error:
        raise kind(f"{fault}: {first_line(error).rstrip('.')}.", fix) from error


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """Returns the known name that `name` may be a misspelling of."""
    folded = {item.casefold(): item for item in known}
    return next(
        (folded[match] for match in difflib.get_close_matches(name[:200].casefold(), folded, 1, likeness)), None
    )


def choices(name: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown `name`: the nearest known one, then the list."""
    names = list(known)
    hint = f"Did you mean {meant!r}? " if (meant := nearest(name, names)) else ""
    shown = ", ".join(names[:60]) + (", ..." if len(names) > 60 else "")
    return f"{hint}Choose from: {shown}."


def first_line(error: BaseException) -> str:
    """Shortens another library's error, so that ours can quote it."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

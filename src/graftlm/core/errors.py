"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class GraftError(ValueError):
    """Bad input or settings. The message names the place, the value and the fix."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `name` may be a misspelling of."""
    folded = {item.casefold(): item for item in known}
    return next((folded[match] for match in difflib.get_close_matches(name[:200].casefold(), folded, n=1)), None)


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

"""Results, on stdout."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from graftlm.core.console import note, printable, warn
from graftlm.core.result import Result


def show(text: str, end: str = "\n") -> None:
    """A terminal gets control characters escaped; a pipe gets the text as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_json(value: Any) -> None:
    text = json.dumps(value, ensure_ascii=False)
    for character in "\x85\u2028\u2029":  # some readers of lines break at these
        text = text.replace(character, f"\\u{ord(character):04x}")
    show(text)


def show_texts(results: Sequence[Result]) -> None:
    texts = [candidate.text for result in results for candidate in result.candidates]
    for candidate in (candidate for result in results for candidate in result.candidates):
        show(candidate.text)
        if candidate.unsupported:
            warn(f"Row {candidate.row + 1}: no input gave {', '.join(map(repr, candidate.unsupported))}.")
    if len(texts) > 1 and any("\n" in text for text in texts):
        note("Some texts have several lines. --json or --out keeps them apart.")

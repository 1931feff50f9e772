"""Prints the commands' results on stdout."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import graftlm
from graftlm.core.messages import note, printable, quiet, warn
from graftlm.core.result import Result


def show(text: str, end: str = "\n") -> None:
    """Control characters are escaped for a terminal. A pipe gets the text as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_json(value: Any) -> None:
    text = json.dumps(value, ensure_ascii=False)
    for character in "\x85\u2028\u2029":  # Some readers of JSON Lines take these for line breaks.
        text = text.replace(character, f"\\u{ord(character):04x}")
    show(text)


def show_texts(results: Iterable[Result]) -> None:
    count, has_line_breaks = 0, False
    for candidate in (candidate for result in results for candidate in result.candidates):
        if len(texts := candidate._texts) > 1:
            lines = "\n".join(f"{name}: {each.text}".rstrip() for name, each in texts.items())
            show(f"\n{lines}" if count else lines)
        else:
            show(candidate.text)
        count += 1
        has_line_breaks |= "\n" in candidate.text
        if candidate.assessment and candidate.problems:
            warn(f"Row {candidate.row + 1} needs review. {candidate.assessment.summary}")
    if count > 1 and has_line_breaks:
        note("Some texts have several lines. --json or --out keeps them apart.")


def show_stream(pieces: Iterable[tuple[str, str]], is_named: bool) -> None:
    last = None
    for name, piece in pieces:
        if is_named and name != last:
            show(f"\n{name}: " if last else f"{name}: ", end="")
        show(piece, end="")
        last = name
    show("")


def show_verdicts(rows: Sequence[dict[str, Any]], listed: bool) -> None:
    """With `listed`, each problem comes before the count."""
    for row in rows if listed else ():
        for problem in row["problems"]:
            show(f"Row {row['row'] + 1}, {problem['kind']}: {problem['message']}")
    show(f"{sum(row['verdict'] == 'pass' for row in rows)} of {len(rows)} texts pass.")


def show_scores(report: dict[str, Any], as_json: bool) -> None:
    from graftlm.evaluation.report import summarise

    show_json(report) if as_json else show(summarise(report))


@contextmanager
def sharing(model: "graftlm.Generator", *command: Any) -> Iterator[bool]:
    """Yields whether several processes all run the same command. They then share its rows, and only rank 0 prints."""
    from graftlm.core.distributed import init_distributed

    distributed = init_distributed(model._model.device)
    together = distributed.world_size > 1 and len(set(distributed.all_gather(lambda: repr(command)))) == 1
    hidden = together and distributed.rank > 0
    with (
        Path(os.devnull).open("w", encoding="utf-8") as null,
        quiet(hidden, warnings_too=True),
        redirect_stdout(null if hidden else sys.stdout),
    ):
        yield together

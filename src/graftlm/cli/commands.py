"""The commands that make and run a model. Each checks what it can before it imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import graftlm
from graftlm.cli.arguments import (
    Assignments,
    Config,
    Data,
    DecodingFlags,
    Explain,
    Folder,
    Json,
    Quiet,
    ReadingFlags,
    RunningFlags,
    ServingFlags,
    TrainingFlags,
    Valid,
    check_files,
    load_model,
    settings_of,
    sharing,
)
from graftlm.cli.flags import given
from graftlm.cli.output import show, show_json, show_texts
from graftlm.config.decoding import Decoding
from graftlm.core.errors import GraftError, choices
from graftlm.core.result import as_json
from graftlm.data.table import match_column
from graftlm.storage.folder import input_names
from graftlm.storage.models import find_model


def demo(*, out: Path = Path("graftlm-demo")) -> None:
    """Train on a made-up catalogue of pictures and facts, and show what the model writes.

    Args:
        out: The folder for the tables, the pictures and the model. Default: graftlm-demo.
    """
    from graftlm.cli.demo import run_demo

    for line in run_demo(out):
        show(line)


def inspect(
    data: Data,
    /,
    *,
    valid: Valid = None,
    config: Config = None,
    assignments: Assignments = None,
    json: Json = False,
    quiet: Quiet = False,
    training: TrainingFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Show what training would make of a table, and what it would cost."""
    settings = settings_of(assignments, config, training, reading)
    report = graftlm.inspect(data, valid=valid, quiet=quiet, **settings)
    from graftlm.training.inspect.report import summarise

    show_json(report) if json else show(summarise(report))


def train(
    data: Data,
    /,
    *,
    out: str,
    valid: Valid = None,
    unpaired: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    config: Config = None,
    assignments: Assignments = None,
    quiet: Quiet = False,
    training: TrainingFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Train a model to write one column of a table from the others.

    Args:
        out: The folder to save the model in.
        unpaired: Texts without inputs, to back-translate: a table with the target column, or a .txt file of lines.
        overwrite: Replace the model or the unfinished run that the folder holds.
        resume: Go on from the checkpoint of the run in the folder.
    """
    settings = settings_of(assignments, config, training, reading)
    graftlm.train(
        data, out=out, valid=valid, unpaired=unpaired, overwrite=overwrite, resume=resume, quiet=quiet, **settings
    )


def generate(
    folder: Folder,
    /,
    *cells: Annotated[str, Parameter(name="COL=VALUE", help="One row's inputs.")],
    data: str | None = None,
    out: Path | None = None,
    only_missing: bool = False,
    resume: bool = False,
    json: Json = False,
    logprobs: bool = False,
    stream: bool = False,
    explain: Explain = False,
    quiet: Quiet = False,
    decoding: DecodingFlags = None,
    running: RunningFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Write text for one row, or for every row of a table.

    Args:
        data: A table of rows.
        out: Write the table with the new column to this file, in the format of its extension.
        only_missing: Write only for rows whose target is blank, and into that column.
        resume: Keep the texts that an interrupted run with the same --out had written.
        logprobs: Print JSON with each token and its log-probability.
        stream: Print one row's text as it is written.
    """
    if cells and data:
        raise GraftError("Give either COL=VALUE words or --data. For a value that all rows share, add a column.")
    if stream and (data or out or only_missing or resume or json or logprobs):
        raise GraftError("--stream prints one row's plain text. Drop it, or the flags for tables and JSON.")
    Decoding().overridden(given(decoding))
    settings = given(decoding, reading) | {"quiet": quiet}
    check_files(data, out)
    rows: Any = data or [_row(cells, input_names(find_model(folder)))]
    model = load_model(folder, running, decoding, explain)
    if stream:
        for piece in model.stream(rows[0], **settings):
            show(piece, end="")
        return show("")
    asked = {"out": out, "only_missing": only_missing, "resume": resume} | settings
    with sharing(model, folder, rows, asked) as together:
        results: Any = model.generate(rows if data else rows[0], distributed=together, **asked)
        results = results if data else [results]
        if json or logprobs:
            for result in results:
                show_json(as_json(result, logprobs, row=bool(only_missing or out or settings.get("skip_broken"))))
        elif not out:
            show_texts(results)


def serve(
    *folders: Annotated[str, Parameter(name="DIR", help="Model folders. A model is named by its folder.")],
    quiet: Quiet = False,
    serving: ServingFlags = None,
    running: RunningFlags = None,
) -> None:
    """Serve models over HTTP: an API, OpenAI's routes, and a page to try them on."""
    graftlm.serve(*folders, quiet=quiet, **given(serving, running))


def export(folder: Folder, /, *, out: str) -> None:
    """Write a model that was trained with --as-text as a plain transformers folder, for other engines.

    Args:
        out: A new or empty folder.
    """
    graftlm.load(folder, device="cpu", dtype="float32", engine="plain").export(out)


def _row(words: Sequence[str], columns: list[str]) -> dict[str, str]:
    if not words:
        raise GraftError(f"Give a row, as {' '.join(f'{name}=...' for name in columns[:8])}, or a table with --data.")
    row: dict[str, str] = {}
    for word in words:
        if "=" not in word:
            raise GraftError(f"{word!r} is not COL=VALUE. Quote a value that has spaces, and give a table with --data.")
        # A name may itself hold an equals sign.
        splits = ((match_column(word[:at], columns), word[at + 1 :]) for at, sign in enumerate(word) if sign == "=")
        name, value = next((split for split in splits if split[0]), (None, ""))
        if name is None:
            raise GraftError(f"The model has no input {word.split('=')[0]!r}. {choices(word.split('=')[0], columns)}")
        if name in row:
            raise GraftError(f"{name!r} is given twice. Give it once; several images go in one value, as a.jpg;b.jpg")
        row[name] = value
    return row

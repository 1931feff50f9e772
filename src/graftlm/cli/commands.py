"""The commands. Each checks what it can before it imports torch, and then calls the Python API."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import graftlm
from graftlm.cli.flags import flags_of, given
from graftlm.cli.output import as_json, show, show_json, show_texts
from graftlm.config.decoding import Decoding
from graftlm.config.running import Running
from graftlm.config.sources import merge, read_assignments
from graftlm.config.training import Reading, TrainFlags
from graftlm.core import console
from graftlm.core.paths import user_path
from graftlm.data.table import match_column
from graftlm.errors import GraftError, choices
from graftlm.storage.folder import input_names

if TYPE_CHECKING:
    TrainingFlags = Any
    DecodingFlags = Any
    ReadingFlags = Any
    RunningFlags = Any
else:
    TrainingFlags = flags_of(TrainFlags, "Training", without=Reading)
    DecodingFlags = flags_of(Decoding, "Decoding (the model stores the defaults)", defaults=False)
    ReadingFlags = flags_of(Reading, "Reading the table")
    RunningFlags = flags_of(Running, "Running the model")

Data = Annotated[str, Parameter(help="A table: CSV, TSV, JSON, JSON Lines, Parquet, xlsx, or a folder with metadata.")]
Folder = Annotated[str, Parameter(name="DIR", help="A model folder.")]
Valid = Annotated[str | None, Parameter(help="A table of validation rows. By default some of DATA are held out.")]
Config = Annotated[str | None, Parameter(help="A TOML file of settings. Flags override it.")]
Assignments = Annotated[list[str] | None, Parameter(name="--set", help="Any setting, as KEY=VALUE. Repeatable.")]
Metrics = Annotated[
    list[str] | None,
    Parameter(
        help="bleu, chrf, rouge, cider, distinct, repetition, accuracy or faithfulness; with a model also perplexity, "
        "word_perplexity, ranking or input_use. Repeatable. The default follows the columns."
    ),
]
Classifier = Annotated[str | None, Parameter(help="For accuracy: a table of real labelled texts, or a model's name.")]
Json = Annotated[bool, Parameter(help="Print JSON.")]
Quiet = Annotated[bool, Parameter(help="Hide progress and notes. Warnings still show.")]
Explain = Annotated[bool, Parameter(help="Say which path decodes, and why it is not a faster one.")]


def demo(*, out: Path = Path("graftlm-demo")) -> None:
    """Train on a made-up catalogue of pictures and facts, and show what the model writes.

    Args:
        out: The folder for the tables, the pictures and the model. Default: graftlm-demo.
    """
    from graftlm.demo import run_demo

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
    settings = _settings(assignments, config, training, reading)
    report = graftlm.inspect(data, valid=valid, quiet=quiet, **settings)
    from graftlm.inspection.summary import summarise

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
        resume: Go on from the stage that the run in the folder reached.
    """
    settings = _settings(assignments, config, training, reading)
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
        logprobs: Print JSON with each token and its log-probability.
        stream: Print one row's text as it is written.
    """
    if cells and data:
        raise GraftError("Give either COL=VALUE words or --data. For a value that all rows share, add a column.")
    if stream and (data or out or only_missing or json or logprobs):
        raise GraftError("--stream prints one row's plain text. Drop it, or the flags for tables and JSON.")
    Decoding().overridden(given(decoding))
    settings = given(decoding, reading) | {"quiet": quiet}
    _check_files(data, out)
    rows: Any = data or [_row(cells, input_names(user_path(folder)))]
    model = _load(folder, running, decoding, explain)
    if stream:
        for piece in model.stream(rows[0], **settings):
            show(piece, end="")
        return show("")
    results: Any = model.generate(rows if data else rows[0], out=out, only_missing=only_missing, **settings)
    results = results if data else [results]
    if json or logprobs:
        for result in results:
            show_json(as_json(result, logprobs, row=bool(only_missing or out or settings.get("skip_broken"))))
    elif not out:
        show_texts(results)


def evaluate(
    folder: Folder,
    data: Data,
    /,
    *,
    target: str | None = None,
    metric: Metrics = None,
    classifier: Classifier = None,
    json: Json = False,
    explain: Explain = False,
    quiet: Quiet = False,
    decoding: DecodingFlags = None,
    running: RunningFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Score a model on a table, and show how much it uses each input.

    Args:
        target: The column with the references, if it has another name than in training.
    """
    Decoding().overridden(given(decoding))
    _check_files(data, None)
    from graftlm.evaluation.report import choose_metrics

    choose_metrics(metric)
    model = _load(folder, running, decoding, explain)
    report = model.evaluate(
        data, target=target, metric=metric, classifier=classifier, quiet=quiet, **given(decoding, reading)
    )
    _show_scores(report, json)


def measure(
    data: Data,
    /,
    *,
    target: str,
    output: str,
    input: list[str] | None = None,
    metric: Metrics = None,
    classifier: Classifier = None,
    json: Json = False,
    quiet: Quiet = False,
    reading: ReadingFlags = None,
) -> None:
    """Score texts that were written elsewhere.

    Args:
        target: The column with the references.
        output: The column with the texts.
        input: An input column, as COL or COL:KIND, for the metrics that need them. Repeatable.
    """
    _check_files(data, None)
    chosen = {"input": input or [], "metric": metric, "classifier": classifier}
    _show_scores(graftlm.measure(data, target, output, quiet=quiet, **chosen, **given(reading)), json)


def lambada(
    *, lm: str, data: str | None = None, device: str = "auto", json: Json = False, quiet: Quiet = False
) -> None:
    """Score a language model on LAMBADA, by its three protocols.

    Args:
        lm: A Hugging Face name or a folder.
        data: A table with the passages in the column "text". By default the test set is fetched from the Hub.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    _check_files(data, None)
    from graftlm.lambada import run_lambada

    with console.quiet(quiet):
        _show_scores(run_lambada(lm, data, device), json)


def _show_scores(report: dict[str, Any], json: bool) -> None:
    from graftlm.evaluation.summary import summarise

    show_json(report) if json else show(summarise(report))


def export(folder: Folder, /, *, out: str) -> None:
    """Write a model that was trained with --as-text as a plain transformers folder, for other engines.

    Args:
        out: A new or empty folder.
    """
    graftlm.load(folder, device="cpu", dtype="float32", engine="plain").export(out)


def _load(folder: str, running: Any, decoding: Any, explain: bool) -> "graftlm.Generator":
    Running.parse(given(running))
    model = graftlm.load(folder, **given(running))
    if explain:
        print(f"Engine: {model.explain(**given(decoding))}", file=sys.stderr)
    return model


def _check_files(data: str | None, out: Path | None) -> None:
    from graftlm.data.readers.files import find_table
    from graftlm.data.writers import check_writable

    if data:
        find_table(Path(data))
    if out:
        check_writable(user_path(out))


def _settings(assignments: list[str] | None, config: str | None, *flags: Any) -> dict[str, Any]:
    assigned = read_assignments(assignments or [])
    arguments = ("data", "out", "valid", "unpaired", "overwrite", "resume", "quiet", "config")
    if flag := next((key for key in arguments if key in assigned), None):
        raise GraftError(f"{flag!r} is no setting, but an argument of the command. See `graftlm train --help`.")
    return merge(given(*flags), assigned) | {"config": config}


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

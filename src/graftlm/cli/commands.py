"""The commands. Their docstrings are their help, and each checks what it can before it imports torch."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import graftlm
from graftlm.cli import arguments as args
from graftlm.cli.arguments import all_files, check_files, flag_values
from graftlm.cli.output import sharing, show, show_json, show_scores, show_stream, show_texts, show_verdicts
from graftlm.config.exporting import Exporting
from graftlm.config.judging import with_check
from graftlm.config.settings import Decoding, Running, TrainSettings
from graftlm.core import messages
from graftlm.core.errors import GraftError, choices
from graftlm.core.paths import user_path
from graftlm.core.result import as_json
from graftlm.storage.folder import column_names, find_model, read_manifest
from graftlm.tables.table import match_column


def demo(*, out: Path = Path("graftlm-demo"), device: str = "auto") -> None:
    """Train on a made-up catalogue of pictures and facts, and show what the model writes.

    Args:
        out: The folder for the tables, the pictures and the model. Default: graftlm-demo.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    from graftlm.cli.demo import run_demo

    for line in run_demo(out, device):
        show(line)


def inspect(
    data: args.Data,
    /,
    *more: args.MoreData,
    valid: args.Valid = None,
    config: args.Config = None,
    assignments: args.Assignments = None,
    json: args.Json = False,
    quiet: args.Quiet = False,
    training: args.TrainingFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Show what training would make of a table, and what it would cost."""
    settings = args.train_settings(assignments, config, training, reading)
    report = graftlm.inspect(all_files(data, more), valid=valid, quiet=quiet, **settings)
    from graftlm.training.inspect.report import summarise

    show_json(report) if json else show(summarise(report))


def train(
    data: args.Data,
    /,
    *more: args.MoreData,
    out: str,
    valid: args.Valid = None,
    unpaired: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    push: str | None = None,
    public: args.Public = False,
    config: args.Config = None,
    assignments: args.Assignments = None,
    quiet: args.Quiet = False,
    training: args.TrainingFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Train a model to write one or more columns of a table from the others.

    Args:
        out: The folder to save the model in.
        unpaired: Texts without inputs, to back-translate: a table with the target column, or a .txt file of lines.
        overwrite: Replace the model or the unfinished run that the folder holds.
        resume: Go on from the checkpoint of the run in the folder.
        push: Also upload the model to the Hugging Face Hub, as OWNER/NAME.
    """
    settings = args.train_settings(assignments, config, training, reading)
    graftlm.train(
        all_files(data, more),
        out=out,
        valid=valid,
        unpaired=unpaired,
        overwrite=overwrite,
        resume=resume,
        push=push,
        public=public,
        quiet=quiet,
        **settings,
    )


def generate(
    folder: args.Folder,
    /,
    *cells: Annotated[str, Parameter(name="COL=VALUE", help="One row's inputs.")],
    data: str | None = None,
    out: str | None = None,
    overwrite: args.Overwrite = False,
    only_missing: bool = False,
    resume: bool = False,
    workers: args.Workers = None,
    json: args.Json = False,
    logprobs: bool = False,
    stream: bool = False,
    explain: args.Explain = False,
    quiet: args.Quiet = False,
    decoding: args.DecodingFlags = None,
    running: args.RunningFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Write text for one row, or for every row of a table.

    Args:
        data: A table of rows.
        out: Write the table with the new column to this file, in the format of its extension.
        only_missing: Write only the targets that are blank, into their own columns, and to agree with the filled ones.
        resume: Keep the texts that an interrupted run with the same --out had written.
        logprobs: Print JSON with each token and its log-probability.
        stream: Print one row's text as it is written.
    """
    if data and cells and not any("=" in cell for cell in cells):
        raise GraftError(
            "--data takes one word. For several files, give a pattern in quotes, as in --data 'parts/*.csv'."
        )
    if cells and data:
        raise GraftError("Give either COL=VALUE words or --data. For a value that all rows share, add a column.")
    if stream and (data or out or only_missing or resume or json or logprobs):
        raise GraftError("--stream prints one row's plain text. Drop it, or the flags for tables and JSON.")
    Decoding().overridden(flag_values(decoding))
    settings = flag_values(decoding, reading) | {"quiet": quiet}
    if with_check(flag_values(running)).get("check"):
        settings.setdefault("check", True)
    if workers is not None:
        if not (data and out) or overwrite or json or logprobs or explain:
            raise GraftError(
                "--workers needs --data and the folder --out, and takes no --overwrite, --json, --logprobs or "
                "--explain."
            )
        settings |= flag_values(running) | {"only_missing": only_missing, "resume": resume}
        graftlm.generate_shards(folder, data, out=out, workers=workers, **settings)
        return
    check_files(data, out)
    rows: Any = data or [_row(cells, *column_names(find_model(folder)))]
    model = _load_model(folder, running, decoding, explain)
    if stream:
        return show_stream(model.stream(rows[0], fields=True, **settings), is_named=len(model.targets) > 1)
    with sharing(model, folder, rows, out, only_missing, resume, settings) as together:
        settings["distributed"] = together
        results: Any = model._generate_iter(rows if data else rows[0], out, only_missing, resume, overwrite, **settings)
        with closing(results):
            if not (json or logprobs or out):
                return show_texts(results)
            with_row = bool(only_missing or out or settings.get("skip_broken"))
            try:
                for result in results:  # Each is printed or dropped as it comes, so memory does not grow.
                    if json or logprobs:
                        show_json(as_json(result, logprobs, row=with_row))
            except BrokenPipeError:
                deque(results if out else (), maxlen=0)  # The table is still written when `head` stops reading.
                raise


def check(
    data: args.Data,
    /,
    *more: args.MoreData,
    output: str,
    model: str | None = None,
    input: list[str] | None = None,
    ignore: list[str] | None = None,
    must_state: list[str] | None = None,
    out: str | None = None,
    overwrite: args.Overwrite = False,
    report: Path | None = None,
    workers: args.Workers = None,
    resume: bool = False,
    json: args.Json = False,
    quiet: args.Quiet = False,
    judging: args.JudgingFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Say which texts agree with their rows, wherever they were written, and what is wrong with the others.

    Args:
        output: The column with the texts.
        model: A model whose inputs, wording and columns to state are used. Its weights are not loaded.
        input: An input column, as COL or COL:KIND. Repeatable. By default, all that can support a text.
        ignore: A column that is no input. Repeatable.
        must_state: A column that each text must state. Repeatable. By default the model's, or those most texts state.
        out: Write the table with the verdicts to this file, in the format of its extension.
        report: Also write one HTML file with each text and its problems marked.
        resume: With --workers, keep what an interrupted run with the same --out had written.
    """
    settings = flag_values(judging, reading)
    if workers is not None:
        if not (model and out) or input or ignore or overwrite or report or json:
            raise GraftError(
                "--workers needs --model and the folder --out, and takes no --input, --ignore, --overwrite, --report "
                "or --json."
            )
        settings |= {"model": model, "out": out, "must_state": must_state or [], "resume": resume, "quiet": quiet}
        counts = graftlm.check_shards(all_files(data, more), output, workers=workers, **settings)
        return show(f"{counts['texts'] - counts['review']} of {counts['texts']} texts pass.")
    if resume:
        raise GraftError("A check resumes only with --workers. Drop --resume.")
    check_files(data, out)
    settings |= {"model": model, "input": input or [], "ignore": ignore or [], "must_state": must_state or []}
    rows = graftlm.check(
        all_files(data, more), output, out=out, overwrite=overwrite, report=report, quiet=quiet, **settings
    )
    if not json:
        return show_verdicts(rows, listed=not (out or report))
    for row in rows:
        show_json(row)


def calibrate(
    data: args.Data,
    /,
    *more: args.MoreData,
    output: str,
    label: str,
    model: str | None = None,
    risk: float = 0.05,
    input: list[str] | None = None,
    ignore: list[str] | None = None,
    must_state: list[str] | None = None,
    json: args.Json = False,
    quiet: args.Quiet = False,
    judging: args.JudgeFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Find the threshold that keeps an error rate, from a random sample of texts that you marked right or wrong.

    Args:
        output: The column with the texts.
        label: The column that says right or wrong, yes or no, or 1 or 0. A text with an empty cell was not read.
        model: A model folder that checks the texts, and stores the threshold.
        risk: The highest share of the passed texts that may be wrong, with 90% confidence. Default: 0.05.
        input: As for check.
        ignore: As for check.
        must_state: As for check.
    """
    check_files(data)
    settings = flag_values(judging, reading)
    settings |= {"model": model, "input": input or [], "ignore": ignore or [], "must_state": must_state or []}
    result = graftlm.calibrate(all_files(data, more), output, label, risk=risk, quiet=quiet, **settings)
    show_json(result) if json else show(result["message"])


def serve(
    *folders: Annotated[str, Parameter(name="DIR", help="Model folders. A model is named by its folder.")],
    quiet: args.Quiet = False,
    serving: args.ServingFlags = None,
    running: args.RunningFlags = None,
) -> None:
    """Serve models over HTTP: an API, OpenAI's routes, and a page to try them on."""
    graftlm.serve(*folders, quiet=quiet, **flag_values(serving, running))


def export(
    folder: args.Folder,
    /,
    *,
    out: str,
    data: str | None = None,
    valid: args.Valid = None,
    lm: args.Lm = None,
    json: args.Json = False,
    quiet: args.Quiet = False,
    exporting: args.ExportFlags = None,
) -> None:
    """Write a model as a plain transformers folder, as GGUF for llama.cpp and Ollama, or whole for offline use.

    Args:
        out: A new or empty folder.
        data: For a model with vectors: the table to tune it on without them. By default that of its training.
    """
    is_own = Exporting.parse(settings := flag_values(exporting)).format == "graftlm"
    check_files(data)
    model = graftlm.load(folder, device="cpu", dtype=None if is_own else "float32", engine="plain", lm=lm)
    report = model.export(out, data=data, valid=valid, quiet=quiet, **settings)
    if json:
        show_json(report)


def push(
    folder: args.Folder,
    name: Annotated[str, Parameter(name="OWNER/NAME", help="Its name on the Hub.")],
    /,
    *,
    public: args.Public = False,
    lm: args.Lm = None,
    quiet: args.Quiet = False,
) -> None:
    """Upload a model and its card to the Hugging Face Hub."""
    path = find_model(folder)
    read_manifest(path)
    from graftlm.storage.card import CARD
    from graftlm.storage.hub import Repository

    (repository := Repository(name, private=not public)).check()
    with messages.quiet(quiet):
        repository.push(graftlm.load(path, device="cpu", engine="plain", lm=lm)._model, path / CARD)


def evaluate(
    folder: args.Folder,
    data: args.Data,
    /,
    *more: args.MoreData,
    target: list[str] | None = None,
    metric: args.Metrics = None,
    classifier: args.Classifier = None,
    report: Path | None = None,
    json: args.Json = False,
    explain: args.Explain = False,
    quiet: args.Quiet = False,
    decoding: args.DecodingFlags = None,
    running: args.RunningFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Score a model on a table, and show how much it uses each input.

    Args:
        target: The column with the references, if it has another name than in training. Repeatable.
        report: Also write one HTML file with the scores, the training curves and the best and worst examples.
    """
    Decoding().overridden(flag_values(decoding))
    check_files(data)
    from graftlm.evaluation.report import choose_metrics

    choose_metrics(metric)
    model = _load_model(folder, running, decoding, explain)
    settings = flag_values(decoding, reading)
    settings |= {"target": target, "metric": metric, "classifier": classifier, "report": report}
    with sharing(model, folder, data, more, settings) as together:
        show_scores(model.evaluate(all_files(data, more), distributed=together, quiet=quiet, **settings), json)


def compare(
    data: args.Data,
    /,
    *more: args.MoreData,
    test: str,
    method: Annotated[list[str], Parameter(consume_multiple=True)],
    out: str,
    lm: list[str] | None = None,
    seeds: str | None = None,
    rows: str | None = None,
    valid: args.Valid = None,
    metric: args.Metrics = None,
    classifier: args.Classifier = None,
    config: args.Config = None,
    assignments: args.Assignments = None,
    json: args.Json = False,
    quiet: args.Quiet = False,
    training: args.CompareFlags = None,
    reading: args.ReadingFlags = None,
) -> None:
    """Train several methods on the same rows and budget, and score them beside two floors.

    Args:
        test: The table to score on.
        method: NAME, or NAME:KEY=VALUE,KEY=VALUE with its own settings. The others are tested against the first.
        out: The folder for the models, the tables and report.html. Runs that it holds are not repeated.
        lm: A language model. Several give a curve by model size.
        seeds: Such as 0,1,2. Each method is trained once for each.
        rows: Such as 200,1800. It trains on that many rows, for a low-data curve.
    """
    settings = args.train_settings(assignments, config, training, reading)
    flags: Any = {"method": method, "lm": lm, "seeds": seeds, "rows": rows, "metric": metric, "classifier": classifier}
    if key := next((key for key in (*flags, "test") if key in settings), None):
        raise GraftError(f"Give {key} as the flag --{key}, not with --set.")
    results = graftlm.compare(all_files(data, more), test=test, out=out, valid=valid, quiet=quiet, **flags, **settings)
    from graftlm.research.compare.results import as_text

    show_json(results) if json else show(as_text(results["summary"]))
    if failed := [run for run in results["runs"] if "error" in run]:
        raise GraftError(
            f"{len(failed)} run(s) failed; the others are kept. {failed[0]['method']}: {failed[0]['error']}"
        )


def rate(
    data: str | None = None,
    /,
    *,
    ratings: str,
    output: list[str] | None = None,
    input: list[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    json: args.Json = False,
    reading: args.ReadingFlags = None,
) -> None:
    """Serve a page on which people rate several systems' texts blind, or sum up their ratings.

    Args:
        data: A table of texts. Without it, the ratings so far are summed up.
        ratings: The JSON Lines file that each rating is added to.
        output: A column with one system's texts. Repeatable.
        input: A column to show beside each text, as COL or COL:KIND. Repeatable.
        host: The address to listen on. Default: 127.0.0.1.
        port: Default: 8000.
    """
    if bool(data) != bool(output):
        raise GraftError("To serve the page, give both a table and its --output columns. To sum up, give neither.")
    from graftlm.research.rating import as_text, read_items, read_ratings, serve_page, summarise_ratings

    if data and output:
        items, columns = read_items(data, output, TrainSettings.parse(flag_values(reading) | {"input": input or []}))
        serve_page(items, columns, user_path(ratings), host, port)
    summary = summarise_ratings(read_ratings(user_path(ratings)))
    show_json(summary) if json else show(as_text(summary))


def measure(
    data: args.Data,
    /,
    *more: args.MoreData,
    target: str,
    output: str,
    input: list[str] | None = None,
    metric: args.Metrics = None,
    classifier: args.Classifier = None,
    json: args.Json = False,
    quiet: args.Quiet = False,
    reading: args.ReadingFlags = None,
) -> None:
    """Score texts that were written elsewhere.

    Args:
        target: The column with the references.
        output: The column with the texts.
        input: An input column, as COL or COL:KIND, for the metrics that need them. Repeatable.
    """
    check_files(data)
    settings = flag_values(reading) | {"input": input or [], "metric": metric, "classifier": classifier}
    show_scores(graftlm.measure(all_files(data, more), target, output, quiet=quiet, **settings), json)


def lambada(
    *, lm: str, data: str | None = None, device: str = "auto", json: args.Json = False, quiet: args.Quiet = False
) -> None:
    """Score a language model on LAMBADA, by its three protocols.

    Args:
        lm: A Hugging Face name or a folder.
        data: A table with the passages in the column "text". By default the test set is fetched from the Hub.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    check_files(data)
    from graftlm.research.lambada import run_lambada

    with messages.quiet(quiet):
        show_scores(run_lambada(lm, data, device), json)


COMMANDS: Any = (demo, inspect, train, generate, check, calibrate, serve, export, push)
COMMANDS += (evaluate, compare, measure, rate, lambada)


def _load_model(folder: str, running: Any, decoding: Any, explain: bool) -> "graftlm.Generator":
    Running.parse(flag_values(running))
    model = graftlm.load(folder, **flag_values(running))
    if explain:
        print(f"Engine: {model.explain(**flag_values(decoding))}", file=sys.stderr)
    return model


def _row(words: Sequence[str], columns: list[str], others: list[str]) -> dict[str, str]:
    """Reads COL=VALUE words as a row. It may have the training table's `others` besides the model's `columns`."""
    if not words:
        raise GraftError(f"Give a row, as {' '.join(f'{name}=...' for name in columns[:8])}, or a table with --data.")
    row: dict[str, str] = {}
    for word in words:
        if "=" not in word:
            raise GraftError(f"{word!r} is not COL=VALUE. Quote a value that has spaces, and give a table with --data.")
        # A column's name may itself hold an equals sign, so each one is tried.
        signs = [at for at, sign in enumerate(word) if sign == "="]
        splits = ((match_column(word[:at], known), word[at + 1 :]) for known in (columns, others) for at in signs)
        name, value = next((split for split in splits if split[0]), (None, ""))
        if name is None:
            raise GraftError(f"The model has no input {word.split('=')[0]!r}. {choices(word.split('=')[0], columns)}")
        if name in row:
            raise GraftError(f"{name!r} is given twice. Give it once; several images go in one value, as a.jpg;b.jpg")
        row[name] = value
    return row

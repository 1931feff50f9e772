"""The commands. Each calls its function in `graftlm.api`, and its docstring is its help."""

import os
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
from graftlm.cli.startup import import_transformers
from graftlm.config.base import Settings, merge, read_config
from graftlm.config.exporting import Exporting
from graftlm.config.judging import with_check
from graftlm.config.settings import Decoding, Reading, Running, TrainSettings
from graftlm.core import messages
from graftlm.core.errors import GraftError, SettingError, choices
from graftlm.core.launch import launched
from graftlm.core.paths import user_path
from graftlm.core.result import as_json
from graftlm.tables.table import match_column


def demo(*, out: Path = Path("graftlm-demo"), lm: str | None = None, device: args.Device = "auto") -> None:
    """Describe a made-up shop's products from an instruction and a few examples, and show the verdicts.

    Args:
        out: The folder for the tables and the model. Default: graftlm-demo.
        lm: Another language model than the one that `train` chooses, such as a smaller download.
    """
    from graftlm.cli.demo import run_demo

    run_demo(out, device, lm)


def app(
    data: str | None = None,
    /,
    *,
    model: str | None = None,
    workspace: str = "graftlm-workspace",
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    allow_host: list[str] | None = None,
    no_browser: bool = False,
    flags: args.AppFlags = None,
) -> None:
    """Go from a sheet to approved texts in a browser: try an instruction, review, train, and download.

    Args:
        data: A sheet, or a zip or a folder with one. The page can load one too.
        model: A model folder to write with, or its name on the Hugging Face Hub.
        workspace: The folder in which all work is saved. Default: graftlm-workspace.
        host: The address to listen on. Any but loopback needs a key, and gets a random one. Default: 127.0.0.1.
        port: The port to listen on. 0 takes a free one. Default: 8000.
        api_key: The key that the page asks for. By default GRAFTLM_API_KEY, which other users cannot see.
        allow_host: Another name by which browsers reach the app. Repeatable.
        no_browser: Do not open the page in a browser.
    """
    from graftlm.app.server import run_app

    settings, sheet = flag_values(flags), user_path(data) if data else None
    if config := settings.pop("config", None):
        settings = merge(read_config(config), settings)
    # Without a screen, Python would start a text browser in this terminal.
    has_screen = sys.platform in ("win32", "darwin") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    opens_browser = has_screen and sys.stderr.isatty() and not no_browser
    run_app(sheet, model, user_path(workspace), (host, port), api_key, allow_host or [], settings, opens_browser)


def inspect(*data: args.Data, json: args.AsJson = False, flags: args.TrainingFlags = None) -> None:
    """Show what training would make of a table, and what it would cost."""
    report = graftlm.inspect(all_files(data), **flag_values(flags))
    from graftlm.training.inspect.report import summarise

    show_json(report) if json else show(summarise(report))


def train(
    *data: args.Data,
    out: str,
    unpaired: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    push: str | None = None,
    public: args.Public = False,
    flags: args.TrainingFlags = None,
) -> None:
    """Train a model to write one or more columns of a table from the others.

    Args:
        out: The folder to save the model in.
        unpaired: Texts without inputs, to back-translate: a table with the target column, or a .txt file of lines.
        overwrite: Replace the model or the unfinished run that the folder holds.
        resume: Go on from the checkpoint of the run in the folder.
        push: Also upload the model to the Hugging Face Hub, as OWNER/NAME.
    """
    settings = flag_values(flags, unpaired=unpaired, overwrite=overwrite, resume=resume, push=push, public=public)
    graftlm.train(all_files(data), out=out, **settings)


def generate(
    folder: args.ModelFolder,
    /,
    *cells: Annotated[str, Parameter(name="COL=VALUE", help="The inputs of one row, each as a column and its value.")],
    data: str | None = None,
    out: str | None = None,
    overwrite: args.Overwrite = False,
    only_missing: bool = False,
    resume: bool = False,
    workers: args.Workers = None,
    json: args.AsJson = False,
    logprobs: bool = False,
    stream: bool = False,
    explain: args.Explain = False,
    flags: args.GenerateFlags = None,
) -> None:
    """Write text for one row, or for every row of a table.

    Args:
        data: A table of rows to write for, in place of one row's COL=VALUE words.
        out: Write the table with the new column to this file, in the format of its extension.
        only_missing: Write only the targets that are blank, into their own columns, and to agree with the filled ones.
        resume: Keep the texts that an interrupted run with the same --out had written.
        logprobs: Print JSON with each token and its log-probability.
        stream: Print one row's text as it is written.
    """
    if data and cells and not any("=" in cell for cell in cells):
        fix = "For several files, give a pattern in quotes, as in --data 'parts/*.csv'."
        raise SettingError("--data takes one word.", fix)
    if data and cells:
        raise SettingError("Give either COL=VALUE words or --data.", "For a value that all rows share, add a column.")
    if stream and (data or out or only_missing or resume or json or logprobs):
        raise SettingError("--stream prints one row's plain text.", "Drop it, or the flags for tables and JSON.")
    settings = with_check(flag_values(flags))
    _check_decoding(settings)
    if workers is not None:
        if not (data and out) or overwrite or json or logprobs or explain:
            fix = "It takes no --overwrite, --json, --logprobs or --explain."
            raise SettingError("--workers needs --data and the folder --out.", fix)
        settings |= {"only_missing": only_missing, "resume": resume}
        graftlm.generate_shards(folder, data, out=out, workers=workers, **settings)
        return
    check_files(data, out)
    from graftlm.storage.folder import column_names, find_model

    path = find_model(folder)
    given: Any = data or _row(cells, *column_names(path))
    rows = _open_rows(path, given, settings, out=out, overwrite=overwrite)
    model = _load_model(path, settings, explain)
    if stream:
        return show_stream(model.stream(rows, fields=True, **settings), is_named=len(model.targets) > 1)
    with sharing(model, folder, given, out, only_missing, resume, settings) as together:
        results: Any = model._generate_iter(
            rows, out, only_missing, resume, overwrite, distributed=together, **settings
        )
        with closing(results):
            if not (json or logprobs or out):
                return show_texts(results)
            try:
                for result in results:  # Each is printed or dropped as it comes, so memory does not grow.
                    if json or logprobs:
                        show_json(as_json(result, logprobs, bool(only_missing or out or settings.get("skip_broken"))))
            except BrokenPipeError:
                deque(results if out else (), maxlen=0)  # The table is still written when `head` stops reading.
                raise


def check(
    *data: args.Data,
    output: args.TextColumn,
    model: str | None = None,
    out: str | None = None,
    overwrite: args.Overwrite = False,
    report: Path | None = None,
    workers: args.Workers = None,
    resume: bool = False,
    json: args.AsJson = False,
    flags: args.CheckFlags = None,
) -> None:
    """Say which texts agree with their rows, wherever they were written, and what is wrong with the others.

    Args:
        model: A model whose inputs, wording and columns to state are used. Its weights are not loaded.
        out: Write the table with the verdicts to this file, in the format of its extension.
        report: Also write one HTML file with each text and its problems marked.
        resume: With --workers, keep what an interrupted run with the same --out had written.
    """
    table, settings = all_files(data), flag_values(flags, model=model, out=out)
    if workers is not None:
        if not (model and out) or {"input", "ignore"} & settings.keys() or overwrite or report or json:
            fix = "It takes no --input, --ignore, --overwrite, --report or --json."
            raise SettingError("--workers needs --model and the folder --out.", fix)
        counts = graftlm.check_shards(table, output, workers=workers, resume=resume, **settings)
        return show(f"{counts['texts'] - counts['review']} of {counts['texts']} texts pass.")
    if resume:
        raise SettingError("A check resumes only with --workers.", "Drop --resume.")
    check_files(table, out)
    rows = graftlm.check(table, output, overwrite=overwrite, report=report, **settings)
    if not json:
        return show_verdicts(rows, listed=not (out or report))
    for row in rows:
        show_json(row)


def calibrate(
    *data: args.Data,
    output: args.TextColumn,
    label: str,
    model: str | None = None,
    risk: float = 0.05,
    json: args.AsJson = False,
    flags: args.CalibrateFlags = None,
) -> None:
    """Find the threshold that keeps an error rate, from a random sample of texts that you marked right or wrong.

    Args:
        label: The column that says right or wrong, yes or no, or 1 or 0. A text with an empty cell was not read.
        model: A model folder that checks the texts, and stores the threshold.
        risk: The highest share of the passed texts that may be wrong, with 90% confidence. Default: 0.05.
    """
    check_files(table := all_files(data))
    result = graftlm.calibrate(table, output, label, model=model, risk=risk, **flag_values(flags))
    show_json(result) if json else show(result["message"])


def serve(
    *folders: Annotated[str, Parameter(name="DIR", help="Model folders. A model is named by its folder.")],
    flags: args.ServeFlags = None,
) -> None:
    """Serve models over HTTP: an API, OpenAI's routes, and a page to try them on."""
    graftlm.serve(*folders, **flag_values(flags))


def export(
    folder: args.ModelFolder,
    /,
    *,
    out: str,
    data: str | None = None,
    json: args.AsJson = False,
    flags: args.ExportFlags = None,
) -> None:
    """Write a model as a plain transformers folder, as GGUF for llama.cpp and Ollama, or whole for offline use.

    Args:
        out: A new or empty folder to write the export to.
        data: For a model with vectors: the table to tune it on without them. By default that of its training.
    """
    settings = flag_values(flags)
    format = Exporting.taken_from(dict(settings)).format
    check_files(data)
    from graftlm.storage.folder import check_export_destination, find_model, read_manifest

    check_export_destination(user_path(out))
    read_manifest(path := find_model(folder))
    from graftlm.training.for_export import load_for_export

    model = graftlm.Generator(load_for_export(path, format, settings.pop("lm", None)))
    report = model.export(out, data=data, **settings)
    if json:
        show_json(report)


def push(
    folder: args.ModelFolder, name: args.HubName, /, *, public: args.Public = False, flags: args.PushFlags = None
) -> None:
    """Upload a model and its card to the Hugging Face Hub."""
    from graftlm.storage.folder import CARD, find_model, read_manifest

    path, settings = find_model(folder), flag_values(flags)
    read_manifest(path)
    from graftlm.storage.hub import Repository
    from graftlm.training.for_export import load_for_export

    (repository := Repository(name, private=not public)).check()
    with messages.quiet(settings.pop("quiet", False)):
        repository.push(load_for_export(path, "graftlm", settings.get("lm")).model, path / CARD)


def evaluate(
    folder: args.ModelFolder,
    /,
    *data: args.Data,
    target: list[str] | None = None,
    report: Path | None = None,
    json: args.AsJson = False,
    explain: args.Explain = False,
    flags: args.EvaluateFlags = None,
) -> None:
    """Score a model on a table, and show how much it uses each input.

    Args:
        target: The column with the references, if it has another name than in training. Repeatable.
        report: Also write one HTML file with the scores, the training curves and the best and worst examples.
    """
    check_files(table := all_files(data))
    _check_decoding(settings := flag_values(flags, target=target, report=report))
    from graftlm.evaluation.report import choose_metrics
    from graftlm.storage.folder import find_model
    from graftlm.tables.io.writers import check_page

    choose_metrics(settings.get("metric"))
    if report:
        check_page(user_path(report))
    rows = _open_rows(path := find_model(folder), table, settings, targets=target or [])
    model = _load_model(path, settings, explain)
    with sharing(model, folder, table, settings) as together:
        show_scores(model.evaluate(rows, distributed=together, **settings), json)


def compare(
    *data: args.Data,
    test: str,
    method: Annotated[list[str], Parameter(consume_multiple=True)],
    out: str,
    lm: list[str] | None = None,
    seeds: str | None = None,
    rows: str | None = None,
    json: args.AsJson = False,
    flags: args.CompareFlags = None,
) -> None:
    """Train several methods on the same rows and budget, and score them beside two floors.

    Args:
        test: The table that the methods are scored on.
        method: A method, as NAME or as NAME:KEY=VALUE,KEY=VALUE with its own settings. The first is the baseline.
        out: The folder for the models, the tables and report.html. Runs that it holds are not repeated.
        lm: A language model. Several give a curve by model size.
        seeds: The seeds, such as 0,1,2. Each method is trained once for each.
        rows: The numbers of rows to train on, such as 200,1800, for a low-data curve.
    """
    table, settings = all_files(data), flag_values(flags, method=method, lm=lm, seeds=seeds, rows=rows)
    results = graftlm.compare(table, test=test, out=out, **settings)
    from graftlm.research.compare.results import as_text

    show_json(results) if json else show(as_text(results["summary"]))
    if failed := [run for run in results["runs"] if "error" in run]:
        first = f"{failed[0]['method']}: {failed[0]['error']}"
        raise GraftError(f"{len(failed)} run(s) failed; the others are kept. {first}")


def measure(
    *data: args.Data,
    target: str,
    output: args.TextColumn,
    input: list[str] | None = None,
    json: args.AsJson = False,
    flags: args.MeasureFlags = None,
) -> None:
    """Score texts that were written elsewhere.

    Args:
        target: The column with the references.
        input: An input column, as COL or COL:KIND, for the metrics that need them. Repeatable.
    """
    check_files(table := all_files(data))
    show_scores(graftlm.measure(table, target, output, **flag_values(flags, input=input)), json)


def rate(
    data: str | None = None,
    /,
    *,
    ratings: str,
    output: list[str] | None = None,
    input: list[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    json: args.AsJson = False,
    flags: args.RateFlags = None,
) -> None:
    """Serve a page on which people rate several systems' texts blind, or sum up their ratings.

    Args:
        data: A table of texts. Without it, the ratings so far are summed up.
        ratings: The JSON Lines file that each rating is added to.
        output: A column with one system's texts. Repeatable.
        input: A column to show beside each text, as COL or COL:KIND. Repeatable.
        host: The address to listen on. Default: 127.0.0.1.
        port: The port to listen on. Default: 8000.
    """
    if bool(data) != bool(output):
        raise SettingError("To serve the page, give both a table and its --output columns.", "To sum up, give neither.")
    from graftlm.research.rating import as_text, read_items, read_ratings, serve_page, summarise_ratings

    if data and output:
        items, columns = read_items(data, output, TrainSettings.parse(flag_values(flags, input=input)))
        serve_page(items, columns, user_path(ratings), host, port)
    summary = summarise_ratings(read_ratings(user_path(ratings)))
    show_json(summary) if json else show(as_text(summary))


def lambada(
    *, lm: str, data: str | None = None, device: args.Device = "auto", json: args.AsJson = False, quiet: bool = False
) -> None:
    """Score a language model on LAMBADA, by its three protocols.

    Args:
        lm: The language model: a Hugging Face name or a folder.
        data: A table with the passages in the column "text". By default the test set is fetched from the Hub.
        quiet: Hide progress and notes. Warnings still show.
    """
    check_files(data)
    from graftlm.research.lambada import run_lambada

    with messages.quiet(quiet):
        show_scores(run_lambada(lm, data, device), json)


COMMANDS: Any = (demo, app, inspect, train, generate, check, calibrate, serve, export, push)
COMMANDS += (evaluate, compare, measure, rate, lambada)


def _check_decoding(settings: dict[str, Any]) -> None:
    """Refuses a mistake in them before the slow import of torch."""
    Decoding().overridden(_among(settings, Decoding))


def _among(settings: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    return {key: settings[key] for key in settings if key in kind.model_fields}


def _open_rows(
    folder: Path,
    data: Any,
    settings: dict[str, Any],
    targets: list[str] | None = None,
    out: str | None = None,
    overwrite: bool = False,
) -> Any:
    """Checks the rows' columns and `out` before the model loads, and returns what to give it in place of `data`.

    A list of `targets` asks for references, and an empty one for those of training.
    """
    from graftlm.model.new_rows import is_row, open_rows
    from graftlm.storage.folder import open_spec
    from graftlm.tables.destination import check_out

    Running.parse(_among(settings, Running))
    spec, reading = open_spec(folder), Reading.parse(_among(settings, Reading))
    if launched():  # The processes have yet to agree which of them prints.
        return data
    decoding = spec.decoding.overridden(_among(settings, Decoding))
    references = [] if targets is None else targets or [field.name for field in spec.fields]
    # One row stays a dict and is opened again, since the model treats it unlike a table.
    with messages.quiet(is_row(data) or settings.get("quiet", False), warnings_too=is_row(data)):
        table = open_rows(spec, data, reading, decoding, references)
    if out:
        check_out(table, user_path(out), overwrite)
    return data if is_row(data) else table


def _load_model(folder: Path, settings: dict[str, Any], explain: bool) -> "graftlm.Generator":
    """Takes what `load` needs out of the `settings`."""
    import_transformers()
    model = graftlm.load(folder, **dict(Running.taken_from(settings)))
    if explain:
        print(f"Engine: {model.explain()}", file=sys.stderr)
    return model


def _row(words: Sequence[str], columns: list[str], others: list[str]) -> dict[str, str]:
    """Reads COL=VALUE words as a row. It may have the training table's `others` besides the model's `columns`."""
    if not words:
        example = " ".join(f"{name}=..." for name in columns[:8])
        raise SettingError("There is nothing to write for.", f"Give a row, as {example}, or a table with --data.")
    row: dict[str, str] = {}
    for word in words:
        if "=" not in word:
            fix = "Quote a value that has spaces, and give a table with --data."
            raise SettingError(f"{word!r} is not COL=VALUE.", fix)
        # A column's name may itself hold an equals sign, so each one is tried.
        signs = [at for at, sign in enumerate(word) if sign == "="]
        splits = ((match_column(word[:at], known), word[at + 1 :]) for known in (columns, others) for at in signs)
        name, value = next((split for split in splits if split[0]), (None, ""))
        if name is None:
            raise SettingError(f"The model has no input {word[: signs[0]]!r}.", choices(word[: signs[0]], columns))
        if name in row:
            fix = "Give it once; several images go in one value, as a.jpg;b.jpg"
            raise SettingError(f"{name!r} is given twice.", fix)
        row[name] = value
    return row

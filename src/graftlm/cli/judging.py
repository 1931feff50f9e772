"""The commands that score models and texts."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import graftlm
from graftlm.cli.arguments import (
    Assignments,
    Classifier,
    CompareFlags,
    Config,
    Data,
    DecodingFlags,
    Explain,
    Folder,
    Json,
    Metrics,
    Quiet,
    ReadingFlags,
    RunningFlags,
    Valid,
    check_files,
    load_model,
    settings_of,
    sharing,
)
from graftlm.cli.flags import given
from graftlm.cli.output import show, show_json
from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings
from graftlm.core import console
from graftlm.core.errors import GraftError
from graftlm.core.paths import user_path


def evaluate(
    folder: Folder,
    data: Data,
    /,
    *,
    target: str | None = None,
    metric: Metrics = None,
    classifier: Classifier = None,
    report: Path | None = None,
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
        report: Also write one HTML file with the scores, the training curves and the best and worst examples.
    """
    Decoding().overridden(given(decoding))
    check_files(data, None)
    from graftlm.evaluation.report import choose_metrics

    choose_metrics(metric)
    model = load_model(folder, running, decoding, explain)
    asked = given(decoding, reading)
    asked |= {"target": target, "metric": metric, "classifier": classifier, "report": report}
    with sharing(model, folder, data, asked) as together:
        _show_scores(model.evaluate(data, distributed=together, quiet=quiet, **asked), json)


def compare(
    data: Data,
    /,
    *,
    test: str,
    method: Annotated[list[str], Parameter(consume_multiple=True)],
    out: str,
    lm: list[str] | None = None,
    seeds: str | None = None,
    rows: str | None = None,
    valid: Valid = None,
    metric: Metrics = None,
    classifier: Classifier = None,
    config: Config = None,
    assignments: Assignments = None,
    json: Json = False,
    quiet: Quiet = False,
    training: CompareFlags = None,
    reading: ReadingFlags = None,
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
    settings = settings_of(assignments, config, training, reading)
    if own := next(
        (key for key in ("method", "lm", "test", "seeds", "rows", "metric", "classifier") if key in settings), None
    ):
        raise GraftError(f"Give {own} as the flag --{own}, not with --set.")
    tried: Any = {"method": method, "lm": lm, "seeds": seeds, "rows": rows, "metric": metric, "classifier": classifier}
    results = graftlm.compare(data, test=test, out=out, valid=valid, quiet=quiet, **tried, **settings)
    from graftlm.experiments.compare.outputs import as_text

    show_json(results) if json else show(as_text(results["summary"]))
    if failed := [run for run in results["runs"] if "error" in run]:
        raise GraftError(
            f"{len(failed)} run(s) failed; the others are kept. {failed[0]['method']}: {failed[0]['error']}"
        )


def rate(
    data: Annotated[
        str | None, Parameter(help="A table of texts. Without it, the ratings so far are summed up.")
    ] = None,
    /,
    *,
    ratings: str,
    output: list[str] | None = None,
    input: list[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    json: Json = False,
    reading: ReadingFlags = None,
) -> None:
    """Serve a page on which people rate several systems' texts blind, or sum up their ratings.

    Args:
        ratings: The JSON Lines file that each rating is added to.
        output: A column with one system's texts. Repeatable.
        input: A column to show beside each text, as COL or COL:KIND. Repeatable.
        host: The address to listen on. Default: 127.0.0.1.
        port: Default: 8000.
    """
    if bool(data) != bool(output):
        raise GraftError("To serve the page, give both a table and its --output columns. To sum up, give neither.")
    from graftlm.experiments.rating.store import Store, read_ratings
    from graftlm.experiments.rating.summary import as_text, summarise_ratings

    if data and output:
        from graftlm.experiments.rating.items import read_items
        from graftlm.experiments.rating.server import open_server

        items, columns = read_items(data, output, TrainSettings.parse(given(reading) | {"input": input or []}))
        server, listening, address = open_server(items, columns, Store(user_path(ratings), items), host, port)
        console.note(f"{len(items)} texts. Give raters this address, and stop with Ctrl-C: {address}")
        with suppress(KeyboardInterrupt):
            server.run([listening])
    summary = summarise_ratings(read_ratings(user_path(ratings)))
    show_json(summary) if json else show(as_text(summary))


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
    check_files(data, None)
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
    check_files(data, None)
    from graftlm.experiments.lambada import run_lambada

    with console.quiet(quiet):
        _show_scores(run_lambada(lm, data, device), json)


def _show_scores(report: dict[str, Any], json: bool) -> None:
    from graftlm.evaluation.report import summarise

    show_json(report) if json else show(summarise(report))

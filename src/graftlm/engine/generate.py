"""Generation for a list of rows, or as a stream. Both are thin callers of the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from graftlm.config.settings import Decoding
from graftlm.core import messages
from graftlm.core.cells import Inputs
from graftlm.core.messages import note, progress, warn
from graftlm.core.result import Result
from graftlm.engine.backend import Runtime
from graftlm.engine.budget import GPU_SCALE
from graftlm.engine.check import Selection, widened
from graftlm.engine.engine import Engine, Request
from graftlm.engine.journal import Journal
from graftlm.engine.results import Streamer, to_result
from graftlm.search.search import Hypothesis

BATCH_ROWS = 128  # Each beam is a row.


def generate(
    runtime: Runtime,
    rows: Sequence[Inputs],
    settings: Decoding,
    indices: Sequence[int] | None = None,
    journal: Journal | None = None,
    on_written: Callable[[dict[int, Result]], None] | None = None,
) -> list[Result]:
    """Returns a result for each row, in order.

    `indices` are the rows' places in their table, by default from 0. A row's random numbers depend on nothing but the
    seed and its index, so its text does not change with the other rows. `on_written` gets the texts before their check.
    """
    model = runtime.model
    rows = [model.preprocessor.tokenize_row(row, settings.prompt) for row in rows]
    by_index = dict[int, Inputs](zip(indices or range(len(rows)), rows, strict=True))

    def run(wanted: dict[int, Inputs], decoding: Decoding, title: str) -> dict[int, Result]:
        found = search(runtime, wanted, decoding, journal=journal, title=title)
        return {index: to_result(model, found[index], decoding, index, row) for index, row in wanted.items()}

    results = run(by_index, settings, "Writing")
    if not settings.judges:
        return list(results.values())
    if on_written:
        on_written(results)
    assessor = runtime.assessor(settings)
    selections = {index: Selection(assessor, row, settings) for index, row in by_index.items()}
    faulty = {}
    with progress("Checking", len(results)) as advance:
        for index, result in results.items():
            if selections[index].after(result) is None:
                faulty[index] = by_index[index]
            advance()
    again = run(faulty, widened(settings), "Writing again")
    with progress("Checking again", len(again)) as advance:
        for index, result in again.items():
            selections[index].after(result)
            advance()
    return [selection.best() for selection in selections.values()]


def search(
    runtime: Runtime,
    rows: dict[int, Inputs],
    settings: Decoding,
    part: str = "",
    journal: Journal | None = None,
    title: str = "Writing",
) -> dict[int, list[Hypothesis]]:
    """Returns each row's texts as tokens, by the row's index. Several processes share the rows out."""
    keys = journal.keys(rows, settings) if journal else {}
    found = journal.recall(rows, settings) if journal else {}

    def search_share(indices: Sequence[int]) -> dict[int, list[Hypothesis]]:
        finished = {}
        with progress(title, len(indices)) as advance:
            for request in _run([Request(runtime, rows[index], settings, index, part) for index in indices]):
                finished[request.index] = request.results()
                if journal:
                    journal.add(keys[request.index], finished[request.index])
                advance()
        return finished

    missing = [index for index in rows if index not in found]
    return found | runtime.distributed.split_between_processes(missing, search_share)


def _run(requests: list[Request]) -> Iterator[Request]:
    """Takes requests that have the same settings, and yields them as they finish. The longest start first."""
    if not requests:
        return
    model = requests[0].runtime.model
    width, scale = model.width(requests[0].settings), 1 if model.device.type == "cpu" else GPU_SCALE
    with closing(Engine(width * max(1, min(len(requests), scale * BATCH_ROWS // width)), in_bulk=True)) as engine:
        engine.waiting += sorted(requests, key=lambda request: request.source_slots)[::-1]
        while len(engine):
            yield from (request for request in engine.step() if request.outcome is not None)


def stream(runtime: Runtime, row: Inputs, settings: Decoding, quiet: bool) -> Iterator[tuple[str, str]]:
    """Yields a target's name and a piece of its text. With beams, a piece comes when all beams agree on it."""
    if settings.judges:  # It chooses among whole texts.
        with messages.quiet():
            [result] = generate(runtime, [row], settings)
        yield from ((name, each.text) for name, each in result._texts.items())
        if result.assessment and result.problems:
            warn(f"The text needs review. {result.assessment.summary}")
        return
    request = Request(runtime, row, settings, stream=True)
    streamer = Streamer(runtime.model, row, settings)
    with closing(Engine(request.batch_rows)) as engine:
        engine.add_request(request)
        while request.outcome is None:
            yield from streamer.next(request.settled[0]) if request.settled else ()
            engine.step()
    result = to_result(runtime.model, request.results(), settings, inputs=row)
    yield from streamer.rest(result)
    if result.finish_reason == "length" and not quiet:
        note(f"\nThe text reached the length limit: {settings.max_new_tokens} tokens, or the LM's context.")
    if result.assessment:
        warn(f"The text needs review. {result.assessment.summary}")

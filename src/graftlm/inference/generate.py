"""Generation for a list of rows, or as a stream. Both are thin callers of the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.messages import note, progress, warn
from graftlm.core.result import Result, verdict_cells
from graftlm.decoding.search import Hypothesis
from graftlm.inference.backend import Runtime
from graftlm.inference.check import Check
from graftlm.inference.engine import Engine, Request
from graftlm.inference.journal import Journal
from graftlm.inference.results import Streamer, to_result

BATCH_TOKENS = 32768  # The tokens whose keys and values are held at once.
BATCH_ROWS = 128  # Each beam is a row.
GPU_SCALE = 2  # A GPU takes this many times more of both.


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
    model, by_index = runtime.model, dict(zip(indices or range(len(rows)), rows, strict=True))

    def run(wanted: dict[int, Inputs], decoding: Decoding, title: str) -> dict[int, Result]:
        found = search(runtime, wanted, decoding, journal=journal, title=title)
        return {index: to_result(model, found[index], decoding, index, row) for index, row in wanted.items()}

    results = run(by_index, settings, "Writing")
    if not settings.check:
        return list(results.values())
    if on_written:
        on_written(results)
    check = Check(model, settings)
    candidates = {}
    with progress("Checking", len(results)) as advance:
        for index, result in results.items():
            candidates[index] = check.candidates(result, by_index[index])
            advance()
    faulty = {index: by_index[index] for index, found in candidates.items() if check.wants_more(found)}
    for index, result in run(faulty, check.wider, "Writing again").items():
        candidates[index] += check.candidates(result, by_index[index], candidates[index])
    return [check.best(found, by_index[index]) for index, found in candidates.items()]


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
    """Feeds the engine requests that have the same settings, the longest first, and yields them as they finish."""
    if not requests:
        return
    first, model = requests[0], requests[0].runtime.model
    scale, generated = 1 if model.device.type == "cpu" else GPU_SCALE, first.batch_rows * model.steps(first.settings)
    waiting = sorted(requests, key=lambda request: len(model.preprocessor.source(request.row)[0]))

    def capacity() -> int:
        longest = len(model.preprocessor.source(waiting[-1].row)[0]) + generated
        return max(1, min(len(waiting), scale * BATCH_ROWS // first.batch_rows, scale * BATCH_TOKENS // longest))

    plain, places = bool(first.part or first.runtime.backend.why_plain()), capacity()
    with closing(Engine(first.batch_rows * (len(requests) if plain else places))) as engine:
        while waiting or len(engine):
            # No row can join the plain runner's batch, so the next batch starts when the last has ended. On the other
            # runners, rows take the places of finished ones a few at a time, since a prefill is quicker in bulk.
            free = places - len(engine) if not plain else 0 if len(engine) else capacity()
            if plain or free >= min(len(waiting), -(-places // 8)):
                for _ in range(min(free, len(waiting))):
                    engine.add_request(waiting.pop())
            yield from (request for request in engine.step() if request.outcome is not None)


def stream(runtime: Runtime, row: Inputs, settings: Decoding, quiet: bool) -> Iterator[tuple[str, str]]:
    """Yields a target's name and a piece of its text. With beams, a piece comes when all beams agree on it."""
    request, streamer = Request(runtime, row, settings, stream=True), Streamer(runtime.model, row, settings)
    with closing(Engine(request.batch_rows)) as engine:
        engine.add_request(request)
        while engine.step() and request.outcome is None:
            yield from streamer.next(request.settled[0]) if request.settled else ()
    result = to_result(runtime.model, request.results(), settings, inputs=row)
    yield from streamer.rest(result)
    if result.finish_reason == "length" and not quiet:
        note(f"\nThe text reached the length limit: {settings.max_new_tokens} tokens, or the LM's context.")
    if result.problems:
        warn(f"The text needs review. {verdict_cells(result.problems)[1]}")

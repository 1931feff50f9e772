"""Generation for a list of rows, or as a stream. Both are thin callers of the engine."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.hardware import free_memory, is_out_of_memory, release_memory
from graftlm.core.messages import note, progress, warn
from graftlm.core.result import Result
from graftlm.engine.backend import Runtime
from graftlm.engine.check import Selection, widened
from graftlm.engine.engine import Engine, Request
from graftlm.engine.journal import Journal
from graftlm.engine.results import Streamer, to_result
from graftlm.search.search import Hypothesis

BATCH_TOKENS = 32768  # The most tokens whose keys and values are held at once.
BATCH_ROWS = 128  # Each beam is a row.
GPU_SCALE = 2  # A GPU takes this many times more of both.
CACHE_SHARE = 1 / 3  # Of the free memory. The prefill, the logits and a cache's copy when it grows need the rest.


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
    by_index = dict(zip(indices or range(len(rows)), rows, strict=True))

    def run(wanted: dict[int, Inputs], decoding: Decoding, title: str) -> dict[int, Result]:
        found = search(runtime, wanted, decoding, journal=journal, title=title)
        return {index: to_result(model, found[index], decoding, index, row) for index, row in wanted.items()}

    results = run(by_index, settings, "Writing")
    if not settings.check:
        return list(results.values())
    if on_written:
        on_written(results)
    assessor = runtime.assessor(settings)
    selections = {index: Selection(assessor, row, settings.n) for index, row in by_index.items()}
    faulty = {}
    with progress("Checking", len(results)) as advance:
        for index, result in results.items():
            if selections[index].after(result) is None:
                faulty[index] = by_index[index]
            advance()
    for index, result in run(faulty, widened(settings), "Writing again").items():
        selections[index].after(result)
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
    """Yields the requests as they finish. When memory runs out, the unfinished ones start again in smaller batches."""
    most = len(requests)
    while requests:
        device = requests[0].runtime.model.device
        requests, most = yield from _run_until_full(requests, most)
        if requests:
            release_memory(device)
            note(f"Memory ran out, so the rows are now written {most} at a time.")


def _cache_tokens(runtime: Runtime) -> int:
    """Returns how many tokens' keys and values fit. It is a power of two, so that like jobs get like batches."""
    lm = runtime.model.lm
    numbers = sum(heads * (key + value) for heads, key, value in lm.slot_shapes) or 2 * lm.layers * lm.width
    size = numbers * (4 if runtime.backend.kernel else lm.dtype.itemsize)  # The C kernel's cache is float32.
    return 1 << (int(CACHE_SHARE * free_memory(lm.device) / size) // 2).bit_length()


def _run_until_full(requests: list[Request], most: int) -> Generator[Request, None, tuple[list[Request], int]]:
    """Feeds the engine requests that have the same settings, the longest first and at most `most` at once.

    It yields them as they finish. If memory runs out, it returns the others as new, and half the size of its batch.
    """
    first, model = requests[0], requests[0].runtime.model
    scale = 1 if model.device.type == "cpu" else GPU_SCALE
    generated = first.batch_rows * model.steps(first.settings)
    waiting = sorted(requests, key=lambda request: len(model.preprocessor.source(request.row)[0]))
    tokens = min(scale * BATCH_TOKENS, _cache_tokens(first.runtime))

    def capacity() -> int:
        longest = len(model.preprocessor.source(waiting[-1].row)[0]) + generated
        return max(1, min(len(waiting), most, scale * BATCH_ROWS // first.batch_rows, tokens // longest))

    plain = bool(first.part or first.runtime.backend.why_plain())
    places = capacity()
    with closing(Engine(first.batch_rows * (most if plain else places))) as engine:
        while waiting or len(engine):
            # No row can join the plain runner's batch, so the next batch starts when the last has ended. On the other
            # runners, rows take the places of finished ones a few at a time, since a prefill is quicker in bulk.
            if plain and not len(engine):
                places = capacity()
            free = 0 if plain and len(engine) else places - len(engine)
            if plain or free >= min(len(waiting), -(-places // 8)):
                for _ in range(min(free, len(waiting))):
                    engine.add_request(waiting.pop())
            is_full = False
            for request in engine.step():
                if places > 1 and isinstance(request.outcome, Exception) and is_out_of_memory(request.outcome):
                    request.outcome, is_full = None, True  # The error's traceback holds the failed step's tensors.
                elif request.outcome is not None:
                    yield request
            if is_full:
                return [replace(request, steps=0) for request in requests if request.outcome is None], places // 2
    return [], most


def stream(runtime: Runtime, row: Inputs, settings: Decoding, quiet: bool) -> Iterator[tuple[str, str]]:
    """Yields a target's name and a piece of its text. With beams, a piece comes when all beams agree on it."""
    request = Request(runtime, row, settings, stream=True)
    streamer = Streamer(runtime.model, row, settings)
    with closing(Engine(request.batch_rows)) as engine:
        engine.add_request(request)
        while engine.step() and request.outcome is None:
            yield from streamer.next(request.settled[0]) if request.settled else ()
    result = to_result(runtime.model, request.results(), settings, inputs=row)
    yield from streamer.rest(result)
    if result.finish_reason == "length" and not quiet:
        note(f"\nThe text reached the length limit: {settings.max_new_tokens} tokens, or the LM's context.")
    if result.assessment:
        warn(f"The text needs review. {result.assessment.summary}")

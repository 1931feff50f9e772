"""Generation: rows in, texts out, in batches or as a stream."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.console import note, progress, warn
from graftlm.core.distributed import team
from graftlm.core.result import FinishReason, Result
from graftlm.data.batches import fill
from graftlm.decoding.guidance import Guided
from graftlm.decoding.interface import PrefillInputs
from graftlm.decoding.search import Hypothesis, Search
from graftlm.decoding.stopping import TextStreamer, before_stop
from graftlm.inference.journal import Journal
from graftlm.methods.base import plain_search
from graftlm.model.graft import Graft

BATCH_TOKENS = 32768  # of keys and values held at once
BATCH_ROWS = 128
GPU_SCALE = 2  # of both

Finished = Iterator[tuple[int, list[Hypothesis]]]  # rows' indices and results, in any order


def _costs(model: Graft, rows: Sequence[Inputs], settings: Decoding) -> tuple[list[int], int]:
    """Each row's slots, and the most rows that a batch may have."""
    width = model.width(settings)
    costs = [len(model.preprocessor.source(row)[0]) + width * model.steps(settings) for row in rows]
    scale = 1 if model.device.type == "cpu" else GPU_SCALE
    return [-(-cost // scale) for cost in costs], max(1, scale * BATCH_ROWS // width)


def batches(model: Graft, rows: Sequence[Inputs], settings: Decoding) -> Iterator[list[int]]:
    costs, most = _costs(model, rows, settings)
    return fill(costs, BATCH_TOKENS, most)


def write(
    model: Graft, rows: Sequence[Inputs], settings: Decoding, part: str = "", journal: Journal | None = None
) -> list[Result]:
    """A result for each row, in order, from the method or one of its decoders. A team shares the rows out."""
    plain = part or not rows or _why_plain(model, settings)
    keys = journal.keys(rows, settings) if journal else []
    found = journal.recall(keys) if journal else {}

    def search(indices: Sequence[int]) -> dict[int, list[Hypothesis]]:
        own, finished = {index: rows[index] for index in indices}, {}
        with progress("Writing", len(own)) as advance, model.running():
            for index, texts in (
                _plainly(model, own, settings, part) if plain or not own else _quickly(model, own, settings)
            ):
                finished[index] = texts
                if journal:
                    journal.add(keys[index], texts)
                advance()
        return finished

    found |= team().share([index for index in range(len(rows)) if index not in found], search)
    return [with_candidates(model, found[index], settings) for index in range(len(rows))]


def _why_plain(model: Graft, settings: Decoding) -> str | None:
    if (reason := model.engine.why_plain(settings)) and model.engine.quantised:
        warn(f"These texts are written without int8, because {reason}.")
    return reason


def _plainly(model: Graft, rows: Mapping[int, Inputs], settings: Decoding, part: str) -> Finished:
    indices = list(rows)
    for places in batches(model, list(rows.values()), settings):
        batch = [indices[place] for place in places]
        search = begin_search(model, [rows[index] for index in batch], batch, settings, part)
        while search.live:
            search.step()
        yield from zip(batch, search.results, strict=True)


def _quickly(model: Graft, rows: Mapping[int, Inputs], settings: Decoding) -> Finished:
    """The longest rows first. A waiting row takes the place of one that finishes."""
    costs, most = _costs(model, list(rows.values()), settings)
    waiting = [index for _, index in sorted(zip(costs, rows, strict=True))]
    places = max(1, min(most, len(rows), BATCH_TOKENS // max(costs)))
    with model.engine.batch(settings, model.template, model.steps(settings), places) as batch:
        while waiting or len(batch):
            # Rows come in a few at a time, since encoding and reading are quicker in bulk.
            if waiting and (free := places - len(batch)) >= min(len(waiting), -(-places // 8)):
                new = [waiting.pop() for _ in range(min(free, len(waiting)))]
                batch.admit(new, openings(model, [rows[index] for index in new], settings))
            yield from batch.advance().items()


def openings(model: Graft, rows: Sequence[Inputs], settings: Decoding) -> list[PrefillInputs]:
    both = [rows] if settings.guidance == 1 else [rows, [{}] * len(rows)]
    return [model.method.opening(model.source(own)) for own in both]


def stream(model: Graft, row: Inputs, settings: Decoding, quiet: bool) -> Iterator[str]:
    """Pieces that join to `write`'s text. With beams, a piece comes when all beams agree on it."""
    steps = (_plain_steps if _why_plain(model, settings) else _quick_steps)(model, row, settings)
    pieces = TextStreamer(model.template, settings)
    while True:
        with model.running():  # not held across a yield, where it would apply to the caller's code
            settled = next(steps, None)
        if settled is None:
            return
        if piece := pieces.next(settled.tokens, finished=bool(settled.finish_reason)):
            yield piece
        if settled.finish_reason == "length" and not quiet:
            note(f"\nThe text reached the length limit: {settings.max_new_tokens} tokens, or the LM's context.")


def _plain_steps(model: Graft, row: Inputs, settings: Decoding) -> Iterator[Hypothesis]:
    """What is certain after each step, and at last the best result."""
    search = begin_search(model, [row], [0], settings)
    while search.live:
        search.step()
        yield Hypothesis(tuple(search.settled(0))) if search.live else search.results[0][0]


def _quick_steps(model: Graft, row: Inputs, settings: Decoding) -> Iterator[Hypothesis]:
    with model.engine.batch(settings, model.template, model.steps(settings), 1) as batch:
        batch.admit([0], openings(model, [row], settings))
        while not (finished := batch.advance()):
            yield Hypothesis(tuple(batch.settled(0)))
    yield finished[0][0]


def with_candidates(model: Graft, hypotheses: Sequence[Hypothesis], settings: Decoding) -> Result:
    first, *others = (
        to_result(model, item.tokens, item.logprobs, item.finish_reason or "length", settings) for item in hypotheses
    )
    return replace(first, alternatives=others)


def to_result(
    model: Graft, tokens: Sequence[int], logprobs: Sequence[float], reason: FinishReason, settings: Decoding
) -> Result:
    text = before_stop(model.template.text(tokens), settings)
    spellings = model.template.tokenizer.token_texts(tokens)
    return Result(text, sum(logprobs), reason, spellings, list(logprobs), _ids=tuple(tokens))


def begin_search(
    model: Graft, rows: Sequence[Inputs], indices: Sequence[int], settings: Decoding, part: str = ""
) -> Search:
    decoder: Any = model.method.get_submodule(part)
    if settings.guidance != 1:
        decoder = Guided(decoder, model.source([{}]), settings.guidance)
    source = model.source(rows)
    state = decoder.start(source, model.steps(settings))
    if part:
        return plain_search(state, settings, model.template, indices)
    return model.method.search(state, source, settings, indices)

"""Generation: rows in, texts out, in batches or as a stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.console import note, progress
from graftlm.core.result import FinishReason, Result
from graftlm.data.batches import fill
from graftlm.decoding.guidance import Guided
from graftlm.decoding.search import Search
from graftlm.decoding.stopping import before_stop, certain
from graftlm.methods.base import plain_search
from graftlm.model.graft import Graft

BATCH_TOKENS = 32768  # of keys and values held at once
BATCH_ROWS = 128


def batches(model: Graft, rows: Sequence[Inputs], settings: Decoding) -> Iterator[list[int]]:
    width = model.method.rows_per_example(settings) * (1 if settings.guidance == 1 else 2)
    costs = [len(model.speller.source(row)[0]) + width * settings.max_new_tokens for row in rows]
    return fill(costs, BATCH_TOKENS, most=max(1, BATCH_ROWS // width))


def write(model: Graft, rows: Sequence[Inputs], settings: Decoding, part: str = "") -> list[Result]:
    """A result for each row, in order, from the method or one of its decoders."""
    results: dict[int, Result] = {}
    with progress("Writing", len(rows)) as advance:
        for batch in batches(model, rows, settings):
            with model.running():
                search = _begin(model, [rows[index] for index in batch], batch, settings, part)
                while search.live:
                    search.step()
            for index, hypotheses in zip(batch, search.results, strict=True):
                first, *others = (
                    to_result(model, item.tokens, item.logprobs, item.finish_reason or "length", settings)
                    for item in hypotheses
                )
                results[index] = replace(first, alternatives=others)
            advance(len(batch))
    return [results[index] for index in range(len(rows))]


def stream(model: Graft, row: Inputs, settings: Decoding, quiet: bool) -> Iterator[str]:
    """Pieces that join to `write`'s text. With beams, a piece comes when all beams agree on it."""
    with model.running():
        search = _begin(model, [row], [0], settings)
    sent = 0
    while search.live:
        with model.running():  # not held across a yield, where it would apply to the caller's code
            search.step()
        text = model.template.text(search.settled(0))
        text = certain(text, settings) if search.live else before_stop(text, settings)
        if len(text) > sent:
            yield text[sent:]
            sent = len(text)
    if search.results[0][0].finish_reason == "length" and not quiet:
        note(f"\nThe text reached the length limit: {settings.max_new_tokens} tokens, or the LM's context.")


def to_result(
    model: Graft, tokens: Sequence[int], logprobs: Sequence[float], reason: FinishReason, settings: Decoding
) -> Result:
    text = before_stop(model.template.text(tokens), settings)
    return Result(text, sum(logprobs), reason, model.template.vocabulary.spellings(tokens), list(logprobs))


def _begin(model: Graft, rows: Sequence[Inputs], indices: Sequence[int], settings: Decoding, part: str = "") -> Search:
    decoder: Any = model.method.get_submodule(part)
    if settings.guidance != 1:
        decoder = Guided(decoder, model.source([{}]), settings.guidance)
    source = model.source(rows)
    state = decoder.start(source, model.steps(settings))
    if part:
        return plain_search(state, settings, model.template, indices)
    return model.method.search(state, source, settings, indices)

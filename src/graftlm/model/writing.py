"""Generation: rows in, texts out, in batches or as a stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.console import note, progress
from graftlm.core.result import FinishReason, Result
from graftlm.data.batches import fill
from graftlm.decoding.beams import Beams
from graftlm.decoding.guidance import Guided
from graftlm.decoding.interface import Decoder
from graftlm.decoding.sampling import Sampling
from graftlm.decoding.search import Search
from graftlm.model.graft import Graft

BATCH_TOKENS = 32768  # of keys and values held at once
BATCH_ROWS = 128


def write(model: Graft, rows: Sequence[Inputs], settings: Decoding) -> list[Result]:
    """A result for each row, in order."""
    width = max(settings.beams, settings.n) * (1 if settings.guidance == 1 else 2)
    costs = [len(model.speller.source(row)[0]) + width * settings.max_new_tokens for row in rows]
    results: dict[int, Result] = {}
    with progress("Writing", len(rows)) as advance:
        for batch in fill(costs, BATCH_TOKENS, most=max(1, BATCH_ROWS // width)):
            with model.running():
                search = _begin(model, [rows[index] for index in batch], batch, settings)
                while search.live:
                    search.step()
            for index, hypotheses in zip(batch, search.results, strict=True):
                first, *others = (
                    to_result(model, item.tokens, item.logprobs, item.finish_reason or "length", settings.stop)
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
        text = _certain(text, settings.stop) if search.live else _before_stop(text, settings.stop)
        if len(text) > sent:
            yield text[sent:]
            sent = len(text)
    if search.results[0][0].finish_reason == "length" and not quiet:
        note(f"\nThe text reached the length limit: {settings.max_new_tokens} tokens, or the LM's context.")


def to_result(
    model: Graft, tokens: Sequence[int], logprobs: Sequence[float], reason: FinishReason, stops: Sequence[str] = ()
) -> Result:
    text = _before_stop(model.template.text(tokens), stops)
    return Result(text, sum(logprobs), reason, model.template.vocabulary.spellings(tokens), list(logprobs))


def _begin(model: Graft, rows: Sequence[Inputs], indices: Sequence[int], settings: Decoding) -> Search:
    decoder: Decoder = model.method
    if settings.guidance != 1:
        decoder = Guided(decoder, model.source([{}]), settings.guidance)
    state = decoder.start(model.source(rows), min(settings.max_new_tokens, model.lm.context))
    if settings.temperature == 0 and max(settings.beams, settings.n) > 1:
        return Beams(state, settings, model.template.end_token, model.template.text)
    return Sampling(state, settings, model.template.end_token, model.template.text, indices)


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _certain(text: str, stops: Sequence[str]) -> str:
    """`text` without what later tokens could change: part of a character, or of a stop string."""
    # While a character is unfinished, Llama's tokenizer shows every byte of the run that it ends as a U+FFFD.
    text = _before_stop(text.rstrip("\ufffd"), stops)
    held = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(held, default=0)]

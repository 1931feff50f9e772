"""Where a text ends before the model ends it, at a stop string or after enough sentences, and how it is streamed."""

from collections.abc import Sequence
from itertools import islice

from graftlm.config.settings import Decoding
from graftlm.core.sentences import sentence_ends, settled_length
from graftlm.search.interface import Detokenizer


def _stop_at(text: str, settings: Decoding) -> int | None:
    """Returns how much of `text` is kept, or None if it has reached no stop."""
    places = [text.index(stop) for stop in settings.stop if stop in text]
    if settings.max_sentences:
        ends = sentence_ends(text.rstrip("\ufffd"), is_growing=True)
        places += islice(ends, settings.max_sentences - 1, settings.max_sentences)
    return min(places, default=None)


def has_stop(text: str, settings: Decoding) -> bool:
    return _stop_at(text, settings) is not None


def before_stop(text: str, settings: Decoding) -> str:
    return text[: _stop_at(text, settings)]


class TextStreamer:
    """Cuts a growing text into pieces that join to its final form."""

    def __init__(self, detokenizer: Detokenizer, settings: Decoding) -> None:
        self.detokenizer, self.settings, self.sent = detokenizer, settings, 0

    def next(self, tokens: Sequence[int]) -> str:
        """Takes all the tokens so far. It holds back what later ones could change: part of a character or a stop."""
        # While a character is unfinished, Llama's tokenizer shows every byte of the run that it ends as a U+FFFD.
        text = before_stop(self.detokenizer.text(tokens).rstrip("\ufffd"), self.settings)
        held = (size for stop in self.settings.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        settled = settled_length(text) if self.settings.max_sentences else len(text)
        piece = text[self.sent : min(settled, len(text) - max(held, default=0))]
        self.sent += len(piece)
        return piece

    def rest(self, text: str) -> str:
        """Returns the last piece of the finished text."""
        return text[self.sent :]

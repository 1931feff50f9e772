"""Where a text ends before the model ends it: at a stop string, or after enough sentences."""

from collections.abc import Sequence
from itertools import islice

import regex

from graftlm.config.decoding import Decoding
from graftlm.decoding.interface import Detokenizer

_SENTENCE_END = regex.compile(r"""[.!?]["'”’)\]]*(?=\s)|[。！？]|(?<=\S)(?=\n)""")


def stop_at(text: str, settings: Decoding) -> int | None:
    """How much of `text` is kept, if it has reached a stop."""
    places = [text.index(stop) for stop in settings.stop if stop in text]
    if settings.max_sentences:
        ends = dict.fromkeys(match.end() for match in _SENTENCE_END.finditer(text))
        places += islice(ends, settings.max_sentences - 1, settings.max_sentences)
    return min(places, default=None)


def before_stop(text: str, settings: Decoding) -> str:
    return text[: stop_at(text, settings)]


def certain(text: str, settings: Decoding) -> str:
    """`text` without what later tokens could change: part of a character, or of a stop string."""
    # While a character is unfinished, Llama's tokenizer shows every byte of the run that it ends as a U+FFFD.
    text = before_stop(text.rstrip("\ufffd"), settings)
    held = (size for stop in settings.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(held, default=0)]


class TextStreamer:
    """Cuts a growing text into pieces that join to its final form."""

    def __init__(self, spelling: Detokenizer, settings: Decoding) -> None:
        self.spelling, self.settings, self.sent = spelling, settings, 0

    def next(self, tokens: Sequence[int], finished: bool) -> str:
        """`tokens` are all so far."""
        piece = (before_stop if finished else certain)(self.spelling.text(tokens), self.settings)[self.sent :]
        self.sent += len(piece)
        return piece

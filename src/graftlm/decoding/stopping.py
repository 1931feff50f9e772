"""Where a text ends before the model ends it: at a stop string, or after enough sentences."""

from itertools import islice

import regex

from graftlm.config.decoding import Decoding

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

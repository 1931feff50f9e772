"""Cuts the growing text of several targets into pieces of each."""

from collections import Counter
from collections.abc import Mapping, Sequence

from graftlm.search.constraints.guide import Guide


class FieldStreamer:
    def __init__(self, guide: Guide) -> None:
        self.guide, self.sent = guide, Counter[str]()

    def next(self, tokens: Sequence[int]) -> list[tuple[str, str]]:
        """Takes all the tokens so far, and returns each field's new piece. Only a text comes before it is whole."""
        shown = (each for each in self.guide.read(tokens) if each.is_whole or each.part.field.kind == "text")
        return self.rest(
            {each.part.field.name: each.text if each.is_whole else each.text.rstrip("\ufffd\n") for each in shown}
        )

    def rest(self, texts: Mapping[str, str]) -> list[tuple[str, str]]:
        pieces = [(name, piece) for name, text in texts.items() if (piece := text[self.sent[name] :])]
        self.sent.update({name: len(piece) for name, piece in pieces})
        return pieces

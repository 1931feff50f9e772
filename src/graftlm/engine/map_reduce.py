"""Map-reduce: the LM first writes a text for each part of a long cell, and then writes the row's text from those.

On validation meetings, an untuned LM's summaries were truer and closer to people's this way than from pieces.
But every part gets a text, even one that lacks what is asked for. So this suits a summary, and not a question.
"""

import math
import re
from bisect import bisect_left
from itertools import pairwise

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.records import Row
from graftlm.facts.sentences import sentence_ends
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import TokenizedRow
from graftlm.search.search import Hypothesis

UNDIVIDED = 1 / 2  # A row is divided if it takes more than this share of the LM's context, or is not read whole.
PART = 1 / 2  # A part has at most this share of the tokens of the longest row that is not divided.
SENTENCE_TOKENS = 64  # A part's text may go on for so long beyond its share, to finish a sentence.


def parts_of(model: Graft, row: Inputs, settings: Decoding) -> list[tuple[str, str]]:
    """Returns each part with the name of its cell, or none if the row is read as it is. A dialogue always is."""
    if not (settings.map_reduce and model.spec.codec.is_bare) or model.template.histories:
        return []
    if not isinstance(row, TokenizedRow):
        return _parts(model, model.preprocessor.tokenize_row(row))
    if row.parts is None:  # The server has them made before the request reaches its event loop.
        row.parts = _parts(model, row)
    return row.parts


def _parts(model: Graft, row: TokenizedRow) -> list[tuple[str, str]]:
    template, usual = model.template.instructed(*row.instruction), model.spec.whole_tokens
    whole, size = model.preprocessor.whole(template), len(row.ids) - template.overhead
    most = min(whole, UNDIVIDED * model.lm.context)
    if row.cut or not usual or size <= most or whole < usual / 2:  # After a huge prompt, the parts would be countless.
        return []
    texts = {name: text for name, text in model.columns.to_text(row).items() if isinstance(row[name], str)}
    long = {name: count for name, text in texts.items() if (count := len(model.template.value(text))) > PART * most}
    if size - sum(long.values()) > whole - PART * most:  # The other cells leave no room for a part.
        return []
    return [(name, part) for name in long for part in divided(row[name], math.ceil(long[name] / (PART * most)))]


def divided(text: str, count: int) -> list[str]:
    """Cuts a text into about equal parts, each after a line, or else a sentence or a word, if one ends nearby."""
    lines, words = ([gap.end() for gap in re.finditer(pattern, text)] for pattern in (r"\n", r"\s"))
    size, kinds = len(text) / count, (lines, list(sentence_ends(text)), words)

    def snapped(cut: int) -> int:
        before = (ends[place - 1] for ends in kinds if (place := bisect_left(ends, cut + 1)))
        return next((end for end in before if cut - end < size / 4), cut)

    cuts = [0, *(snapped(round(size * part)) for part in range(1, count)), len(text)]
    return [part for start, end in pairwise(cuts) if (part := text[start:end].strip())]


class MapReduce:
    """A row on its way through its parts. Each part is read with the row's short cells."""

    def __init__(self, model: Graft, row: Inputs, settings: Decoding, parts: list[tuple[str, str]]) -> None:
        self.model, self.row, self.parts, self.names = model, row, parts, {name for name, _ in parts}
        # A second search for the row, after a failed check, starts from the same texts.
        self.texts = row.part_texts if isinstance(row, TokenizedRow) else []
        # A small LM copies these texts more than it condenses them. So together they are about as long as the row's
        # text, which would otherwise end before it had come to the later parts.
        total = min(settings.usual_tokens or settings.max_new_tokens // 2, settings.max_new_tokens)
        self.share = max(1, total // len(parts))
        shared = settings.model_dump(include={"prompt", "guidance", "loop_penalty", "openings"})
        self.settings = Decoding(max_new_tokens=self.share + SENTENCE_TOKENS, **shared)

    @property
    def is_mapping(self) -> bool:
        return len(self.texts) < len(self.parts)

    def next_row(self) -> TokenizedRow:
        """Returns the row with its next part, or at last with the texts of all parts in place of its long cells."""
        cells = {name: cell for name, cell in self.row.items() if name not in self.names}
        if self.is_mapping:
            cells.update([self.parts[len(self.texts)]])
        else:
            written = [(name, text) for (name, _), text in zip(self.parts, self.texts, strict=True) if text]
            for name in self.names:  # A cell about which nothing was written is read itself.
                cells[name] = "\n".join(text for own, text in written if own == name) or self.row[name]
        return self.model.preprocessor.tokenize_row(Row(cells).like(self.row))

    def add(self, found: Hypothesis) -> None:
        """Keeps a part's text as far as the end of the sentence in which its share ends."""
        text, least = self.model.template.text(found.tokens), len(self.model.template.text(found.tokens[: self.share]))
        self.texts.append(text[: next((end for end in sentence_ends(text) if end >= least), None)].strip())

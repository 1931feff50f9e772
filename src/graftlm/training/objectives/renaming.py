"""Teaches a model to copy names that it has never seen.

Where a column has a few dozen values that the targets quote, a model can learn them by heart, and then drops or
garbles a new one. So some training rows get a made-up value, in the cell and in the target alike.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from graftlm.core.cells import Inputs
from graftlm.core.views import sample
from graftlm.model.preprocessor import Preprocessor, TokenizedExample
from graftlm.tables.examples import Example

MIN_VALUES = 10  # Fewer values are more likely a closed set, such as sizes, than names.
MIN_ROWS_PER_VALUE = 3  # With fewer, the data itself teaches copying.
MIN_QUOTED = 0.9  # At least this share of the targets must quote the column.
MAX_TOKENS = 4  # The length of the longest made-up value.
SAMPLED_ROWS = 2000
ORDINARY_ROWS = 200  # This many rows are searched to find whether a value is an ordinary word.
MAX_UNPROMPTED = 0.01  # It is one if more than this share have it in their target, but in none of their cells.


class Renamer:
    def __init__(self, preprocessor: Preprocessor, examples: Sequence[Example], share: float) -> None:
        self.preprocessor, self.share = preprocessor, share
        worded = [(spec, encoder) for spec, encoder in preprocessor.columns if encoder.values_are in ("text", "label")]
        read = [spec.name for spec, encoder in worded if encoder.reads]
        self.columns = [name for name in read if share and _holds_names(name, examples)]
        self._sample = examples[:: max(1, len(examples) // ORDINARY_ROWS)]
        self._ordinary: dict[str, bool] = {}

    def __call__(self, example: Example, text: str, rng: random.Random) -> TokenizedExample | None:
        """Puts made-up values into the example, its carried cells and its reference `text`. None means no change."""
        inputs, carried = dict(example.inputs), example.carried
        for name in self.columns:
            if name in inputs and rng.random() < self.share and self._is_name(name, inputs, text):
                made_up, around = self._make_up(inputs[name], rng), _quotation(inputs[name]).split
                text, inputs[name] = made_up.join(around(text)), made_up
                carried = {column: made_up.join(around(cell)) for column, cell in carried.items()}
        if all(inputs[name] is value for name, value in example.inputs.items()):
            return None
        return self.preprocessor.example(replace(example, inputs=inputs, references=[text], carried=carried))

    def _is_name(self, name: str, inputs: dict, text: str) -> bool:
        """A name is quoted by the text, and is not also an ordinary word, as the state IN or the month May are."""
        value, others = inputs[name], _texts({other: cell for other, cell in inputs.items() if other != name})
        # Renaming would contradict another cell that has the value too.
        if not _quotes(text, value) or any(_quotes(other, value) for other in others):
            return False
        if value not in self._ordinary:
            quotation = _quotation(value)
            unprompted = sum(
                bool(quotation.search(item.references[0])) and not any(map(quotation.search, _texts(item.inputs)))
                for item in self._sample
            )
            self._ordinary[value] = unprompted > MAX_UNPROMPTED * len(self._sample)
        return not self._ordinary[value]

    @cached_property
    def _word_tokens(self) -> list[str]:
        tokenizer = self.preprocessor.template.tokenizer
        return [token for token in tokenizer.token_texts(range(tokenizer.size)) if token.removeprefix(" ").isalpha()]

    def _make_up(self, like: str, rng: random.Random) -> str:
        """Returns random words and parts of words, in the script and case of `like`."""
        drawn = [token for token in rng.choices(self._word_tokens, k=200) if token.isascii() == like[0].isascii()]
        words = "".join(drawn[: rng.randint(1, MAX_TOKENS)]).lower().split() or [like]
        capitals = [like[0].isupper() and (index == 0 or rng.random() < 0.8) for index in range(len(words))]
        return " ".join(word.capitalize() if up else word for word, up in zip(words, capitals, strict=True))


def _holds_names(name: str, examples: Sequence[Example]) -> bool:
    some = [example for example in sample(examples) if name in example.inputs]
    if len({example.inputs[name] for example in some}) < MIN_VALUES:
        return False
    some = some[:: max(1, len(some) // SAMPLED_ROWS)]
    quoted = [_quotes(text, item.inputs[name]) for item in some for text in item.references]
    if sum(quoted) < MIN_QUOTED * len(quoted):
        return False
    values = np.fromiter((hash(example.inputs[name]) for example in examples if name in example.inputs), np.int64)
    return len(np.unique(values)) <= len(values) / MIN_ROWS_PER_VALUE


def _quotes(text: str, value: str) -> bool:
    return len(value) <= len(text) and bool(_quotation(value).search(text))


def _texts(inputs: Inputs) -> list[str]:
    return [value for value in inputs.values() if isinstance(value, str)]


def _quotation(value: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(value)}(?!\w)", re.IGNORECASE if " " in value or len(value) > 4 else 0)

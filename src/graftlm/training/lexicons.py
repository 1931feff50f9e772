"""What a run learns about the facts of its table before it starts: which are stated, and in which words."""

import random
from collections.abc import Sequence
from itertools import accumulate, takewhile

from graftlm.config.settings import TrainSettings
from graftlm.core.errors import GraftError, choices
from graftlm.core.views import sample
from graftlm.encoders.base import ScalarEncoder
from graftlm.facts.alignment import learn_lexicon, runs_of
from graftlm.facts.lexicon import Lexicon
from graftlm.facts.rows import RowFacts
from graftlm.model.columns import Columns
from graftlm.tables.examples import Example
from graftlm.tables.table import match_column
from graftlm.training.dataset import Dataset

ALIGNED_TEXTS, ALIGNED_CHARACTERS = 1500, 400_000  # The lexicon is learned from a sample of at most this size.
TEXT_CHARACTERS = 50_000  # Training never sees more of one text.


def _texts(dataset: Dataset, example: Example, field: str) -> list[str]:
    records = map(dataset.codec.split, example.references)
    return [values[field][:TEXT_CHARACTERS] for values in records if values.get(field)]


def lexicons_for(dataset: Dataset, settings: TrainSettings) -> dict[str, Lexicon]:
    """Returns the lexicon of each field that is a text. That of the longest comes first, and gets --must-state."""
    some, names = sample(dataset.train), [field.name for field in dataset.fields if field.kind == "text"]
    sizes = {name: sum(len(text) for example in some for text in _texts(dataset, example, name)) for name in names}
    blank = {name: Lexicon(must_state=[]) for name in names if not sizes[name]}
    names = sorted(filter(sizes.get, names), key=lambda name: -sizes[name])
    if settings.must_state and not names:
        raise GraftError("--must-state is about texts, and no target is one. Drop it.")
    return {
        name: lexicon_for(dataset, settings.replace(must_state=[]) if at else settings, name)
        for at, name in enumerate(names)
    } | blank


def lexicon_for(dataset: Dataset, settings: TrainSettings, field: str) -> Lexicon:
    pairs = [(example.inputs, text) for example in sample(dataset.train) for text in _texts(dataset, example, field)]
    pairs = random.Random(0).sample(pairs, min(len(pairs), ALIGNED_TEXTS))
    sizes = takewhile(ALIGNED_CHARACTERS.__ge__, accumulate((len(text) for _, text in pairs), initial=0))
    pairs = pairs[: len(list(sizes))]
    rows = [RowFacts.of(dataset.columns.all_to_text(inputs)) for inputs, _ in pairs]
    lexicon = learn_lexicon(rows, [text for _, text in pairs], list(dataset.schema.constants.values()))
    # With a handful of distinct inputs, such as two sentiments, the inputs set the tone and a text need not name them.
    required = named_fields(settings.must_state, rows, dataset.columns.names) or (
        [] if dataset.few_inputs else lexicon.must_state
    )
    return lexicon.replace(
        must_state=required, runs=runs_of(text for item in dataset.train for text in _texts(dataset, item, field))
    )


def only_read(columns: Columns, stated: Sequence[str]) -> Columns:
    """Takes the learned vectors from the labels and numbers that must be stated, unless the user set their options.

    From a few hundred rows, an LM learns to copy a value more easily than to read it from a vector.
    """
    specs = columns.specs()
    for place, (spec, encoder) in enumerate(columns):
        if spec.name in stated and isinstance(encoder, ScalarEncoder) and not spec.options:
            specs[place] = specs[place].replace(options=specs[place].options | {"project": False})
    return columns if specs == columns.specs() else Columns(specs)


def extended(old: Lexicon, new: Lexicon, named: bool) -> Lexicon:
    """A model that is trained further keeps what it knew, and learns the phrases of new values."""
    if old.english is None:  # Nothing was learned of its texts.
        return new
    phrases = {field: new.phrases.get(field, {}) | old.phrases.get(field, {}) for field in old.phrases | new.phrases}
    required = new.must_state if named else old.must_state
    names = None if old.names is None else sorted({*old.names, *(new.names or ())})
    return old.replace(phrases=phrases, must_state=required, runs=old.runs + new.runs, names=names)


def named_fields(names: Sequence[str], rows: Sequence[RowFacts], columns: Sequence[str]) -> list[str]:
    """Returns the values of --must-state as the table spells them."""
    known = list(dict.fromkeys(name for row in rows for fact in row.facts for name in (fact.column, fact.field)))
    for name in names:
        if match_column(name, known) is None and match_column(name, columns):
            raise GraftError(
                f"--must-state {name}: its cells are empty, prose or no text, so there is no fact to look for. "
                "Name a column of short values or lists."
            )
        if match_column(name, known) is None:
            raise GraftError(f"--must-state {name} names no input. {choices(name, known or columns)}")
    return [match_column(name, known) or name for name in names]

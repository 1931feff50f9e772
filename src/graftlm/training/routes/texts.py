"""A text beside its row, and what the judge leaves of it."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, zip_longest

from graftlm.core.messages import progress
from graftlm.core.views import sample
from graftlm.facts.words import STEM, sentence_spans, stems, without, words
from graftlm.lm.tokenizer import row_lines
from graftlm.tables.examples import Example
from graftlm.training.clock import Deadline
from graftlm.training.dataset import Dataset
from graftlm.training.plan import Plan
from graftlm.verdict.asides import without_parts

SURVEYED_TEXTS, SURVEYED_CHARACTERS, FEWEST_SURVEYED = 24, 8000, 4
SHORT_ROW = 1500  # In characters, with its text. Only rows as short as this are used as examples, while there are any.


def content_words(text: str) -> set[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return set(words(text)) - ENGLISH_STOP_WORDS


def content_stems(text: str) -> set[str]:
    return {word[:STEM] for word in content_words(text)}


@dataclass(frozen=True)
class Checked:
    example: Example
    row: str  # As the LM reads it.
    written: str
    text: str  # It lacks the sentences that the row does not support.
    has_start: bool  # Whether its first sentence is left.

    @property
    def kept(self) -> float:
        return len(self.text) / max(1, len(self.written))

    @cached_property
    def new_words(self) -> set[str]:
        """The words of content that were written, and that the row lacks."""
        known = stems(self.row)
        return {word for word in content_words(self.written) if word[:STEM] not in known and word.isalpha()}

    @property
    def opening(self) -> str:
        return opening(self.row, self.text)


def opening(row: str, text: str) -> str:
    """Returns the text's first word, or nothing if that is one of the row's values, such as a name."""
    first = next(iter(text.split()), "").rstrip(",:")
    is_quoted = content_words(first) and content_words(first) <= set(words(row))
    return "" if is_quoted else first


def row_of(dataset: Dataset, example: Example) -> str:
    return row_lines(dataset.columns.to_text(example.inputs))


def can_judge(plan: Plan) -> bool:
    """Whether a judge can tell which of the table's sentences are true."""
    spec, assessor = plan.spec, plan.assessor
    if spec.task == "open" or not spec.codec.is_bare or not plan.dataset.rows:
        return False
    evidence = assessor.evidence(plan.dataset.rows[0].inputs, spec.target)
    return not evidence.unread and assessor.checkers[spec.target].has_judge("", evidence)


def checked(plan: Plan, example: Example, text: str, is_cut: bool = False) -> Checked:
    written, unsound = text, []
    if can_judge(plan):
        assessor = plan.assessor.remembering()
        text = reduce(without_parts, assessor.asides(example.inputs, text), text)
        unsound = assessor.unsound(example.inputs, text, is_cut)
    has_start = bool(text) and sentence_spans(text)[:1] != unsound[:1]
    return Checked(example, row_of(plan.dataset, example), written, without(text, unsound), has_start)


def candidates(plan: Plan, examples: Sequence[Example]) -> list[Example]:
    """Orders rows for use as examples: the short ones, in which the values of the style labels take turns."""
    drawn = list(sample(examples))
    random.Random(plan.settings.seed).shuffle(drawn)
    sizes = {id(each): len(row_of(plan.dataset, each)) + sum(map(len, each.references[:1])) for each in drawn}
    short = [each for each in drawn if sizes[id(each)] <= SHORT_ROW]
    drawn = short if len(short) >= FEWEST_SURVEYED else sorted(drawn, key=lambda each: sizes[id(each)])
    by_kind = defaultdict[tuple[str, ...], list[Example]](list)
    for each in drawn:
        by_kind[kind_of(plan, each)].append(each)
    groups = sorted(by_kind.values(), key=len, reverse=True)
    return [each for each in chain.from_iterable(zip_longest(*groups)) if each]


def kind_of(plan: Plan, example: Example) -> tuple[str, ...]:
    return tuple(str(example.inputs.get(name)) for name in plan.spec.main_lexicon.styles)


def survey(plan: Plan, deadline: Deadline) -> list[Checked]:
    """Checks a sample of the table's texts."""

    def within_budget() -> Iterator[Example]:
        size = 0
        for count, example in enumerate(candidates(plan, plan.dataset.train)[:SURVEYED_TEXTS]):
            if count >= FEWEST_SURVEYED and size > SURVEYED_CHARACTERS:
                return
            size += len(example.references[0])
            yield example

    found, examples = [], list(within_budget())
    with progress("Checking the table's texts", len(examples)) as advance:
        for example in chain.from_iterable(deadline.chunks(examples, FEWEST_SURVEYED)):
            found.append(checked(plan, example, example.references[0]))
            advance()
    return found


def supported_share(found: Sequence[Checked]) -> float:
    return sum(len(each.text) for each in found) / max(1, sum(len(each.written) for each in found))

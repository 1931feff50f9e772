"""Finds the style labels: columns that set the kind or the tone of a text, such as a question or a recommendation.

Such a label is no fact. The texts do not quote it, and yet it tells their form: whether they ask or exclaim, how they
open, or how long they are.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import regex

from graftlm.facts.rows import Fact, RowFacts
from graftlm.facts.words import NEGATIONS, Words, name_in_words, stems, words

Styles = dict[str, dict[str, list[str]]]  # By column and value, the folded words that go with it.

FEWEST_TEXTS = 3  # A value counts if it has this many texts.
MOSTLY_REPEATED, SELDOM_QUOTED = 0.8, 0.5  # Both are shares of a label's rows.
OPENING, OPENING_TIED = 6, 2.5  # So many of the first words must go with the label. "Light blue" for LBL is a fact.
TOLD_BY_LABEL, TOLD_BY_OPENING = 0.25, 0.2  # See `_told`.
LONGER = 2  # One value's texts must be this many times as long as another's, which takes more than a fact.
SHUFFLES = 100  # The label must tell the form better than it does in any of this many random orders.
FEWEST_USES, OFTENER = 2, 2  # A word goes with a value if so many of its texts have it, and others half as often.

_MARKS = regex.compile(r"[?？؟]"), regex.compile(r"[!！]")
_NAMED_AS_STYLE = regex.compile(r"tone(?: of voice)?|(?:dialog(?:ue)?|speech) act|(?:text|writing) (?:type|style|tone)")


@dataclass(frozen=True)
class _Text:
    row: RowFacts
    marks: tuple[bool, ...]
    length: int
    stems: set[str]
    own: Words  # Those that are not the row's.

    @classmethod
    def of(cls, row: RowFacts, text: str) -> "_Text":
        said = words(text)
        own = tuple(word for word in said if word not in row.vocabulary)
        return cls(row, tuple(bool(mark.search(text)) for mark in _MARKS), len(said), stems(text), own)


def learn_styles(rows: Sequence[RowFacts], texts: Sequence[str]) -> Styles:
    """A column that is named like "tone" needs no evidence, so that it is found where there are few texts or none."""
    labelled: dict[str, dict[str, list[_Text]]] = defaultdict(lambda: defaultdict(list))
    for text, row in dict(zip(texts, rows, strict=True)).items():
        counts, read = Counter(fact.column for fact in row.facts), _Text.of(row, text)
        for fact in (fact for fact in row.facts if counts[fact.column] == 1 and not fact.key):
            labelled[fact.column][fact.value].append(read)
    found = [name for name, groups in labelled.items() if _is_style(name, groups)]
    if not found or sum(len(prose) for row in rows for prose in row.prose) > sum(map(len, texts)):
        return {name: {} for name in found}  # The words that go with a kind of summary are its subject matter.
    # A word that any row has in a cell, or as a column's name, may state a fact.
    cells = {f"{name_in_words(name)} {cell}" for row in rows for name, cell in row.cells.items() if name not in found}
    factual = stems(" ".join(cells))
    return {name: {v: sorted(some) for v, some in _wording(labelled[name], factual).items()} for name in found}


def is_named_as_style(column: str) -> bool:
    return bool(_NAMED_AS_STYLE.fullmatch(name_in_words(column)))


def _is_style(column: str, groups: Mapping[str, Sequence[_Text]]) -> bool:
    rows = sum(map(len, groups.values()))
    spelled = {value: stems(value if Fact(column, value).truth is None else name_in_words(column)) for value in groups}
    if sum(bool(spelled[value] & text.stems) for value in groups for text in groups[value]) >= SELDOM_QUOTED * rows:
        return False
    if is_named_as_style(column):
        return True
    groups = {value: some for value, some in groups.items() if len(some) >= FEWEST_TEXTS}
    labels, texts = [value for value in groups for _ in groups[value]], [t for some in groups.values() for t in some]
    if len(groups) < 2 or len(texts) < MOSTLY_REPEATED * rows:
        return False
    forms: list[Sequence[Hashable]] = [[text.marks for text in texts]]
    lengths, middle = [median(t.length for t in some) for some in groups.values()], median(t.length for t in texts)
    if max(lengths) >= LONGER * min(lengths):
        forms.append([text.length > middle for text in texts])
    tied, firsts = _wording(groups, set()), [text.own[:1] for text in texts]
    opens = fmean(len(tied[v].intersection(t.own[:OPENING])) for v in groups for t in groups[v]) >= OPENING_TIED

    def strength(labels: Sequence[str]) -> float:
        by_opening = _told(firsts, labels) / TOLD_BY_OPENING if opens else 0
        return max(by_opening, *(_told(labels, form) / TOLD_BY_LABEL for form in forms))

    found, rng = strength(labels), random.Random(0)
    return found >= 1 and all(strength(rng.sample(labels, len(labels))) < found for _ in range(SHUFFLES))


def _told(known: Sequence[Hashable], guessed: Sequence[Hashable]) -> float:
    """Returns how much likelier two texts are to agree in `guessed` if they agree in `known`, from about 0 to 1.

    This is Goodman and Kruskal's tau, without pairing a text with itself.
    """
    sizes, total = Counter(known), len(known)
    chance = fmean((count - 1) / (total - 1) for count in map(Counter(guessed).__getitem__, guessed))
    pairs = Counter(zip(known, guessed, strict=True)).items()
    gain = sum(count * ((count - 1) / (sizes[key] - 1) - chance) for (key, _), count in pairs if sizes[key] > 1)
    return gain / total / (1 - chance) if chance < 1 else 0


def _wording(groups: Mapping[str, Sequence[_Text]], factual: set[str]) -> dict[str, set[str]]:
    uses = {value: Counter(word for text in some for word in set(text.own)) for value, some in groups.items()}
    every, total = sum(uses.values(), Counter[str]()), sum(map(len, groups.values()))

    def goes_with(word: str, count: int, size: int) -> bool:
        is_usual = count >= FEWEST_USES and count * (total - size) >= OFTENER * (every[word] - count) * size
        return is_usual and word.isalpha() and word not in NEGATIONS and not stems(word) & factual

    return {v: {word for word, count in uses[v].items() if goes_with(word, count, len(groups[v]))} for v in groups}

"""What a table of texts from elsewhere shows by itself: what its texts must state, and how they end."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import regex

from graftlm.config.judging import Judging
from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Inputs
from graftlm.core.hardware import choose_device
from graftlm.core.messages import note, quiet
from graftlm.core.result import Assessment
from graftlm.facts.alignment import MOSTLY, learn_lexicon, style_of
from graftlm.facts.lexicon import Lexicon, Reader
from graftlm.facts.rows import RowFacts
from graftlm.facts.words import name_in_words, words
from graftlm.model.columns import Columns
from graftlm.model.verdicts import evidence_of
from graftlm.tables.schema.misleading import names_a_record
from graftlm.training.lexicons import TEXT_CHARACTERS, named_fields, to_align
from graftlm.verdict.checker import Checker
from graftlm.verdict.evidence import Evidence
from graftlm.verdict.judges.panel import Panel

PUNCTUATED = 0.95  # Where fewer texts end with a mark, a lone sentence without one is more likely careless than cut.
PRESUMED_TEXTS = 5  # What is presumed of a field weighs as much as this many texts.
MOST_PLAIN_FACTS = 12
NEARLY_ALL = 0.9  # A field of a large record or a grid must be stated only if this share of the texts state it.

_GRID = regex.compile(r"\[\s*[\[{]|\t|(?m:^\s*\|)|<t[dr]\b")
_ABOUT_THE_TEXT = regex.compile(
    r"(n|num|number of) (image|picture|photo|word|token|char)s?|(image|picture|photo|word|token|char)s? count"
    r"|(.* )?(url|link|path|file ?name|slug|timestamp)|system|subset|dataset|lang|language|locale|annotator|split"
)


def checker_for(
    columns: Columns, rows: Sequence[Inputs], texts: Sequence[str], settings: TrainSettings, judging: Judging
) -> Checker:
    """Returns the one checker for texts without a model. Unless columns are named, the texts show what they state."""
    facts = [Evidence(columns.all_to_text(row)).row for row in rows]
    required = named_fields(settings.must_state, facts, columns.names)
    if not required and settings.task in (None, "facts") and any(row.facts for row in facts):
        required = required_fields(facts, texts)
        listed = ", ".join(map(repr, required)) or "no column in particular"
        note(f"Each text must state {listed}. --must-state names others.")
    # A table may mix languages, so each row is asked for its own.
    style = style_of(facts, list(filter(None, texts)), PUNCTUATED).replace(must_state=required, english=None)
    return Checker(style, Panel(judging=judging, device=choose_device(settings.device)))


def standard_of(
    columns: Columns,
    rows: Sequence[Inputs],
    references: Sequence[Sequence[str]],
    settings: TrainSettings,
    constants: Mapping[str, str],
) -> Callable[[int, str], Assessment]:
    """Returns what assesses any system's text for the row at an index, as `check` would among the references.

    If a system's own texts showed what must be stated, one that always omits a column would not be faulted for it.
    """
    with quiet():
        checker = checker_for(columns, rows, [texts[0] for texts in references], settings, settings.judging)

    def assess(index: int, text: str) -> Assessment:
        evidence = evidence_of(columns, rows[index], phrases=[settings.prompt or ""])
        return checker(text, replace(evidence, cells={**constants, **evidence.cells}, given_task=settings.task))

    return assess


def required_fields(rows: Sequence[RowFacts], texts: Sequence[str]) -> list[str]:
    """Returns the fields that most texts state. A few texts show little, so they are weighed against a presumption.

    It is that a text states the facts of a short, plain row, apart from its bookkeeping, and those of no other row.
    """
    pairs = [(row, text[:TEXT_CHARACTERS]) for row, text in zip(rows, texts, strict=True) if text and row.facts]
    if not (pairs := to_align(pairs)):
        return []
    given, quoted, in_plain, in_large = (Counter[str]() for _ in range(4))
    for row, text in pairs:
        mentions = Reader(Lexicon(english=True), row).mentions(words(text))
        quoted.update({fact.field for mention in mentions for fact in mention.facts})
        counts = Counter(fact.column for fact in row.facts if fact.relation != "subject")
        large = {name for name, count in counts.items() if count > MOST_PLAIN_FACTS or _GRID.search(row.cells[name])}
        asks = any(cell.endswith(("?", "？", "؟")) for cell in row.cells.values())
        is_plain = not (row.prose or large or asks) and counts.total() <= MOST_PLAIN_FACTS
        for field, column, name in {(fact.field, fact.column, fact.key or fact.column) for fact in row.facts}:
            given[field] += 1
            in_plain[field] += is_plain and not (names_a_record(name) or _ABOUT_THE_TEXT.fullmatch(name_in_words(name)))
            in_large[field] += column in large

    def is_required(field: str, share: float) -> bool:
        count, presumed = given[field], in_plain[field] / given[field]
        # Phrases also go with a document's topic or language, which they do not state. So there only quotes count.
        stating = share * count if 2 * presumed >= 1 else min(share * count, quoted[field])
        weighed = (stating + PRESUMED_TEXTS * presumed) / (count + PRESUMED_TEXTS)
        return round(weighed, 3) >= (NEARLY_ALL if 2 * in_large[field] > count else MOSTLY)

    stated = learn_lexicon([row for row, _ in pairs], [text for _, text in pairs]).stated
    return [field for field, share in stated.items() if is_required(field, share)]

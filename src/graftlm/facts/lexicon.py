"""What training learns of how a table's texts are worded, and a quick reader that finds facts by those words.

The reader steers the search. It matches phrases and understands nothing. No verdict rests on it, because a search
learns to fool whatever steers it.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from graftlm.config.base import Settings
from graftlm.core.records import Codec
from graftlm.facts.rows import Fact, RowFacts
from graftlm.facts.words import NEGATIONS, NEUTRAL, Words, name_in_words, ngrams, words

ANY_VALUE = ""  # A phrase with this value speaks of its field, and does not tell which value it has.
REPEATED = 0.5  # A fact that is stated twice counts as this much of a wrong phrase.
ECHO = 5  # A run of this many words that comes twice counts the same.
NEGATED_WITHIN = 3  # A negation this many words before a phrase, or fewer, turns its yes into a no.
TAIL = 80  # Only this many of a growing text's last characters are read again, to find its last word.
COPIED_WORDS, SHORTEST_COPY, KEPT_RUNS = 24, 12, 4


class Lexicon(Settings):
    """A model stores it. The default is that of texts from elsewhere, which must state every fact."""

    must_state: list[str] | None = None  # Columns and fields.
    stated: dict[str, float] = {}  # For each field, the share of its facts that the training texts state.
    phrases: dict[str, dict[str, list[str]]] = {}  # By field and value, the folded phrases that state it.
    vague: list[str] = []  # Folded values that prove nothing alone, as "high" may be a price or a rating.
    standard: list[str] = []  # The folded sentences that nearly every text has, and that hold no cell's value.
    styles: dict[str, dict[str, list[str]]] = {}  # By style label and value, the folded words that go with it.
    english: bool | None = None  # Of the texts and of any prose among the inputs. If it is None, each row is asked.
    punctuated: bool = False  # Whether nearly every text ends with a full stop or the like.
    runs: str = ""  # The training texts' `run_hashes`, in eight hexadecimal digits each.
    names: list[str] | None = None  # The words above that a text capitalises within a sentence. None is unknown.

    def requires(self, fact: Fact) -> bool:
        return self.must_state is None or fact.field in self.must_state or fact.column in self.must_state

    def style_words(self, row: RowFacts) -> set[str]:
        """Returns the words that go with the row's style labels."""
        return {word for fact in row.facts for word in self.styles.get(fact.field, {}).get(fact.value, ())}

    def is_standard(self, sentence: str) -> bool:
        return " ".join(words(sentence)) in self.standard

    @cached_property
    def meanings(self) -> dict[Words, tuple[str, str]]:
        """Maps each phrase to its field and value."""
        entries = ((field, *entry) for field, values in self.phrases.items() for entry in values.items())
        return {tuple(phrase.split()): (field, value) for field, value, some in entries for phrase in some}

    @cached_property
    def phrases_from(self) -> dict[str, list[Words]]:
        """The phrases that start with each word, the longest first."""
        return _by_first_word(list(self.meanings))

    @cached_property
    def last_words(self) -> set[str]:
        return {phrase[-1] for phrase in self.meanings}

    @cached_property
    def run_set(self) -> set[int]:
        return {int(self.runs[start : start + 8], 16) for start in range(0, len(self.runs), 8)}


def run_hashes(text: Words) -> Iterator[tuple[int, range]]:
    """Yields checksums of a long text and of a fixed share of its long runs of words, each with its place."""
    if len(text) >= SHORTEST_COPY:
        yield zlib.crc32(" ".join(text).encode()), range(len(text))
    for start, run in enumerate(ngrams(text, COPIED_WORDS)):
        if (checksum := zlib.crc32(" ".join(run).encode())) % KEPT_RUNS == 0:
            yield checksum, range(start, start + COPIED_WORDS)


def _by_first_word(phrases: Sequence[Words]) -> dict[str, list[Words]]:
    found = defaultdict(list)
    for phrase in sorted(phrases, key=len, reverse=True):
        found[phrase[0]].append(phrase)
    return dict(found)


@dataclass(frozen=True)
class Mention:
    """A phrase in a text. It states some of the row's `facts`, or is `wrong` for the row, or only names the field."""

    place: range  # In words.
    field: str
    facts: Sequence[Fact] = ()
    wrong: bool = False


class Reader:
    """Reads texts for one row."""

    def __init__(self, lexicon: Lexicon, row: RowFacts) -> None:
        self.lexicon, self.row, self.fields = lexicon, row, {fact.field for fact in row.facts}
        self.required = [fact for fact in row.facts if lexicon.requires(fact)]
        self.facts: dict[Words, list[Fact]] = defaultdict(list)
        for fact in row.facts:
            learned = [tuple(phrase.split()) for phrase in lexicon.phrases.get(fact.field, {}).get(fact.value, ())]
            spelled = [form for form in fact.spellings if " ".join(form) not in lexicon.vague or not learned]
            for phrase in dict.fromkeys([*spelled, *learned]):
                self.facts[phrase].append(fact)
        self._topics = {phrase: fact for fact in self.required for phrase in self._topic_phrases(fact)}
        self._phrases_from = _by_first_word([*self.facts, *self._topics])
        self._last_words = {phrase[-1] for phrase in (*self.facts, *self._topics)}
        self._quoted = "\n".join(f" {' '.join(words(cell))} " for cell in row.cells.values())

    def _topic_phrases(self, fact: Fact) -> list[Words]:
        """For a yes or a no, returns the phrases that say yes unless they are negated. Only English is read so."""
        if fact.truth is None or not self.lexicon.english:
            return []
        known = self.lexicon.phrases.get(fact.field, {})
        values = [value for value in known if value == ANY_VALUE or Fact(fact.column, value).truth]
        phrases = [name_in_words(fact.key or fact.column), *(phrase for value in values for phrase in known[value])]
        return [phrase for phrase in map(words, phrases) if phrase and NEGATIONS.isdisjoint(phrase)]

    def mentions(self, text: Words) -> Iterator[Mention]:
        """Of phrases that overlap, the first and longest counts, so "not friendly" does not also say "friendly"."""
        free = 0
        for start, word in enumerate(text):
            own, known = self._phrases_from.get(word, ()), self.lexicon.phrases_from.get(word, ())
            if start < free or not (own or known):
                continue
            found = [phrase for phrase in (*own, *known) if text[start : start + len(phrase)] == phrase]
            if phrase := max(found, key=len, default=()):
                before, free = range(max(free, start - NEGATED_WITHIN), start), start + len(phrase)
                first = next((place for place in before if self.lexicon.english and text[place] in NEGATIONS), start)
                if fact := self._topics.get(phrase):
                    agrees = fact.truth == (first == start)
                    yield Mention(range(first, free), fact.field, [fact] if agrees else [], wrong=not agrees)
                elif phrase in self.facts and text[first] == "not" != word and set(text[first + 1 : start]) <= NEUTRAL:
                    yield Mention(range(first, free), self.facts[phrase][0].field, wrong=True)
                else:
                    yield self._mention(phrase, range(start, free))

    def _mention(self, phrase: Words, place: range) -> Mention:
        if facts := self.facts.get(phrase):
            return Mention(place, facts[0].field, facts)
        field, value = self.lexicon.meanings[phrase]
        wrong = field not in self.fields or value != ANY_VALUE
        return Mention(place, field, wrong=wrong and f" {' '.join(phrase)} " not in self._quoted)

    def count(self, text: Words) -> tuple[int, float]:
        """Returns how many of the required facts the text lacks, and how many of its phrases are wrong or repeated."""
        mentions = list(self.mentions(text))
        stated = {fact for mention in mentions for fact in mention.facts}
        single = [mention.facts[0] for mention in mentions if len(mention.facts) == 1]
        # The text's first name, or the subject of a triple, may come again to start a new sentence.
        topic = next((fact for fact in single if fact.is_name), None)
        plain = Counter(fact for fact in single if fact is not topic and fact.relation != "subject")
        wrong = sum(mention.wrong for mention in mentions) + REPEATED * (plain.total() - len(plain))
        return sum(fact not in stated for fact in self.required), wrong

    def faults(self, text: str, endings: Sequence[str]) -> list[tuple[float, float]]:
        """Returns the `count` of `text` with each ending, and charges for loops. Most endings finish no phrase."""
        whole, counts = words(text), list[tuple[float, float]]()
        before, settled = self.count(whole), not whole or not self._can_end_phrase(whole[-1])
        for ending in endings:
            last = words(text[-TAIL:] + ending)[-1 - len(words(ending)) :]
            same = (settled or ending.startswith(" ")) and not any(map(self._can_end_phrase, last))
            counts.append(before if same else self.count(words(text + ending)))
        echoes = REPEATED * self._echoes(whole)
        return [(missing, wrong + echoes) for missing, wrong in counts]

    def _echoes(self, text: Words) -> int:
        """Counts the runs of words that the text has had before, other than those that mostly quote the row."""
        own = [run for run in ngrams(text, ECHO) if sum(word in self.row.vocabulary for word in run) < ECHO / 2]
        return len(own) - len(set(own))

    def _can_end_phrase(self, word: str) -> bool:
        return word in self._last_words or word in self.lexicon.last_words


class RecordReader:
    """Reads all that a model writes for one row, with a `Reader` for each field that is a text."""

    def __init__(self, readers: Mapping[str, Reader], codec: Codec) -> None:
        self.readers, self.codec = readers, codec
        self.required = [fact for reader in readers.values() for fact in reader.required]
        self._count = cache(lambda name, value: sum(readers[name].count(words(value))))

    def faults(self, text: str, endings: Sequence[str]) -> list[tuple[float, float]]:
        """For `text` with each ending, returns how many facts it lacks, and how many of its phrases are wrong.

        A fact that a finished field lacks can no longer be stated, and so counts as wrong.
        """
        values, growing = self.codec.split_growing(text)
        later = sum(len(reader.required) for name, reader in self.readers.items() if name not in values)
        past = sum(self._count(name, values[name]) for name in self.readers if name in values and name != growing)
        if growing is None or growing not in self.readers:
            return [(later, past)] * len(endings)
        own = self.readers[growing].faults(values[growing], endings)
        return [(later + missing, past + wrong) for missing, wrong in own]

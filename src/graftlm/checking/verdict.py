"""The problems of a text, given its row. A text passes if it has none.

Each fact that must be stated is looked for by spelling, and then by meaning. Each sentence must follow from the row.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import regex

from graftlm.checking.claims import Claims, phrase_starts
from graftlm.checking.entailment import Judgement, closest, load_entailment
from graftlm.core.messages import shorten
from graftlm.core.result import Problem
from graftlm.facts.lexicon import Lexicon, Mention, Reader
from graftlm.facts.rows import Fact, RowFacts
from graftlm.facts.words import NEUTRAL, Cells, Span, is_english, ngrams, sentence_spans, span_of, word_spans, words
from graftlm.verdict import fluency
from graftlm.verdict.judges.choice import DEFAULT_JUDGES, Judges

# These probabilities of entailment were chosen on validation rows. The model is slow to say that a text entails a
# fact in the words of a column's name, so a fact needs little.
STATED = 0.05
STATED_UNSPELLED = 0.9  # For a number or a code, and for a value whose words the text uses for another fact.
SUPPORTED = 0.3
SUPPORTED_DESPITE_SPELLING = 0.9  # For a sentence with a name, a number or a label that the row does not spell.
CONTRADICTED = 0.9
PREMISE_CHARACTERS = 900  # Of a longer row or text, the model reads the passages that are closest to the claim.
DOUBTED = 0.1  # A sentence that only strings the row's facts together is supported unless it is this contradicted.
RETOLD = 0.6  # A sentence retells prose if the prose has this share of its content words.
STEM = 5  # Words that start with this many equal letters count as one when passages are chosen.
_UNIT = regex.compile(r"[%\p{Sc}]")
_PRONOUN = regex.compile(r"\AIt\b(?!['’])")

Shows = Callable[[str], bool]  # Whether the row's pictures show what a sentence claims.


@dataclass(frozen=True)
class Checker:
    lexicon: Lexicon
    claims: Claims
    judges: Judges = DEFAULT_JUDGES

    def __call__(
        self, text: str, cells: Cells, unread: Sequence[str] = (), cut: bool = False, shows: Shows | None = None
    ) -> list[Problem]:
        """`unread` names the row's inputs that have no text form. `cut` says that a length limit ended the text."""
        check = _TextCheck(self, text, RowFacts.of(cells), unread, shows)
        problems = [*check.missing(), *check.unsupported()]
        if check.entailment is None:
            problems.append(Problem("unchecked", None, None, "No entailment model is loaded to check the meaning."))
        problems += fluency.repeated(text, check.row.vocabulary) + fluency.copied(text, self.lexicon)
        return problems + fluency.pasted(text, check.row.facts) + fluency.unfinished(text, self.lexicon, cut)

    def unstated(self, text: str, cells: Cells) -> set[str | None]:
        """Returns the columns with a fact that must be stated, and that the text omits or contradicts."""
        problems = _TextCheck(self, text, RowFacts.of(cells), ()).missing()
        return {problem.column for problem in problems if problem.kind != "unchecked"}

    def unsupported_sentences(self, text: str, cells: Cells, unread: Sequence[str] = ()) -> list[Span]:
        check = _TextCheck(self, text, RowFacts.of(cells), unread)
        starts = [problem.span[0] for problem in check.unsupported() if problem.span and problem.kind != "unchecked"]
        return [(start, end) for start, end in check.sentences if any(start <= place < end for place in starts)]


class _TextCheck:
    def __init__(
        self, checker: Checker, text: str, row: RowFacts, unread: Sequence[str], shows: Shows | None = None
    ) -> None:
        self.checker, self.text, self.row, self.unread, self.shows = checker, text, row, unread, shows
        self.words, self.spans, self.sentences = words(text), word_spans(text), sentence_spans(text)
        self.reader, english = Reader(checker.lexicon, row), checker.lexicon.english
        self.english = all(map(is_english, [text, *row.prose])) if english is None else english
        self.entailment = load_entailment(self.english, checker.judges)
        self.mentions = [
            replace(mention, facts=[fact for fact in mention.facts if self._is_written_as(fact, mention)])
            for mention in self.reader.mentions(self.words)
        ]
        self.stating = {place for mention in self.mentions if mention.facts for place in mention.place}

    def _is_written_as(self, fact: Fact, mention: Mention) -> bool:
        """Folded words have lost their case and their units, which tell S from "it's", and 20% from $20."""
        start, end = span_of(self.spans, mention.place)
        if fact.is_code and words(self.text[start:end]) in fact.spellings:
            opens_sentence = len(fact.value) == 1 and any(start == first for first, _ in self.sentences)
            return self.text[start:end] == fact.value and not opens_sentence
        given, written = (set(_UNIT.findall(text)) for text in (fact.value, self.text[max(0, start - 1) : end + 1]))
        return not (given and written) or bool(given & written)

    def missing(self) -> Iterator[Problem]:
        passages = [self.text[start:end] for start, end in self.sentences]
        for fact in self.reader.required:
            if self._quotes(fact):
                continue
            judgement = self._judge(passages, fact.sentence) if passages else Judgement(0, 0)
            if judgement and self._is_stated(fact, judgement):
                continue
            rival = next((m.place for m in self.mentions if m.wrong and m.field == fact.field), None)
            what = f"{fact.subject}, {fact.relation}" if fact.subject else fact.field
            if judgement is None:
                yield Problem("unchecked", fact.column, None, f"The text does not quote {fact.value!r} ({what}).")
            elif rival or judgement.contradicted >= CONTRADICTED:
                span = span_of(self.spans, rival) if rival else self._sentence_about(fact)
                yield Problem("contradicted", fact.column, span, f"The text disagrees with {fact.value!r} ({what}).")
            else:
                yield Problem("missing", fact.column, None, f"The text does not state {fact.value!r} ({what}).")

    def _is_stated(self, fact: Fact, judgement: Judgement) -> bool:
        """A phrase that stands for two of the row's fields must come twice, as the 2 of bedrooms and of bathrooms."""
        own = [mention for mention in self.mentions if fact in mention.facts]
        if own and len(own) >= min(len({other.field for other in mention.facts}) for mention in own):
            return judgement.entailed >= STATED or judgement.contradicted < 0.5
        taken = any(
            form in ngrams(self.words[m.place.start : m.place.stop], len(form))
            for m in self.mentions
            if m.facts
            for form in fact.spellings
        )
        exact = taken or fact.is_code or not any(map(str.isalpha, fact.value))
        return judgement.entailed >= (STATED_UNSPELLED if exact else STATED)

    def _quotes(self, fact: Fact) -> bool:
        """Whether spelling settles that the text has the fact. A word that could stand for two fields does not."""
        if fact.truth is not None:
            return False
        for mention in (mention for mention in self.mentions if fact in mention.facts):
            phrase = " ".join(self.words[mention.place.start : mention.place.stop])
            shared = len({other.field for other in mention.facts}) > 1 or phrase in self.checker.lexicon.vague
            if fact.is_name or not shared:
                return True
        scattered = any(len(form) > 1 and set(form) <= set(self.words) for form in fact.spellings)
        return fact.is_name and scattered

    def unsupported(self) -> Iterator[Problem]:
        unspelled = list(self._unspelled())
        for start, end in self.sentences:
            if self.checker.lexicon.is_standard(self.text[start:end]):  # It needs no support, but may be wrong here.
                yield from (problem for problem in self._by_meaning((start, end), []) if problem.kind == "contradicted")
                continue
            inside = [(problem, sure) for problem, sure in unspelled if problem.span and start <= problem.span[0] < end]
            problems = [problem for problem, sure in inside if sure]
            if not problems:
                problems = self._by_meaning((start, end), [problem for problem, _ in inside])
            if inside or not self._is_shown((start, end), problems):
                yield from map(self._unless_unread, problems)

    def _is_shown(self, sentence: Span, problems: list[Problem]) -> bool:
        """A picture may support what no cell does, but not what a cell contradicts."""
        if not (self.shows and self.english and {problem.kind for problem in problems} == {"unsupported"}):
            return False
        claim = self.text[slice(*sentence)]
        judgement = self._judge(self._row_passages, claim) if self._row_passages else Judgement(0, 0)
        return judgement is not None and judgement.contradicted < CONTRADICTED and self.shows(claim)

    def _unspelled(self) -> Iterator[tuple[Problem, bool]]:
        """Yields the numbers, names and labels that no cell spells, and whether that alone makes each a problem.

        Prose may give a number in words, a label may be said of a like value, and German capitalises every noun.
        """
        claims = self.checker.claims
        columns = {value: column for column, values in claims.labels.items() for value in values}
        seen = set()
        for claim in claims.unsupported(self.text, self.row.cells):
            phrase, column = words(claim), columns.get(claim)
            sure = not self.row.prose and (claim[0].isdigit() or (claim[0].isupper() and self.english))
            if not claim[0].islower() and set(phrase) <= self.row.vocabulary and column is None:
                continue  # It differs only in accents or in the way that a number is written.
            for start in phrase_starts(self.words, phrase):
                seen.add(start)
                if not self.stating.issuperset(place := range(start, start + len(phrase))):
                    yield self._invented(place, column), sure
        for mention in self.mentions:
            if mention.wrong and seen.isdisjoint(mention.place):
                column = next((name for name in claims.labels if name == mention.field), None)
                yield self._invented(mention.place, column), False

    def _invented(self, place: range, column: str | None) -> Problem:
        span = span_of(self.spans, place)
        return Problem("unsupported", column, span, f"No input gives {self.text[slice(*span)]!r}.")

    def _by_meaning(self, sentence: Span, doubts: list[Problem]) -> list[Problem]:
        if self.entailment is None:
            return doubts
        claim = self.text[slice(*sentence)]
        # The model reads one sentence at a time, so it is told what "It" stands for.
        named = _PRONOUN.sub(lambda pronoun: self._subject.value if self._subject else pronoun[0], claim)
        judgement = self._judge(self._row_passages, named) if self._row_passages else Judgement(0, 0)
        if judgement is None:
            return [Problem("unchecked", None, sentence, "This sentence, or a cell's, is too long to check.")]
        if judgement.entailed >= (SUPPORTED_DESPITE_SPELLING if doubts else SUPPORTED):
            return []
        if doubts:
            return doubts
        if self.row.prose and not self.reader.required and self.english and self._retells(claim):
            return []
        if judgement.contradicted >= CONTRADICTED and not self.unread:
            return [Problem("contradicted", None, sentence, f"The inputs disagree with {shorten(claim, 80)!r}.")]
        new = self._new_words(sentence)
        # In prose and in triples, the order of the words decides who did what.
        listed = self.row.facts and not (self.row.prose or any(fact.subject for fact in self.row.facts))
        if listed and not new and judgement.contradicted < DOUBTED:
            return []
        span = (new[0][0], new[-1][1]) if new else sentence
        return [Problem("unsupported", None, span, f"No input supports {shorten(self.text[slice(*span)], 80)!r}.")]

    def _retells(self, claim: str) -> bool:
        """Whether the sentence is mostly in the prose's own words, and the closest passage does not contradict it.

        The model seldom finds that a long passage entails its summary, least of all a conversation.
        """
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        stems = {word[:STEM] for word in self.row.vocabulary}
        known = [word[:STEM] in stems for word in words(claim) if word not in ENGLISH_STOP_WORDS]
        if not known or sum(known) < RETOLD * len(known):
            return False
        judgement = self._judge(self._row_passages, claim, PREMISE_CHARACTERS // 3)
        return bool(judgement and judgement.contradicted < 0.5)

    def _new_words(self, sentence: Span) -> list[Span]:
        """Returns the sentence's words that neither state a fact of the row nor name its column."""
        known = NEUTRAL | {word for fact in self.row.facts for word in words(fact.detail)}
        return [
            span
            for place, (word, span) in enumerate(zip(self.words, self.spans, strict=True))
            if span[0] in range(*sentence) and place not in self.stating and word not in known
        ]

    def _unless_unread(self, problem: Problem) -> Problem:
        """A picture or a sound may support what the other cells do not, beyond what is seen or heard in it here."""
        if problem.kind != "unsupported" or not self.unread or not problem.span:
            return problem
        claim, inputs = shorten(self.text[slice(*problem.span)], 80), " or ".join(map(repr, self.unread))
        message = f"Only {inputs} could support {claim!r}, and that could not be confirmed."
        return replace(problem, kind="unchecked", column=self.unread[0], message=message)

    @cached_property
    def _subject(self) -> Fact | None:
        """The name that the text is about: the row's first one that it quotes, or else a name in the first column."""
        simple = [fact for fact in self.row.facts if not fact.relation]
        quoted = {fact for mention in self.mentions for fact in mention.facts}
        names = sorted((fact for fact in simple if fact.is_name), key=lambda fact: fact not in quoted)
        return names[0] if names and (names[0] in quoted or names[0] is simple[0]) else None

    @cached_property
    def _row_passages(self) -> list[str]:
        """The row as sentences. Its facts are listed as the details of its subject, which the model reads best."""
        simple, subject = [fact for fact in self.row.facts if not fact.relation], self._subject
        details = [fact.detail for fact in simple if fact is not subject] or [fact.detail for fact in simple]
        opening = f"{subject.value if subject else 'It'} has these details: "
        passages = [opening + ", ".join(details[start : start + 16]) + "." for start in range(0, len(details), 16)]
        passages += [fact.sentence for fact in self.row.facts if fact.subject]
        return passages + [cell[start:end] for cell in self.row.prose for start, end in sentence_spans(cell)]

    def _judge(self, passages: Sequence[str], claim: str, budget: int = PREMISE_CHARACTERS) -> Judgement | None:
        if self.entailment is None:
            return None
        return self.entailment(closest(passages, _overlaps(passages, claim), budget), claim)

    def _sentence_about(self, fact: Fact) -> Span:
        """Returns the sentence that contradicts the fact the most."""
        judgements = {span: self._judge([self.text[slice(*span)]], fact.sentence) for span in self.sentences}
        return max(judgements, key=lambda span: (judgements[span] or Judgement(0, 0)).contradicted)


def _overlaps(passages: Sequence[str], claim: str) -> list[float]:
    """Scores each passage by the words that it shares with the claim. A word that many passages have counts less."""
    wanted = {word[:STEM] for word in words(claim)}
    shared = [wanted & {word[:STEM] for word in words(passage)} for passage in passages]
    counts = Counter(stem for stems in shared for stem in stems)
    return [sum(1 / counts[stem] for stem in sorted(stems)) for stems in shared]

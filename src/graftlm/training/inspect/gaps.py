"""Finds what the texts keep stating although no column has it, and so which columns a table lacks.

A topic is a word that its row lacks, such as "pockets", or a place for a name or a number that its row lacks, such as
"on [name]". Counting finds those that recur. The judge then rules out what the rows support in other words, and praise.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

import regex

from graftlm.core.views import sample
from graftlm.facts.lexicon import Reader
from graftlm.facts.words import STEM, Span, is_filler, ngrams, sentence_spans, without_markup, word_spans, words
from graftlm.tables.examples import Example
from graftlm.training.lexicons import TEXT_CHARACTERS, to_align
from graftlm.training.plan import Plan
from graftlm.training.prepare.grounding import GroundedTexts
from graftlm.verdict.fits import log_odds
from graftlm.verdict.judges.base import Pair, TextJudge

COUNTED_TEXTS = 300
LEAST_SHARE, FEWEST_TEXTS = 0.1, 5  # A topic recurs if so many texts have it.
MOST_JUDGED, MOST_TOPICS, PHRASES = 24, 8, 3
AROUND = 2  # A phrase has at most this many words on each side of its topic's word.
FEATURE, OPINION = "This text is about a specific feature or event.", "This is an opinion."
MARGIN = 2  # In log-odds, by which the judge must prefer the first of the two.

_CLAUSE = regex.compile(r"(?:[^,;:()–—]|(?<=\d)[,:](?=\d))+")
_UNIT = regex.compile(r" ?[%°\"″'′]|[ -]?\p{Ll}+")


class _Use(NamedTuple):
    topic: str
    start: int  # Of its clause.
    phrase: str


def columns_to_add(plan: Plan, checked: Sequence[tuple[Example, GroundedTexts]]) -> list[dict[str, Any]]:
    """`checked` has the judge's findings on a sample. Of several targets, the longest is read."""
    target, is_english = next(iter(plan.spec.lexicons)), plan.spec.main_lexicon.english is not False
    votes = defaultdict[str, float](float)  # A topic's is negative if most of its checked sentences have support.
    for example, found in ((example, texts[target]) for example, texts in checked if target in texts):
        for use in _uses(plan, example, found.text):
            votes[use.topic] += any(use.start in range(*span) for span in found.unsupported) - 0.5
    if not any(vote > 0 for vote in votes.values()):
        return []
    examples = sample(plan.dataset.train, COUNTED_TEXTS)
    texts = {plan.spec.codec.split(each.references[0]).get(target, "")[:TEXT_CHARACTERS]: each for each in examples}
    pairs = to_align([(example, text) for text, example in texts.items() if text])
    clauses: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)  # By topic and by text and place, the phrase.
    for index, (example, text) in enumerate(pairs):
        for use in (use for use in _uses(plan, example, text) if votes[use.topic] >= 0):
            clauses[use.topic][index, use.start] = use.phrase
    judge = plan.assessor.checkers[target].panel.for_texts("english" if is_english else "multilingual")
    topics, fewest = list[dict[str, Any]](), max(FEWEST_TEXTS, LEAST_SHARE * len(pairs))
    for _ in range(MOST_JUDGED):
        counts = {topic: len({index for index, _ in places}) for topic, places in clauses.items()}
        # A word in one set phrase comes before a word that has many meanings, as "machine" does before "dry".
        spread = {t: len({p if " " in p else at for at, p in places.items()}) / 2 for t, places in clauses.items()}
        ranks = {
            topic: count - spread[topic] * ("[" not in topic) for topic, count in counts.items() if count >= fewest
        }
        if not judge or not ranks or len(topics) == MOST_TOPICS:
            break
        taken = clauses.pop(topic := max(ranks, key=ranks.__getitem__))
        if _is_concrete(judge, phrases := _examples(list(taken.values()))):
            name = topic if "[" in topic else _name(topic, list(taken.values()))
            topics.append({"topic": name, "share": round(counts[topic] / len(pairs), 3), "phrases": phrases})
            # The other words of these clauses belong to the same topic, as "wash" does to "machine".
            clauses = {t: {at: p for at, p in places.items() if at not in taken} for t, places in clauses.items()}
    return sorted(topics, key=lambda each: -each["share"])


def _uses(plan: Plan, example: Example, text: str) -> Iterator[_Use]:
    (target, lexicon), text = next(iter(plan.spec.lexicons.items())), without_markup(text)
    evidence = plan.assessor.evidence(example.inputs, target)
    given = {*evidence.row.vocabulary, *words(" ".join(evidence.background)), *lexicon.style_words(evidence.row)}
    reader, known = Reader(lexicon, evidence.row), {word[:STEM] for word in given}
    for first, last in (span for span in sentence_spans(text) if not lexicon.is_standard(text[slice(*span)])):
        for clause in _CLAUSE.finditer(text, first, last):
            said, spans = words(clause[0]), word_spans(clause[0])
            stating = {place for mention in reader.mentions(said) for place in mention.place}
            kinds = []
            for place, (word, (start, _)) in enumerate(zip(said, spans, strict=True)):
                if is_filler(word, lexicon.english is not False):
                    kinds.append("filler")
                elif place in stating or word[:STEM] in known:
                    kinds.append("known")
                elif clause[0][start].isupper() and place:
                    kinds.append("name")
                else:
                    kinds.append("word" if word.isalpha() else "number")
            yield from (_Use(topic, clause.start(), phrase) for topic, phrase in _topics(clause[0], spans, kinds))


def _topics(clause: str, spans: Sequence[Span], kinds: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each topic of a clause with its phrase. `kinds` says of each word whether it is new, and what it is."""

    def phrase(place: int) -> str:
        first = last = place
        while first > max(0, place - AROUND) and kinds[first - 1] != "filler":
            first -= 1
        while last < min(len(kinds) - 1, place + AROUND) and kinds[last + 1] != "filler":
            last += 1
        return clause[spans[first][0] : spans[last][1]]

    for kind, run in groupby(range(len(kinds)), kinds.__getitem__):
        places = list(run)
        before, end = places[0] - 1, spans[places[-1]][1]
        if kind == "word":
            yield from ((clause[slice(*spans[place])].casefold()[: STEM + 1], phrase(place)) for place in places)
        elif kind == "number" and (unit := _UNIT.match(clause, end)) and not is_filler(unit[0].strip(" -"), True):
            yield f"[number]{unit[0]}", phrase(places[-1])
        elif kind in ("name", "number") and before >= 0:
            before -= before > 0 and clause[slice(*spans[before])] in ("a", "an", "the")
            if kinds[before] != "known" and clause[slice(*spans[before])] not in ("and", "or"):
                start = spans[before][0]
                yield f"{clause[start : spans[places[0]][0]].casefold()}[{kind}]", clause[start:end]


def _examples(phrases: Sequence[str]) -> list[str]:
    """Returns the commonest phrases that differ in their words. A lone word shows too little, and so comes last."""
    counts, spelled = Counter(map(words, phrases)), {words(phrase): phrase for phrase in reversed(phrases)}
    return [spelled[each] for each in sorted(counts, key=lambda each: (len(each) < 2, -counts[each]))[:PHRASES]]


def _is_concrete(judge: TextJudge, phrases: Sequence[str]) -> bool:
    answers = judge([Pair(phrase, claim) for claim in (FEATURE, OPINION) for phrase in phrases])
    odds = [log_odds(each.supported) if each else 0 for each in answers]
    return fmean(odds[: len(phrases)]) - fmean(odds[len(phrases) :]) >= MARGIN


def _name(stem: str, phrases: Sequence[str]) -> str:
    """Returns the two words that most of the phrases have around the stem, or else its commonest word."""
    runs = (run for phrase in phrases for size in (1, 2) for run in ngrams(words(phrase), size))
    counts = Counter(run for run in runs if any(word.startswith(stem) for word in run))
    return " ".join(max(counts, key=lambda run: counts[run] * len(run), default=[stem]))

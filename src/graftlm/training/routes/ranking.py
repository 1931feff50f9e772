"""Puts an LM's drafts in order. A judge has found them true, but an LM would copy their quirks and clumsy phrases."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

import regex

from graftlm.core.result import Result
from graftlm.facts.words import Span, sentence_spans, without
from graftlm.training.routes.texts import Checked, content_stems

# Each of its row's values adds 1 to a draft's worth, and these take from it.
ODD_WORD, ODD_SHARE = 2, 0.25  # A word that its row lacks is odd if no more than this share of the drafts have it.
NEW_NAME = 4  # A judge lets a city's country pass, and an LM would learn from that to add what it knows.
FLUENCY = 0.3  # The weight, beside its worth, of the mean log-probability of a draft's least fluent sentence.
CLUMSY_SHARE = 0.4  # Of all sentences but the first ones, this share with the lowest log-probabilities is left out.
_CAPITALISED = regex.compile(r"(?<=[\w,] )\p{Lu}\w+")
_COLUMN = regex.compile(r"(?m)^[^:\n]+: ")


def ranked(drafts: Sequence[Checked], scores: Sequence[Result], keeps_all: bool) -> list[Checked]:
    """Returns the best first. `scores` are of the texts without their rows. With `keeps_all`, no sentence goes."""
    fluencies = [_fluencies(draft, score) for draft, score in zip(drafts, scores, strict=True)]
    later = sorted(value for each in fluencies for value in list(each.values())[1:])
    least = later[int(CLUMSY_SHARE * len(later))] if later and not keeps_all else -float("inf")
    counts, found = Counter(stem for each in drafts for stem in _new_stems(each)), list[tuple[float, Checked]]()
    for whole, sentences in zip(drafts, fluencies, strict=True):
        clumsy = [span for span, value in list(sentences.items())[1:] if value < least]
        draft = replace(whole, text=without(whole.text, clumsy))
        values = _values(draft)
        odd = sum(counts[stem] <= ODD_SHARE * len(drafts) for stem in _new_stems(draft))
        names = content_stems(" ".join(_CAPITALISED.findall(draft.text))) - values
        worth = (len(content_stems(draft.text) & values) - ODD_WORD * odd - NEW_NAME * len(names)) / max(1, len(values))
        fluency = min((value for span, value in sentences.items() if span not in clumsy), default=0)
        found.append((worth + FLUENCY * fluency, draft))
    return [draft for _, draft in sorted(found, key=lambda pair: -pair[0])]


def _values(draft: Checked) -> set[str]:
    """A column's name is no value. It would make a text read like a table."""
    return content_stems(_COLUMN.sub(" ", draft.row))


def _new_stems(draft: Checked) -> set[str]:
    return content_stems(draft.text.removeprefix(draft.opening)) - _values(draft)


def _fluencies(draft: Checked, scored: Result) -> dict[Span, float]:
    """Returns each sentence's mean log-probability, but for names, numbers and the row's words, which none foresee."""
    known, is_name, foreseeable = content_stems(draft.row), False, list[tuple[int, float]]()
    ends = accumulate(map(len, scored.tokens))
    for token, end, logprob in zip(scored.tokens, ends, scored.token_logprobs, strict=True):
        first = token.lstrip()[:1]
        is_name = first.isupper() or first.isdigit() or (is_name and not token[:1].isspace())
        if token and not is_name and known.isdisjoint(content_stems(token)):
            foreseeable.append((end, logprob))
    return {
        (start, stop): fmean([logprob for end, logprob in foreseeable if start < end <= stop] or [0])
        for start, stop in sentence_spans(draft.text)
    }

"""Metrics of texts against their references. Each is a sum of counts for each example, so it can be resampled."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import regex

from graftlm.core.registry import Registry
from graftlm.facts.sentences import sentence_ends
from graftlm.facts.words import UNSPACED, Words, ngrams

# Scores must be comparable with published ones, so these words are not folded as those of the facts are.
_WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+", regex.VERSION1)
_SPACED_WORD = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_BLEU_TOKENIZERS = {"zh": regex.compile(r"\p{Han}"), "char": regex.compile(f"[{UNSPACED}]")}
# Penn Treebank's tokens: a clitic or a currency sign stands alone, and hyphens and a number's marks stay inside.
_TREEBANK = regex.compile(
    r"\p{Han}|\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|[\p{S}%&#@]"
)
ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
References = Sequence[Sequence[str]]


def percentage(sums: np.ndarray) -> float:
    """Scores counts that are an amount and what it is out of."""
    return float(100 * sums[0] / sums[1]) if sums[1] else 0.0


class Metric:
    settings: dict[str, Any]  # What a reader needs in order to compare the score with another.

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        """Yields each example's counts. The texts of a large table are on the disk, so do not make lists of them."""
        raise NotImplementedError

    def counts(self, outputs: Sequence[str], references: References) -> np.ndarray:
        return np.fromiter(chain.from_iterable(self.each(outputs, references)), float).reshape(len(outputs), -1)

    def score(self, sums: np.ndarray) -> float:
        """Returns the score of the examples whose counts add up to `sums`."""
        return percentage(sums)

    def warnings(self, counts: np.ndarray) -> list[str]:
        """Says why the score of these counts means little, if it does."""
        return []


metrics: Registry[Callable[[], Metric]] = Registry("metric")


def _words(text: str) -> Words:
    return tuple(_WORD.findall(text.lower()))


def count_words(text: str) -> int:
    """Counts what stands between spaces, and each character of a script that has no spaces."""
    return len(_SPACED_WORD.findall(text))


class NGramCounts:
    """Counts n-grams by their hashes, in a tenth of the memory that a `Counter` would take for a large table."""

    def __init__(self, occurrences: Iterable[Words]) -> None:
        self.hashes, self.counts = np.zeros(0, np.int64), np.zeros(0, np.int32)
        hashes = map(hash, occurrences)
        while len(chunk := np.fromiter(islice(hashes, 1 << 19), np.int64)):
            found, counts = np.unique(chunk, return_counts=True)
            new = found[~np.isin(found, self.hashes, assume_unique=True)]
            places = self.hashes.searchsorted(new)
            self.hashes, self.counts = np.insert(self.hashes, places, new), np.insert(self.counts, places, 0)
            self.counts[self.hashes.searchsorted(found)] += counts

    def __getitem__(self, ngram: Words) -> int:
        place = self.hashes.searchsorted(key := hash(ngram))
        return int(self.counts[place]) if place < len(self.hashes) and self.hashes[place] == key else 0


@metrics.register("chrf")
class Chrf(Metric):
    """sacreBLEU's chrF2 against all of an example's references, from 0 to 100.

    sacreBLEU has no public way to each example's counts, so a test compares this with its own corpus score.
    """

    settings = {"scorer": "sacreBLEU", "variant": "chrF2", "char_order": 6, "lowercase": False}

    def __init__(self) -> None:
        from sacrebleu import CHRF

        self.scorer = CHRF()

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        for output, texts in zip(outputs, references, strict=True):
            yield self.scorer._extract_corpus_statistics([output], [[text] for text in texts])[0]

    def score(self, sums: np.ndarray) -> float:
        return self.scorer._compute_score_from_stats(sums.tolist()).score


@metrics.register("bleu")
class Bleu(Metric):
    """sacreBLEU's BLEU in lower case, from 0 to 100. Chinese, Japanese and Thai are split into characters."""

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        from sacrebleu import BLEU

        sample = "".join(texts[0] for texts in references[:200])
        fitting = (name for name, script in _BLEU_TOKENIZERS.items() if len(script.findall(sample)) > len(sample) / 5)
        tokenize = next(fitting, "13a")
        self.settings = {"scorer": "sacreBLEU", "lowercase": True, "tokenize": tokenize, "smooth": "exp"}
        scorer = BLEU(lowercase=True, tokenize=tokenize, effective_order=True)
        for score in map(scorer.sentence_score, outputs, references):
            yield *score.counts, *score.totals, score.sys_len, score.ref_len

    def score(self, sums: np.ndarray) -> float:
        from sacrebleu import BLEU

        values = [int(value) for value in sums]
        return BLEU.compute_bleu(values[:4], values[4:8], values[8], values[9], smooth_method="exp").score


class Rouge(Metric):
    """ROUGE's F1 with the best reference, from 0 to 100. Words of any script count, and English ones are stemmed."""

    def __init__(self, variant: str) -> None:
        from nltk.stem.porter import PorterStemmer

        self.variant, self.stem = variant, cache(PorterStemmer().stem)
        self.settings = {"variant": variant, "measure": "F1 with the best reference", "stemming": "Porter"}

    def tokenize(self, text: str) -> list[str]:
        """rouge-score calls this. Its own tokenizer drops every character but a-z and 0-9."""
        return [self.stem(word) if len(word) > 3 and word.isascii() else word for word in _words(text)]

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer([self.variant], tokenizer=self)

        def lines(text: str) -> str:
            """Lsum takes one sentence a line."""
            return "\n".join(text[start:end] for start, end in pairwise([0, *sentence_ends(text), len(text)]))

        for output, texts in zip(outputs, references, strict=True):
            yield scorer.score_multi([lines(text) for text in texts], lines(output))[self.variant].fmeasure, 1


for _variant in ROUGES:
    metrics.register(_variant)(partial(Rouge, _variant))


@metrics.register("cider")
class Cider(Metric):
    """CIDEr-D (Vedantam et al. 2015), as the MS-COCO scorer computes it, from 0 to 10."""

    settings = {"variant": "CIDEr-D", "tokenize": "Penn Treebank, lower-cased, without punctuation", "highest": 10}
    ORDERS = (1, 2, 3, 4)
    SPREAD = 72  # Twice the variance of the length penalty.

    def score(self, sums: np.ndarray) -> float:
        return float(10 * sums[0] / sums[1])

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        """An n-gram's weight comes from all the references together, and stays as it is in a resample."""

        def tokenize(text: str) -> Words:
            return tuple(_TREEBANK.findall(text.lower().replace("’", "'")))

        def distinct(texts: Sequence[str]) -> set[Words]:
            return {ngram for tokens in map(tokenize, texts) for n in self.ORDERS for ngram in ngrams(tokens, n)}

        examples_with = NGramCounts(chain.from_iterable(map(distinct, references)))

        def vector(tokens: Words, order: int) -> dict[Words, float]:
            counted = Counter(ngrams(tokens, order)).items()
            return {gram: count * math.log(len(references) / max(1, examples_with[gram])) for gram, count in counted}

        def likeness(output: Words, reference: Words, order: int) -> float:
            ours, theirs = vector(output, order), vector(reference, order)
            norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
            shared = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
            return shared / norms * math.exp(-((len(output) - len(reference)) ** 2) / self.SPREAD) if norms else 0.0

        for output, texts in zip(map(tokenize, outputs), references, strict=True):
            scores = [likeness(output, tokens, n) for tokens in map(tokenize, texts) for n in self.ORDERS]
            yield float(np.mean(scores)), 1


class Distinct(Metric):
    """The percentage of all the texts' n-grams that are different (Li et al. 2016)."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.settings = {"order": order, "over": "all texts together, so it falls as they grow in number"}

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        """An n-gram's one count is shared among its occurrences, or a resample's copies would lower the score."""
        occurrences = NGramCounts(ngram for text in outputs for ngram in ngrams(_words(text), self.order))
        for found in (list(ngrams(_words(text), self.order)) for text in outputs):
            yield sum(1 / occurrences[ngram] for ngram in found), len(found)


metrics.register("distinct1")(partial(Distinct, 1))
metrics.register("distinct2")(partial(Distinct, 2))


@metrics.register("repetition")
class Repetition(Metric):
    """The percentage of runs of four words that their own text already had."""

    settings = {"order": 4, "measure": "share of n-grams that their own text already had"}

    def each(self, outputs: Sequence[str], references: References) -> Iterator[Sequence[float]]:
        for found in (list(ngrams(_words(text), self.settings["order"])) for text in outputs):
            yield len(found) - len(set(found)), len(found)

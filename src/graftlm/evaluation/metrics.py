"""Metrics of texts against their references. Each is a sum of counts for each example, so it can be resampled."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import regex

from graftlm.checking.claims import UNSPACED
from graftlm.core.registry import Registry

_WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+", regex.VERSION1)
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+|(?<=[。！？।؟])\s*")
_SPACED_WORD = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_TOKENIZERS = {"zh": regex.compile(r"\p{Han}"), "char": regex.compile(f"[{UNSPACED}]")}  # sacreBLEU's, by script


class Metric(Protocol):
    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        """One row of numbers for each example."""

    def score(self, sums: np.ndarray) -> float:
        """The score of the examples whose rows add up to `sums`."""

    def settings(self) -> dict[str, Any]:
        """What a reader needs in order to compare the score with another."""


@runtime_checkable
class Doubting(Protocol):
    """A metric that some tables leave without meaning."""

    def doubts(self, counts: np.ndarray) -> list[str]:
        """Warnings about the score of these counts."""


metrics: Registry[Callable[[], Metric]] = Registry("metric")


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def count_words(text: str) -> int:
    """Between spaces, or each character in a script that has none."""
    return len(_SPACED_WORD.findall(text))


def grams(tokens: Sequence[str], order: int) -> list[tuple[str, ...]]:
    return [tuple(tokens[start : start + order]) for start in range(len(tokens) - order + 1)]


class Mean:
    """For a metric whose counts are an amount and what it is out of."""

    scale = 100

    def score(self, sums: np.ndarray) -> float:
        return float(self.scale * sums[0] / sums[1]) if sums[1] else 0.0


@metrics.register("chrf")
class Chrf:
    """sacreBLEU has no public way to each example's counts; a test compares this with its own corpus score."""

    def __init__(self) -> None:
        from sacrebleu import CHRF

        self.scorer = CHRF()

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        pairs = zip(outputs, references, strict=True)
        return np.array([self.scorer._extract_corpus_statistics([a], [[b] for b in own])[0] for a, own in pairs])

    def score(self, sums: np.ndarray) -> float:
        return self.scorer._compute_score_from_stats(sums.tolist()).score

    def settings(self) -> dict[str, Any]:
        return {"scorer": "sacreBLEU", "variant": "chrF2", "char_order": 6, "lowercase": False}


@metrics.register("bleu")
class Bleu:
    tokenize = "13a"

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        from sacrebleu import BLEU

        sample = "".join(texts[0] for texts in references[:200])
        fitting = (name for name, script in _TOKENIZERS.items() if len(script.findall(sample)) > len(sample) / 5)
        self.tokenize = next(fitting, "13a")
        scorer = BLEU(lowercase=True, tokenize=self.tokenize, effective_order=True)
        scores = [scorer.sentence_score(*pair) for pair in zip(outputs, references, strict=True)]
        return np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scores])

    def score(self, sums: np.ndarray) -> float:
        from sacrebleu import BLEU

        values = [int(value) for value in sums]
        return BLEU.compute_bleu(values[:4], values[4:8], values[8], values[9], smooth_method="exp").score

    def settings(self) -> dict[str, Any]:
        return {"scorer": "sacreBLEU", "lowercase": True, "tokenize": self.tokenize, "smooth": "exp"}


class Words:
    """rouge-score's tokenizer for every script: its own drops all but a-z and 0-9."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self.stem = cache(PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        return [self.stem(word) if len(word) > 3 and word.isascii() else word for word in words(text)]


class Rouge(Mean):
    def __init__(self, variant: str) -> None:
        self.variant = variant

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer([self.variant], tokenizer=Words())
        lines = partial(_SENTENCE_END.sub, "\n")  # Lsum takes one sentence a line
        return np.array(
            [
                [scorer.score_multi([lines(text) for text in texts], lines(output))[self.variant].fmeasure, 1]
                for output, texts in zip(outputs, references, strict=True)
            ]
        )

    def settings(self) -> dict[str, Any]:
        return {"variant": self.variant, "measure": "F1 with the best reference", "stemming": "Porter"}


ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
for _variant in ROUGES:
    metrics.register(_variant)(partial(Rouge, _variant))


ORDERS = (1, 2, 3, 4)
SPREAD = 72  # twice the variance of the length penalty
# Penn Treebank's tokens: a clitic or a currency sign stands alone, and hyphens and a number's marks stay inside.
_TOKEN = regex.compile(r"\p{Han}|\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|[\p{S}%&#@]")


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.lower().replace("’", "'"))


@metrics.register("cider")
class Cider(Mean):
    scale = 10

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        """An n-gram's weight comes from all the references together, and stays as it is in a resample."""
        tokenised = [[_tokens(text) for text in own] for own in references]
        found = Counter(gram for own in tokenised for gram in {g for t in own for n in ORDERS for g in grams(t, n)})

        def vector(tokens: list[str], order: int) -> dict[tuple[str, ...], float]:
            counted = Counter(grams(tokens, order))
            return {gram: count * math.log(len(references) / max(1, found[gram])) for gram, count in counted.items()}

        def likeness(output: list[str], reference: list[str], order: int) -> float:
            ours, theirs = vector(output, order), vector(reference, order)
            norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
            shared = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
            return shared / norms * math.exp(-((len(output) - len(reference)) ** 2) / SPREAD) if norms else 0.0

        pairs = zip(map(_tokens, outputs), tokenised, strict=True)
        return np.array([[np.mean([likeness(ours, t, n) for t in own for n in ORDERS]), 1] for ours, own in pairs])

    def settings(self) -> dict[str, Any]:
        return {"variant": "CIDEr-D", "tokenize": "Penn Treebank, lower-cased, without punctuation", "highest": 10}


REPEAT = 4


class Distinct(Mean):
    """The share of all the texts' n-grams that are different (Li et al. 2016)."""

    def __init__(self, order: int) -> None:
        self.order = order

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        """An n-gram's one count is shared among its occurrences, or a resample's copies would lower the score."""
        texts = [grams(words(text), self.order) for text in outputs]
        found = Counter(gram for own in texts for gram in own)
        return np.array([[sum(1 / found[gram] for gram in own), len(own)] for own in texts])

    def settings(self) -> dict[str, Any]:
        return {"order": self.order, "over": "all texts together, so it falls as they grow in number"}


metrics.register("distinct1")(partial(Distinct, 1))
metrics.register("distinct2")(partial(Distinct, 2))


@metrics.register("repetition")
class Repetition(Mean):
    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        texts = [grams(words(text), REPEAT) for text in outputs]
        return np.array([[len(own) - len(set(own)), len(own)] for own in texts])

    def settings(self) -> dict[str, Any]:
        return {"order": REPEAT, "measure": "share of n-grams that their own text already had"}

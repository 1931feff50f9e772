"""Metrics of written text. Each is a sum of per-example counts, so that it can be resampled."""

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

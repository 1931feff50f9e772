"""A threshold with a stated error rate, from texts that the user has read.

Going down the scores, the count of wrong texts is a random walk. A threshold is certified if the walk is on or under
a boundary there. The boundary is drawn so that a walk in which each text is wrong with the probability `risk` ever
touches it with a probability of at most 10%. At any threshold whose true risk is higher, the real walk can be coupled
to lie above that one. So the bound holds for all thresholds at once, with ties, and however badly the judge ranks.
"""

from bisect import bisect_left
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
from pydantic import Field

from graftlm.config.base import Settings
from graftlm.verdict.judges.choice import Role

CONFIDENCE = 0.9
MOST_TEXTS = 5000  # Nobody is advised to read more.
Marked = Sequence[tuple[float, bool]]  # Each text's score, and whether the user found it right.


class Calibration(Settings):
    """A model stores one for each target that was calibrated."""

    threshold: float = Field(gt=0, le=1)  # At 0, even a certain fault would pass.
    risk: float
    texts: int  # How many the user had read.
    judges: dict[Role, str | None]  # Those that the model needs. Another judge's scores are on another scale.

    @property
    def pass_means(self) -> str:
        share = percent(self.risk)
        return f"With {CONFIDENCE:.0%} confidence, at most {share} of passes are wrong, by {self.texts} texts you read."


def percent(risk: float) -> str:
    return f"{100 * risk:g}%"


def lowest_threshold(marked: Marked, risk: float, confidence: float = CONFIDENCE) -> float | None:
    """Returns None if no threshold can be certified. It has as few digits as give the same passes."""
    scores, passed, wrong = _walk(marked)
    if not len(certified := np.flatnonzero(_is_certified(passed, wrong, risk, confidence))):
        return None
    lowest, below = map(float, np.append(scores, 0)[certified[-1] :][:2])
    rounded = (float(Context(digits, ROUND_FLOOR).create_decimal(repr(lowest))) for digits in count(2))
    return next(threshold for threshold in rounded if threshold > below)


def more_texts(marked: Marked, risk: float) -> int | None:
    """Estimates how many more texts would certify a threshold if they were like these, or None if no number would."""
    _, passed, wrong = _walk(marked)
    telling = 5 * passed >= passed.max(initial=0)  # The few best texts may all be right by luck.

    def is_enough(more: int) -> bool:
        scale = 1 + more / len(marked)
        return bool(_is_certified(passed[telling] * scale, np.round(wrong[telling] * scale), risk).any())

    steps = sorted({int(float(f"{more:.2g}")) for more in np.geomspace(1, MOST_TEXTS, 100)})
    return next(filter(is_enough, steps[bisect_left(steps, True, key=is_enough) :]), None)


def least_risk(marked: Marked) -> float | None:
    """Returns the least risk that the texts certify, in whole percent, or None if it is above a half."""
    risks = [number / 100 for number in range(1, 51)]
    place = bisect_left(risks, True, key=lambda risk: lowest_threshold(marked, risk) is not None)
    return risks[place] if place < len(risks) else None


def _walk(marked: Marked) -> tuple[Any, Any, Any]:
    """Returns the distinct scores above 0, highest first, with how many texts and how many wrong ones reach each."""
    kept = [(score, right) for score, right in marked if score > 0]
    scores, places = np.unique([-score for score, _ in kept], return_inverse=True)
    return -scores, np.bincount(places).cumsum(), np.bincount(places, [not right for _, right in kept]).cumsum()


def _is_certified(passed: Any, wrong: Any, risk: float, confidence: float = CONFIDENCE) -> Any:
    needed = np.append(_boundary(int(passed.max(initial=0)), risk, confidence), np.inf)
    return passed >= needed[np.minimum(wrong, len(needed) - 1).astype(int)]


@lru_cache(256)
def _boundary(texts: int, risk: float, confidence: float) -> Any:
    """Returns how many of `texts` must pass if 0, 1, 2... of those are wrong.

    Each point is an exact binomial test. They share one level, the highest at which all together keep the confidence.
    """
    from scipy.stats import binom, nbinom  # It takes half a second to import, and only calibration needs it.

    def at_level(level: float) -> Any:
        errors = np.arange(1, texts * risk + 2)
        needed = errors + nbinom.isf(level, errors, risk)
        return needed[needed <= texts]

    def is_too_lax(level: float) -> bool:
        needed = at_level(level)
        first = binom.pmf(wrong := np.arange(len(needed)), needed, risk)  # The chance to touch each point first.
        for at in wrong:
            first[at + 1 :] -= first[at] * binom.pmf(wrong[at + 1 :] - at, needed[at + 1 :] - needed[at], risk)
        return bool(first.sum() > 1 - confidence)

    levels = np.geomspace(1e-4, 1 - confidence, 512)
    return at_level(levels[bisect_left(levels, True, lo=1, key=is_too_lax) - 1])

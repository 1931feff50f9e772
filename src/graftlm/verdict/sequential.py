"""Calibration for someone who reads texts drawn at random, and stops as soon as a threshold is certified.

Calibrating after every text would break the promise about three times as often as it allows, since each try is another
chance to be lucky. So it is tried only at a few counts that are fixed beforehand, and more strictly each time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graftlm.verdict.calibration import Marked, lowest_threshold

# In simulations of the worst case, where every text is wrong with the probability `risk`, all of these looks together
# certify a threshold in 8 to 9% of readings. That keeps `calibration.CONFIDENCE`.
LOOKS, GROWTH, LOOK_CONFIDENCE = 7, 1.5, 0.98
TRUSTED = 40  # An outlook counts in this many right passes, lest it give up over the first wrong ones.


class Outlook(NamedTuple):
    more: int  # How many more texts are to be read.
    threshold: float  # The one that they would certify.


def looks(risk: float) -> list[int]:
    """Returns the counts of texts at which a threshold is sought. The first is enough if all of them are right."""
    first = math.log(1 - LOOK_CONFIDENCE) / math.log(1 - risk)
    return [math.ceil(first * GROWTH**turn) for turn in range(LOOKS)]


def certified(marked: Marked, risk: float) -> float | None:
    """Returns the lowest threshold that any look so far has certified. `marked` is in the order of drawing."""
    found = (lowest_threshold(marked[:count], risk, LOOK_CONFIDENCE) for count in looks(risk) if count <= len(marked))
    return min(filter(None, found), default=None)


def outlook(marked: Marked, unread: Sequence[float], risk: float, usual: float) -> Outlook | None:
    """Estimates the next look that lowers the threshold, if the texts with the scores `unread` are like those read.

    At first it takes the texts from the score `usual` up to be right, and the others to be wrong.
    """
    from sklearn.isotonic import IsotonicRegression

    trusted = np.quantile([usual, *(score for score in unread if score >= usual)], np.linspace(0, 1, TRUSTED))
    known = [(0.99 * usual, False), *((score, True) for score in trusted), *marked]
    chance = IsotonicRegression(out_of_bounds="clip").fit(*zip(*known, strict=True))
    now = certified(marked, risk) or math.inf
    for more in (count - len(marked) for count in looks(risk) if 0 < count - len(marked) < len(unread)):
        scores = np.quantile(unread, 1 - (np.arange(more) + 0.5) / more, method="nearest")
        wrong = np.diff(np.round(np.cumsum(1 - chance.predict(scores))), prepend=0)
        coming = zip(scores.tolist(), (wrong == 0).tolist(), strict=True)
        if (threshold := lowest_threshold([*marked, *coming], risk, LOOK_CONFIDENCE)) and threshold < now:
            return Outlook(more, threshold)
    return None

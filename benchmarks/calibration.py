"""How often the risk that `graftlm calibrate` promises holds, over random draws from texts with known labels."""

import random
from statistics import mean

from graftlm.verdict.calibration import Marked, lowest_threshold


def coverage(pool: Marked, risk: float = 0.1, labels: int = 100, draws: int = 200, seed: int = 0) -> dict[str, float]:
    """Calibrates on draws from `pool`, a list of (score, right), and returns shares of the draws.

    The risk `holds` on the whole pool, and `holds_on_rest` on its undrawn texts, which in a small pool are worse
    whenever the draw is better. A draw that is not `certified` passes nothing, so its risk holds. `passed` is the mean
    share of the pool that passes.
    """
    rng, outcomes = random.Random(seed), []
    for _ in range(draws):
        shuffled = rng.sample(list(pool), len(pool))
        threshold = lowest_threshold(shuffled[:labels], risk)
        whole, rest = (
            [right for score, right in texts if threshold and score >= threshold]
            for texts in (shuffled, shuffled[labels:])
        )
        holds = [sum(not right for right in passes) <= risk * len(passes) for passes in (whole, rest)]
        outcomes.append([*holds, threshold is not None, len(whole) / len(pool)])
    names = ("holds", "holds_on_rest", "certified", "passed")
    return {name: round(mean(float(outcome[at]) for outcome in outcomes), 3) for at, name in enumerate(names)}

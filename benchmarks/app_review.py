"""Simulates the app's random sample on texts that people have labelled, with their labels as the user's answers."""

import argparse
import random
from pathlib import Path
from statistics import fmean, median
from typing import Any

from corpora import jsonl
from judged import to_check

import graftlm
from graftlm.verdict.calibration import Marked
from graftlm.verdict.checker import THRESHOLD
from graftlm.verdict.sequential import certified, outlook

ROWS, DRAWS, RISKS = 1000, 500, (0.05, 0.1)


def reviewed(pool: Marked, risk: float, rng: random.Random) -> tuple[int, list[bool]]:
    """Returns the size of the sample, and the labels of the rows that are approved unread.

    The user reads as many as the page asks for, and stops at the first threshold, or when the page expects none.
    """
    order, read = [each for each in rng.sample(list(pool), len(pool)) if each[0] > 0], 0
    while not (threshold := certified(order[:read], risk)):
        if not (coming := outlook(order[:read], [score for score, _ in order[read:]], risk, THRESHOLD)):
            return read, []
        read += coming.more
    return read, [right for score, right in order[read:] if score >= threshold]


def figures(pool: Marked, risk: float) -> dict[str, Any]:
    rng = random.Random(0)
    draws = [reviewed(pool, risk, rng) for _ in range(DRAWS)]
    approving = [(read, rest) for read, rest in draws if rest]
    holds = [rest.count(False) <= risk * len(rest) for _, rest in approving]
    passes = [right for score, right in pool if score >= THRESHOLD]
    record = {"rows": len(pool), "wrong": fmean(not right for _, right in pool), "draws": DRAWS, "risk": risk}
    record |= {"passes": len(passes), "wrong_among_passes": passes.count(False) / len(passes)}
    record |= {"holds": 1 - holds.count(False) / DRAWS, "approves_some": len(approving) / DRAWS}
    record["share_read"] = fmean(1 - len(rest) / len(pool) for _, rest in draws)
    if approving:
        record |= {"holds_where_it_approves": fmean(holds), "median_sample": median(read for read, _ in approving)}
        record["wrong_among_approved"] = fmean(rest.count(False) / len(rest) for _, rest in approving)
    return record


def review(args: argparse.Namespace, _: Path) -> dict[str, Any]:
    rows = random.Random(0).sample(jsonl(args.data / "judged", "webnlg", args.split), ROWS)
    scores = [each["score"] for each in graftlm.check(to_check(rows), "text")]
    pool = list(zip(scores, (row["faithful"] for row in rows), strict=True))
    return {"split": args.split, "risks": [figures(pool, risk) for risk in RISKS]}

"""Each system's share of yes answers, with intervals, and how well the raters agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graftlm.evaluation.metrics import percentage
from graftlm.evaluation.report import Report
from graftlm.experiments.rating.store import QUESTIONS


def agreement(counts: np.ndarray) -> float | None:
    """Krippendorff's alpha, from each text's yes answers and all its answers. None where it is not defined."""
    yes, total = counts[counts[:, 1] > 1].T
    expected = yes.sum() * (total.sum() - yes.sum())
    return float(1 - (total.sum() - 1) * (yes * (total - yes) / (total - 1)).sum() / expected) if expected else None


def summarise_ratings(ratings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Intervals resample texts, since one text's ratings go together. A text counts once for each row that has it."""
    latest = {(own["rater"], own["item"]): own for own in ratings}
    by_item: dict[str, list[dict[str, Any]]] = {}
    for rating in latest.values():
        by_item.setdefault(rating["item"], []).append(rating)
    groups = list(by_item.values())
    counts = {
        name: np.array([[sum(bool(rating[name]) for rating in own), len(own)] for own in groups]).reshape(-1, 2)
        for name in QUESTIONS
    }
    systems = {}
    for system in sorted({name for rating in latest.values() for name in rating["systems"]}):
        rows = np.array([own[-1]["systems"].get(system, 0) for own in groups])
        its, report = rows > 0, Report(int((rows > 0).sum()))
        for name, own in counts.items():
            report.record("metrics", name, (own * rows[:, None])[its], percentage)
        systems[system] = {"texts": report["examples"], "ratings": int(own[its, 1].sum())}
        systems[system] |= {"rates": report["metrics"], "intervals": report["intervals"]["metrics"]}
    alphas = {name: agreement(own) for name, own in counts.items()}
    return {
        "raters": len({rater for rater, _ in latest}),
        "ratings": len(latest),
        "systems": systems,
        "agreement": alphas,
    }


def as_text(summary: dict[str, Any]) -> str:
    lines = [f"{summary['ratings']} rating(s) by {summary['raters']} rater(s); percent yes, with 95% intervals"]
    for system, own in summary["systems"].items():
        lines.append(f"{system} ({own['texts']} texts)")
        lines += [
            f"  {n:<15} {own['rates'][n]:5.1f}  [{low:.1f}, {high:.1f}]" for n, (low, high) in own["intervals"].items()
        ]
    alphas = (f"{name} {'not defined' if own is None else f'{own:.2f}'}" for name, own in summary["agreement"].items())
    return "\n".join([*lines, f"Agreement (Krippendorff's alpha): {', '.join(alphas)}"])

"""A comparison's runs, averaged over their seeds, with a paired test against the first method."""

from collections.abc import Sequence
from typing import Any

import numpy as np

COSTS = ("training_seconds", "texts_per_second", "trained_weights", "disk_bytes")


def paired_p(ours: np.ndarray, theirs: np.ndarray, difference: float) -> float:
    """Two-sided, from both systems' scores on the same resamples (Koehn 2004; Berg-Kirkpatrick et al. 2012)."""
    centred = ours - theirs - np.mean(ours - theirs)
    return float((1 + np.sum(np.abs(centred) >= abs(difference) - 1e-12)) / (1 + len(centred)))


def summarise_runs(runs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each method, LM and number of rows. Intervals and tests are over the examples, not the seeds."""
    groups: dict[tuple, list[dict[str, Any]]] = {}
    for run in runs:
        groups.setdefault((run["rows"], run["lm"], run["method"]), []).append(run)
    entries: list[dict[str, Any]] = []
    # What an entry is tested against: the first that ran with its rows and LM, or for the nearest row, the first LM.
    firsts: dict[tuple, tuple[dict[str, Any], dict[str, np.ndarray]]] = {}
    for (rows, lm, method), tried in groups.items():
        done = [run for run in tried if "error" not in run]
        names = list(done[0]["metrics"]) if done else []
        scores = {name: [run["metrics"][name] for run in done] for name in names}
        resamples = {name: np.mean([run["resamples"][name] for run in done], 0) for name in names}
        entry = {"method": method, "lm": lm, "rows": rows, "seeds": [run["seed"] for run in done]}
        entry["metrics"] = {name: float(np.mean(own)) for name, own in scores.items()}
        entry["intervals"] = {name: np.percentile(own, [2.5, 97.5]).tolist() for name, own in resamples.items()}
        entry["seed_deviations"] = {name: float(np.std(own, ddof=1)) for name, own in scores.items() if len(own) > 1}
        peers = (rows, lm or runs[0]["lm"])
        first, theirs = firsts.setdefault(peers, (entry, resamples)) if done else (entry, {})
        entry["p_values"] = {
            name: paired_p(resamples[name], theirs[name], entry["metrics"][name] - first["metrics"][name])
            for name in names
            if first is not entry and name in theirs
        }
        for cost in COSTS:
            entry[cost] = float(np.mean(own)) if (own := [r[cost] for r in done if r.get(cost) is not None]) else None
        entries.append(entry | {"errors": [run["error"] for run in tried if "error" in run]})
    return entries

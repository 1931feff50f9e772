"""Fits a judge's thresholds on validation texts: python benchmarks/fit_verdicts.py DATA ROLE TASK...

A text passes if none of its findings is below the threshold of its question. The thresholds are those with the least
loss, in which a false text that passes counts twice as much as a faithful one that does not, and every set counts
alike. The script writes them to src/graftlm/verdict/fits.json.
"""

import argparse
import json
import tempfile
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from corpora import Rows, attributes, jsonl, unpack
from fact_tasks import e2e_references
from judged import SUMMARIES, judged, to_check
from perception_tasks import altered_captions
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import graftlm.verdict
from graftlm.checking.check import Texts
from graftlm.checking.tables import open_texts
from graftlm.config.base import merge
from graftlm.config.judging import Judging
from graftlm.config.settings import TrainSettings
from graftlm.model.verdicts import evidence_of
from graftlm.verdict.fits import CLEAR_PROBABILITY, KINDS, fit_of, log_odds
from graftlm.verdict.judges.choice import Role
from graftlm.verdict.judges.panel import Panel

FITS = Path(graftlm.verdict.__file__).parent / "fits.json"
MADE_UP = Path(__file__).parents[1] / "tests" / "verdict" / "made_up_texts.jsonl"
FALSE_PASS_COST = 2
MOST_FALSE_PASSES = 0.1  # Whatever it costs, no more than this share of the false texts may pass.
SMOOTHING = 0.25  # In log-odds. It keeps a threshold from fitting the gap between two texts.
SHIFT_COST = 0.001  # For each unit of log-odds. Where the texts do not decide, the judge is taken at its word.
GRID = np.arange(-12, 8, 0.25)
CLEAR_SHARE = 0.03  # This share of the faithful texts has a clear finding of a question.
SURE = 30.0  # The log-odds of a question that a text does not raise. A certain fault has the opposite.

Odds = tuple[np.ndarray, np.ndarray]  # Each text's lowest log-odds by question [N, Q], and whether it is faithful [N].


def lines(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def written(path: Path) -> Rows:
    return [row | {"source": attributes(row["mr"]), "faithful": row["good"]} for row in lines(path)]


def odds_of(rows: Rows, questions: Sequence[str], judging: Judging) -> Odds:
    """Checks the texts as `graftlm check` does without a model. Those of another task are left out."""
    reading = TrainSettings(target="text")
    texts, lowest, labels = Texts(open_texts(to_check(rows), None, reading), None, reading, judging), [], []
    for index, row in texts.rows.items():
        evidence = evidence_of(texts.columns, row)
        if ("picture" if evidence.pictures else evidence.task) == questions[0]:
            found = texts.checker.findings(texts.texts[index], evidence)
            start = -SURE if any(each.question not in questions and each.score < 0.5 for each in found) else SURE
            lowest.append([min([start, *(each.odds for each in found if each.question == q)]) for q in questions])
            labels.append(rows[index]["faithful"])
    return np.array(lowest), np.array(labels)


def passing(sets: Sequence[Odds], thresholds: Sequence[float], smoothing: float) -> np.ndarray:
    """Returns the mean shares of the faithful and of the false texts that pass."""
    passes = [(expit((odds - thresholds).min(1) / smoothing), faithful) for odds, faithful in sets]
    return np.mean([[some[faithful].mean(), some[~faithful].mean()] for some, faithful in passes], 0)


def best_thresholds(sets: Sequence[Odds], questions: Sequence[str]) -> list[float]:
    """No claim passes that a judge of texts finds more likely unsupported than supported."""

    def loss(thresholds: Sequence[float]) -> tuple[float, float]:
        true, false = passing(sets, thresholds, SMOOTHING)
        return max(false, MOST_FALSE_PASSES), FALSE_PASS_COST * false - true + SHIFT_COST * sum(map(abs, thresholds))

    grid = GRID[:: 2 if len(questions) > 1 else 1]
    grids = [grid[grid >= 0] if question in ("facts", "summary") else grid for question in questions]
    return list(map(float, min(product(*grids), key=loss)))


def fit(sets: Mapping[str, Rows], questions: Sequence[str], judging: Judging) -> dict[str, Any]:
    """The first question is that of the task."""
    odds = {name: odds_of(rows, questions, judging) for name, rows in sets.items()}
    thresholds = best_thresholds([*odds.values()], questions)
    for name, each in odds.items():
        auc, shares = roc_auc_score(each[1], (each[0] - thresholds).min(1)), passing([each], thresholds, 1e-6)
        print(f"{name}: the AUC is {auc:.3f}. Of faithful and of false texts, {shares.round(2)} pass.", flush=True)
    faithful = np.concatenate([each[labels] for each, labels in odds.values()])
    lows = (np.quantile(column[abs(column) < SURE], CLEAR_SHARE) for column in faithful.T)
    clear = [min(low, log_odds(CLEAR_PROBABILITY)) for low in lows]
    return {
        "thresholds": dict(zip(questions, thresholds, strict=True)),
        "clear": dict(zip(questions, np.minimum(clear, thresholds).round(2).tolist(), strict=True)),
        "passes": {questions[0]: passing([*odds.values()], thresholds, 1e-6).round(2).tolist()},
    }


def store(name: str, found: Mapping[str, Any]) -> None:
    fits = json.loads(FITS.read_text("utf-8"))
    fits[name] = merge(fits.get(name, {}), found)
    FITS.write_text(json.dumps(fits, indent=1) + "\n", encoding="utf-8")
    fit_of.cache_clear()


def sets_for(task: str, arguments: argparse.Namespace, work: Path) -> dict[str, Rows]:
    data = arguments.data

    def public(*names: str) -> dict[str, Rows]:
        return {name: judged(data, name, "validation", work, arguments.count) for name in names}

    if task == "summary":  # They are English, whatever the judge.
        return public(*SUMMARIES)
    if task == "picture":
        captions = altered_captions(unpack(data, "captions", work), jsonl(data, "captions", "validation")[:50])
        altered = [row | {"source": str(row["image"]), "faithful": row["kind"] == "The caption"} for row in captions]
        return public("flickr") | {"altered": altered}
    if arguments.role == "multilingual":
        return public("tata") | {"made up": [row for row in lines(MADE_UP) if not row["english"]]}
    sets = public("webnlg") | {"made up": [row for row in lines(MADE_UP) if row["english"]]}
    # E2E's validation split has only one kind of place, so training rows are added.
    sets["e2e"] = [row for split in ("validation", "train") for row in e2e_references(data, split, 100)]
    return sets | ({"written": written(arguments.written)} if arguments.written else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("role", choices=get_args(Role))
    parser.add_argument("tasks", nargs="+", choices=KINDS)
    parser.add_argument("--judge", help="another judge of texts than the role's default")
    parser.add_argument("--window", type=int, help="the tokens of evidence that it is to read at once")
    parser.add_argument("--count", type=int, default=200, help="how many texts of each judged set")
    parser.add_argument("--written", type=Path, help="what the task e2e-facts-0 wrote for the validation inputs")
    arguments = parser.parse_args()
    name = Panel(judging=Judging(judge=arguments.judge)).name(arguments.role)
    judging = Judging(judge=None if arguments.role == "pictures" else arguments.judge or name)
    store(name, {"window": arguments.window} if arguments.window else {})
    with tempfile.TemporaryDirectory() as work:
        for task in arguments.tasks:
            questions = [task, "quoted", "unquoted"] if task == "facts" else [task]
            store(name, fit(sets_for(task, arguments, Path(work)), questions, judging))


if __name__ == "__main__":
    main()

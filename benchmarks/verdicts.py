"""How well verdicts agree with people: python benchmarks/verdicts.py DATA SYSTEM [SET...]

The system `graftlm` is the default check. `plain` is a peer: an entailment model reads each sentence against the
source in windows, and a text scores as its weakest sentence.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from corpora import Rows, write_jsonl
from harness import RESULTS, write_record
from judged import SIZES, SUMMARIES, judged, to_check
from sklearn.metrics import roc_auc_score

import graftlm

PLAIN = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli@6f5cf0a2b59cabb106aca4c287eed12e357e90eb"
PLAIN_WINDOW, PLAIN_THRESHOLD = 400, 0.9
RESAMPLES = 1000


def by_graftlm(rows: Rows) -> Rows:
    found = graftlm.check(to_check(rows), "text")
    return [{"score": row["score"], "passes": row["verdict"] == "pass", "why": row["problems"]} for row in found]


def by_plain_rule(rows: Rows) -> Rows:
    """It gets graftlm's quick forward pass, and a record's parts as lines."""
    from graftlm.core.pretrained import Reference
    from graftlm.facts.words import sentence_spans
    from graftlm.verdict.judges.base import Pair
    from graftlm.verdict.judges.panel import CPU, load_classifier

    judge, found = load_classifier(Reference.parse(PLAIN), CPU), []
    for row in rows:
        ids = judge.tokenizer(_as_text(row["source"]), add_special_tokens=False, verbose=False)["input_ids"]
        windows = [judge.tokenizer.decode(ids[at : at + PLAIN_WINDOW]) for at in range(0, len(ids), PLAIN_WINDOW)]
        sentences = [row["text"][start:end] for start, end in sentence_spans(row["text"])]
        answers = (judge([Pair(window, sentence) for window in windows]) for sentence in sentences)
        score = min((max(each.supported if each else 0 for each in some) for some in answers), default=0)
        found.append({"score": score, "passes": score >= PLAIN_THRESHOLD})
    return found


def _as_text(source: Any) -> str:
    if isinstance(source, dict):
        return "\n".join(f"The {key} is {_as_text(value)}." for key, value in source.items())
    return "\n".join(map(_as_text, source)) if isinstance(source, list) else str(source)


def auc(rows: Rows) -> float:
    return float(roc_auc_score([row["faithful"] for row in rows], [row["score"] for row in rows]))


def passing(faithful: bool) -> Callable[[Rows], float]:
    return lambda rows: 100 * fmean(row["passes"] for row in rows if row["faithful"] == faithful)


def with_interval(measure: Callable[[Rows], float], rows: Rows) -> list[float]:
    """Returns the figure and its 95% interval. Texts with one source are resampled together."""
    groups, rng = defaultdict(list), random.Random(0)
    for row in rows:
        groups[json.dumps(row["source"])].append(row)
    draws = (
        [row for group in rng.choices([*groups.values()], k=len(groups)) for row in group] for _ in range(RESAMPLES)
    )
    return [round(float(x), 3) for x in (measure(rows), *np.quantile([*map(measure, draws)], [0.025, 0.975]))]


def figures(rows: Rows) -> dict[str, Any]:
    measures = {"auc": auc, "faithful_pass": passing(True), "false_pass": passing(False)}
    counts = {"texts": len(rows), "faithful": sum(row["faithful"] for row in rows)}
    return counts | {name: with_interval(measure, rows) for name, measure in measures.items()}


def scored(data: Path, system: str, name: str, split: str, work: Path, count: int | None) -> Rows:
    """The work folder keeps each text's outcome, and a later call uses it again."""
    if not (path := work / f"{system}-{name}-{split}.jsonl").exists():
        rows, check = judged(data, name, split, work, count), by_plain_rule if system == "plain" else by_graftlm
        write_jsonl([row | each for row, each in zip(rows, check(rows), strict=True)], path)
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("system", choices=("graftlm", "plain"))
    parser.add_argument("sets", nargs="*", default=list(SIZES))
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--count", type=int, help="how many texts of each set, if not the usual number")
    parser.add_argument("--work", type=Path, help="keeps each text's outcome, and reuses those that it holds")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := arguments.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        names = [name for name in arguments.sets if (name, arguments.system) != ("flickr", "plain")]
        sets = {
            name: scored(arguments.data, arguments.system, name, arguments.split, work, arguments.count)
            for name in names
        }
    record = {name: figures(rows) for name, rows in sets.items()}
    if sets.keys() >= set(SUMMARIES):
        record["summaries"] = figures([row for name in SUMMARIES for row in sets[name]])
    if tata := sets.get("tata"):
        languages = sorted({row["subset"] for row in tata})
        record["tata"]["languages"] = {code: auc([row for row in tata if row["subset"] == code]) for code in languages}
    if arguments.system == "graftlm":
        from calibration import coverage

        for name, rows in sets.items():
            record[name]["calibration"] = coverage([(row["score"], row["faithful"]) for row in rows])
    suffix = "" if arguments.split == "test" else "-validation"
    write_record(
        {"split": arguments.split, "sets": record}, arguments.results / f"verdicts-{arguments.system}{suffix}.json"
    )


if __name__ == "__main__":
    main()

"""Whether a round of corrections gains from also learning what was rejected. benchmarks/README.md has the method."""

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any
from unittest.mock import patch

from corpora import Rows, e2e_examples, in_columns, jsonl, sample
from facts import entities_stated, facts_stated
from harness import RESULTS, texts_of, write_record
from sacrebleu import sentence_chrf
from torch import Tensor
from torch.nn.functional import softplus

import graftlm
from graftlm.app.trainer import decoding_for
from graftlm.storage.models import SavedModel
from graftlm.tables.table import Table
from graftlm.training.objectives import preference

LM = "HuggingFaceTB/SmolLM2-135M"
FIRST_ROWS, CORRECTED_ROWS = 60, 40
ROUND = {"steps": 30, "batch_size": 4, "ground": False, "teach": False, "valid_share": 0, "summary_rows": 0}
PLAIN = "cross-entropy"


def _log_complement(logprobs: Tensor) -> Tensor:
    return (-logprobs.expm1()).clamp(min=1e-5).log()


def strong_orpo(chosen: Tensor, rejected: Tensor, _: preference.Pair) -> Tensor:
    better, worse = (each.mean() - _log_complement(each.mean()) for each in (chosen, rejected))
    return 0.5 * softplus(worse - better)


def simpo(chosen: Tensor, rejected: Tensor, _: preference.Pair) -> Tensor:
    return softplus(0.5 + 2 * (rejected.mean() - chosen.mean()))


def unlikelihood(chosen: Tensor, rejected: Tensor, pair: preference.Pair) -> Tensor:
    """Pushes down only the tokens that were edited away, and those before which some were added."""
    edits = SequenceMatcher(None, pair.rejected, pair.target, autojunk=False).get_opcodes()
    gone = [at for kind, start, end, _, _ in edits if kind != "equal" for at in range(start, max(end, start + 1))]
    return -0.25 * _log_complement(rejected[[at for at in gone if at < len(rejected)]]).sum() / len(chosen)


# Each can take the place of graftlm's own penalty, whose loss is called "preference" here.
LOSSES: dict[str, Callable[..., Tensor]] = {"strong-orpo": strong_orpo, "simpo": simpo, "unlikelihood": unlikelihood}
RUNS = ["webnlg-0", "e2e-0", "webnlg-1-faulty", "e2e-1"]


def rows_of(data: Path, name: str, split: str) -> Rows:
    """Each row has its `cells`, people's `references`, and the `source` that word patterns compare a text with."""
    if name == "e2e":
        rows = [(in_columns(row), row["ref"], row["mr"]) for row in e2e_examples(data, split)]
    else:
        triples = jsonl(data, name, split)
        rows = [({"facts": "\n".join(row["facts"])}, row["references"], row["facts"]) for row in triples]
    return [
        {"cells": {key: cell for key, cell in cells.items() if key != "ref"}, "references": texts, "source": source}
        for cells, texts, source in rows
    ]


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(make()), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def corrections(first: Path, rows: Rows) -> Rows:
    """The model's text is rejected, and the reference that is closest to it stands in for a correction."""
    drafts = texts_of(graftlm.load(first), [row["cells"] for row in rows])
    return [
        row["cells"] | {"text": max(row["references"], key=lambda text: chrf(draft, [text])), "draft": draft}
        for row, draft in zip(rows, drafts, strict=True)
    ]


def only_faulty(first: Path, rows: Rows) -> Rows:
    """A text that passes the check is approved as it is."""
    verdicts = graftlm.check([row | {"text": row["draft"]} for row in rows], "text", model=graftlm.load(first))
    return [
        row | {"text": row["draft"]} if verdict["verdict"] == "pass" else row
        for row, verdict in zip(rows, verdicts, strict=True)
    ]


def chrf(text: str, references: Sequence[str]) -> float:
    return sentence_chrf(text, references).score


def train_round(first: Path, rows: Rows, loss: str, seed: int, out: Path) -> float:
    """Trains as the app does, and returns the CPU seconds."""
    decoding = decoding_for(SavedModel.open(first), Table("The corrections", list(rows[0]), rows))
    own = {"ignore": "draft"} if loss == PLAIN else {"rejected": "draft"}
    start = time.process_time()
    with patch.object(preference, "penalty", LOSSES[loss]) if loss in LOSSES else nullcontext():
        graftlm.train(rows, "text", out, from_=first, seed=seed, decoding=decoding, overwrite=True, **ROUND, **own)
    return time.process_time() - start


def written(folder: Path, name: str, rows: Rows) -> Rows:
    model, stated = graftlm.load(folder), facts_stated if name == "e2e" else entities_stated
    texts = texts_of(model, [row["cells"] for row in rows])
    table = [row["cells"] | {"text": text} for row, text in zip(rows, texts, strict=True)]
    return [
        {
            "text": text,
            "passed": 100 * (verdict["verdict"] == "pass"),
            "score": 100 * verdict["score"],
            "missing": sum(problem["kind"] == "missing" for problem in verdict["problems"]),
            "stated": stated([row["source"]], [text]),
            "chrf": chrf(text, row["references"]),
            "words": len(text.split()),
        }
        for row, text, verdict in zip(rows, texts, graftlm.check(table, "text", model=model), strict=True)
    ]


def measure(data: Path, work: Path, run: str, split: str, count: int, losses: Sequence[str]) -> dict[str, Any]:
    """`run` is a data set, a seed that chooses all the rows, and maybe "faulty". The work folder keeps every stage."""
    name, number, *faulty = run.split("-")
    seed, first = int(number), work / f"{name}-{number}-first"
    rows = sample(rows_of(data, name, "train"), FIRST_ROWS + CORRECTED_ROWS, seed)
    if not (first / "graftlm.json").exists():
        table = [row["cells"] | {"text": row["references"][0]} for row in rows[:FIRST_ROWS]]
        graftlm.train(table, "text", first, lm=LM, seed=seed, summary_rows=0, overwrite=True)
    every = kept(work / f"{name}-{seed}-corrections.json", lambda: corrections(first, rows[FIRST_ROWS:]))
    corrected = kept(work / f"{run}-corrections.json", lambda: only_faulty(first, every)) if faulty else every
    held = sample(rows_of(data, name, split), count, seed)

    def after(loss: str) -> dict[str, Any]:
        out = work / f"{run}-{loss}"
        seconds = kept(work / f"{out.name}-seconds.json", lambda: train_round(first, corrected, loss, seed, out))
        texts = kept(work / f"{out.name}-{split}-{count}.json", lambda: written(out, name, held))
        return {"seconds": seconds, "texts": texts}

    return {loss: after(loss) for loss in losses}


def summary(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Gives each loss's means, and their differences from cross-entropy's with 95% intervals over the rows."""
    texts = {loss: [text for run in runs for text in run[loss]["texts"]] for loss in runs[0]}
    keys, found = [key for key in texts[PLAIN][0] if key != "text"], {}
    for loss, own in texts.items():
        found[loss] = {key: round(fmean(text[key] for text in own), 2) for key in keys}
        found[loss]["training_cpu_seconds"] = round(fmean(run[loss]["seconds"] for run in runs))
        if loss != PLAIN:
            pairs = list(zip(own, texts[PLAIN], strict=True))
            found[loss]["gain"] = {key: interval([new[key] - old[key] for new, old in pairs]) for key in keys}
    return {"rows": len(texts[PLAIN]), "losses": found}


def interval(differences: Sequence[float]) -> list[float]:
    """Returns the mean, and the ends of its bootstrap interval."""
    rng = random.Random(0)
    low, *_, high = quantiles((fmean(rng.choices(differences, k=len(differences))) for _ in range(2000)), n=40)
    return [round(value, 2) for value in (fmean(differences), low, high)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("preference-work"))
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--runs", nargs="+", default=RUNS, help="data sets with seeds")
    parser.add_argument("--rows", type=int, default=60, help="held-out rows for each run")
    parser.add_argument("--losses", nargs="+", choices=["preference", *LOSSES], default=["preference"])
    parser.add_argument("--out", type=Path, default=RESULTS / "preference.json")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    runs = {run: measure(args.data, args.work, run, args.split, args.rows, [PLAIN, *args.losses]) for run in args.runs}
    record = {"split": args.split, "all": summary(list(runs.values()))}
    record["runs"] = {name: summary([run]) for name, run in runs.items()}
    write_record(record, args.out, [args.work / f"{run}-{args.losses[-1]}" for run in runs])


if __name__ == "__main__":
    main()

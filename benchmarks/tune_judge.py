"""Whether a judge gains from a table's own rows: python benchmarks/tune_judge.py DATA WRITTEN

The judge's upper layers are tuned on 300 rows of E2E, against copies with a cell changed, or with two cells swapped.
WRITTEN is what the task e2e-facts-0 wrote for the validation inputs. It prints each set's AUC before and after.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from corpora import Rows, attributes, e2e, sample
from fact_tasks import _values, e2e_references
from fit_verdicts import MADE_UP, lines, written
from sklearn.metrics import roc_auc_score

from graftlm.facts.lexicon import Lexicon
from graftlm.facts.words import sentence_spans, states
from graftlm.verdict.checker import Checker
from graftlm.verdict.evidence import Evidence
from graftlm.verdict.judges.classifier import Classifier
from graftlm.verdict.judges.deberta import PackedDeberta
from graftlm.verdict.judges.panel import Panel
from graftlm.verdict.wording import passages_of

ROWS, LAYERS, BATCH, RATE = 300, 3, 16, 2e-5


def training_pairs(data: Path) -> list[tuple[str, str, bool]]:
    """A row supports a sentence of its own text, and no longer does once a value that the sentence quotes is gone."""
    values, rng, pairs = _values(data), random.Random(0), []
    for row in sample(e2e(data, "train"), ROWS):
        cells, sentence = attributes(row["mr"]), row["ref"][slice(*rng.choice(sentence_spans(row["ref"])))]
        if quoted := [key for key in cells if states(sentence, cells[key])]:
            key = rng.choice(quoted)
            other = rng.choice([other for other in cells if cells[other] != cells[key]])
            changed = {key: rng.choice([value for value in values[key] if value != cells[key]])}
            swapped = {key: cells[other], other: cells[key]}
            for change in ({}, rng.choice([changed, changed, swapped])):
                evidence = "".join(passages_of(Evidence(cells | change).row, [], True)).strip()
                pairs.append((evidence, sentence, not change))
    rng.shuffle(pairs)
    return pairs


def tune(judge: Classifier, pairs: list[tuple[str, str, bool]]) -> None:
    dtype, model = judge.model.dtype, judge.model.float().requires_grad_(False)
    parts = torch.nn.ModuleList([*model.deberta.encoder.layer[-LAYERS:], model.pooler, model.classifier])
    optimizer = torch.optim.AdamW(parts.requires_grad_(True).parameters(), RATE)
    for start in range(0, len(pairs), BATCH):
        evidence, claims, labels = map(list, zip(*pairs[start : start + BATCH], strict=True))
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            logits = model(**judge.tokenizer(evidence, claims, padding=True, return_tensors="pt")).logits
        supported = logits.float().softmax(1)[:, judge.classes[0]]
        torch.nn.functional.binary_cross_entropy(supported, torch.tensor(labels).float()).backward()
        optimizer.step()
        optimizer.zero_grad()
    judge.packed = PackedDeberta(model.requires_grad_(False).to(dtype), judge.longest)


def auc(rows: Rows) -> float:
    checker = Checker(Lexicon(english=True))
    scores = [checker(row["text"], Evidence(row["source"])).score for row in rows]
    return round(roc_auc_score([row["faithful"] for row in rows], scores), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/results.md describes")
    parser.add_argument("written", type=Path)
    arguments = parser.parse_args()
    sets = {
        "written": written(arguments.written),
        "references": e2e_references(arguments.data, "validation", 100),
        "other tables": [row for row in lines(MADE_UP) if row["english"]],
    }
    before = {name: auc(rows) for name, rows in sets.items()}
    tune(Panel().for_texts("english"), training_pairs(arguments.data))
    print(json.dumps({"before": before, "after": {name: auc(rows) for name, rows in sets.items()}}))


if __name__ == "__main__":
    main()

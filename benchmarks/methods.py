"""Runs each method once on real data: python benchmarks/methods.py DATA RUN...

The runs are a few minutes each on one core. They show that a method learns from its inputs, not how well it can.
"""

import argparse
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from corpora import ATTRIBUTES, Rows, attributes, e2e, e2e_examples, jsonl, sample
from harness import DISTILGPT2, RESULTS, SMALL, texts_of, write_record

import graftlm
from graftlm.evaluation.metrics import metrics

SCORED, VALID, REFERENCES = 60, 40, 3


def load(data: Path, task: str, split: str) -> tuple[Rows, str]:
    """A task's rows and its target column."""
    if task.startswith("e2e"):
        rows = e2e(data, split) if split == "train" else e2e_examples(data, split)
        columns = {"e2e-columns": ATTRIBUTES, "e2e-food": ("food",)}.get(task)
        if columns:
            rows = [{key: attributes(row["mr"]).get(key, "") for key in columns} | {"ref": row["ref"]} for row in rows]
        return [row for row in rows if task != "e2e-food" or row["food"]], "ref"
    rows = jsonl(data, task, split)
    if task == "dialogue":
        rows = [row | {"history": "\n".join(row["history"].split("\n")[-3:])} for row in rows]
    return rows, {"multi30k": "en", "dialogue": "reply"}.get(task, "summary")


@dataclass(frozen=True)
class Trial:
    task: str
    rows: int
    settings: dict[str, Any]
    decoding: dict[str, Any] = field(default_factory=lambda: {"beams": 1})
    unpaired: int = 0


SCRATCH = SMALL | {"method": "transformer"}
UNTIED = SCRATCH | {"share_embeddings": False}
GERMAN = {"source_model": "distilbert/distilbert-base-german-cased"}
VECTORS = {"kinds": {"label": {"read": False, "vectors": 1}}, "new_lr": 1e-3, "lr": 3e-4}
ENCODED = {"source_offset": 0, "lr": 1e-4}
FUSED = SMALL | {"kinds": VECTORS["kinds"], "layers": 1, "batch_size": 6, "dropout": 0.0}
CHANNEL = SMALL | {"method": "noisy-channel", "epochs": 2, "candidates": 12, "channel_vocabulary": 2000}
NEWS = {"max_source_tokens": 128, "max_target_tokens": 64, "batch_size": 4}
COPY = NEWS | {"copy_head": True}
SUMMARY = {"beams": 1, "no_repeat_ngram": 3, "min_new_tokens": 25, "max_new_tokens": 64}
PAPER = {"layer_decay": 1.3, "label_smoothing": 0.1, "schedule": "triangular", "adam_beta2": 0.998, "source_offset": 0}

TRIALS = {
    "psa-one-vector": Trial("e2e-food", 640, VECTORS | PAPER | {"lr": 1e-3}),
    "psa-new-encoder": Trial(
        "e2e", 800, {"text_encoder": "new", "encoder_layers": 1, "source_offset": 0, "tune": "frozen"}
    ),
    "context-attn": Trial("e2e-columns", 720, VECTORS | {"method": "context-attn"}),
    "context-attn-reference": Trial("e2e-columns", 720, VECTORS | {"method": "context-attn", "wiring": "reference"}),
    "repr": Trial("multi30k", 1600, {"method": "repr", "layers": 1, "batch_size": 16}),
    "psa-translation": Trial("multi30k", 1000, {}),
    "psa-translation-new-encoder": Trial("multi30k", 1000, ENCODED | {"text_encoder": "new", "encoder_layers": 1}),
    "psa-translation-bert": Trial("multi30k", 1000, ENCODED | {"kinds": {"text": {"model": GERMAN["source_model"]}}}),
    "transformer": Trial("multi30k", 3200, UNTIED | {"epochs": 3}),
    "src-elmo": Trial("multi30k", 3200, UNTIED | GERMAN | {"source_lm": "elmo", "epochs": 3}),
    "src-elmo-shdemb": Trial("multi30k", 3200, SCRATCH | GERMAN | {"source_lm": "elmo", "epochs": 3}),
    "src-ft": Trial("multi30k", 3200, UNTIED | GERMAN | {"source_lm": "ft", "epochs": 3}),
    "tgt-elmo": Trial("multi30k", 3200, UNTIED | {"target_lm": "elmo", "epochs": 3}),
    "tgt-ft": Trial("multi30k", 3200, UNTIED | {"target_lm": "ft", "lr": 5e-5, "epochs": 3}),
    "simple-fusion": Trial("e2e-columns", 1200, FUSED | {"method": "simple-fusion"}),
    "simple-fusion-postnorm": Trial("e2e-columns", 1200, FUSED | {"method": "simple-fusion", "combine": "postnorm"}),
    "simple-fusion-mlp": Trial("e2e-columns", 1200, FUSED | {"method": "simple-fusion", "combine": "mlp"}),
    "shallow-fusion": Trial("e2e-columns", 1200, FUSED | {"method": "shallow-fusion"}),
    "deep-fusion": Trial("e2e-columns", 1200, FUSED | {"method": "deep-fusion"}),
    "cold-fusion": Trial("e2e-columns", 1200, FUSED | {"method": "cold-fusion"}),
    "noisy-channel": Trial("multi30k", 3200, CHANNEL, {}),
    "noisy-channel-online": Trial("multi30k", 3200, CHANNEL | {"search": "online"}, {}),
    "noisy-channel-latent": Trial("multi30k", 3200, CHANNEL | {"search": "latent"}, {}),
    "noisy-channel-labels": Trial("e2e-columns", 1600, CHANNEL, {}),
    "zero-shot": Trial("cnndm", 100, NEWS | {"method": "zero-shot", "cue": "TL;DR:"}, {"seed": 0}),
    "zero-shot-search": Trial(
        "tldr", 100, NEWS | {"method": "zero-shot", "cue_search": True, "cue_rows": 12, "cue_swaps": 4}, {"seed": 0}
    ),
    "multi-input": Trial("dialogue", 400, {"method": "multi-input", "turns": "history"}),
    "single-input": Trial("dialogue", 400, {"method": "prefix", "turns": "history"}),
    "copy-transformer": Trial("cnndm", 2000, SCRATCH | COPY | {"batch_size": 8}, SUMMARY),
    "psa-bottom-up": Trial("cnndm", 200, NEWS | {"bottom_up": True, "lr": 1e-4, "new_lr": 1e-3}, SUMMARY),
    "context-attn-copy": Trial("cnndm", 200, COPY | {"method": "context-attn", "encoder_layers": 1}, SUMMARY),
    "repr-copy": Trial("cnndm", 240, COPY | {"method": "repr", "layers": 1}, SUMMARY),
    "no-back-translation": Trial("multi30k", 1600, SCRATCH | {"epochs": 2}),
    "back-translation": Trial("multi30k", 1600, SCRATCH | {"epochs": 2, "unpaired_tag": False}, unpaired=800),
    "back-translation-iterated": Trial(
        "multi30k", 1600, SCRATCH | {"epochs": 2, "unpaired_search": "sample", "unpaired_rounds": 2}, unpaired=800
    ),
}


def as_list(cell: str | list[str]) -> list[str]:
    return [cell] if isinstance(cell, str) else cell


def overlap(name: str, texts: list[str], references: list[list[str]]) -> list[float]:
    """The score, and the score when each row gets the text that the next row's inputs gave."""
    metric = metrics[name]()
    return [metric.score(metric.counts(outputs, references).sum(0)) for outputs in (texts, texts[1:] + texts[:1])]


def run(data: Path, trial: Trial, split: str) -> dict[str, Any]:
    def few(rows: Rows) -> Rows:
        return [row | {target: as_list(row[target])[:REFERENCES]} for row in rows]

    rows, target = load(data, trial.task, "train")
    rows = sample(rows, trial.rows + 2 * trial.unpaired)
    rows, spare = rows[: trial.rows], rows[trial.rows :]
    unpaired = [{target: row[target]} for row in spare[: trial.unpaired]]
    if trial.settings.get("unpaired_rounds"):
        unpaired += [row | {target: ""} for row in spare[trial.unpaired :]]
    valid = few(sample(load(data, trial.task, "validation")[0], VALID))
    settings = {"lm": DISTILGPT2, "epochs": 1, "summary_rows": 0, "validate_every": 10**6} | trial.settings
    start = time.perf_counter()
    model = graftlm.train(rows, target, valid=valid, unpaired=unpaired or None, for_facts=False, lean=False, **settings)
    seconds = time.perf_counter() - start

    examples = sample(load(data, trial.task, split)[0], SCORED, seed=1)
    references = [as_list(row[target]) for row in examples]
    inputs = [{key: row[key] for key in model.inputs} for row in examples]
    losses = []
    for ordered in (inputs, inputs[1:] + inputs[:1]):
        table = few([cells | {target: row[target]} for cells, row in zip(ordered, examples, strict=True)])
        losses.append(math.log(model.evaluate(table, metric="perplexity")["metrics"]["perplexity"]))
    texts = texts_of(model, inputs, **trial.decoding)
    metric = "rouge1" if target == "summary" else "bleu"
    record = {"task": trial.task, "split": split, "rows": trial.rows, "unpaired": trial.unpaired, "settings": settings}
    record |= {"loss": losses, "metric": metric, "score": overlap(metric, texts, references)}
    if trial.settings.get("bottom_up"):
        model._model.method.selector = None
        record["score_without_selection"] = overlap(metric, texts_of(model, inputs, **trial.decoding), references)
    shown = [[" | ".join(filter(None, row.values()))[:120], text] for row, text in zip(inputs[:4], texts, strict=False)]
    record |= {"decoding": model.decoding | trial.decoding, "stages": model._model.record["stages"], "samples": shown}
    return record | {"distinct_texts": len(set(texts)), "training_seconds": seconds, "threads": torch.get_num_threads()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/results.md describes")
    parser.add_argument("runs", nargs="+", choices=TRIALS)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--results", type=Path, default=RESULTS / "methods")
    arguments = parser.parse_args()
    for name in arguments.runs:
        write_record(run(arguments.data, TRIALS[name], arguments.split), arguments.results / f"{name}.json")


if __name__ == "__main__":
    main()

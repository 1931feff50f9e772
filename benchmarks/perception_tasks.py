"""Tasks for models that already see and hear. Each trains with no settings, and starts with an empty cache."""

import os
import random
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from corpora import Rows, jsonl, sample, unpack, write_jsonl
from harness import Run, texts_of

import graftlm

COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "pink", "orange", "purple")
ADDITIONS = ("next to a horse", "near a red car", "holding an umbrella", "on a birthday", "after winning a prize")


@contextmanager
def _cost() -> Iterator[dict[str, float]]:
    """The peak is the process's, so run one task at a time."""
    cost, wall, cpu = dict[str, float](), time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRAFTLM_CACHE=cache):
        yield cost
    cost |= {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    cost |= {"threads": torch.get_num_threads(), "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def _photos(run: Run, count: int, captions: int) -> tuple[Path, Rows, Rows]:
    rows = sample(jsonl(run.data, "captions", "train"), count)
    train = [row | {"captions": row["captions"][:captions]} for row in rows]
    return unpack(run.data, "captions", run.work), train, run.scored(jsonl(run.data, "captions", run.split))


def _caption_scores(texts: list[str], examples: Rows) -> dict[str, Any]:
    rows = [{"text": text, "captions": row["captions"]} for text, row in zip(texts, examples, strict=True)]
    report = graftlm.measure(rows, output="text", target="captions", metric=["bleu", "cider"])
    samples = [[row["image"], text] for row, text in zip(examples[:8], texts, strict=False)]
    return {key: report[key] for key in ("examples", "metrics", "intervals")} | {"samples": samples}


def photos(run: Run, count: int, captions: int) -> dict[str, Any]:
    folder, train, examples = _photos(run, count, captions)
    with _cost() as cost:
        model = run.train(f"photos-{count}", write_jsonl(train, folder / f"train-{count}.jsonl"), "captions")
    texts = texts_of(model, [{"image": folder / row["image"]} for row in examples])
    return {"training": cost, **_caption_scores(texts, examples)}


def altered_captions(folder: Path, examples: Rows) -> Rows:
    """Each photo's first caption, and three kinds of wrong ones that are made from its captions by rule."""
    rng, rows = random.Random(0), []
    for row, other in zip(examples, [*examples[1:], examples[0]], strict=True):
        own, said = row["captions"], " ".join(row["captions"]).lower()
        texts = {"The caption": own[0], "Another photo's": other["captions"][0]}
        texts["With something added"] = f"{own[0].rstrip(' .')} {rng.choice(ADDITIONS)} ."
        if found := next(((text, f" {name} ") for text in own for name in COLOURS if f" {name} " in text), None):
            wrong = rng.choice([name for name in COLOURS if name not in said])
            texts["With a wrong colour"] = found[0].replace(found[1], f" {wrong} ", 1)
        rows += [{"image": folder / row["image"], "kind": kind, "text": text} for kind, text in texts.items()]
    return rows


def picture_verdicts(run: Run) -> dict[str, Any]:
    folder, _, examples = _photos(run, 0, 0)
    rows = altered_captions(folder, examples)
    passes = defaultdict(list)
    for row, checked in zip(rows, graftlm.check(rows, "text", input="image"), strict=True):
        passes[row["kind"]].append(checked["verdict"] == "pass")
    return {"kinds": {kind: {"texts": len(found), "passed": 100 * np.mean(found)} for kind, found in passes.items()}}

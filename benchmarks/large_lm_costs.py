"""The parts of large_lm.py that measure the memory and the time of whole runs, each in a new process."""

import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import random_inputs
from corpora import Rows, e2e, e2e_examples, in_columns, sample, write_csv
from large_lm_setup import Bench, in_turns
from large_lm_speed import OneText, loaded
from speed_decoding import Work, row_of, writer_of
from speed_memory import apart, status_bytes
from tables import RIVALS
from usage import usage_of

import graftlm
from graftlm.core.paths import cache_folder
from graftlm.storage.folder import MANIFEST, read_manifest
from graftlm.training.loop.step import TrainStep
from graftlm.training.loop.trainer import Trainer

GRAFTLM = (sys.executable, "-m", "graftlm")
USER_ERROR = 2
TABLE_ROWS, TEXT_TOKENS = 16, 32
BATCH, STEPS_IN_EPOCH, VALID_ROWS = 10, 6, 16  # A batch of restaurants has about 900 tokens.
LORA = {"tune": "lora", "tune_layers": 12, "batch_size": BATCH, "seed": 0}
SHAPE_WORKS = (OneText("writing", 32, 17, False), OneText("reading", 128, 1))


@contextmanager
def new_cache(work: Path) -> Iterator[None]:
    """A cache with no rounded weights. It has the compiled kernel, as an installed wheel would."""
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        for library in cache_folder().rglob("kernel-*.so"):
            (copy := scratch / library.relative_to(cache_folder())).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
        with mock.patch.dict(os.environ, GRAFTLM_CACHE=scratch):
            yield


def typical(run: Callable[[], dict[str, float]], repeats: int) -> dict[str, float]:
    runs = [run() for _ in range(repeats)]
    return {key: median(each[key] for each in runs) for key in runs[0]}


def restaurants(bench: Bench, split: str, count: int) -> Rows:
    return list(map(in_columns, sample(e2e(bench.data, split), count)))


def default_model(bench: Bench) -> Path:
    """It has the defaults for a table of facts, such as steered beams, but only one update."""
    if not ((folder := bench.models / f"{Path(bench.lm).name}-restaurants") / MANIFEST).exists():
        brief = {"steps": 1, "batch_size": 1, "valid_share": 0, "summary_rows": 0, "ground": False}
        graftlm.train(restaurants(bench, "train", 100), "ref", folder, lm=bench.lm, overwrite=True, quiet=True, **brief)
    return folder


def four_tokens(bench: Bench, form: str) -> dict[str, float]:
    """The text is streamed, so that the first output is the first token."""
    cell = "article=" + row_of(*bench.articles.prompts(Work(1, 32, 1, 4)))["article"]
    search = ["--stream", "--beams", 1, "--min-new-tokens", 4, "--max-new-tokens", 4]
    return usage_of(*GRAFTLM, "generate", bench.subject.folder, cell, *search, "--quantize", form)


def starts(bench: Bench) -> dict[str, Any]:
    record, model = {}, bench.subject.folder
    for form in bench.forms:
        with new_cache(bench.work):
            first = four_tokens(bench, form)
            record[form] = {"first": first, "second": typical(partial(four_tokens, bench, form), bench.repeats)}
        words = bench.llama.bench_command(bench.gguf(RIVALS[form]), {"-pg": "32,3", "-r": 1, "start": "--no-warmup"})
        record[form]["llama.cpp"] = typical(partial(usage_of, *words), bench.repeats)
    table = write_csv(restaurants(bench, "train", 100), bench.work / "restaurants.csv")
    mistakes = {
        "generate": ["generate", model, "artcle=text"],
        "train": ["train", table, "--target", "reff", "--lm", bench.lm, "--out", bench.work / "never"],
    }
    runs = {name: partial(usage_of, *GRAFTLM, *words, status=USER_ERROR) for name, words in mistakes.items()}
    return record | {"misspelled": {name: typical(run, bench.repeats) for name, run in runs.items()}}


def memory(bench: Bench) -> dict[str, Any]:
    """The model has not learned where a text ends, so its texts get the length of a usual one."""
    model, record = default_model(bench), {}
    rows = list(map(in_columns, sample(e2e_examples(bench.data, "validation"), TABLE_ROWS)))
    rows = [{name: cell for name, cell in row.items() if name != "ref"} for row in rows]
    inputs = {
        "row": [f"{name}={cell}" for name, cell in rows[0].items() if cell],
        "table": ["--data", write_csv(rows, bench.work / "new.csv")],
    }
    for form in bench.forms:
        four_tokens(bench, form)  # If the LM has yet to be rounded, that is done now.
        for name, words in inputs.items():
            command = [*GRAFTLM, "generate", model, *words, "--quantize", form, "--max-new-tokens", TEXT_TOKENS]
            judges = {"verdicts": ["--check"], "no judge": []}
            record.setdefault(form, {})[name] = {key: usage_of(*command, *flags) for key, flags in judges.items()}
    return record | {"decoding": read_manifest(model)["model"]["decoding"]}


def timed_training(rows: Rows, target: str, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """It needs a process of its own. The epochs' time includes their validations, and the run's its imports."""
    calls: dict[str, list[dict[str, float]]] = {"fit": [], "__call__": []}
    tokens = []

    def timed(owner: type, name: str) -> Any:
        def call(self: Any, argument: Any) -> Any:
            start, cpu = time.perf_counter(), time.process_time()
            result = method(self, argument)
            calls[name].append({"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu})
            tokens.extend([sum(sample.length for sample in argument)] if owner is TrainStep else [])
            return result

        method = getattr(owner, name)
        return mock.patch.object(owner, name, call)

    start = time.perf_counter()
    with timed(Trainer, "fit"), timed(TrainStep, "__call__"):
        graftlm.train(rows, target, out, overwrite=True, quiet=True, **settings)
    manifest = read_manifest(out)
    return {
        "gb": status_bytes("VmHWM") / 1e9,
        "run": {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time()},
        "epochs": calls["fit"][0],
        "steps": [step | {"tokens": count} for step, count in zip(calls["__call__"], tokens, strict=True)],
        "history": manifest["training"]["stages"][0]["history"],
        "quantize": manifest["model"].get("quantize"),
    }


def training(bench: Bench, quantize: str = "auto", **others: Any) -> dict[str, Any]:
    rows, valid = restaurants(bench, "train", BATCH * STEPS_IN_EPOCH), restaurants(bench, "validation", VALID_ROWS)
    settings = LORA | others | {"lm": bench.lm, "quantize": quantize, "valid": valid, "epochs": 2}
    return apart(timed_training, rows, "ref", bench.models / f"{Path(bench.lm).name}-trained-{quantize}", settings)


def export(bench: Bench) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        return {str(bits): exported(bench.subject.folder, Path(scratch, str(bits)), bits) for bits in (16, 8)}


def exported(model: Path, out: Path, bits: int) -> dict[str, float]:
    return usage_of(*GRAFTLM, "export", model, "--out", out, "--format", "gguf", "--bits", bits)


def shape(bench: Bench, name: str) -> dict[str, Any]:
    """An LM of that shape with random weights, and texts of random words. All its files are removed afterwards."""
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        work, draws = Path(scratch), random.Random(0)
        lm, data = random_inputs.save_large_lm(name, work / name), random_inputs.save_data(work / "data", work)
        bench = replace(bench, data=data, work=work, lm=lm)
        lengths = {"article": 62, "summary": 22}
        rows = [
            {column: " ".join(draws.choices(random_inputs.WORDS, k=words)) for column, words in lengths.items()}
            for _ in range(3 * BATCH)
        ]
        settings = LORA | {
            "lm": lm,
            "input": "article:text",
            "steps": 3,
            "valid_share": 0,
            "for_facts": False,
            "summary_rows": 0,
            "decoding": {"check": False},
        }
        with new_cache(work):  # The model that this trains is the subject of all that follows.
            record = {"training": apart(timed_training, rows, "summary", bench.models / name, settings)}
        record["export"] = exported(bench.subject.folder, work / "export", 8)
        with new_cache(work):
            for form in bench.forms:
                record[form] = {start: four_tokens(bench, form) for start in ("first", "second")}
            return record | shape_speeds(bench, work / "export" / "model.gguf")


def shape_speeds(bench: Bench, gguf: Path) -> dict[str, Any]:
    """llama.cpp runs the export in Q8_0, with its default settings."""
    writers, record = {form: writer_of(loaded(bench.subject, form)) for form in bench.forms}, {}
    for work in SHAPE_WORKS:
        engines = {f"graftlm {form}": work.timer(write, bench.articles) for form, write in writers.items()}
        engines["llama.cpp Q8_0"] = partial(bench.llama.seconds, gguf, work.flags)
        record[work.name] = in_turns(engines, bench.repeats) | {"tokens": work.counted}
    return record

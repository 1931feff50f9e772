"""What a user waits for on a laptop: default runs beside `inspect`'s estimate, `evaluate`, and rows one at a time.

python benchmarks/laptop.py DATA PART... [--before SRC] [--limit N]

Each figure comes from a new process, on Linux. SRC is the src folder of an earlier graftlm to measure beside this one.
"""

import argparse
import csv
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from corpora import attributes, e2e, e2e_examples, in_columns, sample, write_csv, write_jsonl

RESULTS = Path(__file__).parent / "results"
ONE_AT_A_TIME = """
import json, sys, time, graftlm
model, rows = graftlm.load(sys.argv[1], device="cpu"), [json.loads(line) for line in open(sys.argv[2])]
if sys.argv[3] == "without drafts":
    model._runtime.backend.drafters.clear()
began = time.perf_counter()
texts = [model.generate(row, beams=1, quiet=True).text for row in rows]
print(json.dumps({"seconds": time.perf_counter() - began, "texts": texts}))
"""


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    before: Path | None
    limit: int | None

    def python(self, *words: Any, before: bool = False) -> tuple[str, dict[str, float]]:
        """Returns what the process printed, with its time and its peak memory."""
        began, env = time.perf_counter(), os.environ | ({"PYTHONPATH": str(self.before)} if before else {})
        with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, env=env) as child:
            printed, (_, status, used) = child.stdout.read(), os.wait4(child.pid, 0)
        assert not status, words
        seconds = {"seconds": time.perf_counter() - began, "cpu_seconds": used.ru_utime + used.ru_stime}
        return printed, seconds | {"gb": used.ru_maxrss * 1024 / 1e9}

    def graftlm(self, *words: Any, before: bool = False) -> tuple[str, dict[str, float]]:
        return self.python("-m", "graftlm", *words, before=before)

    def e2e(self, rows: int) -> list[Any]:
        table = write_csv(list(map(in_columns, sample(e2e(self.data, "train"), rows))), self.work / f"e2e-{rows}.csv")
        return [table, "--target", "ref"]

    def products(self) -> list[Any]:
        """The shop's export as it comes, with no pictures beside it."""
        with lzma.open(self.data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
            rows = [{key: cell for key, cell in row.items() if "image" not in key} for row in csv.DictReader(file)]
        return [write_csv(rows, self.work / "products.csv"), "--target", "description", "--strip-html"]

    def model(self, name: str, *words: Any) -> Path:
        if not (self.work / name / "graftlm.json").exists():
            self.graftlm("train", *words, "--set", "summary_rows=0", "--out", self.work / name)
        return self.work / name

    def sides(self) -> dict[str, bool]:
        return ({"before": True} if self.before else {}) | {"now": False}


def default_run(name: str, table: Callable[[Bench], list[Any]], more: list[str], bench: Bench) -> dict[str, Any]:
    words, out = [*table(bench), *more], bench.work / name
    estimate = json.loads(bench.graftlm("inspect", *words, "--json")[0])["estimate"]
    used = bench.graftlm("train", *words, "--out", out, "--overwrite")[1]
    return {
        "estimate": estimate,
        **used,
        "stages": json.loads((out / "graftlm.json").read_bytes())["training"]["stages"],
    }


def evaluate(bench: Bench) -> dict[str, Any]:
    plain = ["--lm", "distilbert/distilgpt2", "--tune", "full", "--epochs", 1, "--set", "for_facts=false"]
    model, examples = bench.model("distilgpt2", *bench.e2e(300), *plain), e2e_examples(bench.data, "test")
    table = write_jsonl(
        list(map(in_columns, sample(examples, bench.limit or len(examples)))), bench.work / "test.jsonl"
    )
    record = {}
    for side, before in bench.sides().items():
        printed, used = bench.graftlm("evaluate", model, table, "--json", before=before)
        record[side] = used | {
            key: json.loads(printed)[key] for key in ("examples", "metrics", "input_use", "intervals")
        }
    return record


def one_at_a_time(name: str, more: list[str], bench: Bench) -> dict[str, Any]:
    model, examples = (
        bench.model(name, *bench.e2e(300), *more),
        sample(e2e_examples(bench.data, "test"), bench.limit or 200),
    )
    table = write_jsonl([attributes(row["mr"]) for row in examples], bench.work / "rows.jsonl")
    sides = bench.sides() | ({} if bench.before else {"without drafts": False})
    runs = {
        side: json.loads(bench.python("-c", ONE_AT_A_TIME, model, table, side, before=before)[0])
        for side, before in sides.items()
    }
    return {
        side: {"seconds": run["seconds"], "same_texts": sum(map(str.__eq__, run["texts"], runs["now"]["texts"]))}
        for side, run in runs.items()
    }


def busy(bench: Bench) -> dict[str, Any]:
    """Six updates beside three programs that never rest."""
    words = [
        *bench.e2e(48),
        "--steps",
        6,
        "--tune",
        "lora",
        "--lm",
        "distilbert/distilgpt2",
        "--set",
        "for_facts=false",
    ]
    words += ["--set", "summary_rows=0", "--out", bench.work / "busy", "--overwrite"]
    others, record = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)], {}
    try:
        for side, before in bench.sides().items():
            bench.graftlm("train", *words, before=before)
            record[side] = json.loads((bench.work / "busy" / "graftlm.json").read_bytes())["training"]["seconds"]
    finally:
        for other in others:
            other.kill()
            other.wait()
    return record


PARTS = {
    "e2e-300": partial(default_run, "e2e-300", lambda bench: bench.e2e(300), []),
    "e2e-1000": partial(default_run, "e2e-1000", lambda bench: bench.e2e(1000), []),
    "products": partial(default_run, "products", Bench.products, []),
    "minutes": partial(default_run, "minutes", lambda bench: bench.e2e(1000), ["--minutes", "3"]),
    "evaluate": evaluate,
    "one-at-a-time": partial(one_at_a_time, "e2e-300", []),
    "one-at-a-time-full": partial(one_at_a_time, "e2e-300-full", ["--tune", "full"]),
    "busy": busy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/results.md describes")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--limit", type=int, help="of the examples that are evaluated or written")
    parser.add_argument("--work", type=Path, help="keeps the models, and reuses those that it holds")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := args.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for part in args.parts:
            record = PARTS[part](Bench(args.data, work, args.before, args.limit))
            record = {"threads": int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))} | record
            (args.results / f"laptop-{part}.json").write_text(text := json.dumps(record, indent=1) + "\n")
            print(text)


if __name__ == "__main__":
    main()

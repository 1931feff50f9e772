"""Whole default runs beside `inspect`'s estimate, each in a new process, on Linux.

python benchmarks/laptop.py DATA PART...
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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from corpora import e2e, in_columns, sample, write_csv
from harness import RESULTS, write_record
from prose_works import SMALL


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path

    def graftlm(self, *words: Any) -> tuple[str, dict[str, float]]:
        """Returns what the command printed, with its time and its peak memory."""
        began, command = time.perf_counter(), [sys.executable, "-m", "graftlm", *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            printed, (_, status, used) = child.stdout.read(), os.wait4(child.pid, 0)
        assert not status, words
        seconds = {"seconds": time.perf_counter() - began, "cpu_seconds": used.ru_utime + used.ru_stime}
        return printed, seconds | {"gb": used.ru_maxrss * 1024 / 1e9}

    def e2e(self, rows: int) -> list[Any]:
        table = write_csv(list(map(in_columns, sample(e2e(self.data, "train"), rows))), self.work / f"e2e-{rows}.csv")
        return [table, "--target", "ref"]

    def products(self) -> list[Any]:
        """The shop's export as it comes, with no pictures beside it."""
        with lzma.open(self.data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
            rows = [{key: cell for key, cell in row.items() if "image" not in key} for row in csv.DictReader(file)]
        flags = ["--target", "description", "--strip-html", "--lm", SMALL]  # prose.py measures the default on it.
        return [write_csv(rows, self.work / "products.csv"), *flags]


def default_run(bench: Bench, words: list[Any], out: Path) -> dict[str, Any]:
    estimate = json.loads(bench.graftlm("inspect", *words, "--json")[0])["estimate"]
    return {"estimate": estimate, **bench.graftlm("train", *words, "--out", out)[1]}


PARTS = {"e2e-300": partial(Bench.e2e, rows=300), "products": Bench.products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.data, Path(scratch))
        for part in args.parts:
            record = default_run(bench, PARTS[part](bench), model := bench.work / part)
            write_record(record, args.results / f"laptop-{part}.json", [model])


if __name__ == "__main__":
    main()

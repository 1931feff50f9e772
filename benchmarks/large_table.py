"""Memory and preparation time at ten times the rows, on Linux: python benchmarks/large_table.py DATA"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from corpora import attributes, e2e
from harness import GPT2, RESULTS, write_record
from speed_memory import apart, status_bytes

import graftlm
from graftlm.training import run

ROWS = (100_000, 1_000_000)


def write_rows(data: Path, path: Path, count: int) -> None:
    """E2E's rows over and over, each with facts and a price that no other row has."""
    rows = [(row["mr"], attributes(row["mr"]).get("food", ""), row["ref"]) for row in e2e(data, "train")]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["facts", "food", "price", "text"])
        for index in range(count):
            facts, food, text = rows[index % len(rows)]
            writer.writerow([f"{facts}, branch[{index}]", food, f"{index / 100:.2f}", text])


def _peak() -> float:
    return status_bytes("VmHWM") / 1e6


def measure(table: Path, lm: Path, work: Path) -> dict[str, float]:
    """Preparation is all that comes before the model is built. The peak is that of the whole run, with 20 updates."""
    os.environ["GRAFTLM_CACHE"] = str(work / "cache")
    train, marks, build = graftlm.train, [], run.build

    def mark(*arguments: Any) -> Any:
        marks.append((time.process_time(), _peak()))
        return build(*arguments)

    start = time.process_time()
    with mock.patch.object(run, "build", mark):
        train(table, "text", work / "model", lm=lm, steps=20, summary_rows=0, overwrite=True)
    return {
        "preparation_cpu_seconds": marks[0][0] - start,
        "preparation_peak_megabytes": marks[0][1],
        "peak_megabytes": _peak(),
        "file_megabytes": table.stat().st_size / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/results.md describes")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments, record = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        # GPT-2's tokenizer on a tiny model, whose own memory cannot hide that of the rows.
        config = transformers.AutoConfig.from_pretrained(GPT2, n_layer=2, n_head=2, n_embd=32)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(work / "lm")
        transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(work / "lm")
        for count in ROWS:
            write_rows(arguments.data, work / "rows.csv", count)
            record[str(count)] = apart(measure, work / "rows.csv", work / "lm", work)
    write_record(record, arguments.results / "large-table.json")


if __name__ == "__main__":
    main()

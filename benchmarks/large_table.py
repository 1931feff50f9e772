"""Costs at ten times the rows, on Linux: python benchmarks/large_table.py DATA [--part NAME] [--format SUFFIX]"""

import argparse
import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from corpora import attributes, e2e
from harness import GPT2, RESULTS, write_record
from provenance import models_in
from speed_memory import apart, status_bytes

import graftlm
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import write_table
from graftlm.training import job
from graftlm.training.inspect import estimate

TRAINING_ROWS = (100_000, 1_000_000)
COMMAND_ROWS = (20_000, 200_000)
INSPECTED_ROWS = (20_000, 200_000, 2_000_000)
FORMATS = ("csv", "jsonl", "parquet")
GENERATE = ["generate", "{model}", "--data", "{table}", "--out", "{out}", "--beams", "1", "--max-new-tokens", "2"]
# The command reports its own peak, since the figure that a parent gets for a child includes the parent's memory.
RUN_AND_REPORT = "import sys, graftlm.cli; graftlm.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"


def write_rows(data: Path, path: Path, count: int) -> None:
    """Writes E2E's rows over and over, each with facts and a price that no other row has."""
    rows = [(row["mr"], attributes(row["mr"]).get("food", ""), row["ref"]) for row in e2e(data, "train")]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["facts", "food", "price", "text"])
        for index in range(count):
            facts, food, text = rows[index % len(rows)]
            writer.writerow([f"{facts}, branch[{index}]", food, f"{index / 100:.2f}", text])


def _peak() -> float:
    return status_bytes("VmHWM") / 1e6


def measure_training(table: Path, lm: Path, work: Path) -> dict[str, float]:
    """Preparation is all that comes before the model is built. The peak is that of the whole run, with 20 updates."""
    train, marks, build = graftlm.train, [], job.build

    def mark(*arguments: Any) -> Any:
        marks.append((time.process_time(), _peak()))
        return build(*arguments)

    start = time.process_time()
    with mock.patch.object(job, "build", mark):
        train(table, "text", work / "model", lm=lm, steps=20, summary_rows=0, overwrite=True)
    return {
        "preparation_cpu_seconds": marks[0][0] - start,
        "preparation_peak_megabytes": marks[0][1],
        "peak_megabytes": _peak(),
        "file_megabytes": table.stat().st_size / 1e6,
    }


def measure_inspect(table: Path, small: Path) -> dict[str, float]:
    """A small table goes first, so that imports are done. The timing trial is left out. The peer only parses."""
    with mock.patch.object(estimate, "_speeds", lambda *_: (1e11, 1e10)):
        graftlm.inspect(small, "text", quiet=True)
        start = time.perf_counter()
        rows = graftlm.inspect(table, "text", quiet=True)["rows"]
        seconds, start = time.perf_counter() - start, time.perf_counter()
    with table.open(encoding="utf-8", newline="") as file:
        assert sum(1 for _ in csv.DictReader(file)) == rows
    ratio = seconds / (time.perf_counter() - start)
    return {
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "times_dict_reader": ratio,
        "peak_megabytes": _peak(),
    }


def inspect_part(data: Path, work: Path) -> dict[str, Any]:
    write_rows(data, work / "small.csv", 6000)
    record = {}
    for count in INSPECTED_ROWS:
        write_rows(data, work / "rows.csv", count)
        record[str(count)] = apart(measure_inspect, work / "rows.csv", work / "small.csv")
    return record


def save_tiny_lm(tokenizer: Any, folder: Path) -> None:
    """The model is so small that its own memory cannot hide that of the rows."""
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": len(tokenizer)}
    config = transformers.GPT2Config(**sizes, bos_token_id=tokenizer.eos_token_id, eos_token_id=tokenizer.eos_token_id)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def training_part(data: Path, work: Path) -> dict[str, Any]:
    save_tiny_lm(transformers.AutoTokenizer.from_pretrained(GPT2), work / "lm")
    record = {}
    for count in TRAINING_ROWS:
        write_rows(data, work / "rows.csv", count)
        record[str(count)] = apart(measure_training, work / "rows.csv", work / "lm", work)
    return record


def generate_part(formats: list[str], data: Path, work: Path) -> dict[str, Any]:
    """Returns the command's peak memory in megabytes, by format and number of rows."""
    write_rows(data, work / "rows.csv", 1000)
    # With GPT-2's whole vocabulary, the logits would take hours, and their memory would flatter the ratio.
    lines = (work / "rows.csv").read_text("utf-8").splitlines()
    save_tiny_lm(transformers.AutoTokenizer.from_pretrained(GPT2).train_new_from_iterator(lines, 1000), work / "lm")
    graftlm.train(work / "rows.csv", "text", work / "model", lm=work / "lm", steps=2, summary_rows=0, overwrite=True)
    record: dict[str, Any] = {suffix: {} for suffix in formats}
    for count in COMMAND_ROWS:
        write_rows(data, work / "rows.csv", count)
        for suffix in formats:
            paths = {"model": work / "model", "table": work / f"table.{suffix}", "out": work / f"out.{suffix}"}
            write_table(read_table(work / "rows.csv", whole=False), paths["table"], {})
            words = [word.format(**paths) for word in GENERATE]
            printed = subprocess.check_output([sys.executable, "-c", RUN_AND_REPORT, *words], text=True)
            record[suffix][str(count)] = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", printed)[-1]) / 1e6
    return record


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["train", "inspect", "generate"]
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("--part", action="append", choices=parts, help="run only this part; repeatable")
    parser.add_argument("--format", action="append", choices=FORMATS, help="give generate only this format; repeatable")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        os.environ["GRAFTLM_CACHE"] = str(work / "cache")
        for part in arguments.part or parts:
            if part == "train":
                record, name = training_part(arguments.data, work), "large-table"
            elif part == "inspect":
                record, name = inspect_part(arguments.data, work), "large-table-inspect"
            else:
                formats = arguments.format or list(FORMATS)
                record, name = generate_part(formats, arguments.data, work), "large-table-generate"
            write_record(record, arguments.results / f"{name}.json", models_in(work))


if __name__ == "__main__":
    main()

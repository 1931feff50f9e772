"""Measures graftlm beside its peers, and prints the figures as tables.

pip install '.[bench]'
python benchmarks/speed.py DATA [--device cuda]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import speed_memory
import speed_report
from harness import RESULTS, write_record
from provenance import models_in
from speed_decoding import Subject, decoding
from speed_memory import apart
from speed_training import caption_seconds, e2e_rates

LMS = {"GPT-2": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
PARTS = ("decoding", "e2e", "captions", "memory", "growth")


def measure(part: str, lm: str, work: Path, args: argparse.Namespace) -> Any:
    if part == "e2e":
        return apart(e2e_rates, args.data, lm, args.device)
    if part == "captions":
        return apart(caption_seconds, args.data, work, lm, args.device)
    subject = Subject(args.data, work, lm)
    if part == "decoding":
        return apart(decoding, subject, args.device)
    if part == "growth":
        return [apart(speed_memory.growth, subject, rows, args.device) for rows in speed_memory.GROWTH_ROWS]
    return {name: apart(peak) for name, peak in speed_memory.peaks(subject, lm, work, args.device).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("--part", action="append", choices=PARTS, help="measure only this, and keep the other figures")
    parser.add_argument("--lm", action="append", choices=LMS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--work", type=Path, help="keeps the converted models, and reuses those that it holds")
    args = parser.parse_args()
    path = RESULTS / f"speed-{args.device}.json"
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        (work := args.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for part in args.part or PARTS:
            for name in args.lm or LMS:
                if name == "GPT-2" or part not in ("captions", "growth"):
                    record.setdefault(part, {})[name] = measure(part, LMS[name], work, args)
                    write_record(record, path, models_in(work))
    print(*speed_report.tables(record).values(), sep="\n\n")


if __name__ == "__main__":
    main()

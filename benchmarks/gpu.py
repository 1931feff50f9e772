"""Runs the device tests and the speed benchmark on a GPU, in parts that each have a time limit. It needs no network.

python benchmarks/gpu.py OUT [PART ...]

OUT gets each part's log and figures, and a summary.md of all the parts that it holds.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import speed_report
from tables import table

ROOT = Path(__file__).resolve().parents[1]
LIMIT = 570  # seconds
LMS = {"gpt2": "GPT-2", "smollm2": "SmolLM2-135M"}
# Compiling takes minutes, so whatever compiles has a part to itself.
TESTS = {"tests": "not compiled and not test_gpu_command", "tests-compiled": "compiled and not test_gpu_command"}
ENGINES = {
    "decoding": ["transformers", "graftlm plain", "graftlm static"],
    "compiled": ["graftlm compiled"],
    "peer-compiled": ["transformers compiled"],
}
BENCHMARKS = [*(f"{topic}-{lm}" for topic in (*ENGINES, "e2e", "memory") for lm in LMS), "captions-gpt2", "growth-gpt2"]
PARTS = [*TESTS, *BENCHMARKS]


def measure(part: str, work: Path, device: str, tiny: bool) -> dict[str, Any]:
    """A benchmark's figures, in the form of speed.py's record. Only the process of a part imports torch."""
    import random_inputs
    import speed_memory
    from speed_decoding import Subject, decoding
    from speed_training import caption_seconds, e2e_rates

    topic, _, short_name = part.rpartition("-")
    name = LMS[short_name]
    lm = random_inputs.save_lm(name, work / "random" / short_name, tiny)
    data = random_inputs.save_data(work / "data", work)
    if topic == "e2e":
        figures: Any = e2e_rates(data, lm, device)
    elif topic == "captions":
        figures = caption_seconds(data, work, lm, device, random_inputs.save_image_encoder(work / "encoder", tiny))
    elif topic == "memory":
        peaks = speed_memory.peaks(Subject(data, work, lm), lm, work, device, 1000 if tiny else speed_memory.VOCABULARY)
        figures = {row: peak() for row, peak in peaks.items()}
    elif topic == "growth":
        figures = [speed_memory.growth(Subject(data, work, lm), rows, device) for rows in speed_memory.GROWTH_ROWS]
    else:
        topic, figures = "decoding", decoding(Subject(data, work, lm), device, ENGINES[topic])
    return {topic: {name: figures}}


def measure_here(part: str, options: argparse.Namespace) -> None:
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"--device cuda needs a real one, and torch {torch.__version__} finds none.")
    record = {
        "hardware": torch.cuda.get_device_name() if options.device == "cuda" else "CPU",
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "figures": measure(part, options.work, options.device, options.tiny),
    }
    (options.work / "record.json").write_text(json.dumps(record), encoding="utf-8")


def command_of(part: str, work: Path, options: argparse.Namespace) -> list[Any]:
    if part in TESTS:
        device = [] if options.device == "cpu" else [f"--device={options.device}"]
        return [sys.executable, "-m", "pytest", ROOT / "tests" / "devices", "-vv", "-k", TESTS[part], *device]
    size = ["--tiny"] if options.tiny else []
    return [sys.executable, __file__, options.out, part, f"--device={options.device}", f"--work={work}", *size]


def run_within(limit: float, command: list[Any], log: Path, work: Path) -> str:
    """How the command ended. Its own children, such as compilers, end with it."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "GRAFTLM_CACHE": str(work / "cache")}
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        return "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_part(part: str, options: argparse.Namespace) -> bool:
    log, start = options.out / f"{part}.log", time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        outcome = run_within(options.limit, command_of(part, work, options), log, work)
        measured = outcome == "passed" and part not in TESTS
        record = json.loads((work / "record.json").read_text(encoding="utf-8")) if measured else {}
    setting = options.device + ", tiny" * (options.tiny and part not in TESTS)
    record |= {"outcome": outcome, "seconds": round(time.monotonic() - start), "setting": setting}
    (options.out / f"{part}.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    (options.out / "summary.md").write_text(summary(options.out), encoding="utf-8")
    print(f"{part}: {outcome} after {record['seconds']} s. Its log is {log}.", flush=True)
    return outcome == "passed"


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | {key: merged(first[key], value) if key in first else value for key, value in second.items()}


def summary(out: Path) -> str:
    rows, figures = [], {}
    for part in PARTS:
        if (path := out / f"{part}.json").exists():
            record = json.loads(path.read_text(encoding="utf-8"))
            rows.append(
                [part, record["outcome"], str(record["seconds"]), record["setting"], record.get("hardware", "")]
            )
            figures = merged(figures, record.get("figures", {}))
    outcomes = table(["Part", "Outcome", "Seconds", "Device", "Hardware"], rows)
    return "\n\n".join([outcomes, *speed_report.tables(figures).values()]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the results")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    devices = "mps has only the tests; cpu is for trying this script, with the tests on the stand-in"
    parser.add_argument("--device", choices=("cuda", "mps", "cpu"), default="cuda", help=devices)
    parser.add_argument("--limit", type=float, default=LIMIT, help=f"seconds for each part; by default {LIMIT}")
    parser.add_argument("--tiny", action="store_true", help="tiny models, whose figures mean nothing")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)  # with it, this process is that of one part
    options = parser.parse_intermixed_args()
    possible = list(TESTS) if options.device == "mps" else PARTS
    if unknown := [part for part in options.parts if part not in possible]:
        parser.error(f"{options.device} has no part {unknown[0]}. Choose among {', '.join(possible)}.")
    if options.work:
        return measure_here(options.parts[0], options)
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part that is running ends too
    passed = [run_part(part, options) for part in options.parts or possible]
    print(f"\n{summary(options.out)}", end="")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

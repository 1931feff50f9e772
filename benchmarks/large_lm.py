"""Measures an LM of 1.7B parameters beside llama.cpp and CTranslate2 at their best, on Linux.

pip install '.[bench]'
python benchmarks/large_lm.py DATA WORK --llama-cpp FOLDER [--part NAME]...

README.md here says how to build llama.cpp, and what each part measures.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import large_lm_costs as costs
import large_lm_speed as speed
from harness import RESULTS, write_record
from large_lm_setup import Bench
from peer_llama_cpp import LlamaCpp
from provenance import commit, models_in, processor
from tables import LARGE_SHAPES, RIVALS, large_lm

PARTS = {
    "settings": speed.settings,
    "writing": speed.writing,
    "reading": speed.reading,
    "small": speed.small,
    "perplexity": speed.perplexity,
    "shared": speed.shared,
    "starts": costs.starts,
    "memory": costs.memory,
    "training": costs.training,
    "training-unrounded": partial(costs.training, quantize="none", summary_rows=0, as_text=True),
    "export": costs.export,
    **{name: partial(costs.shape, name=name) for name in LARGE_SHAPES},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("work", type=Path, help="keeps the models and the peers' files, which are made only once")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama-cpp-python's source, with the build in it")
    parser.add_argument("--part", action="append", choices=PARTS, help="measure only this, and keep the other figures")
    parser.add_argument("--form", action="append", choices=RIVALS, help="measure only this rounding")
    parser.add_argument(
        "--lm", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a smaller SmolLM2 tries the script"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    llama, path = LlamaCpp(args.llama_cpp), args.results / "large-lm.json"
    bench = Bench(args.data, args.work.absolute(), llama, args.lm, args.form or list(RIVALS), args.repeats)
    bench.peers["llama.cpp"] = llama.described
    for part in args.part or PARTS:
        start, origin = time.perf_counter(), {"commit": commit(), "processor": processor(), "threads": llama.threads}
        figures = PARTS[part](bench)
        record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        record[part] = figures | {"measured": origin | {"lm": args.lm, "seconds": time.perf_counter() - start}}
        record["peers"] = record.get("peers", {}) | bench.peers
        write_record(record, path, models_in(bench.models))
    print(*large_lm(record).values(), sep="\n\n")


if __name__ == "__main__":
    main()

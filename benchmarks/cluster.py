"""Rows a second on Ray, with one worker and with two, each on a node of one core. It needs two idle cores.

python benchmarks/cluster.py DATA MODEL, where MODEL was trained by quality.py's task e2e-facts-0.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from corpora import e2e, in_columns, sample
from harness import RESULTS, write_record

import graftlm
from graftlm.cluster.pieces import LEAST_ROWS
from graftlm.core.messages import Listener, reporting_to

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from clusters import ray_cluster

GREEDY = {"beams": 1, "steer": False, "no_repeat_ngram": 0}


class Clock(Listener):
    """Notes when each piece is done."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def progress(self, title: str, done: int, total: int) -> None:
        self.times += [time.perf_counter()] * (done > 0)


def timed(model: Path, shards: Path, out: Path, workers: int) -> dict[str, Any]:
    """The steady rate leaves out each worker's first piece, in which it also starts and loads the model."""
    start = time.perf_counter()
    with reporting_to(clock := Clock()):
        rows = graftlm.generate_shards(model, shards, out=out, workers=workers, **GREEDY)["rows"]
    steady = (rows - workers * LEAST_ROWS) / (clock.times[-1] - sum(clock.times[:workers]) / workers)
    return {"seconds": time.perf_counter() - start, "steady_rows_per_second": steady}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, default=256, help=f"a multiple of {2 * LEAST_ROWS}, up to 1024")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    table = pa.Table.from_pylist(list(map(in_columns, sample(e2e(arguments.data, "validation"), arguments.rows))))
    with tempfile.TemporaryDirectory() as scratch, ray_cluster(nodes=2):
        pq.write_table(table.drop_columns("ref"), shards := Path(scratch, "rows.parquet"))
        runs = {str(count): timed(arguments.model, shards, Path(scratch, str(count)), count) for count in (1, 2)}
        is_same = pq.read_table(Path(scratch, "1")) == pq.read_table(Path(scratch, "2"))
    write_record({"rows": arguments.rows, "workers": runs, "same_texts": is_same}, arguments.results / "cluster.json")


if __name__ == "__main__":
    main()

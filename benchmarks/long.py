"""Trains and writes for long texts and long inputs, on Linux.

python benchmarks/long.py DATA WORK [--split validation] [--work NAME]... [--system NAME]...

long_works.py has the rows and each system's settings. long_reading.py then has some of the texts read blind.
"""

import argparse
import json
import resource
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpora import Rows, reviews
from long_works import WORKS, System, Work
from prose import changing_record, common_parser, read_record, share
from provenance import commit, provenance, without_rows

import graftlm
from graftlm.config.settings import Reading
from graftlm.evaluation.evaluate import evaluate_table
from graftlm.evaluation.faithfulness import MetricInputs
from graftlm.evaluation.report import Report
from graftlm.storage.folder import read_manifest

STORED_TEXTS = 20
CHOICES = ("comparison", "decoding_trials")


def outcome(training: dict[str, Any]) -> dict[str, Any]:
    """What a training chose, and how many rows it saw, since a time limit may end it early."""
    steps = sum(stage["steps"] for stage in training.get("stages", ()))
    seen = steps and steps * training["schedule"]["batch_size"]
    return {key: without_rows(training.get(key)) for key in CHOICES} | {"rows_seen": seen}


@dataclass(frozen=True)
class Run:
    """One system on one work. Both splits use the same model."""

    arguments: argparse.Namespace
    work_name: str
    system_name: str

    @property
    def work(self) -> Work:
        return WORKS[self.work_name]

    @property
    def system(self) -> System:
        return self.work.systems[self.system_name]

    @property
    def folder(self) -> Path:
        return self.arguments.folder / "long" / self.work_name / self.system_name

    def rows(self, split: str, count: int) -> Rows:
        return self.work.load(self.arguments.data, split, count, self.arguments.folder)

    def train(self) -> dict[str, Any]:
        """A training that the folder holds is not repeated."""
        work, system, path = self.work, self.system, self.folder / "training.json"
        if path.exists():
            return json.loads(path.read_bytes())
        shutil.rmtree(self.folder, ignore_errors=True)
        rows = self.rows("train", self.arguments.training_rows or work.training_rows)
        rows = [{key: cell for key, cell in row.items() if system.has_texts or key != work.target} for row in rows]
        training, began = {"rows": len(rows), "commit": commit()}, time.process_time()
        settings = work.settings | system.settings | self.arguments.settings
        graftlm.train(rows, work.target, self.folder / "model", **settings)
        training |= {"settings": settings, "cpu_minutes": (time.process_time() - began) / 60}
        training["gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # The process's peak so far.
        path.write_text(json.dumps(training), encoding="utf-8")
        return training

    def measure(self) -> dict[str, Any]:
        work, system = self.work, self.system
        rows = self.rows(self.arguments.split, work.held_rows)[: self.arguments.limit]
        if system.copies:
            report, references = Report(len(rows)), [[row[work.target]] for row in rows]
            report.judge(work.metrics, list(map(system.copies, rows)), references, MetricInputs([], {}, {}, []))
            return {"rows": len(rows), "metrics": report["metrics"], "intervals": report["intervals"]["metrics"]}
        own = Run(self.arguments, self.work_name, system.model_of or self.system_name)
        training, manifest = own.train(), read_manifest(own.folder / "model")
        model, began = graftlm.load(own.folder / "model"), time.process_time()
        report = self.evaluate(model, system.before_writing(rows))
        found = {
            "provenance": provenance([own.folder / "model"]),
            "training": training | outcome(manifest["training"]),
            "rows": len(rows),
            "cpu_minutes": (time.process_time() - began) / 60,
            "metrics": report["metrics"],
            "intervals": report["intervals"]["metrics"],
            "settings": {name: each for name, each in report["settings"].items() if name in work.metrics},
            "ended": share(len(rows) - report["unfinished"], len(rows)),
        }
        texts = [result.text for result in report.results]
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{self.arguments.split}.json").write_text(json.dumps(texts), encoding="utf-8")
        if self.work_name == "needle":
            names = [row["text"].split()[-1].rstrip(".") for row in rows]
            found["stated"] = share(sum(map(str.__contains__, texts, names)), len(rows))
        read = range(0, len(rows), max(1, len(rows) // STORED_TEXTS))[:STORED_TEXTS]
        return found | {"texts": [{"row": row, "text": texts[row]} for row in read]}

    def evaluate(self, model: graftlm.Generator, rows: Rows) -> Report:
        """This is `model.evaluate`, which does not return the texts."""
        classifier = reviews(self.arguments.data, "train") if "accuracy" in self.work.metrics else None
        names, decoding = list(self.work.metrics), model._model.spec.decoding
        return evaluate_table(model._runtime, rows, [self.work.target], names, classifier, Reading(), decoding)[1]


def main(words: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__, "long")
    parser.add_argument("--work", action="append", choices=WORKS, help="measure only this, and keep the other figures")
    parser.add_argument("--system", action="append", help="measure only this")
    parser.add_argument("--limit", type=int, help="write for only so many of the held-out rows")
    parser.add_argument("--training-rows", type=int, help="train on so many rows instead")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings for training, as JSON")
    arguments = parser.parse_args(words)
    for work in arguments.work or WORKS:
        for system in (name for name in WORKS[work].systems if name in (arguments.system or [name])):
            if system not in read_record(arguments)["runs"].get(work, {}):
                found = Run(arguments, work, system).measure()
                with changing_record(arguments) as record:
                    record["runs"].setdefault(work, {})[system] = found
                    record["provenance"] = found.get("provenance") or provenance([])
                print(f"{work}, {system}: {json.dumps({k: found.get(k) for k in ('metrics', 'ended', 'stated')})}")


if __name__ == "__main__":
    main()

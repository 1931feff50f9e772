"""Trains and scores the tasks of docs/results.md: python benchmarks/quality.py DATA TASK..."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import fact_tasks
import field_tasks
import grounding_tasks
import media_tasks
import perception_tasks
import text_tasks
from harness import RESULTS, Run, write_record

from graftlm.config.base import read_assignments

TASKS = {
    "five-shot": text_tasks.five_shot,
    **{f"e2e-facts-{seed}": partial(fact_tasks.e2e_facts, seed=seed) for seed in range(2)},
    "webnlg": fact_tasks.webnlg,
    "e2e-verdicts": fact_tasks.e2e_verdicts,
    "grounding": grounding_tasks.grounding,
    "verdict-costs": fact_tasks.verdict_costs,
    "visits": fact_tasks.visits,
    "imdb": text_tasks.imdb,
    "lambada": text_tasks.lambada,
    "photos-100": partial(perception_tasks.photos, count=100, captions=1),
    "picture-verdicts": perception_tasks.picture_verdicts,
    "order-fields": field_tasks.order_fields,
    "e2e-rules": field_tasks.e2e_rules,
    "speech": media_tasks.speech,
    "series": media_tasks.series,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--limit", type=int, help="score a sample of this many examples")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a training setting to try")
    parser.add_argument("--work", type=Path, help="keeps the trained models, and reuses those that it holds")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if arguments.set and arguments.split == "test":
        parser.error("try settings with --split validation")
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        for task in arguments.tasks:
            run = Run(arguments.data, work, arguments.split, arguments.limit, read_assignments(arguments.set))
            record = {"task": task, "split": run.split, "changed": run.settings, **TASKS[task](run)}
            name = "-".join([task, *([] if run.split == "test" else [run.split]), *arguments.set])
            write_record(record, arguments.results / f"{name}.json", run.models)


if __name__ == "__main__":
    main()

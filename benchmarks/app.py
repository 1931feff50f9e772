"""Measures `graftlm app`: python benchmarks/app.py DATA first|speed|review|products

Each part has a module of its own, which says what it does.
"""

import argparse
import tempfile
from pathlib import Path

from app_review import review
from app_speed import first_texts, speed
from app_style import products
from harness import RESULTS, write_record
from provenance import models_in

PARTS = {"first": first_texts, "speed": speed, "review": review, "products": products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", type=Path, help="the model of `speed`, if an earlier run has trained it")
    parser.add_argument("--no-round", action="store_true", help="end `products` before its round of learning")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--work", type=Path, help="a new folder, in which the workspace is kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := args.work or Path(scratch)).mkdir(exist_ok=True)
        record = PARTS[args.part](args, work)
        name = f"app-{args.part}" if args.split == "test" else f"app-{args.part}-validation"
        write_record(record, RESULTS / f"{name}.json", models_in(work))


if __name__ == "__main__":
    main()

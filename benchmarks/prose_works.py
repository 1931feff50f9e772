"""The works and the systems that prose.py measures, and the tables that they are given."""

import csv
import lzma
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpora import Rows, e2e, e2e_examples, in_columns, jsonl, sample, write_csv, write_jsonl

from graftlm.tables.layouts.packed import pairs_of
from graftlm.tables.values.texts import strip_html

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
INSTRUCTIONS = {
    "products": "Write a short description of this product for our shop.",
    "visits": "Write this section of the clinical note for the visit.",
    "people": "Write a short biography of this person.",
    "games": "Write a short report of this basketball game.",
}
TRAINING_ROWS, HELD_ROWS, HELD_PRODUCTS = 300, 40, 20


@dataclass(frozen=True)
class System:
    train: Sequence[str] = ()
    generate: Sequence[str] = ()
    is_instructed: bool = True


SYSTEMS = {
    "default": System(),
    "small": System(["--lm", SMALL], is_instructed=False),
    "prompted": System(
        ["--lm", LARGE, "--tune", "none", "--examples", "0", "--set", "decoding.trim=false"],
        ["--beams", "1", "--temperature", "0", "--no-steer", "--no-check"],
    ),
}


@dataclass(frozen=True)
class Work:
    table: str
    train: Sequence[str] = ()
    systems: Sequence[str] = tuple(SYSTEMS)
    has_texts: bool = True


# The shop's descriptions are HTML, which a model would otherwise learn to write.
WORKS = {
    "products": Work("products", ["--strip-html"]),
    "products-no-texts": Work("products", systems=["default", "prompted"], has_texts=False),
    "visits": Work("visits"),
    "people": Work("people"),
    "games": Work("games"),
    "taught": Work("products", ["--strip-html", "--teacher", LARGE], ["default"]),
    "e2e": Work("e2e", systems=["default", "small"]),
}


@dataclass(frozen=True)
class Case:
    """What one text is written for."""

    rows: Rows  # As the user's file has them. A product has one for each variant too.
    inputs: dict[str, Any]  # As the reader sees them.
    reference: str


@dataclass(frozen=True)
class Table:
    target: str
    training: Rows
    cases: list[Case]  # The record's row indices count in this list.
    held: list[int]
    is_csv: bool = False

    def write(self, rows: Rows, stem: Path, has_texts: bool) -> Path:
        rows = [{key: cell for key, cell in row.items() if has_texts or key != self.target} for row in rows]
        write, ending = (write_csv, ".csv") if self.is_csv else (write_jsonl, ".jsonl")
        return write(rows, stem.with_suffix(ending))

    def sheet(self, indices: Sequence[int], stem: Path) -> Path:
        """A file to write for, which has none of the references."""
        return self.write([row for index in indices for row in self.cases[index].rows], stem, has_texts=False)


def _shuffled(count: int) -> list[int]:
    return sample(range(count), count)


def _product(rows: Rows) -> Case:
    [main] = (row for row in rows if row["product_type"] == "configurable")
    lists = pairs_of(main["additional_attributes"]) | pairs_of(main["configurable_variations"])
    inputs = {key: main[key] for key in ("name", "attribute_set_code", "categories", "price")}
    of_the_shop = ("sku", "price", "image", "display", "default", "has_options", "required_options")
    inputs |= {key: "; ".join(values) for key, values in lists.items() if key not in of_the_shop}
    return Case(rows, inputs, strip_html(main["description"]))


def products(data: Path, split: str) -> Table:
    """The export as it comes, without its pictures' files. A validation run does not see the test's products."""
    families: dict[str, Rows] = {}
    with lzma.open(data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            families.setdefault(row["sku"].partition("-")[0], []).append(row)
    cases, order = list(map(_product, families.values())), _shuffled(len(families))
    end = HELD_PRODUCTS * (1 if split == "test" else 2)
    training = [row for index in sorted(order[end:]) for row in cases[index].rows]
    return Table("description", training, cases, order[end - HELD_PRODUCTS : end], is_csv=True)


def _from_splits(name: str, inputs: Sequence[str], target: str) -> Callable[[Path, str], Table]:
    def read(data: Path, split: str) -> Table:
        training, rows = (
            [{key: row[key] for key in (*inputs, target)} for row in jsonl(data, name, part)]
            for part in ("train", split)
        )
        cases = [Case([row], row.get("source") or {key: row[key] for key in inputs}, row[target]) for row in rows]
        return Table(target, sample(training, TRAINING_ROWS), cases, _shuffled(len(cases))[:HELD_ROWS])

    return read


def restaurants(data: Path, split: str) -> Table:
    """The rows of the task `e2e-facts-0`, with every input of the split."""
    cases = [Case([in_columns(row)], {"mr": row["mr"]}, row["ref"][0]) for row in e2e_examples(data, split)]
    training = list(map(in_columns, sample(e2e(data, "train"), TRAINING_ROWS)))
    return Table("ref", training, cases, _shuffled(len(cases)), is_csv=True)


TABLES = {
    "products": products,
    "visits": _from_splits("visits", ["dialogue", "section"], "note"),
    "people": _from_splits("people", ["source"], "text"),
    "games": _from_splits("games", ["source"], "text"),
    "e2e": restaurants,
}

"""Seeded samples of the public data sets, read from a folder that the caller names."""

import csv
import json
import lzma
import random
import re
import tarfile
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]

ATTRIBUTES = ("name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near")
E2E_FILES = {"train": "trainset", "validation": "devset", "test": "testset_w_refs"}


def sample(rows: Rows, count: int, seed: int = 0) -> Rows:
    return random.Random(seed).sample(rows, min(count, len(rows)))


def jsonl(data: Path, name: str, split: str) -> Rows:
    with lzma.open(data / name / f"{split}.jsonl.xz", "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def e2e(data: Path, split: str) -> Rows:
    """The rows of one of the challenge's own CSV files: `mr` and `ref`."""
    path = data / "e2e" / "original" / f"{E2E_FILES[split]}.csv.xz"
    with lzma.open(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def e2e_examples(data: Path, split: str) -> Rows:
    """One row for each distinct `mr`, with all of its references in `ref`."""
    references: dict[str, list[str]] = {}
    for row in e2e(data, split):
        references.setdefault(row["mr"], []).append(row["ref"])
    return [{"mr": mr, "ref": texts} for mr, texts in references.items()]


def reviews(data: Path, split: str) -> Rows:
    return [row | {"text": row["text"].replace("<br /><br />", "\n")} for row in jsonl(data, "imdb", split)]


def balanced(rows: Rows, count: int) -> Rows:
    """As many rows of each `label`."""
    labels = sorted({row["label"] for row in rows})
    return [row for label in labels for row in sample([r for r in rows if r["label"] == label], count // len(labels))]


def write_csv(rows: Rows, path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def attributes(mr: str) -> dict[str, str]:
    """A meaning representation, such as `name[Zizzi], food[Italian]`, as a dict."""
    return {key.strip(): value for key, value in re.findall(r"([^,\[]+)\[([^\]]*)\]", mr)}


def in_columns(row: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(ATTRIBUTES, "") | attributes(row["mr"]) | {"ref": row["ref"]}


def unpack(data: Path, name: str, work: Path) -> Path:
    """A media set's files in `work`. Its tables' paths are relative to the folder returned."""
    folder = work / f"{name}-files"
    if not folder.exists():
        for archive in sorted((data / name).glob("*.tar*")):
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    return folder


def write_jsonl(rows: Rows, path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path

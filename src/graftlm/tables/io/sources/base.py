"""What every source of rows gives the reader."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graftlm.tables.io.splits import other_splits
from graftlm.tables.io.table_file import TableFile
from graftlm.tables.table import NumberedRow, Table


@dataclass
class RowSource:
    name: str
    folder: Path  # Paths in cells are relative to it.
    read: Callable[[Table], Iterable[NumberedRow]]  # The row iterator, as `Format.read` describes it.
    streams: bool = True
    notes: list[str] = field(default_factory=list)
    file: TableFile | None = None
    splits: list[str] = field(default_factory=list)  # The splits beside the one that is read.
    split_note: str = ""

    def as_split(self, whole: str, chosen: str, splits: Collection[str]) -> "RowSource":
        """Returns the source as the split `chosen` of the data that is called `whole`."""
        note = f"{whole}: read the split {chosen!r}, of {', '.join(splits)}. For another, pass --split."
        return replace(self, splits=other_splits(chosen, splits), split_note=note if len(splits) > 1 else "")


def natural_order(name: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def files_below(folder: Path, depth: int, most_entries: float = float("inf")) -> Iterator[str]:
    """Yields the files' paths from `folder` with forward slashes, nearest first. Hidden ones are left out."""
    level, entries = [""], 0
    for _ in range(depth + 1):
        parents, level = level, []
        for parent in parents:
            try:
                with os.scandir(folder / parent) as listing:
                    found = sorted((entry.name, entry.is_dir()) for entry in listing if entry.name[0] != ".")
            except OSError:
                continue
            level += [f"{parent}{name}/" for name, is_folder in found if is_folder and name != "__MACOSX"]
            yield from (parent + name for name, is_folder in found if not is_folder)
            if (entries := entries + len(found)) > most_entries:
                return

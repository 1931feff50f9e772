"""Texts that people judged against their source, as rows with `source`, `text` and `faithful`."""

import random
from pathlib import Path

from corpora import Rows, jsonl, unpack

SUMMARIES = ("qags", "diasumfact", "summedits")
SIZES = dict.fromkeys((*SUMMARIES, "webnlg", "tata", "flickr"), 200) | {"ragtruth_yelp": 60}


def judged(data: Path, name: str, split: str, work: Path, count: int | None = None) -> Rows:
    """Half of them are faithful, as far as the set has enough. A smaller sample is part of a larger one."""
    rows, count = jsonl(data / "judged", name, split), count or SIZES[name]
    random.Random(0).shuffle(rows)
    faithful = [row for row in rows if row["faithful"]][: count // 2]
    rows = faithful + [row for row in rows if not row["faithful"]][: count - len(faithful)]
    if name == "flickr":
        folder = unpack(data, "captions", work)
        return [row | {"source": str(folder / row["image"])} for row in rows]
    return rows


def to_check(rows: Rows) -> Rows:
    return [{"source": row["source"], "text": row["text"]} for row in rows]

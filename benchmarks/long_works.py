"""The works and the systems that long.py measures, and the rows that they are given."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from corpora import Rows, balanced, jsonl, reviews, sample, unpack
from sklearn.feature_extraction.text import TfidfVectorizer

from graftlm.facts.words import sentence_spans

SMALL = "HuggingFaceTB/SmolLM2-135M"
CUT_TOKENS, CUT_CHARACTERS, PASSAGE_CHARACTERS = 2048, 7500, 600
NEEDLE_TOKENS = 4 * 8192  # Four times the default LM's context.
ROUGE = ("rouge1", "rouge2", "rougeLsum")
HOLDING = ("repeated", "length")

Load = Callable[[Path, str, int, Path], Rows]  # It takes the data's folder, a split, a count and a folder for files.


def of_columns(name: str, *columns: str) -> Load:
    """No two rows have the same first column, since `evaluate` would score their texts together."""

    def load(data: Path, split: str, count: int, work: Path) -> Rows:
        rows = [{key: row[key] for key in columns} for row in jsonl(data, name, split)]
        rows = rows if split == "train" else list({row[columns[0]]: row for row in rows}.values())
        rows = sample(rows, count)
        return [
            row | {"image": str(unpack(data, name, work) / row["image"])} if "image" in row else row for row in rows
        ]

    return load


def of_sentiments(data: Path, split: str, count: int, _: Path) -> Rows:
    return (sample if split == "train" else balanced)(reviews(data, split), count)


def needles(data: Path, split: str, count: int, _: Path) -> Rows:
    """Stretches of meetings, each with one line that names the project. Those lines' places are spread evenly.

    The documents to train on are far shorter than the others, so the test is also one of lengths that were not seen.
    """
    from transformers import AutoTokenizer

    rng, tokenizer = random.Random(split), AutoTokenizer.from_pretrained(SMALL)
    lines = [line for row in jsonl(data, "meetings", split)[:40] for line in row["source"].split("\n")]
    ends = np.cumsum([len(ids) + 1 for ids in tokenizer(lines)["input_ids"]])
    rows = []
    for index in range(count):
        size = rng.choice([500, 2000, 5000, 9000]) if split == "train" else NEEDLE_TOKENS
        first = int(ends.searchsorted(rng.randrange(ends[-1] - 2 * size)))
        own = lines[first + 1 : int(ends.searchsorted(ends[first] + size)) + 1]
        name = "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(4)).title()
        place = round(len(own) * index / max(1, count - 1))
        own.insert(place, f"Project Manager: By the way , the code name of our project will be {name} .")
        rows.append({"source": "\n".join(own), "text": f"The project's code name is {name}."})
    return rows


def with_passages(rows: Rows) -> Rows:
    """Keeps the passages that are most like the whole document, by TF-IDF, in their order."""

    def chosen(document: str) -> str:
        passages = _parts(document, PASSAGE_CHARACTERS)
        vectors = TfidfVectorizer(stop_words="english", sublinear_tf=True).fit_transform(passages).toarray()
        order = np.argsort(-vectors @ vectors.mean(0), kind="stable")
        fitting = np.cumsum([len(passages[at]) for at in order]) <= CUT_CHARACTERS
        return "\n".join(passages[at] for at in sorted(order[fitting]))

    return [row | {"source": chosen(row["source"])} for row in rows]


def _parts(document: str, characters: int) -> list[str]:
    parts = [""]
    for line in document.split("\n"):
        parts += [""] if parts[-1] and len(parts[-1]) + len(line) > characters else []
        parts[-1] += f"{line}\n"
    return parts


def lead(row: dict[str, Any]) -> str:
    """The article's first three sentences."""
    return "\n".join(row["article"][start:end] for start, end in sentence_spans(row["article"])[:3])


@dataclass(frozen=True)
class System:
    settings: dict[str, Any] = field(default_factory=dict)
    before_writing: Callable[[Rows], Rows] = list
    model_of: str | None = None  # The system whose model it uses.
    copies: Callable[[dict[str, Any]], str] | None = None  # It has no model, and takes its text from the row.
    has_texts: bool = True


@dataclass(frozen=True)
class Work:
    load: Load
    target: str
    training_rows: int
    held_rows: int
    metrics: Sequence[str]
    request: str  # What the reader is told that the texts are for.
    settings: dict[str, Any] = field(default_factory=dict)
    rivals: dict[str, System] = field(default_factory=dict)

    @property
    def systems(self) -> dict[str, System]:
        return {"default": System()} | self.rivals


CHART, NOTE = "Describe this chart in a paragraph.", "Write the clinical note for this visit."
MEETING, NAME = "Summarise this meeting.", "Say what the project's code name is."
CUT, TUNED = {"max_source_tokens": CUT_TOKENS}, {"lm": SMALL}
UNTUNED = {"tune": "none", "summary_rows": 0}
READINGS = {
    "pieces": System(UNTUNED | {"decoding": {"map_reduce": False}}),
    "cut": System(UNTUNED | CUT),
    "passages": System(before_writing=with_passages, model_of="cut"),
    "summaries": System(UNTUNED),
    "small-pieces": System(TUNED),
    "small-cut": System(TUNED | CUT),
}
WORKS = {
    "imdb": Work(of_sentiments, "text", 1200, 200, ("accuracy", *HOLDING), "A film review with this sentiment."),
    "stories": Work(
        of_columns("stories", "prompt", "story"), "story", 400, 90, ("ranking", *HOLDING), "A story for this prompt."
    ),
    "cnndm": Work(
        of_columns("cnndm", "article", "summary"),
        "summary",
        4696,
        100,
        (*ROUGE, *HOLDING),
        "The highlights of this article.",
        {"minutes": 50},
        rivals={"lead": System(copies=lead)},
    ),
    "charts": Work(
        of_columns("charts", "image", "title", "text"),
        "text",
        100,
        100,
        ("cider", *ROUGE, *HOLDING),
        CHART,
        rivals={"untrained": System({"prompt": CHART}, has_texts=False)},
    ),
    "notes": Work(
        of_columns("notes", "source", "text"), "text", 67, 40, ("sections", *ROUGE, *HOLDING), NOTE, {"prompt": NOTE}
    ),
    "meetings": Work(
        of_columns("meetings", "source", "text"),
        "text",
        40,
        32,
        (*ROUGE, *HOLDING),
        MEETING,
        {"prompt": MEETING},
        READINGS,
    ),
    "needle": Work(needles, "text", 40, 20, ("rouge1",), NAME, {"prompt": NAME}, {"small": System(TUNED)}),
}

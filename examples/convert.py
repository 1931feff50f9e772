"""Turns a public data set, as its authors publish it, into tables: python examples/convert.py TASK DOWNLOAD OUT

It writes train.jsonl, validation.jsonl and test.jsonl. examples/README.md says what each task's download is.
"""

import argparse
import csv
import gzip
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its split
SPLITS = ("train", "validation", "test")


def lines(path: Path) -> Iterator[str]:
    """Of the file, or of the same with .gz. Only a line feed ends one, since parallel files must stay in step."""
    opener, path = (open, path) if path.exists() else (gzip.open, path.with_name(f"{path.name}.gz"))
    with opener(path, "rt", encoding="utf-8", newline="\n") as file:
        yield from (line.rstrip("\r\n") for line in file)


def share(text: str, parts: int) -> int:
    """The same for the same text, on any machine."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8]) % parts


def imdb(folder: Path) -> Rows:
    for split in ("train", "test"):
        for short, label in (("pos", "positive"), ("neg", "negative")):
            for path in sorted((folder / split / short).iterdir()):
                text = path.read_text(encoding="utf-8").replace("<br /><br />", "\n")
                yield (
                    "validation" if split == "train" and not share(text, 25) else split,
                    {"label": label, "text": text},
                )


def cnndm(folder: Path) -> Rows:
    import pyarrow.parquet

    for split in SPLITS:
        for path in sorted((folder / "3.0.0").glob(f"{split}-*.parquet")):
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
                yield from (
                    (split, {"article": row["article"], "summary": row["highlights"]}) for row in batch.to_pylist()
                )


def tldr(folder: Path) -> Rows:
    for row in map(json.loads, lines(folder / "corpus-webis-tldr-17.json")):
        split = {0: "test", 1: "validation"}.get(share(row["content"], 1000), "train")
        yield split, {"post": row["content"], "summary": row["summary"]}


def stories(folder: Path) -> Rows:
    for split, name in zip(SPLITS, ("train", "valid", "test"), strict=True):
        for prompt, story in zip(lines(folder / f"{name}.wp_source"), lines(folder / f"{name}.wp_target"), strict=True):
            story = re.sub(r" ?<newline> ?", "\n", " ".join(story.split()[:1000]))  # the customary length
            yield split, {"prompt": re.sub(r"^\[ \w+ \] ", "", prompt), "story": story}


def paragraphs(folder: Path) -> Rows:
    splits = {
        image: split
        for split, name in zip(SPLITS, ("train", "val", "test"), strict=True)
        for image in json.loads((folder / f"{name}_split.json").read_bytes())
    }
    for row in json.loads((folder / "paragraphs_v1.json").read_bytes()):
        image = folder.resolve().joinpath(*row["url"].split("/")[-2:])
        yield splits[row["image_id"]], {"image": str(image), "paragraph": row["paragraph"]}


def dialogue(folder: Path) -> Rows:
    for split, name in zip(SPLITS, ("train", "valid", "test"), strict=True):
        persona, history = [], []
        for line in lines(folder / f"{name}_self_original.txt"):
            number, _, text = line.partition(" ")
            if number == "1":
                persona, history = [], []
            if text.startswith("your persona: "):
                persona.append(text.removeprefix("your persona: "))
            else:
                heard, reply = text.split("\t")[:2]
                history += [] if heard == "__SILENCE__" else [heard]
                yield split, {"persona": " ".join(persona), "history": "\n".join(history), "reply": reply}
                history.append(reply)


def translation(folder: Path) -> Rows:
    for split, name in zip(SPLITS, ("train", "val", "test_2016_flickr"), strict=True):
        sides = (lines(folder / "data" / "task1" / "raw" / f"{name}.{language}") for language in ("de", "en"))
        yield from ((split, {"de": de, "en": en}) for de, en in zip(*sides, strict=True))


def e2e(folder: Path) -> Rows:
    for split, name in zip(SPLITS, ("trainset", "devset", "testset_w_refs"), strict=True):
        with (folder / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            yield from ((split, {"mr": row["mr"], "ref": row["ref"]}) for row in csv.DictReader(file))


TASKS = {task.__name__: task for task in (imdb, cnndm, tldr, stories, paragraphs, dialogue, translation, e2e)}


def convert(task: str, download: Path, out: Path, sample: int = 1) -> dict[str, int]:
    """Keeps one row in `sample`, by its first input, so that its references stay together. Returns the counts."""
    counts = dict.fromkeys(SPLITS, 0)
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        files = {split: stack.enter_context((out / f"{split}.part").open("w", encoding="utf-8")) for split in SPLITS}
        for split, row in TASKS[task](download):
            key = (
                Path(row["image"]).name
                if "image" in row
                else row["text"]
                if task == "imdb"
                else next(iter(row.values()))
            )
            if not share(f"sample {key}", sample):
                files[split].write(json.dumps(row) + "\n")
                counts[split] += 1
    for split in SPLITS if all(counts.values()) else ():  # a wrong path must not empty an earlier conversion
        (out / f"{split}.part").replace(out / f"{split}.jsonl")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("download", type=Path, help="the folder that it was unpacked into")
    parser.add_argument("out", type=Path)
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="keep about one row in N, of each split")
    args = parser.parse_args()
    try:
        counts = convert(args.task, args.download, args.out, max(1, args.sample))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{args.download} is not laid out as examples/README.md says: {error!r}")
    if not all(counts.values()):
        parser.error(f"a split has no rows: {counts}. Check the download's layout, or lower --sample.")
    print(", ".join(f"{count} {split} rows" for split, count in counts.items()))


if __name__ == "__main__":
    main()

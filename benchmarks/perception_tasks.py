"""Tasks for models that already see and hear. Each trains with no settings, and starts with an empty cache."""

import csv
import lzma
import os
import random
import re
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
import torch
import transformers
from corpora import Rows, jsonl, sample, unpack, write_jsonl
from harness import Run, texts_of
from PIL import Image, ImageDraw
from speed_training import trainer

import graftlm
from graftlm.core.hardware import fast_dtype

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ORDER_FIELDS = ("coffeeDrink", "size", "roast", "numberOfShots", "milkAmount", "sugarAmount")
COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "pink", "orange", "purple")
ADDITIONS = ("next to a horse", "near a red car", "holding an umbrella", "on a birthday", "after winning a prize")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


@contextmanager
def _cost() -> Iterator[dict[str, float]]:
    """The peak is the process's, so run one task at a time."""
    cost, wall, cpu = dict[str, float](), time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRAFTLM_CACHE=cache):
        yield cost
    cost |= {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    cost |= {"threads": torch.get_num_threads(), "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def _photos(run: Run, count: int, captions: int) -> tuple[Path, Rows, Rows]:
    rows = sample(jsonl(run.data, "captions", "train"), count)
    train = [row | {"captions": row["captions"][:captions]} for row in rows]
    return unpack(run.data, "captions", run.work), train, run.scored(jsonl(run.data, "captions", run.split))


def _caption_scores(texts: list[str], examples: Rows) -> dict[str, Any]:
    rows = [{"text": text, "captions": row["captions"]} for text, row in zip(texts, examples, strict=True)]
    report = graftlm.measure(rows, output="text", target="captions", metric=["bleu", "cider"])
    samples = [[row["image"], text] for row, text in zip(examples[:8], texts, strict=False)]
    return {key: report[key] for key in ("examples", "metrics", "intervals")} | {"samples": samples}


def photos(run: Run, count: int, captions: int) -> dict[str, Any]:
    folder, train, examples = _photos(run, count, captions)
    with _cost() as cost:
        model = run.train(f"photos-{count}", write_jsonl(train, folder / f"train-{count}.jsonl"), "captions")
    texts = texts_of(model, [{"image": folder / row["image"]} for row in examples])
    return {"training": cost, **_caption_scores(texts, examples)}


def photos_by_trainer(run: Run) -> dict[str, Any]:
    """The peer tunes the same LM for three epochs, with its tower frozen, one tile a photo, and greedy texts."""
    folder, train, examples = _photos(run, 100, 1)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil", do_image_splitting=False)
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Write a caption."}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)

    def inputs(rows: Rows, answers: list[str]) -> Any:
        images = [[Image.open(folder / row["image"]).convert("RGB")] for row in rows]
        return processor(text=[prompt + answer for answer in answers], images=images, padding=True, return_tensors="pt")

    def collate(rows: Rows) -> Any:
        batch = inputs(rows, [f" {row['captions'][0]}<end_of_utterance>" for row in rows])
        is_answer = batch["attention_mask"].cumsum(1) * batch["attention_mask"] > asked
        return {**batch, "labels": batch["input_ids"].where(is_answer, -100)}

    asked, half = inputs(train[:1], [""])["input_ids"].shape[1], fast_dtype(torch.device("cpu")) == torch.bfloat16
    with _cost() as cost:
        model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        for part in (model.model.vision_model, model.model.connector):
            part.requires_grad_(False)
        with torch.autocast("cpu", torch.bfloat16, enabled=half, cache_enabled=False):
            trainer(model, train, collate, "cpu", num_train_epochs=3, learning_rate=1e-4).train()
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        written = [model.eval().generate(**inputs([row], [""]), max_new_tokens=40)[0, asked:] for row in examples]
    texts = [processor.decode(ids, skip_special_tokens=True).strip() for ids in written]
    return {"training": cost, **_caption_scores(texts, examples)}


def altered_captions(folder: Path, examples: Rows) -> Rows:
    """Each photo's first caption, and three kinds of wrong ones that are made from its captions by rule."""
    rng, rows = random.Random(0), []
    for row, other in zip(examples, [*examples[1:], examples[0]], strict=True):
        own, said = row["captions"], " ".join(row["captions"]).lower()
        texts = {"The caption": own[0], "Another photo's": other["captions"][0]}
        texts["With something added"] = f"{own[0].rstrip(' .')} {rng.choice(ADDITIONS)} ."
        if found := next(((text, f" {name} ") for text in own for name in COLOURS if f" {name} " in text), None):
            wrong = rng.choice([name for name in COLOURS if name not in said])
            texts["With a wrong colour"] = found[0].replace(found[1], f" {wrong} ", 1)
        rows += [{"image": folder / row["image"], "kind": kind, "text": text} for kind, text in texts.items()]
    return rows


def picture_verdicts(run: Run) -> dict[str, Any]:
    folder, _, examples = _photos(run, 0, 0)
    rows = altered_captions(folder, examples)
    passes = defaultdict(list)
    for row, checked in zip(rows, graftlm.check(rows, "text", input="image"), strict=True):
        passes[row["kind"]].append(checked["verdict"] == "pass")
    return {"kinds": {kind: {"texts": len(found), "passed": 100 * np.mean(found)} for kind, found in passes.items()}}


def product_colours(run: Run) -> dict[str, Any]:
    """Only a product's picture shows its colour. Twenty are held out, and get a text for each variant's picture."""
    media = unpack(run.data, "products", run.work) / "media"
    with lzma.open(run.data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
        export = list(csv.DictReader(file))
    variants = {row["base_image"]: row for row in export if "color=" in row["additional_attributes"]}
    shown = {
        path: re.findall(r"color=(\w+)", row["additional_attributes"])[0].lower() for path, row in variants.items()
    }
    colour = re.compile(rf"(?i)\b(?:{'|'.join(sorted(set(shown.values())))})\b")

    def inputs(product: dict[str, str], path: str) -> dict[str, Any]:
        cells = {name: colour.sub("", product[name]) for name in ("name", "categories")}
        return cells | {"picture": media / path.lstrip("/")}

    products = sample([row for row in export if row["product_type"] == "configurable"], len(export))
    held, train = (products[:20], products[20:]) if run.split == "test" else (products[20:40], products[40:])
    rows = [inputs(row, row["base_image"]) | {"description": row["description"]} for row in train]
    with _cost() as cost:
        model = run.train(f"product-colours-{run.split}", rows, "description", strip_html=True)
    pictures = [(row, path) for row in held for path in variants if variants[path]["sku"].startswith(f"{row['sku']}-")]
    texts = texts_of(model, [inputs(*pair) for pair in pictures])
    pairs = [(shown[path], text) for (_, path), text in zip(pictures, texts, strict=True)]
    right = [truth in named for truth, text in pairs if (named := colour.findall(text.lower()))]
    accuracy = 100 * float(np.mean(right)) if right else None
    return {"training": cost, "examples": len(pairs), "naming": len(right), "accuracy": accuracy, "samples": pairs[:12]}


def orders(run: Run) -> dict[str, Any]:
    folder = unpack(run.data, "orders", run.work)

    def joined(split: str) -> Rows:
        rows = jsonl(run.data, "orders", split)
        texts = ("; ".join(f"{name}: {row[name]}" for name in ORDER_FIELDS if row[name]) for row in rows)
        return [{"audio": folder / row["audio"], "order": text} for row, text in zip(rows, texts, strict=True)]

    with _cost() as cost:
        model = run.train("orders", joined("train"), "order")
    examples = run.scored(joined(run.split))
    pairs = list(zip(texts_of(model, examples), (row["order"] for row in examples), strict=True))
    wrong = [pair for pair in pairs if pair[0] != pair[1]]
    return {"training": cost, "examples": len(pairs), "accuracy": 100 - 100 * len(wrong) / len(pairs), "wrong": wrong}


def _clips(folder: Path, count: int, seed: int) -> Rows:
    """A square or a disc of any colour and size crosses a plain ground, from any place and at any speed."""
    rng, rows = random.Random(seed), []
    folder.mkdir(exist_ok=True)
    for number in range(count):
        shape, direction, radius = rng.choice(["square", "disc"]), rng.choice(list(DIRECTIONS)), rng.randint(7, 14)
        ink, ground = (tuple(rng.randrange(*span) for _ in range(3)) for span in ((0, 160), (190, 256)))
        middle, step = (
            np.array([rng.uniform(40, 88) for _ in "xy"]),
            np.array(DIRECTIONS[direction]) * rng.uniform(1, 3),
        )
        with av.open(str(path := folder / f"{seed}-{number}.mp4"), "w") as container:
            stream = container.add_stream("mpeg4", rate=12, width=128, height=128)
            for time_step in range(-12, 12):
                image, centre = Image.new("RGB", (128, 128), ground), middle + time_step * step
                draw = ImageDraw.Draw(image)
                (draw.rectangle if shape == "square" else draw.ellipse)([*centre - radius, *centre + radius], ink)
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
            container.mux(stream.encode())
        rows.append({"clip": path, "text": f"A {shape} moves {direction}."})
    return rows


def moving_shapes(run: Run) -> dict[str, Any]:
    train = _clips(run.work / "clips", 200, 0)
    examples = run.scored(_clips(run.work / "clips", 100, 1 if run.split == "validation" else 2))
    with _cost() as cost:
        model = run.train("moving-shapes", train, "text")
    pairs = list(zip(texts_of(model, examples), (row["text"] for row in examples), strict=True))
    return {
        "training": cost,
        "examples": len(pairs),
        "direction": 100 * float(np.mean([text.split()[-1:] == truth.split()[-1:] for text, truth in pairs])),
        "accuracy": 100 * float(np.mean([text == truth for text, truth in pairs])),
    }

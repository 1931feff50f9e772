"""Tasks whose inputs are recordings and series."""

from typing import Any

import numpy as np
from corpora import Rows, jsonl, unpack, write_jsonl
from harness import DISTILGPT2, Run, texts_of

CHANNELS = ("pressure", "temperature", "flow")
THIRDS = ("early", "in the middle", "late")


def speech(run: Run) -> dict[str, Any]:
    folder = unpack(run.data, "speech", run.work)
    train, valid = (write_jsonl(jsonl(run.data, "speech", s), folder / f"{s}.jsonl") for s in ("train", "validation"))
    model = run.train("speech", train, "text", valid=valid, input="audio", lm=DISTILGPT2)
    examples = run.scored(jsonl(run.data, "speech", run.split))
    texts = texts_of(model, [{"audio": folder / row["audio"]} for row in examples])
    right = sum(text == row["text"] for text, row in zip(texts, examples, strict=True))
    return {"examples": len(examples), "accuracy": 100 * right / len(examples)}


def _events(count: int, seed: int) -> Rows:
    """Three channels of noisy waves, 48 to 96 steps long. One channel has a short spike or dip."""
    generator, rows = np.random.default_rng(seed), []
    for _ in range(count):
        steps, channel, third, up = (int(generator.integers(*span)) for span in ((48, 97), (3,), (3,), (2,)))
        time_axis = np.linspace(0, 1, steps)[:, None]
        waves = np.sin(2 * np.pi * (time_axis * generator.uniform(0.5, 3, 3) + generator.random(3)))
        values = waves + generator.normal(0, 1, 3) + generator.normal(0, 0.2, (steps, 3))
        centre = (third + generator.uniform(0.15, 0.85)) / 3
        values[:, channel] += (3 if up else -3) * np.exp(-(((time_axis[:, 0] - centre) / 0.025) ** 2))
        text = f"The {CHANNELS[channel]} {'spikes' if up else 'dips'} {THIRDS[third]}."
        rows.append({"sensors": values * [20, 2, 0.1] + [1000, 60, 1], "text": text})
    return rows


def _nearest(train: Rows, examples: Rows) -> list[str]:
    """The text of the nearest training row, with lengths, levels and scales made equal first."""

    def flat(rows: Rows) -> np.ndarray:
        grid = np.linspace(0, 1, 64)
        even = np.array([[np.interp(grid, np.linspace(0, 1, len(c)), c) for c in row["sensors"].T] for row in rows])
        return ((even - even.mean(2, keepdims=True)) / np.array([20, 2, 0.1])[:, None]).reshape(len(rows), -1)

    known = flat(train)
    return [train[int(((known - row) ** 2).sum(1).argmin())]["text"] for row in flat(examples)]


def series(run: Run) -> dict[str, Any]:
    train, examples = _events(1500, 0), run.scored(_events(300, 1 if run.split == "validation" else 2))
    model = run.train("series", train, "text", lm=DISTILGPT2)
    texts = {"graftlm": texts_of(model, examples), "nearest_row": _nearest(train, examples)}
    truth = [row["text"] for row in examples]
    accuracy = {name: 100 * float(np.mean(np.array(generated) == truth)) for name, generated in texts.items()}
    return {"examples": len(examples), "kinds": model.inputs, "accuracy": accuracy}

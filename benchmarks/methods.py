"""The talk's comparison on translation, German to English: python benchmarks/methods.py DATA RUN...

A run takes up to twenty minutes on one core. It shows that a method learns from its inputs, not how well it can.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from corpora import jsonl, sample
from harness import DISTILGPT2, RESULTS, SMALL, texts_of, write_record

import graftlm

SCORED, VALID = 60, 40
SCRATCH = SMALL | {"method": "transformer"}
UNTIED = SCRATCH | {"share_embeddings": False}
GERMAN = {"source_model": "distilbert/distilbert-base-german-cased"}
ENCODED = {"source_offset": 0, "lr": 1e-4}

# The number of training rows, and the settings.
TRIALS: dict[str, tuple[int, dict[str, Any]]] = {
    "repr": (1600, {"method": "repr", "layers": 1, "batch_size": 16}),
    "psa-translation": (1000, {}),
    "psa-translation-new-encoder": (1000, ENCODED | {"text_encoder": "new", "encoder_layers": 1}),
    "psa-translation-bert": (1000, ENCODED | {"kinds": {"text": {"model": GERMAN["source_model"]}}}),
    "transformer": (3200, UNTIED | {"epochs": 3}),
    "src-elmo": (3200, UNTIED | GERMAN | {"source_lm": "elmo", "epochs": 3}),
    "src-elmo-shdemb": (3200, SCRATCH | GERMAN | {"source_lm": "elmo", "epochs": 3}),
    "src-ft": (3200, UNTIED | GERMAN | {"source_lm": "ft", "epochs": 3}),
    "tgt-elmo": (3200, UNTIED | {"target_lm": "elmo", "epochs": 3}),
    "tgt-ft": (3200, UNTIED | {"target_lm": "ft", "lr": 5e-5, "epochs": 3}),
}


def run(data: Path, name: str, split: str, out: Path) -> dict[str, Any]:
    """The loss and BLEU each come twice: for the right inputs, and with each row given those of the next."""
    count, own = TRIALS[name]
    rows, valid = sample(jsonl(data, "multi30k", "train"), count), sample(jsonl(data, "multi30k", "validation"), VALID)
    settings = {"lm": DISTILGPT2, "epochs": 1, "summary_rows": 0, "validate_every": 10**6} | own
    start = time.perf_counter()
    model = graftlm.train(rows, "en", out, valid=valid, for_facts=False, lean=False, **settings)
    seconds = time.perf_counter() - start

    examples = sample(jsonl(data, "multi30k", split), SCORED, seed=1)
    texts, losses, scores = texts_of(model, examples, beams=1), [], []
    for shift in (0, 1):
        sources, outputs = examples[shift:] + examples[:shift], texts[shift:] + texts[:shift]
        table = [{"de": source["de"], "en": row["en"]} for source, row in zip(sources, examples, strict=True)]
        losses.append(math.log(model.evaluate(table, metric="perplexity")["metrics"]["perplexity"]))
        table = [{"text": text, "en": row["en"]} for text, row in zip(outputs, examples, strict=True)]
        scores.append(graftlm.measure(table, "en", "text", metric="bleu")["metrics"]["bleu"])
    samples = [[row["de"], text] for row, text in zip(examples[:4], texts, strict=False)]
    record = {"split": split, "rows": count, "settings": settings, "loss": losses, "score": scores}
    return record | {"samples": samples, "training_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("runs", nargs="+", choices=TRIALS)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--results", type=Path, default=RESULTS / "methods")
    arguments = parser.parse_args()
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as work:
            record = run(arguments.data, name, arguments.split, model := Path(work, name))
            write_record(record, arguments.results / f"{name}.json", [model])


if __name__ == "__main__":
    main()

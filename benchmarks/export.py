"""Counts the rows for which llama.cpp and Ollama write graftlm's own greedy text.

python benchmarks/export.py DATA MODEL, where MODEL was trained by quality.py's task e2e-facts-0 or photos-100.
llama-server must be on the PATH. Ollama is measured too if it is.
"""

import argparse
import base64
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from corpora import e2e_examples, in_columns, jsonl, sample, unpack
from harness import RESULTS, bleu, texts_of, write_record
from PIL import Image

import graftlm

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama_cpp import chat, lines_of, llama_server, ollama

SLOTS = 64
GREEDY = {"beams": 1, "steer": False, "no_repeat_ngram": 0, "check": False}


def picture_of(row: dict[str, Any], prompt: dict[str, Any]) -> list[str]:
    if "picture" not in prompt:
        return []
    image = Image.open(row[prompt["picture"]["column"]]).convert("RGB")
    image.resize(prompt["picture"]["size"], Image.Resampling.LANCZOS).save(file := io.BytesIO(), "PNG")
    return [base64.b64encode(file.getvalue()).decode()]


def by_llama_cpp(folder: Path, messages: list[tuple[str, list[str]]], limit: int) -> Iterator[str]:
    """conda-forge's build is ten times as fast on a batch, which it gives to BLAS."""

    def ask(lines: str, pictures: list[str]) -> str:
        parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{each}"}} for each in pictures]
        return chat(client, [*parts, {"type": "text", "text": lines}])[0]["message"]["content"].lstrip()

    flags = ["-np", SLOTS, "-c", 256 * SLOTS, "-n", limit, "--threads-http", SLOTS + 2]
    with llama_server(folder, *flags) as client, ThreadPoolExecutor(SLOTS) as pool:
        yield from pool.map(ask, *zip(*messages, strict=True))


def by_ollama(folder: Path, messages: list[tuple[str, list[str]]], limit: int) -> Iterator[str]:
    with ollama(folder) as client:
        for lines, pictures in messages:
            body = {"model": "exported", "stream": False, "options": {"num_thread": 1}}
            answer = client.post(
                "/api/chat", json=body | {"messages": [{"role": "user", "content": lines, "images": pictures}]}
            )
            yield answer.raise_for_status().json()["message"]["content"].lstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 8])
    arguments = parser.parse_args()
    model, record = graftlm.load(arguments.model), {"rows": arguments.rows}
    with tempfile.TemporaryDirectory() as scratch:
        if sees := "image" in model.inputs:
            files = unpack(arguments.data, "captions", arguments.model.parent)
            rows = [row | {"image": files / row["image"]} for row in jsonl(arguments.data, "captions", "validation")]
        else:
            rows = list(map(in_columns, e2e_examples(arguments.data, "validation")))
        rows = sample(rows, arguments.rows)
        references, inputs = (
            [row[model.target] for row in rows],
            [{key: row[key] for key in model.inputs} for row in rows],
        )
        own = texts_of(model, inputs, **GREEDY)
        record["graftlm"] = {"bleu": bleu(own, references)}
        for bits in arguments.bits:
            model.export(folder := Path(scratch, str(bits)), format="gguf", bits=bits)
            prompt = json.loads((folder / "prompt.json").read_text("utf-8"))
            messages = [(lines_of(row, prompt["columns"]), picture_of(row, prompt)) for row in rows]
            engines = {"llama.cpp": by_llama_cpp} | (
                {"Ollama": by_ollama} if shutil.which("ollama") and bits == 16 else {}
            )
            for name, engine in engines.items():
                texts = list(engine(folder, messages, model.decoding["max_new_tokens"]))
                record[f"{name}, {bits} bits"] = {
                    "same": sum(text == ours for text, ours in zip(texts, own, strict=True)),
                    "bleu": bleu(texts, references),
                    "mb": sum(path.stat().st_size for path in folder.iterdir()) / 1e6,
                }
                print(record, file=sys.stderr, flush=True)
    write_record(record, RESULTS / f"export-{'photos' if sees else 'e2e'}.json", [arguments.model])


if __name__ == "__main__":
    main()

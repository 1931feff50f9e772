"""Decoding from rows to texts, beside the peers on the same weights, prompts and lengths."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from corpora import jsonl
from peers import CTranslate2, LlamaCpp, Writer, transformers_writer
from transformers import AutoTokenizer

import graftlm

BEFORE, AFTER = "article: ", "\nsummary:"


@dataclass(frozen=True)
class Work:
    sources: int
    tokens: int
    beams: int
    new: int


WORKS = {
    "cpu": {"single": Work(1, 32, 1, 64), "beams": Work(4, 400, 5, 40)},
    "cuda": {"single": Work(1, 32, 1, 128), "beams": Work(32, 400, 5, 100)},
}
ENGINES = {
    "cpu": ("transformers", "CTranslate2 float32", "CTranslate2 int8", "graftlm float32", "graftlm int8"),
    "cuda": ("transformers", "transformers compiled", "graftlm plain", "graftlm static", "graftlm compiled"),
}


class Subject:
    """A psa model that leaves the LM as it is, and its export, which the peers load."""

    def __init__(self, data: Path, work: Path, lm: str) -> None:
        self.folder = work / Path(lm).name
        self.plain = self.folder.with_name(f"{self.folder.name}-plain")
        self.articles = [row["article"] for row in jsonl(data, "cnndm", "test") if len(row["article"].split()) > 450]
        if not self.plain.exists():
            rows = [{"article": "a b", "summary": "c"}]
            untouched = {"steps": 1, "lr": 1e-30, "summary_rows": 0, "valid_share": 0, "max_source_tokens": 512}
            settings = {"lm": lm, "input": "article:text", "max_target_tokens": 400, "quiet": True, "overwrite": True}
            graftlm.train(rows, "summary", self.folder, **settings, **untouched).export(self.plain)
        self.tokenizer = AutoTokenizer.from_pretrained(self.plain)

    def cut(self, text: str, tokens: int) -> str:
        return self.tokenizer.decode(self.tokenizer.encode(text, verbose=False)[:tokens]).strip()

    def prompts(self, work: Work) -> list[str]:
        """Each of exactly `work.tokens` tokens."""
        tried = (f"{BEFORE}{self.cut(text, work.tokens - 5)}{AFTER}" for text in self.articles * 10)
        return [prompt for prompt in tried if len(self.tokenizer.encode(prompt)) == work.tokens][: work.sources]

    def writer(self, **options: Any) -> Writer:
        model = graftlm.load(self.folder, **options)
        model._runtime.backend.drafters.clear()  # The peers do not speculate, and a repeated text would be known.

        def write(prompts: list[str], beams: int, new: int) -> list[str]:
            rows = [{"article": prompt.removeprefix(BEFORE).removesuffix(AFTER)} for prompt in prompts]
            results = model.generate(rows, beams=beams, min_new_tokens=new, max_new_tokens=new, quiet=True)
            assert all(len(result.tokens) == new for result in results)
            return [result.text for result in results]

        return write


def seconds(run: Callable[[], Any]) -> float:
    """The best of five runs, or of two slow ones."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 6):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def writers(subject: Subject, device: str) -> dict[str, Callable[[], Writer]]:
    """What loads each engine, by its name in the tables."""
    dtype = "float32" if device == "cpu" else "bfloat16"
    ours = partial(subject.writer, device=device)
    return {
        "transformers": partial(transformers_writer, subject.plain, device),
        "transformers compiled": partial(transformers_writer, subject.plain, device, compiled=True),
        **{f"CTranslate2 {name}": partial(CTranslate2, subject.plain, name) for name in ("float32", "int8")},
        "graftlm float32": ours,
        "graftlm int8": partial(ours, quantize="int8"),
        **{f"graftlm {name}": partial(ours, dtype=dtype, engine=name) for name in ("plain", "static", "compiled")},
    }


def decoding(subject: Subject, device: str, llama_cpp: Path | None, engines: Sequence[str] = ()) -> dict[str, Any]:
    """Without `engines`, it times all those of the device."""
    works = WORKS[device]
    record: dict[str, Any] = {name: {} for name in works} | {"greedy_text": {}}
    for engine in engines or ENGINES[device]:
        write = writers(subject, device)[engine]()
        for name, work in works.items():
            if engine == "transformers compiled" and work.beams > 1:
                continue
            prompts = subject.prompts(work)
            assert len(prompts) == work.sources
            if work.beams == 1 or device != "cpu":  # to warm up
                record["greedy_text"].setdefault(engine, write(prompts, work.beams, work.new)[0].strip())
            record[name][engine] = seconds(partial(write, prompts, work.beams, work.new))
            print(f"{engine}, {name}: {record[name][engine]:.3f} s", flush=True)
    if device == "cpu":
        exact = {text for engine, text in record["greedy_text"].items() if "int8" not in engine}
        assert len(exact) == 1, f"the exact engines disagree: {exact}"
    if device == "cpu":
        record["bandwidth"] = bandwidth(subject)
    if device == "cpu" and llama_cpp:
        work = works["single"]
        record["single"]["llama.cpp Q8_0"] = LlamaCpp(subject.plain, llama_cpp).seconds(work.tokens, work.new)
    return record


def bandwidth(subject: Subject) -> dict[str, float]:
    """In GB a second: what the threads can read at best, and what the steps of one text in int8 read of the weights."""
    block, work = torch.ones(1 << 27), WORKS["cpu"]["single"]
    write, prompts = subject.writer(device="cpu", quantize="int8"), subject.prompts(work)
    steps = seconds(partial(write, prompts, 1, work.new)) - seconds(partial(write, prompts, 1, 1))
    weights = graftlm.load(subject.folder, device="cpu", quantize="int8")._runtime.backend.kernel.weights.bytes
    # Several streams at once are faster than one.
    best = min(seconds(partial(torch.mv, block.view(-1, size), block[:size])) for size in (1 << 12, 1 << 16))
    return {
        "memory": block.nbytes / min(best, seconds(block.sum)) / 1e9,
        "int8": weights * (work.new - 1) / steps / 1e9,
    }


def int8_cost(subject: Subject, llama_cpp: Path | None) -> dict[str, list[float]]:
    """Perplexity in float32 and in int8, on 24 news texts of 200 tokens."""
    texts = [subject.cut(text, 200) for text in subject.articles[:24]]
    rows, record = [{"article": "news", "summary": text} for text in texts], {}
    models = (graftlm.load(subject.folder, device="cpu", quantize=bits) for bits in (None, "int8"))
    record["graftlm"] = [
        model.evaluate(rows, metric="perplexity", quiet=True)["metrics"]["perplexity"] for model in models
    ]
    prompts = [f"{BEFORE}news{AFTER}"] * len(texts)
    peers = (CTranslate2(subject.plain, compute) for compute in ("float32", "int8"))
    record["CTranslate2"] = [math.exp(peer.loss(prompts, texts)) for peer in peers]
    if llama_cpp:
        (path := subject.plain.with_suffix(".txt")).write_text("\n".join(texts), encoding="utf-8")
        record["llama.cpp"] = LlamaCpp(subject.plain, llama_cpp).perplexities(path)
    return record

"""Decoding from rows to texts, beside the peers on the same weights, prompts and lengths."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from corpora import jsonl
from peers import CTranslate2, Writer, transformers_writer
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


class Articles:
    """News texts, as prompts of a given length in an LM's tokens."""

    def __init__(self, data: Path, lm: str) -> None:
        self.articles = [row["article"] for row in jsonl(data, "cnndm", "test") if len(row["article"].split()) > 450]
        self.tokenizer = AutoTokenizer.from_pretrained(lm)

    def cut(self, text: str, tokens: int) -> str:
        return self.tokenizer.decode(self.tokenizer.encode(text, verbose=False)[:tokens]).strip()

    def prompts(self, work: Work) -> list[str]:
        """Each of exactly `work.tokens` tokens."""
        tried = (f"{BEFORE}{self.cut(text, work.tokens - 5)}{AFTER}" for text in self.articles * 10)
        return [prompt for prompt in tried if len(self.tokenizer.encode(prompt)) == work.tokens][: work.sources]


class Subject(Articles):
    """A psa model that leaves the LM as it is."""

    def __init__(self, data: Path, work: Path, lm: str, prompt: str | None = None) -> None:
        super().__init__(data, lm)
        self.folder = work / (Path(lm).name + "-prompted" * bool(prompt))
        if not (self.folder / "graftlm.json").exists():
            rows = [{"article": "a b", "summary": "c"}]
            untouched = {"steps": 1, "lr": 1e-30, "summary_rows": 0, "valid_share": 0, "max_source_tokens": 512}
            settings = {"lm": lm, "input": "article:text", "max_target_tokens": 400, "chat": False, "prompt": prompt}
            graftlm.train(rows, "summary", self.folder, quiet=True, overwrite=True, **settings, **untouched)

    @cached_property
    def plain(self) -> Path:
        """Its export, which the peers load."""
        if not (plain := self.folder.with_name(f"{self.folder.name}-plain")).exists():
            graftlm.load(self.folder).export(plain)
        return plain

    def writer(self, **options: Any) -> Writer:
        return writer_of(graftlm.load(self.folder, **options))


def row_of(prompt: str) -> dict[str, str]:
    return {"article": prompt.removeprefix(BEFORE).removesuffix(AFTER)}


def writer_of(model: graftlm.Generator) -> Writer:
    model._runtime.backend.drafters.clear()  # The peers do not speculate, and a repeated text would be known.

    def write(prompts: list[str], beams: int, new: int) -> list[str]:
        rows = list(map(row_of, prompts))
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
        **{
            f"CTranslate2 {name}": partial(CTranslate2, subject.plain, name, subject.folder)
            for name in ("float32", "int8")
        },
        "graftlm float32": ours,
        "graftlm int8": partial(ours, quantize="int8"),
        **{f"graftlm {name}": partial(ours, dtype=dtype, engine=name) for name in ("plain", "static", "compiled")},
    }


def decoding(subject: Subject, device: str, engines: Sequence[str] = ()) -> dict[str, Any]:
    """Without `engines`, it times all those of the device."""
    works = WORKS[device]
    record: dict[str, Any] = {name: {} for name in works} | {"greedy_text": {}}
    for engine in engines or ENGINES[device]:
        write = writers(subject, device)[engine]()
        if isinstance(write, CTranslate2):
            record.setdefault("peers", {})[engine] = write.described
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
    return record

"""The parts of large_lm.py that compare engines: their speed, and what their rounding costs."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch
from corpora import jsonl, reviews
from large_lm_setup import WEIGHED, Bench, in_turns
from peer_llama_cpp import Flags, computed_once
from peers import Writer
from speed_decoding import AFTER, BEFORE, Articles, Subject, Work, seconds, writer_of
from tables import RIVALS

import graftlm

SMALL_LM = "HuggingFaceTB/SmolLM2-135M"
TIMED_FORMS = ("Q8_0", "Q4_K_M", "Q4_0")  # An importance matrix changes the values in a file, but not its speed.
SCORED_TEXTS, SCORED_TOKENS = 16, 256
SHARED_TOKENS, ROWS = 600, Work(64, 100, 1, 50)
INSTRUCTION = "Summarise the last article in two or three short sentences, as in these examples."


@dataclass(frozen=True)
class OneText:
    """The work of one row. Without `counts_reading`, only the steps after its first new token are timed."""

    name: str
    tokens: int
    new: int
    counts_reading: bool = True

    @property
    def counted(self) -> int:
        """The tokens that its speed is given in."""
        return self.tokens if self.new == 1 else self.new - (not self.counts_reading)

    @property
    def flags(self) -> Flags:
        """The same work for llama-bench, whose warm-up would read a long prompt twice."""
        if not self.counts_reading:
            return {"-d": self.tokens, "-n": self.new - 1}
        return (
            {"-p": self.tokens, "start": "--no-warmup"} if self.new == 1 else {"-pg": f"{self.tokens},{self.new - 1}"}
        )

    def timer(self, write: Writer, articles: Articles) -> Callable[[], float]:
        """Every run has a new prompt, so that no cache can help."""
        prompts = iter(articles.prompts(Work(64, self.tokens, 1, self.new)))

        def timed(new: int) -> float:
            start = time.perf_counter()
            write([next(prompts)], 1, new)
            return time.perf_counter() - start

        write(articles.prompts(Work(1, 16, 1, 2)), 1, 2)
        return lambda: timed(self.new) - (0 if self.counts_reading else timed(1))


WRITING, READING, SHORT_ROW = OneText("writing", 32, 65, False), OneText("reading", 512, 1), OneText("row", 32, 64)


def loaded(subject: Subject, form: str) -> graftlm.Generator:
    return graftlm.load(subject.folder, device="cpu", quantize=form)


def bench_flags(bench: Bench, work: OneText) -> dict[str, Any]:
    tune = partial(bench.llama.tune_bench, work=work.flags)
    return {form: bench.tuned(form, work.name, tune) for form in TIMED_FORMS}


def one_text(bench: Bench, work: OneText) -> dict[str, Any]:
    models, tuned = {form: loaded(bench.subject, form) for form in bench.forms}, bench_flags(bench, work)
    engines = {f"graftlm {form}": work.timer(writer_of(model), bench.articles) for form, model in models.items()}
    for form, found in tuned.items():
        engines[f"llama.cpp {form}"] = partial(bench.llama.seconds, bench.gguf(form), work.flags | found["flags"])
    engines["CTranslate2 int8"] = work.timer(bench.ctranslate2(), bench.articles)
    return in_turns(engines, bench.repeats) | {
        "tokens": work.counted,
        "paths": {form: model.explain() for form, model in models.items()},
        "weight_bytes": {form: model._runtime.backend.kernel.weights.bytes for form, model in models.items()},
        "llama.cpp": tuned,
    }


def bandwidth() -> float:
    """The bytes a second that the threads can read at best. Several streams at once are faster than one."""
    block = torch.ones(1 << 28)
    reads = [block.sum, *(partial(torch.mv, block.view(-1, size), block[:size]) for size in (1 << 12, 1 << 16))]
    return block.nbytes / min(map(seconds, reads))


def writing(bench: Bench) -> dict[str, Any]:
    before, record = bandwidth(), one_text(bench, WRITING)
    best, steps = max(before, bandwidth()), record["tokens"]
    read = {form: size * steps / record["seconds"][f"graftlm {form}"] for form, size in record["weight_bytes"].items()}
    return record | {"bandwidth_gb": best / 1e9, "share_of_bandwidth": {form: read[form] / best for form in read}}


def reading(bench: Bench) -> dict[str, Any]:
    return one_text(bench, READING)


def small(bench: Bench) -> dict[str, Any]:
    """Its runs are short, so there are more of them."""
    bench = replace(bench, lm=SMALL_LM, repeats=3 * bench.repeats)
    return one_text(bench, SHORT_ROW) | perplexity(bench)


def scored_texts(bench: Bench) -> list[dict[str, Any]]:
    """The beginnings of news texts and of film reviews, each with its ids and those of the row that it follows."""

    def chosen(texts: list[str]) -> Iterator[dict[str, Any]]:
        for text in (bench.articles.cut(f" {' '.join(text.split())}", SCORED_TOKENS) for text in texts):
            if len(ids := encode(f" {text}")) == SCORED_TOKENS:
                yield {"text": text, "prompt": encode(f"{BEFORE}text{AFTER}"), "ids": ids}

    encode, films = bench.articles.tokenizer.encode, [row["text"] for row in reviews(bench.data, "test")]
    pairs = zip(range(SCORED_TEXTS // 2), chosen(bench.articles.articles), chosen(films), strict=False)
    return computed_once(bench.work / "scored.json", lambda: [text for _, *pair in pairs for text in pair])


def our_logprobs(bench: Bench, form: str) -> list[list[float]]:
    texts = scored_texts(bench)
    rows = [{"article": "text"}] * len(texts)
    results = loaded(bench.subject, form).score(rows, [text["text"] for text in texts], quiet=True)
    assert [list(result._ids[:-1]) for result in results] == [text["ids"] for text in texts]
    return [result.token_logprobs[:-1] for result in results]  # The last is the end token's.


def fixed_logprobs(bench: Bench) -> dict[str, list[list[float]]]:
    """Those that no change in graftlm's rounding can alter, so they are computed only once."""
    texts = scored_texts(bench)

    def by_ctranslate2() -> list[list[float]]:
        peer = bench.ctranslate2()
        return [peer.logprobs(text["prompt"], text["ids"]) for text in texts]

    engines = {"graftlm none": partial(our_logprobs, bench, "none"), "CTranslate2 int8": by_ctranslate2}
    for form in ("F16", *TIMED_FORMS, WEIGHED):
        engines[f"llama.cpp {form}"] = partial(bench.llama.logprobs, bench.gguf(form), texts)
    return {name: computed_once(bench.kept(f"logprobs {name}.json"), score) for name, score in engines.items()}


def rise(exact: list[list[float]], rounded: list[list[float]]) -> dict[str, float]:
    """Changes up and down cancel in a perplexity, so their root mean square is the steadier measure of the harm."""
    changes = [a - b for pair in zip(exact, rounded, strict=True) for a, b in zip(*pair, strict=True)]
    return {
        "perplexity": math.exp(-fmean(value for text in rounded for value in text)),
        "rise": math.expm1(fmean(changes)),
        "standard_error": stdev(changes) / math.sqrt(len(changes)),
        "rms_change": math.sqrt(fmean(change**2 for change in changes)),
    }


def perplexity(bench: Bench) -> dict[str, Any]:
    """CTranslate2 is compared with graftlm's float32, which computes the same as its own."""
    found = fixed_logprobs(bench) | {f"graftlm {form}": our_logprobs(bench, form) for form in bench.forms}
    exact = {name: found["llama.cpp F16" if name.startswith("llama.cpp") else "graftlm none"] for name in found}
    sizes = {form: bench.gguf(form).stat().st_size for form in ("F16", *TIMED_FORMS, WEIGHED)}
    return {"rises": {name: rise(exact[name], found[name]) for name in found}, "gguf_bytes": sizes}


def shared_job(bench: Bench) -> tuple[str, list[str], dict[str, Any]]:
    """Returns an instruction with examples, the rows' prompts, and the same job in the terms of llama.cpp's server."""
    cut, encode = bench.articles.cut, bench.articles.tokenizer.encode
    examples = (
        f"{BEFORE}{cut(row['article'], 95)}{AFTER} {row['summary']}" for row in jsonl(bench.data, "cnndm", "train")[:8]
    )
    instruction = cut("\n".join([INSTRUCTION, *examples]), SHARED_TOKENS - 1)
    prompts, shared = bench.articles.prompts(ROWS), encode(f"{instruction}\n")
    assert (len(shared), len(set(prompts))) == (SHARED_TOKENS, ROWS.sources)
    assert all(encode(f"{instruction}\n{prompt}") == shared + encode(prompt) for prompt in prompts)
    return instruction, prompts, {"shared": shared, "rows": list(map(encode, prompts)), "new": ROWS.new}


def server_flags(bench: Bench) -> dict[str, Any]:
    """They are tried on one form. Attention is the same in all, and on x86 Q8_0 is never repacked."""
    return bench.tuned("Q4_K_M", "server", partial(bench.llama.tune_server, **shared_job(bench)[2]))


def shared(bench: Bench) -> dict[str, Any]:
    """Each engine runs once, for minutes. Loading counts, since an engine might read the shared tokens then."""
    (instruction, prompts, job), tuned, details = shared_job(bench), server_flags(bench), {}
    subject = Subject(bench.data, bench.models, bench.lm, instruction)

    def ours(form: str) -> float:
        loaded(subject, form)  # If the LM has yet to be rounded, that is done now.
        start = time.perf_counter()
        write = writer_of(loaded(subject, form))
        details[f"graftlm {form}"] = {"loading_seconds": time.perf_counter() - start}
        write(prompts, ROWS.beams, ROWS.new)
        return time.perf_counter() - start

    def theirs(form: str) -> float:
        details[f"llama.cpp {form}"] = served = bench.llama.serve(bench.gguf(form), tuned["flags"], **job)
        return served["seconds"]

    engines = {}
    for form in bench.forms:
        engines |= {f"graftlm {form}": partial(ours, form), f"llama.cpp {RIVALS[form]}": partial(theirs, RIVALS[form])}
    return in_turns(engines, 1) | {"details": details, "llama.cpp": tuned}


def settings(bench: Bench) -> dict[str, Any]:
    """Finds llama.cpp's best flags for all the parts, which would otherwise do so when they first need them."""
    works = [(bench, WRITING), (bench, READING), (replace(bench, lm=SMALL_LM), SHORT_ROW)]
    found = {work.name: bench_flags(each, work) for each, work in works} | {"server": {"any": server_flags(bench)}}
    return {name: {form: tuned["flags"] for form, tuned in forms.items()} for name, forms in found.items()}

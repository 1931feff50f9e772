"""Peak memory beyond the weights and the optimiser, and growth with the rows. Each runs in a new process, on Linux."""

import ctypes
import gc
import multiprocessing
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peers import NO_HUB_KERNELS, transformers_writer
from speed_decoding import WORKS, Subject, Work
from speed_training import fused, our_step
from tokenizers import Tokenizer, models, pre_tokenizers

from graftlm.training.objectives.cross_entropy import TextSample

VOCABULARY, ROWS, SOURCE, TARGET = 150_000, 8, 400, 100
GROWTH_ROWS = (40, 400)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_mb(run: Callable[[], Any], device: str) -> float:
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    run()
    return (status_bytes("VmHWM") - before) / 1e6


def fastest(device: str) -> dict[str, str]:
    return {"device": device} | ({} if device == "cpu" else {"dtype": "bfloat16", "engine": "static"})


def beam_search(subject: Subject, ours: bool, device: str) -> float:
    write, work = (
        subject.writer(**fastest(device)) if ours else transformers_writer(subject.plain, device),
        WORKS["cpu"]["beams"],
    )
    write(subject.prompts(Work(1, 32, 1, 2)), 1, 2)  # touches every weight
    prompts = subject.prompts(work)
    return peak_mb(lambda: write(prompts, work.beams, work.new), device)


def wide_lm(lm: str, work: Path, vocabulary: int) -> Path:
    """The LM's shape with random weights and a large vocabulary."""
    if not (folder := work / f"{Path(lm).name}-wide").exists():
        words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocabulary)}, "w1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        config = fused(lm, vocab_size=vocabulary)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    return folder


def training(folder: Path, ours: bool, device: str, tokens_at_once: int | None = None) -> float:
    """One update, after a tiny one that makes the optimiser's state."""
    draws, vocabulary = random.Random(0), transformers.AutoConfig.from_pretrained(folder).vocab_size
    ids = [draws.choices(range(2, vocabulary), k=SOURCE + TARGET) for _ in range(ROWS)]
    if ours:
        texts = [[f"w{token}" for token in row] for row in ids]
        rows = [{"x": " ".join(row[: SOURCE - 2]), "y": " ".join(row[SOURCE + 1 :])} for row in texts]
        update = our_step(
            rows, "y", lm=folder, input="x:text", batch_size=ROWS, device=device, micro_batch_tokens=tokens_at_once
        )
        batch = next(update.objective.batches())
        assert [pair.length for pair in batch] == [SOURCE + TARGET] * ROWS
        update([TextSample({"x": "w5"}, 4, [5])])
        return peak_mb(lambda: update(batch), device)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False, **NO_HUB_KERNELS)
    model.to(device).train()
    optimiser, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.tensor(ids, device=device)
    labels = tokens.masked_fill(torch.arange(SOURCE + TARGET, device=device) < SOURCE, -100)

    def step(part: Any) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            loss = model(input_ids=tokens[part], labels=labels[part]).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    step((slice(1), slice(-4, None)))
    return peak_mb(lambda: step(slice(None)), device)


def peaks(
    subject: Subject, lm: str, work: Path, device: str, vocabulary: int = VOCABULARY
) -> dict[str, Callable[[], float]]:
    """What measures each row of the table. On a CPU, each needs a new process."""
    update = partial(training, wide_lm(lm, work, vocabulary))
    return {
        "Training, transformers": partial(update, False, device),
        "Training, graftlm": partial(update, True, device),
        "Training, graftlm in one pass": partial(update, True, device, 4096),
        "Beam search, transformers": partial(beam_search, subject, False, device),
        "Beam search, graftlm": partial(beam_search, subject, True, device),
    }


def growth(subject: Subject, rows: int, device: str) -> dict[str, float]:
    """Sources of 32 tokens, 16 new ones, greedy."""
    write, prompts = subject.writer(**fastest(device)), subject.prompts(Work(rows, 32, 1, 16))
    assert len(prompts) == rows
    write(prompts[:1], 1, 2)
    start = time.perf_counter()
    memory = peak_mb(lambda: write(prompts, 1, 16), device)
    return {"rows": rows, "seconds": time.perf_counter() - start, "mb": memory}

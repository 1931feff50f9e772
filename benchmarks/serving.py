"""Throughput, memory and a long mixed load on `graftlm serve`, on loopback: python benchmarks/serving.py DATA"""

import argparse
import asyncio
import base64
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from corpora import Rows, e2e, jsonl, sample, unpack
from harness import RESULTS, write_record
from provenance import models_in

import graftlm

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny_encoders import save_tiny
from tiny_lms import save_tiny_lm

GRAFTS, CLIENTS, TOKENS = 8, 16, 64
REQUESTS, WARM, REPLACE_EVERY = 10_000, 1000, 500
LORA = {"tune": "lora", "lr": 1e-3}
BRIEF = {"tune": "frozen", "steps": 2, "batch_size": 2, "valid_share": 0, "summary_rows": 0, "quiet": True}


def graft(folder: Path, rows: Rows, target: str, **settings: Any) -> Path:
    """Speed does not depend on what a graft has learned, so it hardly trains. Its slots still change the texts."""
    if not folder.exists():
        graftlm.train(rows, target, folder, **BRIEF | settings, source_offset=0, for_facts=False)
    return folder


@contextmanager
def server(*folders: Path | str) -> Iterator[tuple[str, psutil.Process]]:
    words = [sys.executable, "-m", "graftlm", "serve", *map(str, folders), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr or () if line.startswith("Serving"))
            yield line.split(" at ")[1].split(". ")[0], psutil.Process(process.pid)
        finally:
            process.terminate()
            print(process.communicate()[1], file=sys.stderr)


def connect(address: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=address, timeout=600, trust_env=False)


async def timed(address: str, bodies: list[dict[str, Any]], clients: int) -> tuple[float, list[str]]:
    """Tokens a second, and the texts."""
    async with connect(address) as client:
        free = asyncio.Semaphore(clients)

        async def ask(body: dict[str, Any]) -> str:
            async with free:
                return (await client.post("/v1/generate", json=body)).raise_for_status().json()["text"]

        start = time.perf_counter()
        texts = await asyncio.gather(*map(ask, bodies))
        return TOKENS * len(bodies) / (time.perf_counter() - start), texts


def sharing(data: Path, work: Path) -> dict[str, Any]:
    rows = sample(e2e(data, "train"), 16)
    folders = [graft(work / f"graft-{seed}", rows, "ref", seed=seed, **LORA) for seed in range(GRAFTS)]
    fixed = {"beams": 1, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    bodies = [{"model": folders[i % GRAFTS].name, "inputs": {"mr": row["mr"]}} | fixed for i, row in enumerate(rows)]
    with server(*folders) as (address, process):
        asyncio.run(timed(address, bodies[:2], 1))
        (one, alone), (many, together) = (asyncio.run(timed(address, bodies, count)) for count in (1, CLIENTS))
        shared = process.memory_full_info().pss
    with server(folders[0]) as first, server(folders[1]) as second:
        for (address, _), body in zip((first, second), bodies, strict=False):
            asyncio.run(timed(address, [body], 1))
        separate = sum(process.memory_full_info().pss for _, process in (first, second))
    return {
        "tokens_per_second": {"1": one, str(CLIENTS): many},
        "distinct_texts": len(set(alone)),
        "equal_to_lone": sum(map(str.__eq__, alone, together)),
        "megabytes": {"eight grafts": shared / 1e6, "two servers": separate / 1e6},
    }


def good(rng: random.Random, facts: list[str], photos: list[str]) -> tuple[str, dict[str, Any]]:
    if rng.random() < 0.05:
        return "/v1/generate", {"model": "photos", "inputs": {"image": rng.choice(photos)}, "max_new_tokens": 8}
    model, mr = f"facts-{rng.randrange(3)}", rng.choice(facts)
    search = rng.choice([{"beams": 1}, {"beams": 1}, {"beams": 3}, {"temperature": 0.8, "n": 2}, {"guidance": 2}])
    written = {"model": model, "beams": 1, "stream": rng.random() < 0.5} | search
    return rng.choice(
        [
            *[("/v1/generate", written | {"inputs": {"mr": mr}, "max_new_tokens": rng.randint(2, 12)})] * 2,
            ("/v1/completions", written | {"prompt": mr, "max_tokens": 6, "logprobs": 0}),
            ("/v1/chat/completions", written | {"messages": [{"role": "user", "content": mr}], "max_tokens": 6}),
            ("/v1/score", {"model": model, "inputs": {"mr": mr}, "text": "A pub by the river."}),
        ]
    )


def bad(rng: random.Random, photos: list[str]) -> bytes:
    bodies = [
        {"model": "none"},
        {"model": "facts-0", "inputs": {"mr": "a"}, "beams": 99},
        {"model": "facts-0", "inputs": {"mr": "a" * 200_000}},
        {"model": "photos", "inputs": {"image": rng.choice(photos)[:2000]}},
        {"model": "photos", "inputs": {"image": "photo.jpg"}},
    ]
    return rng.choice([*(json.dumps(body).encode() for body in bodies), b"{", b"[" * 9999, bytes(26 * 2**20)])


def change(served: Path, saves: list[Path], turn: int) -> None:
    """Replaces one model as a save does, and adds or removes another."""
    shutil.copytree(
        saves[turn % 2], served / "facts-0", dirs_exist_ok=True, ignore=shutil.ignore_patterns("graftlm.json")
    )
    Path(shutil.copy(saves[turn % 2] / "graftlm.json", served / "next")).replace(served / "facts-0" / "graftlm.json")
    shutil.rmtree(served / "guest") if (served / "guest").exists() else shutil.copytree(saves[0], served / "guest")


async def load(
    address: str, process: psutil.Process, facts: list[str], photos: list[str], change: Callable[[int], None]
) -> dict[str, Any]:
    outcomes, megabytes, numbers, versions = Counter[str](), {}, iter(range(REQUESTS)), [""]

    async def ask(client: httpx.AsyncClient, number: int) -> str:
        rng = random.Random(number)
        if number % 10 == 0:
            response = await client.post("/v1/generate", content=bad(rng, photos))
            return f"bad: {response.status_code}"
        if number % 10 == 5:
            endless = {"inputs": {"mr": rng.choice(facts)}, "min_new_tokens": 900, "stream": rng.random() < 0.5}
            with suppress(TimeoutError):
                await asyncio.wait_for(client.post("/v1/generate", json={"model": "facts-0"} | endless), rng.random())
            return "abandoned"
        path, body = good(rng, facts, photos)
        response = await client.post(path, json=body)
        whole = response.text.endswith("data: [DONE]\n\n") if body.get("stream") else "error" not in response.json()
        return "good: answered" if response.status_code == 200 and whole else f"good: FAILED {response.text[:200]}"

    async def visitor() -> None:
        async with connect(address) as client:
            for number in numbers:
                outcome = await ask(client, number)
                outcomes[outcome] += 1
                if (done := outcomes.total()) % WARM == 0:
                    megabytes[str(done)] = process.memory_info().rss / 1e6
                if done % REPLACE_EVERY == 0:
                    versions.append((await client.get("/v1/models/facts-0")).json()["version"])
                    await asyncio.to_thread(change, done // REPLACE_EVERY)

    await asyncio.gather(*(visitor() for _ in range(CLIENTS)))
    replaced = sum(map(str.__ne__, versions[1:], versions[2:]))
    return {"outcomes": dict(sorted(outcomes.items())), "replaced": replaced, "megabytes_after": megabytes}


def soak(data: Path, work: Path) -> dict[str, Any]:
    """The networks are tiny, so that their memory cannot hide a leak."""
    rows, folder = sample(e2e(data, "train"), 500), unpack(data, "captions", work)
    captions = [row | {"image": folder / row["image"]} for row in sample(jsonl(data, "captions", "train"), 100)]
    lm, eye = save_tiny_lm(work / "lm", "llama", max_position_embeddings=1024), save_tiny("dinov2", work / "eye")
    saves = [graft(work / f"save-{seed}", rows, "ref", lm=str(lm), seed=seed, **LORA) for seed in range(2)]
    shutil.rmtree(served := work / "served", ignore_errors=True)
    for number, save in enumerate(saves):
        shutil.copytree(save, served / f"facts-{number}")
    graft(served / "facts-2", rows, "ref", lm=str(lm))
    graft(served / "photos", captions[:4], "captions", lm=str(lm), kinds={"image": {"model": str(eye)}})
    photos = [base64.b64encode(row["image"].read_bytes()).decode() for row in captions]
    with server(served, "--watch") as (address, process):
        return asyncio.run(load(address, process, [row["mr"] for row in rows], photos, partial(change, served, saves)))


def main() -> None:
    parts = {"sharing": sharing, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("--part", choices=parts, action="append")
    parser.add_argument("--work", type=Path, help="keeps the grafts, and reuses those that it holds")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.part or parts:
            record = parts[name](arguments.data, work := arguments.work or Path(scratch))
            write_record(record, arguments.results / f"serving-{name}.json", models_in(work))


if __name__ == "__main__":
    main()

"""What each process runs in test_processes.py: python teams.py WORK LM"""

import json
import os
import sys
from pathlib import Path

import torch
from support import train

import graftlm
from graftlm.cli import main
from graftlm.training import sharding as parallel
from graftlm.training import trainer as loop

# Targets of 1 to 21 words, some rows without a note, and batches of 5, 5, 5 and 1.
ROWS = [
    {"note": f"cat {i}" * bool(i % 3), "size": ["small", "large"][i % 2], "text": "one two " * (i * 7 % 11) + "up"}
    for i in range(16)
]
VALID = [{"note": f"dog {i}", "size": "small", "text": "one two"} for i in range(3)]
USUAL = {"epochs": 2, "batch_size": 5, "lr": 3e-4, "valid": VALID, "validate_every": 3, "micro_batch_tokens": 60}
USUAL |= {"input": ["note:text", "size:label"], "null_share": 0.3}
SHARD = {"shard": True}
CASES = {
    "full": {},
    "lora": {"tune": "lora", "gradient_checkpointing": True},
    # Where a gradient is rounding error alone, as that of a key's bias is, a smaller epsilon would scale it up.
    "stages": {"method": "shallow-fusion", "lm_weight": None, "adam_eps": 1e-6},
    "sharded": SHARD,
    "sharded-checkpointing": SHARD
    | {"gradient_checkpointing": True, "source_layers": 2, "kinds": {"label": {"read": False}}},
    "sharded-prefix": SHARD | {"method": "prefix"},
    "sharded-bottom-up": SHARD | {"method": "psa:bottom-up"},
    "sharded-multi-input": SHARD | {"method": "multi-input", "adam_eps": 1e-6},
    "sharded-context-attn": SHARD | {"method": "context-attn", "adam_eps": 1e-6},
}
SAMPLING = {"temperature": 1, "seed": 2, "max_new_tokens": 6}


def is_first():
    return os.environ["RANK"] == "0"


def interrupted(lm, out, **settings):
    step = loop._step

    def stopping(state, loss, plan, checkpointer):
        step(state, loss, plan, checkpointer)
        checkpointer.signals.pending = 2 * (state.step == 4 and not is_first())  # only one process is told

    loop._step = stopping
    try:
        train(ROWS, lm, out=out, **USUAL | settings)
    except KeyboardInterrupt:
        loop._step = step
    else:
        raise AssertionError


def run(work, lm):
    sharded, whole = set(), parallel.Shards.take_gradients

    def noting(shards):
        sharded.update(name for weight, twin in shards._twins.items() if len(weight) < len(twin))
        whole(shards)

    parallel.Shards.take_gradients = noting
    for name, settings in CASES.items():
        train(ROWS, lm, out=work / name, **USUAL | settings)
    assert sharded == {name for name in CASES if "shard" in name}
    interrupted(lm, work / "resumed", **SHARD)
    train(ROWS, lm, out=work / "resumed", resume=True, **USUAL | SHARD)
    interrupted(lm, work / "left", **SHARD)
    model = graftlm.load(work / "full")
    own = model.generate(ROWS[: 1 + is_first()], max_new_tokens=2)  # without being asked, no rows are shared
    assert len(own) == 1 + is_first()
    report = model.evaluate(ROWS, distributed=True, **SAMPLING)
    (work / f"report-{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    own = str(work / f"own-{is_first()}.csv")
    main(
        ["generate", str(work / "full"), f"note=cat {is_first()}", "size=small", "--out", own, "--max-new-tokens", "2"]
    )
    flags = [word for key, value in SAMPLING.items() for word in (f"--{key.replace('_', '-')}", str(value))]
    main(
        [
            "generate",
            str(work / "full"),
            "--data",
            str(work / "rows.csv"),
            "--json",
            "--out",
            str(work / "out.csv"),
            *flags,
        ]
    )


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2])

"""What each process runs in test_processes.py: python ranks.py WORK LM"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import overfit

import graftlm
from graftlm.cli import main
from graftlm.core.distributed import init_distributed
from graftlm.training.loop.sharding import ShardedBlocks
from graftlm.training.loop.trainer import Trainer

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
    "sharded-bottom-up": SHARD | {"method": "psa:bottom-up"},
    "sharded-context-attn": SHARD | {"method": "context-attn", "adam_eps": 1e-6},
}
SAMPLING = {"temperature": 1, "seed": 2, "max_new_tokens": 6}


def is_first():
    return os.environ["RANK"] == "0"


def interrupted(lm, out, **settings):
    after_update = Trainer._after_update

    def stopping(trainer, loss, checkpointer):
        after_update(trainer, loss, checkpointer)
        checkpointer.signals.pending = 2 * (trainer.step == 4 and not is_first())  # Only one process gets it.

    Trainer._after_update = stopping
    try:
        overfit(ROWS, lm, out=out, **USUAL | settings)
    except KeyboardInterrupt:
        Trainer._after_update = after_update
    else:
        raise AssertionError


def check_gpus():
    """Both processes name cuda:0. That is refused only if it is the same GPU in both."""
    distributed, device = init_distributed(torch.device("cpu")), torch.device("cuda:0")
    with mock.patch("torch.cuda.get_device_properties") as properties:
        properties.return_value.uuid = f"GPU-{distributed.rank}"
        with distributed.running(device):
            assert distributed.all_gather(lambda: distributed.rank) == [0, 1]
        properties.return_value.uuid = "GPU-0"
        with pytest.raises(graftlm.GraftError, match=r"same GPU\. Give --device cuda,"), distributed.running(device):
            pass


def run(work, lm):
    check_gpus()
    sharded, take_gradients = set(), ShardedBlocks.take_gradients

    def noting(shards):
        sharded.update(name for weight, full in shards._dtensors.items() if len(weight) < len(full))
        take_gradients(shards)

    ShardedBlocks.take_gradients = noting
    for name, settings in CASES.items():
        overfit(ROWS, lm, out=work / name, **USUAL | settings)
    assert sharded == {name for name in CASES if "shard" in name}
    interrupted(lm, work / "resumed", **SHARD)
    overfit(ROWS, lm, out=work / "resumed", resume=True, **USUAL | SHARD)
    interrupted(lm, work / "left", **SHARD)
    model = graftlm.load(work / "full")
    results = model.generate(ROWS[: 1 + is_first()], max_new_tokens=2)  # Unless asked, they share no rows.
    assert len(results) == 1 + is_first()
    report = model.evaluate(ROWS, distributed=True, **SAMPLING)
    (work / f"report-{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    out = str(work / f"own-{is_first()}.csv")
    main(
        ["generate", str(work / "full"), f"note=cat {is_first()}", "size=small", "--out", out, "--max-new-tokens", "2"]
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

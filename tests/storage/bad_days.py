"""Kills runs and fills their disk, for test_bad_days.py: python bad_days.py WORK LM

Each run is a fork of this process, which has already imported everything.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from support import COLOURS, overfit

import graftlm
from graftlm import GraftError
from graftlm.storage.folder import CHECKPOINT, checkpoint_manifests, open_folder
from graftlm.storage.models import read_tensors

KILLS = 10
RUN = {"steps": 4, "checkpoint_every": 1, "lm_dropout": 0.1, "valid": COLOURS[:1], "validate_every": 2, "seed": 1}


def forked(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except GraftError:
        os._exit(2)
    finally:
        os._exit(1)


def weights(folder):
    return graftlm.load(folder, engine="plain")._model.state_dict()


def state_of(folder, old, new):
    """Fails unless the model is the whole old or the whole new one, and any checkpoint loads."""
    now = weights(folder)
    [model] = [name for name, own in (("old", old), ("new", new)) if all(map(torch.equal, own.values(), now.values()))]
    for manifest in checkpoint_manifests(folder):
        for path in open_folder(manifest.parent, checked="")[1].glob("*.safetensors"):
            read_tensors(path)
    halves = [
        len(list(own.glob("graftlm-weights-*"))) > (own / "graftlm.json").exists()
        for own in (folder, folder / CHECKPOINT)
    ]
    return model, bool(checkpoint_manifests(folder)), any(halves)


def main(work, lm):
    def again(folder):
        return lambda: overfit(COLOURS, lm, out=folder, overwrite=True, resume=True, **RUN)

    def fresh(name):
        return shutil.copytree(work / "old", work / name)

    overfit(COLOURS, lm, out=work / "old", steps=1)
    old, start = weights(work / "old"), time.monotonic()
    os.waitpid(forked(again(fresh("new"))), 0)
    seconds, new = time.monotonic() - start, weights(work / "new")
    rng, seen, attempts = random.Random(0), Counter(), 0
    while seen.total() < KILLS:
        folder, attempts = fresh(f"killed-{attempts}"), attempts + 1
        pid = forked(again(folder))
        time.sleep(rng.uniform(0, seconds))
        os.kill(pid, signal.SIGKILL)
        if os.waitpid(pid, 0)[1]:  # or it had finished
            seen[str(state := state_of(folder, old, new))] += 1
            if state[1]:
                again(folder)()
                assert state_of(folder, old, new) == ("new", False, False)
        else:
            seconds *= 0.9

    # Every write fails beyond a size, as on a full disk: in a checkpoint, in the tokenizer's file, in the weights.
    for size in (0, 3000, 20_000, 100_000):
        folder = fresh(f"full-{size}")

        def limited(size=size, folder=folder):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
            again(folder)()

        assert os.waitstatus_to_exitcode(os.waitpid(forked(limited), 0)[1]) == 2
        assert state_of(folder, old, new) == ("old", False, False)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

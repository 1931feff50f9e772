"""Writes tests/fixtures/unfinished-RELEASE with that release's own code, which PYTHONPATH must lead to.

PYTHONPATH=OLD/src python make_unfinished.py RELEASE FORMAT_VERSION
"""

import itertools
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_pre_hook

import graftlm

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = [
    {"size": size, "price": 10.5 + i, "note": f"a {size} cat {i}", "text": f"the cat is {size}"}
    for i, size in enumerate(["small", "large"] * 10)
]
TRAINING = {"steps": 4, "lr": 1e-2, "device": "cpu", "precision": "float32", "summary_rows": 0, "quiet": True}
SAMPLED = {"temperature": 2, "max_new_tokens": 6, "only_missing": True, "quiet": True}
WRITTEN = 3
JOURNALS = (
    "format-3/psa",
    "format-4/prefix-lora",
    "format-5/psa",
    "format-5/fields",
    "format-7/psa",
    "format-7/fields",
)


def rows_for(model):
    """The first has its text, so that a row's index is not its place among the rows to write."""
    rows = list(map(json.loads, (model.parent / "rows.jsonl").read_text().splitlines()))
    rows = [row | {key: str(model.parent / row[key]) for key in ("image", "audio")} for row in rows * 3]
    targets = json.loads((model / "graftlm.json").read_text())["model"].get("fields") or [{"name": "out"}]
    return rows[:1] + [row | {target["name"]: None for target in targets} for row in rows[1:]]


def train_run(folder, **more):
    return graftlm.train(ROWS, "text", folder / "run", lm=str(folder / "lm"), **TRAINING, **more)


def journal(model, folder):
    loaded, calls = graftlm.load(model, device="cpu"), itertools.count()
    [kind] = {module.Journal for name, module in sys.modules.items() if name.endswith(".journal")}
    add, out = kind.add, folder / f"{model.parent.name}-{model.name}.jsonl"
    with (
        mock.patch.object(kind, "add", lambda *args: 1 / (WRITTEN - next(calls)) and add(*args)),
        suppress(ZeroDivisionError),
    ):
        loaded.generate(rows_for(model), out=out, **SAMPLED)


def checkpoint(folder):
    """Returns a score of the model that the run gives without an interruption."""
    shutil.copytree(FIXTURES / "checkpoint-3" / "lm", folder / "lm")
    score = train_run(folder).score(ROWS[0], ROWS[0]["text"]).logprob
    shutil.rmtree(folder / "run")
    calls = itertools.count()
    with register_optimizer_step_pre_hook(lambda *_: 1 / (2 - next(calls)) and None), suppress(ZeroDivisionError):
        train_run(folder, checkpoint_every=1)
    for manifest in folder.glob("run/**/graftlm.json"):
        manifest.write_text(manifest.read_text().replace(str(folder), "HERE"))
    return score


def workers_digests(model):
    """Returns the digests under which `generate --workers` looks for its pieces. It stores them under the first."""
    from graftlm.cluster.job import ShardJob, job_digests
    from graftlm.config.settings import Reading, Running
    from graftlm.storage.models import SavedModel

    stored = SavedModel.open(model)
    return job_digests(ShardJob(stored, stored.spec.decoding.overridden({"beams": 2}), Running(), Reading()))


if __name__ == "__main__":
    folder, version = (FIXTURES / f"unfinished-{sys.argv[1]}").resolve(), int(sys.argv[2])
    folder.mkdir()
    expected = {"score": checkpoint(folder)}
    for name in (name for name in JOURNALS if int(name[len("format-")]) <= version):
        journal(FIXTURES / name, folder)
    if version > 3:
        expected["workers"] = workers_digests(FIXTURES / "format-5" / "fields")[0]
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")

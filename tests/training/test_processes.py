"""Two processes under torchrun do what one does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import CASES, ROWS, SAMPLING, USUAL
from support import overfit, read_csv, write_csv

import graftlm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lm(tiny_lm):
    """It has three layers, so that a source can be read by only some of them."""
    return tiny_lm("llama")


@pytest.fixture(scope="module")
def work(lm, tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__).parent
    write_csv(folder / "rows.csv", ROWS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    places = {"PYTHONPATH": os.pathsep.join(sys.path), "GRAFTLM_CACHE": str(folder / "cache")}
    command = [*launch, "--nproc-per-node", "2", here / "ranks.py", folder, lm]
    run = subprocess.run(command, env=os.environ | places, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stderr[-6000:]
    (folder / "stdout").write_text(run.stdout)
    return folder


def weights(model):
    """The tagger's weights are left out, since its dropout differs between processes."""
    return {name: weight for name, weight in model._model.state_dict().items() if ".selector." not in name}


@pytest.mark.parametrize("name", CASES)
def test_two_processes_give_the_weights_of_one(work, lm, name):
    alone, together = overfit(ROWS, lm, **USUAL | CASES[name]), graftlm.load(work / name)
    torch.testing.assert_close(weights(together), weights(alone), atol=1e-5, rtol=0)
    for ours, theirs in zip(*(model._model.record["stages"][0]["history"] for model in (alone, together)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    before = weights(overfit(ROWS, lm, **USUAL | CASES[name] | {"lr": 1e-12, "new_lr": 1e-12, "epochs": 1}))
    assert max((weight - before[key]).abs().max() for key, weight in weights(alone).items()) > 1e-3


def test_a_sharded_run_resumes_exactly_and_also_in_one_process(work, lm):
    whole = weights(graftlm.load(work / "sharded"))
    torch.testing.assert_close(weights(graftlm.load(work / "resumed")), whole, atol=0, rtol=0)
    alone = overfit(ROWS, lm, out=work / "left", resume=True, **USUAL)
    torch.testing.assert_close(weights(alone), whole, atol=1e-5, rtol=0)


def test_rows_are_shared_out_and_come_back_in_order(work):
    model = graftlm.load(work / "full")
    texts = [result.text for result in model.generate(ROWS, **SAMPLING)]
    assert [json.loads(line)["text"] for line in (work / "stdout").read_text().split("\n")[:-1]] == texts
    assert len(read_csv(work / "out.csv")) == len(set(texts)) == len(ROWS)
    assert [read_csv(work / f"own-{first}.csv")[0]["note"] for first in (True, False)] == ["cat True", "cat False"]
    assert not (work / "out.csv.unfinished").exists()
    wanted = model.evaluate(ROWS, **SAMPLING)
    for rank in range(2):
        report = json.loads((work / f"report-{rank}.json").read_text())
        for section in ("metrics", "input_use"):
            assert report[section] == pytest.approx(wanted[section], rel=1e-4, abs=1e-5)

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_kills_and_a_full_disk_harm_no_model_or_checkpoint(tiny_lm, tmp_path):
    here = Path(__file__).parent
    command = [sys.executable, here / "bad_days.py", tmp_path, tiny_lm("gpt2")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    print("Kills by (model, checkpoint, half a save):", run.stdout)
    assert sum(json.loads(run.stdout).values()) == 10

"""The files that build graftlm elsewhere, as far as they can be checked without Docker or GitHub."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from graftlm.cli import make_app

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.mark.skipif(not (shutil.which("actionlint") or os.environ.get("GRAFTLM_NEEDS_TOOLS")), reason="no actionlint")
def test_the_workflow_is_valid():
    run = subprocess.run(["actionlint", ROOT / ".github" / "workflows" / "wheels.yml"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_the_image_gets_what_a_build_needs_and_runs_a_real_command():
    recipe, copied = (ROOT / "Dockerfile").read_text(), re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    assert {"src", "pyproject.toml", "hatch_build.py", PROJECT["readme"], *PROJECT["license-files"]} <= set(copied)
    assert re.search(r"/source\[(\w+)\]", recipe)[1] in PROJECT["optional-dependencies"]
    words = json.loads(re.search(r"(?m)^CMD (.*)", recipe)[1])
    assert make_app().parse_args(words, exit_on_error=False)[0].__name__ == "serve"

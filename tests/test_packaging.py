"""The files that build graftlm elsewhere, as far as they can be checked without Docker or GitHub."""

import ast
import ensurepip
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch.nn.attention import varlen

from graftlm.cli import make_app

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED = list(map(Requirement, PROJECT["dependencies"]))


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


def nodes_of(*files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]


def test_every_imported_package_is_declared():
    nodes = nodes_of(*(ROOT / "src").rglob("*.py"))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    # Only a caller who has pandas or IPython reaches the code that imports them.
    imported = {name.split(".")[0] for name in modules} - {*sys.stdlib_module_names, "graftlm", "pandas", "IPython"}
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(requirement.name) for requirement in (*REQUIRED, *map(Requirement, extras))}
    owners = packages_distributions()
    assert not {name for name in imported if declared.isdisjoint(map(canonicalize_name, owners[name]))}


@pytest.mark.parametrize(("python", "with_wheels"), [("3.11", "3.1.0"), ("3.14", "3.1.0"), ("3.15", "2.5.2")])
def test_each_python_gets_a_text2num_that_needs_no_compiler(python, with_wheels):
    lines = [line for line in REQUIRED if line.name == "text2num"]
    (line,) = (line for line in lines if not line.marker or line.marker.evaluate({"python_version": python}))
    assert max(line.specifier.filter(["2.5.2", "3.1.0"])) == with_wheels


def test_every_allowed_torch_takes_the_packed_attentions_call():
    calls = [node for node in nodes_of(ROOT / "src" / "graftlm" / "lm" / "packed.py") if isinstance(node, ast.Call)]
    (call,) = (call for call in calls if ast.unparse(call.func) == "varlen.varlen_attn")
    assert {keyword.arg for keyword in call.keywords} <= inspect.signature(varlen.varlen_attn).parameters.keys()
    # enable_gqa came with torch 2.12, which has no build for CUDA 12.8.
    assert "2.11.0" not in next(line for line in REQUIRED if line.name == "torch").specifier
    assert not [name for name in ("Dockerfile", "docs/install.md") if "cu128" in (ROOT / name).read_text("utf-8")]


def test_the_workflow_asks_for_no_retired_runner():
    (version,) = re.findall(r"macos-(\d+)", (ROOT / ".github" / "workflows" / "wheels.yml").read_text("utf-8"))
    assert int(version) >= 15


@pytest.mark.slow
def test_the_pip_of_a_new_environment_understands_the_manuals_commands():
    if not (bundled := list(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"))):
        pytest.skip("This Python has no pip of its own")
    text = "\n".join(page.read_text("utf-8") for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")))
    commands = re.findall(r"(?m)(?:^|`)pip install ([^`\n]+)", text)
    wanted = [word for command in commands for word in shlex.split(command) if not word.startswith("-")]
    code = "import sys; sys.path.insert(0, sys.argv[1])\n"
    code += "from pip._internal.req.constructors import install_req_from_line as parse; list(map(parse, sys.argv[2:]))"
    run = subprocess.run([sys.executable, "-c", code, bundled[0], *wanted], cwd=ROOT, capture_output=True, text=True)
    assert any("git+" in word for word in wanted) and run.returncode == 0, run.stderr

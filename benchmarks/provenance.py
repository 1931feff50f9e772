"""What a result was measured on: the commit, the machine, and every setting as graftlm resolved it."""

import platform
import re
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from graftlm.storage.folder import MANIFEST, read_manifest
from graftlm.verdict.judges.choice import Judges

# These are the table's, and no settings.
LEARNED = ("columns", "other_columns", "constants", "fields", "lexicons")


def provenance(models: Sequence[Path]) -> dict[str, Any]:
    """A benchmark without a model of its own has only the default judges as its settings."""
    return {
        "commit": commit(),
        "processor": processor(),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "settings": [resolved_settings(model) for model in models] or [{"judges": Judges().model_dump()}],
    }


def commit() -> str | None:
    """It ends in -dirty if the code that ran differs from it, and is None outside a clone."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout

    changes = git("status", "--porcelain", "src", "benchmarks/*.py")
    return git("rev-parse", "--short", "HEAD").strip() + ("-dirty" if changes else "") or None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}"


def models_in(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.rglob(MANIFEST))


def resolved_settings(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    training = manifest.get("training", {})
    chosen = {key: value for key, value in manifest["model"].items() if key not in LEARNED}
    return without_rows(chosen | {key: training.get(key) for key in ("settings", "schedule")})


def without_rows(value: Any) -> Any:
    """A model's examples and samples are the data's own rows, which no result may hold. Their number is kept."""
    if isinstance(value, list):
        return list(map(without_rows, value))
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if key not in ("sample", "samples", "inputs", "reference")}
    if isinstance(kept.get("examples"), list):
        kept["examples"] = len(kept["examples"])
    return {key: without_rows(each) for key, each in kept.items()}

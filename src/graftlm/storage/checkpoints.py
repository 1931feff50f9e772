"""What a run keeps inside its model folder until the model is saved: after each stage, and midway through one."""

import json
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from graftlm.core.console import warn
from graftlm.core.distributed import team
from graftlm.core.errors import GraftError
from graftlm.model.graft import Graft
from graftlm.storage.folder import (
    CHECKPOINT,
    MANIFEST,
    checkpoint_manifests,
    commit,
    damaged,
    open_folder,
    read_manifest,
)
from graftlm.storage.models import read_tensors, write_tensors

WEIGHTS, STAGES = "weights.safetensors", "stages.json"
FACTS, OPTIMIZER, BEST = "midway.json", "optimizer.safetensors", "best.safetensors"


@dataclass(frozen=True)
class ResumeState:
    """An unfinished training stage."""

    facts: dict[str, Any]
    optimizer: dict[str, Tensor]
    best: dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """A team's first process writes it, and all read it."""

    folder: Path | None  # with None, nothing is kept
    run: dict[str, Any]  # the settings, and digests of the data and first weights: what must be the same to resume
    began: float = field(default_factory=time.monotonic)  # as if the run had never been interrupted

    @classmethod
    def inside(cls, out: Path | None, run: dict[str, Any], resume: bool) -> "Checkpoint":
        """Without `resume`, an earlier run's is thrown away."""
        checkpoint = cls(out and out / CHECKPOINT, run)
        if not resume:
            checkpoint.remove()
        elif checkpoint.folder:
            stored = [read_manifest(path.parent) for path in checkpoint_manifests(checkpoint.folder.parent)]
            for manifest in stored[:1]:
                require_same_run(manifest.get("run", {}), run, checkpoint.folder.parent)
            spent = [seconds for own in stored if isinstance(seconds := own.get("seconds"), float)]
            return replace(checkpoint, began=checkpoint.began - max(spent, default=0))
        return checkpoint

    @property
    def seconds(self) -> float:
        """That the run has taken, with its work before any interruption."""
        return time.monotonic() - self.began

    def inner(self, name: str) -> "Checkpoint":
        """For another model that the run trains."""
        return replace(self, folder=self.folder and self.folder / name)

    def save(
        self, weights: Mapping[str, Tensor], stages: list[dict[str, Any]], resume_state: ResumeState | None = None
    ) -> bool:
        """Returns whether it could."""

        def fill(parts: Path) -> None:
            write_tensors(weights, parts / WEIGHTS)
            (parts / STAGES).write_bytes(json.dumps(stages).encode())
            if resume_state:
                (parts / FACTS).write_bytes(json.dumps(resume_state.facts).encode())
                write_tensors(resume_state.optimizer, parts / OPTIMIZER)
                write_tensors(resume_state.best, parts / BEST)

        try:
            if folder := self.folder:
                team().on_main_process(lambda: commit(folder, {"run": self.run, "seconds": self.seconds}, fill))
        except GraftError as error:
            warn(f"{error} The run could not resume from here, but only from an earlier checkpoint.")
            return False
        return True

    def restore(self, model: Graft) -> tuple[list[dict[str, Any]], ResumeState | None]:
        """The results of the stages that are done, and the one under way. The model gets the weights."""
        there = self.folder and (self.folder / MANIFEST).is_file()
        parts = open_folder(self.folder, checked="")[1] if self.folder and there else None
        team().require_equal(
            parts and parts.name, f"Not every machine sees {self.folder}. Put --out on a disk that they share."
        )
        if parts is None:
            return [], None
        saved = read_tensors(parts / WEIGHTS)
        for name, weight in changing(model).items():
            if name not in saved or saved[name].shape != weight.shape:
                raise damaged(parts / WEIGHTS, f"its tensor {name} is missing or does not fit the model")
            weight.data.copy_(saved[name])
        stages = json.loads((parts / STAGES).read_bytes())
        if not (parts / FACTS).is_file():
            return stages, None
        facts = json.loads((parts / FACTS).read_bytes())
        return stages, ResumeState(facts, read_tensors(parts / OPTIMIZER), read_tensors(parts / BEST))

    def remove(self) -> None:
        def remove(folder: Path) -> None:
            for manifest in reversed(checkpoint_manifests(folder.parent)):  # first, so that none names missing files
                with suppress(OSError):
                    manifest.unlink()
            shutil.rmtree(folder, ignore_errors=True)

        if folder := self.folder:
            team().on_main_process(lambda: remove(folder))


def require_same_run(stored: dict[str, Any], run: dict[str, Any], out: Path) -> None:
    """What the stored run does not name is newer than that run, and is not compared."""
    advice = "To resume, give what it had. To start again, use --overwrite instead of --resume."
    for key, value in stored.get("settings", {}).items():
        if (now := run["settings"].get(key)) != value:
            raise GraftError(f"The run in {out} had {key.rstrip('_')}={value!r}, and this one has {now!r}. {advice}")
    if stored.get("data") != run["data"]:
        raise GraftError(f"The run in {out} was on other rows than these. {advice}")
    if "start" in stored and "start" in run and stored["start"] != run["start"]:
        raise GraftError(f"The weights that the run in {out} started from have changed since. {advice}")


def changing(model: Graft) -> dict[str, Tensor]:
    """Each tensor once."""
    tensors = model.own_weights() | {name: w for name, w in model.named_parameters() if w.requires_grad}
    return dict({id(tensor): (name, tensor) for name, tensor in tensors.items()}.values())

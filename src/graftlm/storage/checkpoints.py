"""What a run keeps inside its model folder until the model is saved: after each stage, and midway through one."""

import json
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from graftlm.core.console import warn
from graftlm.core.distributed import ALONE, DistributedContext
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
PROGRESS, OPTIMIZER, BEST = "midway.json", "optimizer.safetensors", "best.safetensors"


@dataclass(frozen=True)
class ResumeState:
    """What a checkpoint holds of an unfinished training stage, besides the weights."""

    progress: dict[str, Any]  # The trainer's counters and losses.
    optimizer: dict[str, Tensor]
    best: dict[str, Tensor]  # The weights with the lowest validation loss so far.


@dataclass(frozen=True)
class Checkpoint:
    """The main process writes it, and all processes read it."""

    folder: Path | None  # With None, nothing is kept.
    run: dict[str, Any]  # What must be the same to resume: the settings, and hashes of the rows and starting weights.
    distributed: DistributedContext = ALONE
    began: float = field(default_factory=time.monotonic)  # When the run would have begun, had it never stopped.

    @classmethod
    def inside(cls, out: Path | None, run: dict[str, Any], resume: bool, distributed: DistributedContext) -> Self:
        """Returns the checkpoint of the model folder `out`. Without `resume`, what an earlier run left is removed."""
        stored = [read_manifest(path.parent) for path in checkpoint_manifests(out)] if out and resume else []
        if out and stored:
            require_same_run(stored[0].get("run", {}), run, out)
        spent = max((seconds for saved in stored if isinstance(seconds := saved.get("seconds"), float)), default=0)
        checkpoint = cls(out and out / CHECKPOINT, run, distributed, time.monotonic() - spent)
        if not resume:
            checkpoint.remove()
        return checkpoint

    @property
    def seconds(self) -> float:
        """The time that the run has taken, with its work before any interruption."""
        return time.monotonic() - self.began

    def nested(self, name: str) -> Self:
        """Returns the checkpoint of another model that the run trains."""
        return replace(self, folder=self.folder and self.folder / name)

    def save(self, weights: Mapping[str, Tensor], stages: list[Any], resume_state: ResumeState | None = None) -> bool:
        """`stages` are the results of the finished stages. Returns False, with a warning, if it could not save."""

        def fill(parts: Path) -> None:
            write_tensors(weights, parts / WEIGHTS)
            (parts / STAGES).write_bytes(json.dumps(stages).encode())
            if resume_state:
                (parts / PROGRESS).write_bytes(json.dumps(resume_state.progress).encode())
                write_tensors(resume_state.optimizer, parts / OPTIMIZER)
                write_tensors(resume_state.best, parts / BEST)

        try:
            if folder := self.folder:
                manifest = {"run": self.run, "seconds": self.seconds}
                self.distributed.on_main_process(lambda: commit(folder, manifest, fill))
        except GraftError as error:
            warn(f"{error} The run could not resume from here, but only from an earlier checkpoint.")
            return False
        return True

    def restore(self, model: Graft) -> tuple[list[dict[str, Any]], ResumeState | None]:
        """Loads the weights into `model`. Returns the finished stages' results, and the unfinished stage's state."""
        exists = self.folder and (self.folder / MANIFEST).is_file()
        parts = open_folder(self.folder, checked="")[1] if self.folder and exists else None
        message = f"Not every machine sees {self.folder}. Put --out on a disk that they share."
        self.distributed.require_equal(parts and parts.name, message)
        if parts is None:
            return [], None
        saved = read_tensors(parts / WEIGHTS)
        for name, weight in trainable_state(model).items():
            if name not in saved or saved[name].shape != weight.shape:
                raise damaged(parts / WEIGHTS, f"its tensor {name} is missing or does not fit the model")
            weight.data.copy_(saved[name])
        stages = json.loads((parts / STAGES).read_bytes())
        if not (parts / PROGRESS).is_file():
            return stages, None
        progress = json.loads((parts / PROGRESS).read_bytes())
        return stages, ResumeState(progress, read_tensors(parts / OPTIMIZER), read_tensors(parts / BEST))

    def remove(self) -> None:
        if folder := self.folder:
            self.distributed.on_main_process(lambda: _remove(folder))


def _remove(folder: Path) -> None:
    for manifest in reversed(checkpoint_manifests(folder.parent)):  # These go first, so that none names missing files.
        with suppress(OSError):
            manifest.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def require_same_run(stored: dict[str, Any], run: dict[str, Any], out: Path) -> None:
    """A setting that the stored run lacks was added to graftlm after that run, and is not compared."""
    advice = "To resume, give what it had. To start again, use --overwrite instead of --resume."
    for key, value in stored.get("settings", {}).items():
        if (now := run["settings"].get(key)) != value:
            raise GraftError(f"The run in {out} had {key.rstrip('_')}={value!r}, and this one has {now!r}. {advice}")
    if stored.get("data") != run["data"]:
        raise GraftError(f"The run in {out} was on other rows than these. {advice}")
    if "start" in stored and "start" in run and stored["start"] != run["start"]:
        raise GraftError(f"The weights that the run in {out} started from have changed since. {advice}")


def trainable_state(model: Graft) -> dict[str, Tensor]:
    """Returns every tensor that training may change, each under one name."""
    tensors = model.adapter_state_dict() | {
        name: weight for name, weight in model.named_parameters() if weight.requires_grad
    }
    names = {tensor: name for name, tensor in tensors.items()}
    return {name: tensor for tensor, name in names.items()}

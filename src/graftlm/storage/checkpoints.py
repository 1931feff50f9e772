"""What a run of several stages keeps after each, inside its model folder, until the model is saved."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from graftlm.core.console import warn
from graftlm.errors import GraftError
from graftlm.model.graft import Graft
from graftlm.storage.folder import CHECKPOINT, MANIFEST, commit, damaged, open_folder, read_manifest

WEIGHTS, STAGES = "weights.safetensors", "stages.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path | None  # with None, nothing is kept
    run: dict[str, Any]  # the settings, and a digest of the data: what must be the same to resume

    @classmethod
    def inside(cls, out: Path | None, run: dict[str, Any], resume: bool) -> "Checkpoint":
        """Without `resume`, an earlier run's is thrown away."""
        checkpoint = cls(out and out / CHECKPOINT, run)
        if not resume:
            checkpoint.remove()
        elif checkpoint.folder:
            for manifest in sorted(checkpoint.folder.glob(f"**/{MANIFEST}"))[:1]:
                require_same_run(read_manifest(manifest.parent).get("run", {}), run, checkpoint.folder.parent)
        return checkpoint

    def inner(self, name: str) -> "Checkpoint":
        """For another model that the run trains."""
        return Checkpoint(self.folder and self.folder / name, self.run)

    def save(self, model: Graft, stages: list[dict[str, Any]]) -> None:
        def fill(parts: Path) -> None:
            save_file({name: w.detach().cpu().contiguous() for name, w in _changing(model).items()}, parts / WEIGHTS)
            (parts / STAGES).write_bytes(json.dumps(stages).encode())

        try:
            if self.folder:
                commit(self.folder, {"run": self.run}, fill)
        except GraftError as error:
            warn(f"{error} Training goes on, but could not resume from this stage.")

    def restore(self, model: Graft) -> list[dict[str, Any]]:
        """The results of the stages that are done. The model gets the weights that they left."""
        if not (self.folder and (self.folder / MANIFEST).is_file()):
            return []
        parts = open_folder(self.folder)[1]
        saved = load_file(parts / WEIGHTS)
        for name, weight in _changing(model).items():
            if name not in saved or saved[name].shape != weight.shape:
                raise damaged(parts / WEIGHTS, f"its tensor {name} is missing or does not fit the model")
            weight.data.copy_(saved[name])
        try:
            return list(json.loads((parts / STAGES).read_bytes()))
        except ValueError as error:
            raise damaged(parts / STAGES, str(error)) from error

    def remove(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def require_same_run(stored: dict[str, Any], run: dict[str, Any], out: Path) -> None:
    """A setting that the stored run does not name is newer than that run, and is not compared."""
    advice = "To resume, give what it had. To start again, use --overwrite instead of --resume."
    for key, value in stored.get("settings", {}).items():
        if (now := run["settings"].get(key)) != value:
            raise GraftError(f"The run in {out} had {key}={value!r}, and this one has {now!r}. {advice}")
    if stored.get("data") != run["data"]:
        raise GraftError(f"The run in {out} was on other rows than these. {advice}")


def _changing(model: Graft) -> dict[str, Tensor]:
    """Each tensor once."""
    tensors = model.own_weights() | {name: w for name, w in model.named_parameters() if w.requires_grad}
    return dict({id(tensor): (name, tensor) for name, tensor in tensors.items()}.values())

"""Reads an LM's weights from its files one at a time, so that a pass over all of them holds only one."""

import json
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from graftlm.core.pretrained import Reference


def _loaded_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that transformers loads. A folder may hold other weights beside them."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ()
    return [folder / name for name in sorted(set(shards))]


class StoredWeights:
    """transformers maps a model's files, and each page that is read then stays in memory until the model is gone."""

    def __init__(self, reference: Reference) -> None:
        self._files: dict[str, Path] = {}
        for path in _loaded_files(folder) if (folder := reference.folder) else ():
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, loaded: Tensor) -> Tensor:
        """Returns a weight in a mapping of its own, which ends with the tensor.

        `loaded` is what transformers gave for it. That is returned if the files have it under another name.
        """
        if name not in self._files:
            return loaded.detach()
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

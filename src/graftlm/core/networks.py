"""What the LM and pretrained encoders have in common: their weights come from a hub or a folder."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from graftlm.core.pretrained import Reference


class Pretrained(nn.Module):
    """Holds pretrained weights. A model folder has a copy when they were tuned, and else only the reference."""

    reference: Reference
    tuned: bool

    def export(self, folder: Path, weights: bool) -> None:
        """Writes what must be kept to `folder`: with `weights`, all that loading from there needs."""
        raise NotImplementedError

    def added_weights(self) -> dict[str, Tensor]:
        """Returns the weights that were added to the pretrained ones, such as LoRA's, by their names in this module."""
        return {}

    def share(self, get: Callable[[Hashable, Callable[[], Any]], Any]) -> None:
        """A server calls this on loading. `get(key, load)` returns what its other models have loaded under `key`."""

"""The pictures and sounds that the LM reads through its own tower. That never trains, so its work is cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graftlm.core.cells import Inputs
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.hardware import autocast, fast_dtype
from graftlm.core.messages import progress
from graftlm.core.pretrained import Reference
from graftlm.encoders.backbone import FeatureCache
from graftlm.lm.causal import LanguageModel
from graftlm.lm.media import Percept
from graftlm.lm.tokenizer import Tokenizer
from graftlm.lm.towers import Tower, open_tower
from graftlm.model.columns import Columns
from graftlm.model.spec import Spec


class Perception:
    """It gives a row's tokens without the LM's weights, and its percepts once it has been given the LM."""

    def __init__(self, tower: Tower, columns: Columns) -> None:
        self.tower, self.columns = tower, columns.perceived

    @classmethod
    def of(cls, spec: Spec, columns: Columns, lm: Reference, tokenizer: Tokenizer) -> "Perception | None":
        return cls(open_tower(lm, tokenizer, spec.picture_size), columns) if columns.perceived else None

    def use(self, lm: LanguageModel, spec: Spec) -> None:
        """The cache is that of the LM before any tuning, so that all models on it share one."""
        self.lm, self.dtype = lm, fast_dtype(lm.device) if lm.dtype == torch.float32 else lm.dtype
        size = getattr(self.tower, "size", None)
        settings = {"tower": size, "dtype": str(self.dtype), "bits": lm.bits, "stamp": spec.lm_stamp}
        self.cache = FeatureCache(Reference(spec.lm, spec.lm_revision), settings)

    def items(self, row: Inputs) -> list[Any]:
        cells = ((encoder, row[spec.name]) for spec, encoder in self.columns if spec.name in row)
        return [item for encoder, cell in cells for item in encoder.items_for_tower(cell)]

    def tokens(self, row: Inputs) -> list[int]:
        """With several such columns, each starts with its name, since any of them may be empty."""
        ids = []
        for spec, encoder in self.columns:
            if spec.name in row:
                ids += self.tower.tokenizer.encode(f" {spec.name}:") if len(self.columns) > 1 else []
                ids += [token for item in encoder.items_for_tower(row[spec.name]) for token in self.tower.tokens(item)]
        return ids

    def percepts(self, row: Inputs) -> list[Percept]:
        return list(map(self._percept, self.items(row)))

    def _percept(self, item: Any) -> Percept:
        if (features := self.cache.get(item.digest)) is None:
            with torch.inference_mode(False), torch.no_grad(), autocast(self.lm.device, self.dtype):
                parts = [self.tower.features(self.lm.model, arguments) for arguments in self.tower.passes(item)]
            self.cache.put(item.digest, features := np.asarray(torch.cat(parts).float().cpu()))
        return self.tower.percept(torch.from_numpy(features))

    def prepare(self, rows: Sequence[Inputs], distributed: DistributedContext = ALONE) -> None:
        """Fills the cache. Each process does its share."""

        def encode_share() -> None:
            share = range(distributed.rank, len(rows), distributed.world_size)
            todo = [at for at in share if any(item.digest not in self.cache for item in self.items(rows[at]))]
            with progress("Looking" if self.tower.sense == "image" else "Listening", len(todo)) as advance:
                for index in todo:
                    self.percepts(rows[index])
                    advance()

        distributed.all_gather(encode_share)

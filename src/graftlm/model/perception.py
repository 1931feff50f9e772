"""The pictures and sounds that the LM reads through its own tower."""

from collections.abc import Sequence
from typing import Any

from graftlm.core.cells import Inputs
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.messages import progress
from graftlm.core.pretrained import Reference
from graftlm.lm.causal import LanguageModel
from graftlm.lm.media import Percept
from graftlm.lm.tokenizer import Tokenizer
from graftlm.lm.towers import Tower, open_tower
from graftlm.model.columns import Columns
from graftlm.model.spec import Spec
from graftlm.model.tower_cache import CachedTower


class Perception:
    """It gives a row's tokens without the LM's weights, and its percepts once it has been given the LM."""

    def __init__(self, tower: Tower, columns: Columns) -> None:
        self.tower, self.columns = tower, columns.perceived
        self.cached: CachedTower

    @classmethod
    def of(cls, spec: Spec, columns: Columns, lm: Reference, tokenizer: Tokenizer) -> "Perception | None":
        return cls(open_tower(lm, tokenizer, spec.picture_size), columns) if columns.perceived else None

    def use(self, lm: LanguageModel, spec: Spec) -> None:
        self.cached = CachedTower(self.tower, lm, Reference(spec.lm, spec.lm_revision), spec.lm_stamp)

    def items(self, row: Inputs) -> list[Any]:
        return [
            item
            for spec, encoder in self.columns
            if spec.name in row
            for item in encoder.items_for_tower(row[spec.name])
        ]

    def tokens(self, row: Inputs) -> list[int]:
        """With several such columns, each starts with its name, since any of them may be empty."""
        ids = []
        for spec, encoder in self.columns:
            if spec.name in row:
                ids += self.tower.tokenizer.encode(f" {spec.name}:") if len(self.columns) > 1 else []
                ids += [token for item in encoder.items_for_tower(row[spec.name]) for token in self.tower.tokens(item)]
        return ids

    def percepts(self, row: Inputs) -> list[Percept]:
        return list(map(self.cached.percept, self.items(row)))

    def prepare(self, rows: Sequence[Inputs], distributed: DistributedContext = ALONE) -> None:
        """Fills the cache. Each process does its share."""

        def encode_share() -> None:
            share = range(distributed.rank, len(rows), distributed.world_size)
            todo = [at for at in share if any(item.digest not in self.cached.cache for item in self.items(rows[at]))]
            with progress("Looking" if self.tower.sense == "image" else "Listening", len(todo)) as advance:
                for index in todo:
                    self.percepts(rows[index])
                    advance()

        distributed.all_gather(encode_share)

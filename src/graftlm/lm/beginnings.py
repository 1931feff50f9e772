"""Reading the ids with which every row of a model begins only once."""

import weakref
from collections.abc import Sequence

import torch
from torch import nn

from graftlm.core.encoded import pad_ids
from graftlm.core.sequences import shared_length
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import Prefill
from graftlm.lm.kv_cache import SourceKV, join

WORTH_KEEPING = 16  # A shorter beginning is read with each row.


class Beginnings:
    """The keys and values of each model's beginning. No weight may change while this is in use.

    It keeps nothing that depends on a row, since a server's speed would then tell one user of another's inputs.
    """

    def __init__(self) -> None:
        self._kept = weakref.WeakKeyDictionary[nn.Module, dict[bool, SourceKV]]()

    def read(self, method: nn.Module, lm: LanguageModel, reader: Prefill, ids: Sequence[int]) -> SourceKV | None:
        """Returns the slots of the method's beginning `ids` as one example, or None if each row must read its own."""
        if len(ids) < WORTH_KEEPING or lm.is_sharded:  # Every process must run a sharded LM equally often.
            return None
        kept = self._kept.setdefault(method, {})
        is_rough = torch.is_autocast_enabled(lm.device.type)  # Rough scoring must not leave its keys to exact work.
        if is_rough not in kept:
            kept[is_rough] = reader(lm, *pad_ids([ids], lm.device), count=len(ids))
        return kept[is_rough]


def read_after(
    lm: LanguageModel, reader: Prefill, rows: Sequence[Sequence[int]], beginning: Sequence[int], known: SourceKV | None
) -> SourceKV | None:
    """Returns the slots of the rows. If those of `beginning` are `known`, the LM reads only what follows it."""
    if known:
        lengths = [shared_length(row, beginning) for row in rows]
        known, rows = known.spread(lengths), [row[length:] for row, length in zip(rows, lengths, strict=True)]
    return join(known, reader(lm, *pad_ids(rows, lm.device), known, count=sum(map(len, rows))))

"""What an LM's own tower makes of pictures and sounds. The tower never trains, so that is cached."""

from typing import Any

import numpy as np
import torch

from graftlm.core.hardware import autocast, fast_dtype
from graftlm.core.pretrained import Reference
from graftlm.encoders.backbone import FeatureCache
from graftlm.lm.causal import LanguageModel
from graftlm.lm.media import Percept
from graftlm.lm.towers import Tower


class CachedTower:
    def __init__(self, tower: Tower, lm: LanguageModel, original: Reference, stamp: str | None = None) -> None:
        """`original` names the LM before any tuning, so that all models on it share the cache."""
        self.tower, self.lm = tower, lm
        self.dtype = fast_dtype(lm.device) if lm.dtype == torch.float32 else lm.dtype
        size = getattr(tower, "size", None)
        self.cache = FeatureCache(original, {"tower": size, "dtype": str(self.dtype), "bits": lm.bits, "stamp": stamp})

    def percept(self, item: Any) -> Percept:
        if (features := self.cache.get(item.digest)) is None:
            with torch.inference_mode(False), torch.no_grad(), autocast(self.lm.device, self.dtype):
                parts = [self.tower.features(self.lm.model, arguments) for arguments in self.tower.passes(item)]
            self.cache.put(item.digest, features := np.asarray(torch.cat(parts).float().cpu()))
        return self.tower.percept(torch.from_numpy(features))

"""What training minimises. `TrainStep` splits batches, sums gradients and updates weights for any objective."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from graftlm.model.batch import Batch
from graftlm.model.graft import Graft
from graftlm.search.interface import Targets
from graftlm.training.sampler import TrainSample


class Objective(Protocol):
    """A batch's loss is the mean of terms that each depend on one sample, so the batch can be split in any way."""

    def count(self, samples: Sequence[TrainSample]) -> int:
        """Returns how many terms these samples add to the loss."""

    def collate(self, model: Graft, samples: Sequence[TrainSample]) -> Batch:
        """Makes a micro-batch on the CPU, before the forward pass."""

    def losses(self, model: Graft, batch: Batch) -> Tensor:
        """Runs the forward pass, and returns the terms in the order of the samples, [count]."""


@dataclass(frozen=True)
class CrossEntropy:
    """Its terms are the negative log-probabilities of the target tokens."""

    part: str = ""  # The path of the method's module that predicts the tokens.
    label_smoothing: float = 0.0

    def count(self, samples: Sequence[TrainSample]) -> int:
        return sum(len(sample.target) for sample in samples)

    def collate(self, model: Graft, samples: Sequence[TrainSample]) -> Batch:
        """Samples with the very same cells share one pass over them."""
        cells = [tuple((name, id(value)) for name, value in sample.inputs.items()) for sample in samples]
        rows = dict(zip(cells, (sample.inputs for sample in samples), strict=True))
        targets = Targets([sample.target for sample in samples], list(map(list(rows).index, cells)))
        return model.collate(list(rows.values()), targets)

    def losses(self, model: Graft, batch: Batch) -> Tensor:
        return -model(batch, self.part, self.label_smoothing)

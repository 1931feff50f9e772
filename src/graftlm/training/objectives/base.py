"""An objective has the samples of a stage, their loss and their validation. The loop knows none of the three."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch import Tensor

from graftlm.config.settings import OwnSettings
from graftlm.core.cells import Inputs
from graftlm.core.registry import Registry
from graftlm.methods.base import Train
from graftlm.model.batch import Batch
from graftlm.model.graft import Graft
from graftlm.training.plan import Plan
from graftlm.training.prepare.base import TrainingSet

POOL = 8  # This many batches are sorted by length together, which cuts padding and still keeps the batches mixed.


@dataclass(frozen=True)
class Sample:
    """What the loop needs to split a batch into passes. An objective adds its own fields."""

    inputs: Inputs
    length: int  # All the tokens that the sample adds to a pass.


S = TypeVar("S", bound=Sample)


@dataclass
class Objective(Generic[S]):
    """A batch's loss is the mean of terms that each depend on one sample, so the batch can be split in any way."""

    model: Graft
    stage: Train
    plan: Plan
    data: TrainingSet
    own_settings: ClassVar[type[OwnSettings]] = OwnSettings  # They may ask for columns, such as a rejected text's.

    @classmethod
    def applies(cls, plan: Plan) -> bool:
        """Whether a run takes it in place of cross-entropy, as one of its `own_settings` may say."""
        return False

    @classmethod
    def check(cls, plan: Plan) -> None:
        """Refuses a plan that it cannot train, before any weights load."""

    def lengths(self) -> np.ndarray:
        """Returns the tokens of each sample of an epoch. By default there is one sample for each reference."""
        return self.data.train.sample_lengths()

    def draw(self, index: int, rng: random.Random) -> S:
        """Returns the sample at this place of `lengths`. All chance must come from `rng`."""
        raise NotImplementedError

    def count(self, samples: Sequence[S]) -> int:
        """Returns how many terms these samples add to the loss."""
        return len(samples)

    def collate(self, samples: Sequence[S]) -> Batch:
        """Makes a micro-batch on the CPU, before the forward pass."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> Tensor:
        """Runs the forward pass, and returns the terms in the order of the samples, [count]."""
        raise NotImplementedError

    def validate(self, rows: int) -> dict[str, float]:
        """Measures the model on this many validation rows. Every process calls it. One key is "valid_loss"."""
        raise NotImplementedError

    def score(self, measured: Mapping[str, Any]) -> float:
        """The weights with the lowest score are kept."""
        return measured["valid_loss"]

    def describe(self, measured: Mapping[str, Any]) -> str:
        return f"validation loss {measured['valid_loss']:.3f}"

    def validation_cost(self) -> float:
        """Returns the time of validating one row, as a multiple of that of training on one sample."""
        return 0.5

    def show_progress(self, step: int) -> None:
        """May show the user what the model does by now."""

    def batches(self, step: int = 0) -> Iterator[list[S]]:
        """Yields the batches that follow `step`. Each depends only on the seed and its step, so a run can resume."""
        lengths, size, seed = self.lengths(), self.data.schedule.batch_size, self.plan.settings.seed
        per_epoch = -(-len(lengths) // size)
        for epoch in itertools.count(step // per_epoch):
            generator = np.random.default_rng([seed, epoch])
            order = generator.permutation(len(lengths))
            for batch in generator.permutation(per_epoch)[step % per_epoch :]:
                pool = order[batch // POOL * POOL * size :][: POOL * size]
                indices = pool[np.argsort(lengths[pool], kind="stable")][batch % POOL * size :][:size]
                step += 1
                rng = random.Random(f"{seed} {step}")
                yield [self.draw(index, rng) for index in indices.tolist()]


objectives: Registry[type[Objective]] = Registry("objective", on_demand="graftlm.training.objectives")


def choose_objective(plan: Plan) -> type[Objective]:
    applying = (name for name, kind in objectives.all().items() if kind.applies(plan))
    return objectives[next(applying, "cross-entropy")]

"""The batch of each step. It depends only on the seed and the step, so a run can resume at any step."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graftlm.core.cells import Inputs
from graftlm.core.messages import note
from graftlm.core.records import join_record, split_record
from graftlm.model.preprocessor import TokenizedRow
from graftlm.training.augment import Renamer
from graftlm.training.plan import Plan

POOL = 8  # This many batches are sorted by length together, which cuts padding and still keeps the batches mixed.
REORDERED = 0.2  # This share of rows has some fields first, as the filled cells come first with --only-missing.


@dataclass(frozen=True)
class TrainSample:
    """A row's inputs, with the token ids of one of its references."""

    inputs: Inputs
    target: list[int]
    length: int  # The source's and the target's tokens together.


def batches(plan: Plan, step: int = 0) -> Iterator[list[TrainSample]]:
    """Yields the batches that follow `step`, epoch after epoch."""
    settings, preprocessor = plan.settings, plan.train.preprocessor
    rename = Renamer(preprocessor, plan.train.examples, settings.rename_share)
    if rename.columns:
        note(f"Targets quote {', '.join(map(repr, rename.columns))}: some rows get made-up values, to teach copying.")

    def draw(index: int, rng: random.Random) -> TrainSample:
        item, reference = plan.train.locate(index)
        inputs: Inputs = {}
        # Some rows lose all their inputs at once. Dropping single inputs would teach the model to invent facts.
        if rng.random() >= settings.null_share:
            if renamed := rename(item.example, item.example.references[reference], rng):
                item, reference = renamed, 0
            if len(breaks := plan.spec.frame.fields) > 1 and rng.random() < REORDERED:
                values = split_record(item.example.references[reference], breaks)[0]
                text = join_record(sorted(values.items(), key=lambda _: rng.random() < 0.5), breaks)
                item, reference = preprocessor.example(replace(item.example, references=[text])), 0
            row = item.example.inputs  # Augmenting changes only what the encoders get, and not the row's token ids.
            inputs = TokenizedRow(preprocessor.columns.augment(row, rng), preprocessor, *preprocessor.source(row))
        return TrainSample(inputs, item.targets[reference], item.source_length + len(item.targets[reference]))

    lengths, size = plan.train.sample_lengths(), plan.schedule.batch_size
    first_epoch, skip = divmod(step, -(-len(lengths) // size))
    for epoch in itertools.count(first_epoch):
        for batch in shuffled_batches(lengths, size, np.random.default_rng([settings.seed, epoch]), skip):
            step += 1
            rng = random.Random(f"{settings.seed} {step}")
            yield [draw(index, rng) for index in batch]
        skip = 0


def shuffled_batches(lengths: np.ndarray, size: int, generator: np.random.Generator, skip: int) -> Iterator[list[int]]:
    """Yields one epoch's batches of row indices, without the first `skip`. Only one batch can be short."""
    order = generator.permutation(len(lengths))
    for batch in generator.permutation(-(-len(order) // size))[skip:]:
        pool = order[batch // POOL * POOL * size :][: POOL * size]
        yield pool[np.argsort(lengths[pool], kind="stable")][batch % POOL * size :][:size].tolist()

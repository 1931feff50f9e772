"""The batch of each step. It depends on nothing but the seed and the step, so a run can go on from any."""

import itertools
import random
from collections.abc import Iterator

import numpy as np

from graftlm.config.training import TrainSettings
from graftlm.core.console import note
from graftlm.data.batches import shuffled_batches
from graftlm.model.preprocessor import TokenizedRow
from graftlm.training.augment import Renamer
from graftlm.training.plan import Plan
from graftlm.training.step import Pair


def batches(plan: Plan, settings: TrainSettings, done: int = 0) -> Iterator[list[Pair]]:
    """Epoch after epoch. Some rows lose all their inputs together; dropping single ones would teach invention."""
    rename = Renamer(plan.preprocessor, plan.train.examples, settings.rename_share)
    if rename.columns:
        note(f"Targets quote {', '.join(map(repr, rename.columns))}: some rows get made-up values, to teach copying.")

    def draw(pair: int, rng: random.Random) -> Pair:
        (item, index), null = plan.train.pair(pair), rng.random() < settings.null_share
        if not null and (renamed := rename(item.example, item.example.references[index], rng)):
            item, index = renamed, 0
        row, preprocessor = item.example.inputs, plan.preprocessor  # a disguised value keeps its spelling
        inputs = (
            {}
            if null
            else TokenizedRow(preprocessor.columns.disguise(row, rng), preprocessor, *preprocessor.source(row))
        )
        return Pair(inputs, item.targets[index], item.source_length + len(item.targets[index]))

    lengths, size = plan.train.pair_lengths(), plan.schedule.batch_size
    first, skip = divmod(done, -(-len(lengths) // size))
    for epoch in itertools.count(first):
        for batch in shuffled_batches(lengths, size, np.random.default_rng([settings.seed, epoch]), skip):
            done += 1
            rng = random.Random(f"{settings.seed} {done}")
            yield [draw(pair, rng) for pair in batch]
        skip = 0

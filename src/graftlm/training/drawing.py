"""The batch of each step. It depends on nothing but the seed and the step, so a run can go on from any."""

import itertools
import random
from collections.abc import Iterator

import numpy as np

from graftlm.config.training import TrainSettings
from graftlm.core.console import note
from graftlm.data.batches import shuffled_batches
from graftlm.model.speller import Known
from graftlm.training.plan import Plan
from graftlm.training.renaming import Renamer
from graftlm.training.update import Pair


def batches(plan: Plan, settings: TrainSettings, done: int = 0) -> Iterator[list[Pair]]:
    """Epoch after epoch. Some rows lose all their inputs together; dropping single ones would teach invention."""
    rename = Renamer(plan.speller, plan.train.examples, settings.rename_share)
    if rename.columns:
        note(f"Targets quote {', '.join(map(repr, rename.columns))}: some rows get made-up values, to teach copying.")

    def draw(pair: int, chance: random.Random) -> Pair:
        (item, index), null = plan.train.pair(pair), chance.random() < settings.null_share
        if not null and (renamed := rename(item.example, item.example.references[index], chance)):
            item, index = renamed, 0
        row, speller = item.example.inputs, plan.speller  # a disguised value keeps its spelling
        inputs = {} if null else Known(speller.columns.disguise(row, chance), speller, *speller.source(row))
        return Pair(inputs, item.targets[index], item.source_length + len(item.targets[index]))

    lengths, size = plan.train.pair_lengths(), plan.schedule.batch_size
    first, skip = divmod(done, -(-len(lengths) // size))
    for epoch in itertools.count(first):
        for batch in shuffled_batches(lengths, size, np.random.default_rng([settings.seed, epoch]), skip):
            done += 1
            chance = random.Random(f"{settings.seed} {done}")
            yield [draw(pair, chance) for pair in batch]
        skip = 0

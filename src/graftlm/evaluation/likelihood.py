"""The loss of the references: with their own inputs, with other examples' inputs, and with one column shuffled."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.messages import progress
from graftlm.core.views import chunks
from graftlm.inference.backend import Runtime
from graftlm.inference.score import score_targets
from graftlm.model.preprocessor import TokenizedExample

RIVALS = 9


def losses(
    runtime: Runtime,
    examples: Sequence[TokenizedExample],
    inputs_for: Callable[[int, Inputs], Inputs | None] = lambda _, inputs: inputs,
    part: str = "",
    title: str = "Scoring",
) -> np.ndarray:
    """Returns [examples, 2]: the total loss of each example's references in nats, and their number of tokens.

    `inputs_for` gets an example's index and inputs, and may return others to score it with. The loss is NaN where it
    returns None, or inputs that leave the references no room in the LM's context.
    """
    preprocessor, totals = runtime.model.preprocessor, np.full((len(examples), 2), np.nan)
    with progress(title, len(examples) // runtime.distributed.world_size):
        for indices in chunks(len(examples)):
            rows, targets = {}, []
            for index in indices:
                tokenized = examples[index]
                lengths, row = list(map(len, tokenized.targets)), inputs_for(index, tokenized.example.inputs)
                totals[index, 1] = sum(lengths)
                if row is not None and max(lengths) <= preprocessor.room(row):
                    rows[index] = row
                    targets.append(tokenized.targets)
            scores = score_targets(runtime, list(rows.values()), targets, part, title)
            totals[list(rows), 0] = [-sum(map(sum, logprobs)) for logprobs in scores]
    return totals


def per_token(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


def perplexity(sums: np.ndarray) -> float:
    return float(np.exp(min(per_token(sums), 700)))


def ranking(
    runtime: Runtime, examples: Sequence[TokenizedExample], keys: np.ndarray, true: np.ndarray
) -> tuple[np.ndarray, int]:
    """Prompt ranking (Fan et al. 2018): whether an example's own inputs make its text likelier than others' do.

    `keys` are equal for equal inputs, and `true` are the `losses`. It returns each example's hit and try, and the
    number of rivals. A tie among k counts as 1/k of a hit.
    """
    distinct = np.sort(np.unique(keys, return_index=True)[1]).tolist()
    count, rng = min(RIVALS, len(distinct) - 1), random.Random(0)
    rivals, theirs = np.zeros((len(keys), count), int), np.zeros((len(keys), count))
    for index, key in enumerate(keys):
        rivals[index] = [rival for rival in rng.sample(distinct, count + 1) if keys[rival] != key][:count]
    for turn, drawn in enumerate(rivals.T):

        def rival_inputs(index: int, _: Inputs, drawn: np.ndarray = drawn) -> Inputs:
            return examples[drawn[index]].example.inputs

        theirs[:, turn] = losses(runtime, examples, rival_inputs, title=f"Ranking {turn + 1}/{count}")[:, 0]
    ties = np.isclose(theirs, true[:, :1], rtol=1e-5, atol=1e-5)
    hits = ((theirs > true[:, :1]) | ties).all(1) / (1 + ties.sum(1))
    return np.c_[hits, np.isfinite(theirs).all(1)] * np.isfinite(theirs).all(1, keepdims=True), count


def input_use(
    runtime: Runtime, examples: Sequence[TokenizedExample], rows: Sequence[Inputs], true: np.ndarray, column: str
) -> np.ndarray | None:
    """Returns how much each example's loss rises with another example's cell in `column`, and its number of tokens.

    `rows` are the examples' inputs. It returns None if all have the same cell there, so that shuffling shows nothing.
    """
    order, donors = random.Random(0).sample(range(len(rows)), len(rows)), np.zeros(len(rows), int)
    donors[order] = np.roll(order, -1)

    def shuffled(index: int, row: Inputs) -> Inputs | None:
        donor = rows[donors[index]]
        if fingerprint(row.get(column)) == fingerprint(donor.get(column)):
            return None
        others = {name: value for name, value in row.items() if name != column}
        return others | ({column: donor[column]} if column in donor else {})

    rise = losses(runtime, examples, shuffled, title=f"Shuffling {column}")[:, 0] - true[:, 0]
    return None if np.isnan(rise).all() else np.c_[np.where(np.isnan(rise), 0, rise), true[:, 1]]

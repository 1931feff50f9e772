"""The loss of the references, with the true inputs and with one column shuffled."""

import random
from collections.abc import Sequence

import numpy as np

from graftlm.core.cells import Inputs, fingerprint
from graftlm.model.graft import Graft
from graftlm.model.scoring import score_targets
from graftlm.model.speller import Spelled


def losses(
    model: Graft,
    spelled: Sequence[Spelled],
    rows: Sequence[Inputs] | None = None,
    part: str = "",
    title: str = "Scoring",
) -> np.ndarray:
    """For each example, its references' total loss in nats and their number of tokens. `rows` replace its inputs."""
    inputs = [item.example.inputs for item in spelled] if rows is None else rows
    scores = score_targets(model, inputs, [item.targets for item in spelled], part, title)
    return np.array([[-sum(map(sum, own)), sum(map(len, own))] for own in scores], dtype=float).reshape(-1, 2)


def per_token(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


def perplexity(sums: np.ndarray) -> float:
    return float(np.exp(min(per_token(sums), 700)))


def input_use(model: Graft, spelled: Sequence[Spelled], true: np.ndarray, column: str) -> np.ndarray | None:
    """For each example, how much its loss rises with another example's cell in `column`, and its tokens.

    None if all examples have the same cell there, so that shuffling can show nothing.
    """
    order = random.Random(0).sample(range(len(spelled)), len(spelled))
    rows = [item.example.inputs for item in spelled]
    cells = [fingerprint(row.get(column)) for row in rows]
    changed = {}
    for index, donor in zip(order, order[1:] + order[:1], strict=True):
        if cells[index] == cells[donor]:
            continue
        row = {name: value for name, value in rows[index].items() if name != column}
        row |= {column: rows[donor][column]} if column in rows[donor] else {}
        longest = max(map(len, spelled[index].targets))
        if longest <= model.speller.room(len(model.speller.source(row)[0])):  # a longer cell may leave no room
            changed[index] = row
    if not changed:
        return None
    indices = list(changed)
    shuffled = losses(model, [spelled[i] for i in indices], list(changed.values()), title=f"Shuffling {column}")
    rise = true * [0, 1]
    rise[indices, 0] = shuffled[:, 0] - true[indices, 0]
    return rise

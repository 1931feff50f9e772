"""The loss of the references, with the true inputs and with one column shuffled."""

import random
from collections.abc import Sequence

import numpy as np

from graftlm.core.cells import Inputs, fingerprint
from graftlm.inference.backend import Runtime
from graftlm.inference.score import score_targets
from graftlm.model.preprocessor import TokenizedExample

RIVALS = 9


def losses(
    runtime: Runtime,
    spelled: Sequence[TokenizedExample],
    rows: Sequence[Inputs] | None = None,
    part: str = "",
    title: str = "Scoring",
) -> np.ndarray:
    """For each example, its references' total loss in nats and their number of tokens. `rows` replace its inputs."""
    inputs = [item.example.inputs for item in spelled] if rows is None else rows
    scores = score_targets(runtime, inputs, [item.targets for item in spelled], part, title)
    return np.array([[-sum(map(sum, own)), sum(map(len, own))] for own in scores], dtype=float).reshape(-1, 2)


def per_token(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


def perplexity(sums: np.ndarray) -> float:
    return float(np.exp(min(per_token(sums), 700)))


def ranking(runtime: Runtime, spelled: Sequence[TokenizedExample], true: np.ndarray) -> tuple[np.ndarray, int]:
    """Prompt ranking (Fan et al. 2018): whether an example's own inputs make its text likelier than others' do.

    Returns each example's hit and try, and the number of rivals. A k-way tie counts 1/k.
    """
    distinct = {item.example.key: item for item in spelled}
    keys, count, rng = list(distinct), min(RIVALS, len(distinct) - 1), random.Random(0)
    drawn = [[key for key in rng.sample(keys, count + 1) if key != item.example.key][:count] for item in spelled]
    theirs = np.full((len(spelled), count), np.inf)
    for turn in range(count):
        rivals = [distinct[own[turn]] for own in drawn]
        room = [runtime.model.preprocessor.room(rival.source_length) for rival in rivals]
        fitting = [index for index, item in enumerate(spelled) if max(map(len, item.targets)) <= room[index]]
        rows, title = [rivals[index].example.inputs for index in fitting], f"Ranking {turn + 1}/{count}"
        theirs[fitting, turn] = losses(runtime, [spelled[index] for index in fitting], rows, title=title)[:, 0]
    ties = np.isclose(theirs, true[:, :1], rtol=1e-5, atol=1e-5)
    hits = ((theirs > true[:, :1]) | ties).all(1) / (1 + ties.sum(1))
    return np.c_[hits, np.isfinite(theirs).all(1)] * np.isfinite(theirs).all(1, keepdims=True), count


def input_use(
    runtime: Runtime, spelled: Sequence[TokenizedExample], true: np.ndarray, column: str
) -> np.ndarray | None:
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
        if longest <= runtime.model.preprocessor.room(
            len(runtime.model.preprocessor.source(row)[0])
        ):  # a longer cell may leave no room
            changed[index] = row
    if not changed:
        return None
    indices = list(changed)
    shuffled = losses(runtime, [spelled[i] for i in indices], list(changed.values()), title=f"Shuffling {column}")
    rise = true * [0, 1]
    rise[indices, 0] = shuffled[:, 0] - true[indices, 0]
    return rise

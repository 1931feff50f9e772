"""Padded batches of token ids and of vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from graftlm.core.hardware import is_out_of_memory, release_memory


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor from the host without waiting for a CUDA device's queue of work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def send_ids(ids: Sequence[int], device: torch.device) -> Tensor:
    return send(torch.tensor(ids, dtype=torch.long, device="cpu"), device)


def length_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Returns a mask [B, max(lengths)] that is True at each row's first `length` positions."""
    limits = send_ids(lengths, device)
    return torch.arange(max(lengths, default=0), device=device) < limits[:, None]


def pad_ids(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the token ids padded on the right with 0, and their mask. Both are [B, longest]."""
    mask = length_mask([len(row) for row in rows], device)
    flat = send_ids([token for row in rows for token in row], device)
    return torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, flat), mask


@dataclass(frozen=True)
class Encoded:
    """What an encoder makes of a batch of cells."""

    states: Tensor  # [B, S, D]
    mask: Tensor  # [B, S]

    @classmethod
    def pad(cls, rows: Sequence[Tensor]) -> "Encoded":
        """Pads one tensor [S_i, D] for each row."""
        states = pad_sequence(list(rows), batch_first=True)
        return cls(states, length_mask([len(row) for row in rows], states.device))

    def rows(self) -> list[Tensor]:
        """Returns each row's real vectors [S_i, D]."""
        return list(self.states[self.mask].split(self.mask.sum(1).tolist()))


def joined(first: Encoded | None, second: Encoded | None) -> Encoded | None:
    """Concatenates each row's vectors. Nothing is moved, so the padding of the first lies in the middle."""
    if first is None or second is None:
        return first or second
    return Encoded(torch.cat([first.states, second.states], 1), torch.cat([first.mask, second.mask], 1))


def fill(costs: Sequence[int], budget: int, most: int | None = None) -> Iterator[list[int]]:
    """Yields row indices, costliest first, in batches whose padded cost fits `budget`. A costlier row goes alone."""
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        size = max(1, min(budget // max(1, costs[order[start]]), most or len(order)))
        yield order[start : start + size]
        start += size


def in_batches(
    work: Callable[[list[int]], None], costs: Sequence[int], budget: int, most: int, device: torch.device
) -> None:
    """Calls `work` with each batch that `fill` makes. If memory runs out, that one and the later ones are halved."""
    batches = fill(costs, budget, most)
    while batch := next(batches, None):
        try:
            work(batch)
            continue
        except Exception as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
        release_memory(device)  # Only now has the error let go of the batch's tensors.
        budget, left = len(batch) // 2 * costs[batch[0]], [*batch, *chain(*batches)]
        batches = iter([[left[i] for i in part] for part in fill([costs[index] for index in left], budget, most)])

"""Pictures and sounds among the tokens that an LM reads, with the positions and masks that its family gives them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Percept:
    """What the LM's own tower and connector made of one picture or sound."""

    features: Tensor  # [S, K, D]. The first of the K is the embedding, and each other is added after a block.
    token: int  # The placeholder, of which the ids have one for each of the S.
    grid: tuple[int, int] | None = None  # The rows and columns, if positions have three axes, as in Qwen-VL.
    bidirectional: bool = False  # Whether its tokens all see one another, as in Gemma 3.


@dataclass(frozen=True)
class MediaLayout:
    """How a pass over [N, T] tokens differs from one over text."""

    is_media: Tensor  # [N, T]
    added: list[Tensor]  # For each of the first blocks: what is added to the media's states after it, [M, D].
    positions: Tensor | None  # [3, N, T]: time, row and column.
    groups: Tensor | None  # [N, T]. Tokens with the same number above 0 see one another.


def with_media(
    ids: Sequence[Sequence[int]], embeddings: Tensor, percepts: Sequence[Sequence[Percept]]
) -> tuple[Tensor, MediaLayout]:
    """Puts each row's percepts in the places of its first placeholders, in the right-padded `embeddings` of `ids`."""
    groups, positions = torch.zeros(embeddings.shape[:2], dtype=torch.long), []
    for row, (tokens, own) in enumerate(zip(ids, percepts, strict=True)):
        axes, start = torch.arange(embeddings.shape[1]).repeat(3, 1), 0
        for number, percept in enumerate(own, 1):
            places = [at for at in range(start, len(tokens)) if tokens[at] == percept.token][: len(percept.features)]
            groups[row, places], start = number, places[-1] + 1
            if percept.grid:  # The text after a picture goes on from its longer side.
                cells, first = torch.arange(len(places)), int(axes[0, places[0]])
                axes[:, places] = first + torch.stack([0 * cells, cells // percept.grid[1], cells % percept.grid[1]])
                axes[:, start:] -= len(places) - max(percept.grid)
        positions.append(axes.T)
    every, device = [percept for own in percepts for percept in own], embeddings.device
    first_layer, *added = torch.cat([percept.features for percept in every]).to(embeddings).unbind(1)
    is_media = (groups := groups.to(device)) > 0
    placed = pad_sequence(positions, batch_first=True).permute(2, 0, 1).to(device) if every[0].grid else None
    layout = MediaLayout(is_media, added, placed, groups if every[0].bidirectional else None)
    return embeddings.masked_scatter(is_media[..., None], first_layer), layout

"""Small layers and functions that several encoders share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

ELMO_DROPOUT = 0.2


def mlp(features: int, width: int, hidden: int | None = None) -> nn.Sequential:
    return nn.Sequential(nn.Linear(features, hidden or width), nn.GELU(), nn.Linear(hidden or width, width))


def small_embedding(count: int, width: int) -> nn.Embedding:
    """Returns an embedding that starts small, so that it does not drown the vectors it is added to."""
    embedding = nn.Embedding(count, width)
    nn.init.normal_(embedding.weight, std=0.02)
    return embedding


def apply_to_rows(layers: nn.Module, rows: Sequence[Tensor]) -> list[Tensor]:
    """Applies `layers` to each [S_i, D] tensor, in one call and without padding."""
    joined = torch.cat(list(rows)).to(next(layers.parameters()))
    return list(layers(joined).split([len(row) for row in rows]))


def averaging(length: int, count: int, like: Tensor) -> Tensor:
    """Returns the matrix [count, length] of adaptive average pooling, which MPS lacks for most sizes."""
    index = torch.arange(length, device=like.device)
    part = torch.arange(count, device=like.device)[:, None]
    inside = ((index + 1) * count > part * length) & (index * count < (part + 1) * length)
    return (inside / inside.sum(1, keepdim=True)).to(like.dtype)


def waves(positions: Tensor, count: int, shortest: float, longest: float) -> Tensor:
    """Returns [S, 2 * count] sines and cosines of the positions, with periods from `shortest` to `longest`."""
    periods = shortest * (longest / shortest) ** torch.linspace(0, 1, count, device=positions.device)
    angles = 2 * torch.pi * positions[:, None].float() / periods
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def min_mean_max(numbers: Sequence[float]) -> dict[str, float]:
    if not numbers:
        return {"min": 0, "mean": 0, "max": 0}
    return {"min": round(min(numbers), 2), "mean": round(sum(numbers) / len(numbers), 2), "max": round(max(numbers), 2)}


class LayerMix(nn.Module):
    """A learned mix of layers. With `elmo`, they are normalized and their weights have dropout (Edunov et al. 2019)."""

    def __init__(self, layers: int, elmo: bool) -> None:
        super().__init__()
        self.elmo = elmo
        self.weights, self.gain = nn.Parameter(torch.ones(layers)), nn.Parameter(torch.ones(()))

    def forward(self, states: Tensor) -> Tensor:
        """Mixes [..., layers, D] into [..., D]."""
        states, shares = states.to(self.weights.dtype), self.weights.softmax(0)
        if self.elmo:
            states = functional.layer_norm(states, states.shape[-1:])
            shares = functional.dropout(shares, ELMO_DROPOUT, self.training)
        return self.gain * (states * shares[:, None]).sum(-2)

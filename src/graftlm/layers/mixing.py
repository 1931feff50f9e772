"""A learned mix of a network's layers, as in ELMo."""

import torch
from torch import Tensor, nn
from torch.nn import functional

ELMO_DROPOUT = 0.2


class LayerMix(nn.Module):
    """With `elmo`, each layer is normalised first and the mixing weights have dropout (Edunov et al. 2019)."""

    def __init__(self, layers: int, elmo: bool) -> None:
        super().__init__()
        self.elmo = elmo
        self.weights, self.gain = nn.Parameter(torch.ones(layers)), nn.Parameter(torch.ones(()))

    def forward(self, states: Tensor) -> Tensor:
        """[..., layers, D] to [..., D]."""
        states, shares = states.to(self.weights.dtype), self.weights.softmax(0)
        if self.elmo:
            states = functional.layer_norm(states, states.shape[-1:])
            shares = functional.dropout(shares, ELMO_DROPOUT, self.training)
        return self.gain * (states * shares[:, None]).sum(-2)

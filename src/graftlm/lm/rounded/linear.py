"""What a linear layer of a rounded LM computes in place of its own `forward`."""

import ctypes
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from graftlm.kernel.library import PANEL
from graftlm.lm.rounded.matrix import WEIGHTS_AT_ONCE, RoundedMatrix


class RoundedLinear:
    """The layer's own weight then only tells its shape."""

    def __init__(self, read: Callable[[], Tensor], bias: Tensor | None, library: ctypes.CDLL) -> None:
        """`read` returns the unrounded weight [outputs, inputs]."""
        self.read, self.bias, self.library = read, bias, library
        self.matrix: RoundedMatrix | None = None  # Without one, the product is exact, and reads the files each time.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.matrix is None:
            parts = (weight := self.read()).split(max(1, WEIGHTS_AT_ONCE // weight.shape[1]))
            outputs = torch.cat([functional.linear(inputs, part.float()) for part in parts], -1)
        elif inputs.requires_grad and torch.is_grad_enabled():
            outputs = _Product.apply(inputs, self)
        else:
            outputs = self.matrix.times(inputs)
        return outputs if self.bias is None else outputs + self.bias

    @cached_property
    def transposed(self) -> RoundedMatrix:
        """The matrix of the backward pass. Its error is far below the noise of a batch's gradient."""
        return RoundedMatrix.of(_padded(self.read().T.contiguous()), 8, self.library)

    def take(self, matrix: RoundedMatrix | None) -> None:
        """It also frees the matrix of the backward pass."""
        self.matrix = matrix
        vars(self).pop("transposed", None)


def _padded(rows: Tensor) -> Tensor:
    """The kernel takes whole vectors of inputs, and a vocabulary may have any size."""
    return functional.pad(rows, (0, missing)) if (missing := -rows.shape[-1] % PANEL) else rows


class _Product(torch.autograd.Function):
    """The gradient passes straight through the rounding."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: RoundedLinear) -> Tensor:
        assert linear.matrix
        context.linear = linear
        return linear.matrix.times(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.linear.transposed.times(_padded(gradients[0])), None


def rounded_of(module: Any) -> RoundedLinear | None:
    """Takes a linear layer, which may be under LoRA."""
    forward = getattr(module, "base_layer", module).forward
    return forward if isinstance(forward, RoundedLinear) else None

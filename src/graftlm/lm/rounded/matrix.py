"""A matrix in int8 or int4. `kernel/rounding.h` describes the form."""

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from graftlm.kernel.library import PANEL, CMatrix, buffer, call, pointer

LEAST_GROUP, MOST_GROUP = 64, 256
WEIGHTS_AT_ONCE = 1 << 22  # Only this many of a matrix's weights are in float32 at a time.
RELATED = 2048  # A weight's error is made up for among this many inputs. The time to round grows with it.
DAMPING = 0.1  # The samples are few, so their covariance is shrunk by this share of its mean variance.
LONGEST = 3  # A sample counts as at most this many times as long as the median. A text's first token can be huge.
POWER = 0.5


@dataclass(frozen=True)
class Layout:
    outputs: int
    inputs: int
    bits: int

    @property
    def padded(self) -> int:
        return math.ceil(self.inputs / LEAST_GROUP) * LEAST_GROUP

    @property
    def group(self) -> int:
        return math.gcd(self.padded, MOST_GROUP)

    def start_of(self, output: int) -> int:
        """Returns the first byte of an output's panel, or of the next one. The inputs' factors come before them."""
        panel = PANEL * (self.padded * self.bits // 8 + 4 * self.padded // self.group)
        return 4 * self.padded + math.ceil(output / PANEL) * panel

    @property
    def bytes(self) -> int:
        return self.start_of(self.outputs)


class InputStatistics:
    """What rounding learns from samples [N, inputs] of a matrix's input. Matrices with one input share it."""

    def __init__(self, samples: Tensor) -> None:
        lengths = samples.norm(dim=1, keepdim=True).clamp(min=1e-20)
        self.samples = samples * (LONGEST * lengths.median() / lengths).clamp(max=1)
        sizes = self.samples.square().mean(0)
        self.sizes = (sizes + 0.1 * sizes.median() + 1e-20).sqrt()
        self.feedback: list[Tensor] = []


@dataclass(frozen=True, eq=False)
class RoundedMatrix:
    layout: Layout
    memory: Tensor  # Bytes, which may be mapped from a file.
    library: ctypes.CDLL

    @classmethod
    def of(cls, weight: Tensor, bits: int, library: ctypes.CDLL, seen: InputStatistics | None = None) -> Self:
        """Rounds `weight` [outputs, inputs], which is of any type. int4 needs to have `seen` its inputs."""
        layout = Layout(weight.shape[0], weight.shape[1], bits)
        matrix = cls(layout, buffer(layout.bytes, dtype=torch.uint8).zero_(), library)
        # Random signs keep inputs that share a mean from adding up in one rotated input.
        signs = buffer(layout.inputs).bernoulli_(generator=torch.Generator().manual_seed(0)) * 2 - 1
        # An input's size is shared equally between it and its weights, which gives the product the least error.
        matrix.factors.copy_(signs * seen.sizes**-POWER if seen else signs)
        if seen and bits == 4 and not seen.feedback:
            parts = matrix._rotated(seen.samples, matrix.factors).split(RELATED, 1)
            seen.feedback = list(map(_feedback, parts))
        size = max(1, WEIGHTS_AT_ONCE // layout.inputs // PANEL) * PANEL
        for first in range(0, layout.outputs, size):
            rotated = matrix._rotated(weight[first : first + size], 1 / (matrix.factors * layout.group))
            matrix._round(rotated, first, seen.feedback if seen and bits == 4 else [])
        return matrix

    @property
    def factors(self) -> Tensor:
        return self.memory[: 4 * self.layout.inputs].view(torch.float32)

    def struct(self, first: int = 0, outputs: int | None = None) -> CMatrix:
        """Returns the kernel's view of the `outputs` from `first`, which starts a panel."""
        layout, start = self.layout, self.memory.data_ptr()
        sizes = {"bits": layout.bits, "group": layout.group, "inputs": layout.inputs}
        return CMatrix(tiles=start + layout.start_of(first), factors=start, outputs=outputs or layout.outputs, **sizes)

    @cached_property
    def _whole(self) -> CMatrix:
        return self.struct()

    def times(self, inputs: Tensor) -> Tensor:
        """Takes [..., inputs], and returns [..., outputs] in float32."""
        inputs, out = inputs.float().contiguous(), buffer(*inputs.shape[:-1], self.layout.outputs)
        if inputs.shape[-1] != self.layout.inputs:
            raise ValueError(f"The matrix takes {self.layout.inputs} inputs, not {inputs.shape[-1]}.")
        if count := inputs.numel() // self.layout.inputs:
            call(self.library.graftlm_linear, self._whole, pointer(inputs), count, pointer(out))
        return out

    def _rotated(self, rows: Tensor, factors: Tensor) -> Tensor:
        rotated = buffer(len(rows), self.layout.padded)
        rotated[:, self.layout.inputs :] = 0
        rotated[:, : self.layout.inputs].copy_(rows).mul_(factors)
        call(self.library.graftlm_rotate, self._whole, pointer(rotated), len(rotated))
        return rotated

    def _round(self, rotated: Tensor, first: int, feedback: list[Tensor]) -> None:
        struct, size = self.struct(first, len(rotated)), self.layout.group
        if not feedback:
            call(self.library.graftlm_round, struct, pointer(rotated), 0, self.layout.padded // size, None)
        for offset, shares in zip(range(0, self.layout.padded, RELATED), feedback, strict=False):
            related = rotated[:, offset : offset + RELATED]
            for start in range(0, len(shares), size):
                own, group = slice(start, start + size), (offset + start) // size
                inside = shares[own, own].contiguous()
                call(self.library.graftlm_round, struct, pointer(rotated), group, group + 1, pointer(inside))
                related[:, own.stop :].addmm_(related[:, own], shares[own, own.stop :], alpha=-1)


def _feedback(samples: Tensor) -> Tensor:
    """Returns what share of an input's error each later input takes on (GPTQ, Frantar et al. 2022)."""
    covariance = samples.T @ samples
    covariance.diagonal().add_(DAMPING * covariance.diagonal().mean() + 1e-20)
    upper = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
    return torch.linalg.solve_triangular(upper, upper.diagonal().diag(), upper=True, left=False)

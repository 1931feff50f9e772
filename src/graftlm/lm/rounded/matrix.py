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
LONGEST = 3  # A sample counts as at most this many times as long as the median. A text's first token can be huge.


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
        header = 4 if self.bits == 8 else 4 + 4 * math.ceil(self.group / 128)
        panel = PANEL * (self.padded * self.bits // 8 + header * self.padded // self.group)
        return 4 * self.padded + math.ceil(output / PANEL) * panel

    @property
    def bytes(self) -> int:
        return self.start_of(self.outputs)


def input_sizes(samples: Tensor) -> Tensor:
    """Returns each input's usual size in `samples` [N, inputs]. They are few, so all are drawn towards the median."""
    lengths = samples.norm(dim=1, keepdim=True).clamp(min=1e-20)
    squares = (samples * (LONGEST * lengths.median() / lengths).clamp(max=1)).square().mean(0)
    return (squares + squares.median() + 1e-20).sqrt()


@dataclass(frozen=True, eq=False)
class RoundedMatrix:
    layout: Layout
    memory: Tensor  # Bytes, which may be mapped from a file.
    library: ctypes.CDLL

    @classmethod
    def of(cls, weight: Tensor, bits: int, library: ctypes.CDLL, sizes: Tensor | None = None) -> Self:
        """Rounds `weight` [outputs, inputs], which is of any type. `sizes` are those of its inputs."""
        layout = Layout(weight.shape[0], weight.shape[1], bits)
        matrix = cls(layout, buffer(layout.bytes, dtype=torch.uint8).zero_(), library)
        # Random signs keep inputs that share a mean from adding up in one rotated input.
        signs = buffer(layout.inputs).bernoulli_(generator=torch.Generator().manual_seed(0)) * 2 - 1
        # An input's size is shared equally between it and its weights, which gives the product the least error.
        matrix.factors.copy_(signs if sizes is None else signs / sizes.sqrt())
        floats = buffer(max(1, WEIGHTS_AT_ONCE // layout.inputs // PANEL) * PANEL, layout.inputs)
        for first in range(0, layout.outputs, len(floats)):
            part = weight[first : first + len(floats)]
            call(library.graftlm_round, matrix.struct(first, len(part)), pointer(floats[: len(part)].copy_(part)))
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

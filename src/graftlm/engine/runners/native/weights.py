"""Lays an LM's weights and a graft's LoRA out as the kernel's structs."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.kernel.library import PANEL, CAdapter, CBlock, CMatrix, CModel, CNorm, pointer
from graftlm.lm.adapters import low_rank
from graftlm.lm.causal import LanguageModel
from graftlm.lm.dense import DenseBlock, Linear, dense_blocks, final_norm, head_of

ROWS_AT_ONCE = 1024
MAX_COPIED_PARAMETERS = 500_000_000  # A larger LM's weights are not copied for the sake of speed.


class Weights:
    """Keeps alive the tensors that the struct `model` points at. Most are the LM's own."""

    def __init__(self, lm: LanguageModel) -> None:
        self._held = list[Any]()
        # Where it may copy, the LM's own LoRA is merged into the weights. Elsewhere it stays beside them.
        self.may_copy = not lm.quantize and sum(map(torch.numel, lm.parameters())) <= MAX_COPIED_PARAMETERS
        self.slot_type = torch.bfloat16 if lm.quantize else torch.float32  # That of the caches and of adapters.
        self.count = self.bytes = 0  # The weights in its matrices, and what a pass of few rows reads of them.
        key_heads, head_width, _ = lm.slot_shapes[0]
        blocks = (CBlock * lm.layers)(*map(self._block, dense_blocks(lm, merged=self.may_copy), lm.windows))
        self._held.append(blocks)
        centred = isinstance(norm := final_norm(lm), nn.LayerNorm)
        heads = (blocks[0].query.outputs // head_width, key_heads, head_width, self.slot_type == torch.bfloat16)
        eps = norm.eps if centred else norm.variance_epsilon
        ends = self._norm(norm), self._matrix(head_of(lm))
        self.model = CModel(blocks, lm.layers, lm.width, *heads, centred, eps, *ends)

    def _block(self, block: DenseBlock, window: int | None) -> CBlock:
        norms = map(self._norm, block.norms)
        matrices = map(self._matrix, block.maps)
        return CBlock(*norms, *matrices, window or 0, block.rotates, block.scale)

    def _pointer(self, tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
        if tensor is None:
            return None
        self._held.append(tensor.detach().to(dtype).contiguous())
        return self._held[-1].data_ptr()

    def _norm(self, norm: Any) -> CNorm:
        return CNorm(*(self._pointer(getattr(norm, name, None)) for name in ("weight", "bias")))

    def _matrix(self, linear: Linear | None) -> CMatrix:
        if linear is None:
            return CMatrix()
        weight = linear.weight
        outputs, inputs = weight.shape
        self.count += weight.numel()
        if rounded := linear.rounded:
            self._held.append(rounded)
            self.bytes += rounded.layout.start_of(outputs)
            matrix = rounded.struct(linear.first, outputs)
            matrix.bias = self._pointer(linear.bias)
            return matrix
        matrix = CMatrix(bias=self._pointer(linear.bias), inputs=inputs, outputs=outputs)
        if weight.dtype == torch.bfloat16:
            matrix.halves = self._pointer(weight, torch.bfloat16)
        else:
            matrix.floats = self._pointer(weight)
            # Many LMs are published in bfloat16, so the matrices that were not tuned lose nothing in that type.
            if self.may_copy and all(torch.equal(part, part.bfloat16().float()) for part in weight.split(ROWS_AT_ONCE)):
                matrix.halves = self._pointer(weight, torch.bfloat16)
        self.bytes += self._held[-1].nbytes
        return matrix


class Adapters:
    """A graft's LoRA matrices as they are now, which the kernel adds beside the LM's weights."""

    def __init__(self, lm: LanguageModel, dtype: torch.dtype) -> None:
        self._held, structs = list[Tensor](), []
        for pair in (pair for block in lm.blocks for pair in _block_adapters(block)):
            if pair is None:
                structs.append(CAdapter())
                continue
            down, up = (functional.pad(part, (0, 0, 0, -len(part) % PANEL)).to(dtype) for part in pair)
            self._held += [down.T.contiguous(), up.contiguous()]
            structs.append(CAdapter(*(pointer(part, dtype) for part in self._held[-2:]), len(up)))
        self._array = (CAdapter * len(structs))(*structs)
        self.address = ctypes.addressof(self._array)


def _block_adapters(block: Any) -> list[tuple[Tensor, Tensor] | None]:
    """Returns those of the query, key, value, output, gate, up and down matrices."""
    mlp = block.mlp
    if hasattr(block, "self_attn"):
        attention = [getattr(block.self_attn, f"{name}_proj") for name in "qkvo"]
        return list(map(low_rank, (*attention, mlp.gate_proj, mlp.up_proj, mlp.down_proj)))
    joint = low_rank(block.attn.c_attn)  # GPT-2 has one matrix for the first three, and no gate.
    first = [(joint[0], up) for up in joint[1].chunk(3, 1)] if joint else [None] * 3
    return [*first, *map(low_rank, (block.attn.c_proj, None, mlp.c_fc, mlp.c_proj))]

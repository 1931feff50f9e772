"""Loads the kernel that suits this processor, and lays an LM's weights out as its structs, such as `CBlock`."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from graftlm.core.paths import cache_folder
from graftlm.engine.runners.native import build
from graftlm.lm.adapters import low_rank
from graftlm.lm.causal import LanguageModel
from graftlm.lm.dense import DenseBlock, Linear, dense_blocks, final_norm, realign_weight


class Unsuitable(Exception):
    """The kernel cannot be used, for the reason in the message."""


class CMatrix(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("floats", "halves", "tiles", "bias")),
        *((name, c_int64) for name in ("inputs", "outputs")),
    )


class CNorm(Structure):
    _fields_ = (("gain", c_void_p), ("bias", c_void_p))


class CBlock(Structure):
    _fields_ = (
        *((name, CNorm) for name in ("before_attention", "before_mlp", "query_norm", "key_norm")),
        *((name, CMatrix) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        ("window", c_int64),
        ("rotates", c_int64),
        ("scale", c_double),
    )


class CModel(Structure):
    _fields_ = (
        ("blocks", POINTER(CBlock)),
        *((name, c_int64) for name in ("layers", "width", "heads", "key_heads", "head_width", "centred")),
        ("eps", c_double),
        ("last", CNorm),
        ("head", CMatrix),
    )


class CSequence(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("cache", "offsets", "parents")),
        *((name, c_int64) for name in ("capacity", "shared", "projected", "start", "count", "step", "blind")),
        ("adapters", c_void_p),
    )


class CAdapter(Structure):
    _fields_ = (("down", c_void_p), ("up", c_void_p), ("rank", c_int64))


def buffer(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Allocates memory for the kernel, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def pointer(tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if (tensor.dtype, tensor.device.type, tensor.is_contiguous()) != (dtype, "cpu", True):
        raise TypeError(f"The kernel takes contiguous {dtype} on the CPU, not {tensor.dtype} on {tensor.device}.")
    return tensor.data_ptr()


def usable_variants() -> list[str]:
    """Returns the variants that this processor can run, the fastest first."""
    has = torch.cpu.get_capabilities()
    return [name for name in build.variants() if all(map(has.get, build.VARIANTS[name].needs))]


@cache
def load(variant: str) -> ctypes.CDLL:
    """Loads the library that was built at install, or else compiles one now and keeps it in the cache."""
    places = [folder / build.file_name(variant) for folder in (build.SOURCES, cache_folder() / "kernels")]
    try:
        built = next((place for place in places if place.is_file()), None)
        library = ctypes.CDLL(str(built or build.build(variant, places[1].parent)))
    except OSError as error:
        raise Unsuitable(f"the kernel is not built ({error})") from error
    library.graftlm_blocks.argtypes = (POINTER(CModel), POINTER(CSequence), c_int64, *[c_void_p] * 3, c_int, c_int)
    library.graftlm_head.argtypes = (POINTER(CModel), c_void_p, c_int64, c_void_p, c_int)
    library.graftlm_round.argtypes = (c_void_p, c_int64, c_int64, c_int64, c_void_p)
    library.graftlm_tile_bytes.argtypes = (c_int64, c_int64)
    library.graftlm_tile_bytes.restype = c_int64
    return library


KEYS = 32  # This must equal the kernel's own.
ROWS_AT_ONCE = 1024
MAX_COPIED_PARAMETERS = 500_000_000  # A larger LM's weights are not copied for the sake of speed.


class Weights:
    """Keeps alive the tensors that the struct `model` points at. Without int8, most are the LM's own."""

    def __init__(self, lm: LanguageModel, int8: bool, mean_state: Tensor, library: ctypes.CDLL) -> None:
        """`mean_state` is a typical final state of the LM."""
        self.int8, self.library, self._held = int8, library, list[Any]()
        self.may_copy = sum(map(torch.numel, lm.parameters())) <= MAX_COPIED_PARAMETERS
        self.count = self.bytes = 0  # The weights in its matrices, and what a pass of few rows reads of them.
        key_heads, head_width, _ = lm.slot_shapes[0]
        blocks = (CBlock * lm.layers)(*map(self._block, dense_blocks(lm, realign=not int8), lm.windows))
        if not int8:
            realign_weight(lm.model.get_output_embeddings().weight)
        norm = final_norm(lm)
        output = lm.model.get_output_embeddings().weight[: lm.vocabulary_size]
        last, head = self._norm(norm), Linear(output, None)
        if int8:
            # GPT-2's final states share a few huge numbers, which would magnify the rounding of the output matrix.
            # What they add to the logits is computed exactly, once.
            last.bias = self._pointer(getattr(norm, "bias", 0) - mean_state)
            head = Linear(output, torch.cat([part.float() @ mean_state for part in output.split(ROWS_AT_ONCE)]))
        self._held.append(blocks)
        centred = isinstance(norm, nn.LayerNorm)
        heads = (blocks[0].query.outputs // head_width, key_heads, head_width)
        eps = norm.eps if centred else norm.variance_epsilon
        self.model = CModel(blocks, lm.layers, lm.width, *heads, centred, eps, last, self._matrix(head))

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
        weight = linear.weight.detach()
        outputs, inputs = weight.shape
        matrix = CMatrix(bias=self._pointer(linear.bias), inputs=inputs, outputs=outputs)
        if self.int8:
            matrix.tiles = self._pointer(self._rounded(weight), torch.int8)
        elif weight.dtype == torch.bfloat16:
            matrix.halves = self._pointer(weight, torch.bfloat16)
        else:
            matrix.floats = self._pointer(weight)
            # Many LMs are published in bfloat16, so the matrices that were not tuned lose nothing in that type.
            if self.may_copy and all(torch.equal(part, part.bfloat16().float()) for part in weight.split(ROWS_AT_ONCE)):
                matrix.halves = self._pointer(weight, torch.bfloat16)
        self.count += weight.numel()
        self.bytes += self._held[-1].nbytes
        return matrix

    def _rounded(self, weight: Tensor) -> Tensor:
        tiles = buffer(self.library.graftlm_tile_bytes(*weight.shape), dtype=torch.int8).zero_()
        for first in range(0, len(weight), ROWS_AT_ONCE):
            part = weight[first : first + ROWS_AT_ONCE].float().contiguous()
            self.library.graftlm_round(pointer(part), first, *part.shape, pointer(tiles, torch.int8))
        return tiles


class Adapters:
    """A graft's LoRA matrices, as the kernel adds them to an LM that several grafts share."""

    def __init__(self, lm: LanguageModel) -> None:
        pairs = [pair for block in lm.blocks for pair in _block_adapters(block)]
        self._held = [pair and [part.float().contiguous() for part in pair] for pair in pairs]
        structs = [CAdapter(*map(pointer, pair), len(pair[0])) if pair else CAdapter() for pair in self._held]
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

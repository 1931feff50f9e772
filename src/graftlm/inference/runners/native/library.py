"""Loads the kernel that suits this processor, and lays an LM's weights out as its structs."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.paths import cache_folder
from graftlm.inference.runners.native import build
from graftlm.lm.causal import LanguageModel
from graftlm.lm.dense import DenseBlock, Linear, dense_blocks, final_norm, realign_weight


class Unsuitable(Exception):
    """The kernel cannot be used, for the reason in the message."""


class Matrix(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("scales", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
    )


class Norm(Structure):
    _fields_ = (("gain", c_void_p), ("bias", c_void_p))


class Block(Structure):
    _fields_ = (
        *((name, Norm) for name in ("before_attention", "before_mlp", "query_norm", "key_norm")),
        *((name, Matrix) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        ("window", c_int64),
        ("rotates", c_int64),
        ("scale", c_double),
    )


class Model(Structure):
    _fields_ = (
        ("blocks", POINTER(Block)),
        *((name, c_int64) for name in ("layers", "width", "heads", "key_heads", "head_width", "centred")),
        ("eps", c_double),
        ("last", Norm),
        ("head", Matrix),
    )


class Sequence(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("cache", "offsets", "parents")),
        *((name, c_int64) for name in ("capacity", "projected", "start", "count", "step", "blind")),
    )


def buffer(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Allocates memory for the kernel, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def pointer(tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if (tensor.dtype, tensor.device.type, tensor.is_contiguous()) != (dtype, "cpu", True):
        raise TypeError(f"The kernel takes contiguous {dtype} on the CPU, not {tensor.dtype} on {tensor.device}.")
    return tensor.data_ptr()


def best_variant() -> str:
    return "avx2" if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else "portable"


@cache
def load(variant: str) -> ctypes.CDLL:
    """Loads the library that was built at install, or else compiles one now and keeps it in the cache."""
    places = [folder / build.file_name(variant) for folder in (build.SOURCES, cache_folder() / "kernels")]
    try:
        built = next((place for place in places if place.is_file()), None)
        library = ctypes.CDLL(str(built or build.build(variant, places[1].parent)))
    except OSError as error:
        raise Unsuitable(f"the kernel is not built ({error})") from error
    library.graftlm_blocks.argtypes = (POINTER(Model), POINTER(Sequence), c_int64, *[c_void_p] * 3, c_int, c_int)
    library.graftlm_head.argtypes = (POINTER(Model), c_void_p, c_int64, c_void_p, c_int)
    return library


GROUP, LANES = 64, 8  # These must equal the kernel's own.
ROWS_AT_ONCE = 1024


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds a matrix [N, K] to int8 [N, groups, GROUP], padded with zeros. It also returns each group's scale."""
    groups = -(-weight.shape[1] // GROUP)
    small, scales = buffer(len(weight), groups, GROUP, dtype=torch.int8), buffer(len(weight), groups)
    for part, rounded, scale in zip(*(t.split(ROWS_AT_ONCE) for t in (weight, small, scales)), strict=True):
        part = functional.pad(part.float(), (0, groups * GROUP - part.shape[1])).reshape(rounded.shape)
        scale.copy_(part.abs().amax(2).clamp(min=1e-30) / 127)
        rounded.copy_((part / scale[..., None]).round_())
    return small, scales


class Weights:
    """Keeps alive the tensors that the struct `model` points at. In float32 those are the LM's own."""

    def __init__(self, lm: LanguageModel, int8: bool, mean_state: Tensor) -> None:
        """`mean_state` is a typical final state of the LM."""
        self.int8, self._held = int8, list[Any]()
        key_heads, head_width, _ = lm.slot_shapes[0]
        blocks = (Block * lm.layers)(*map(self._block, dense_blocks(lm, realign=not int8), lm.windows))
        if any(size % LANES for size in (lm.width, head_width, blocks[0].up.outputs)):
            raise Unsuitable(f"its widths are not multiples of {LANES}")
        if not int8:
            realign_weight(lm.model.get_output_embeddings().weight)
        norm, output = final_norm(lm), lm.model.get_output_embeddings().weight[: lm.vocabulary_size]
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
        self.model = Model(blocks, lm.layers, lm.width, *heads, centred, eps, last, self._matrix(head))

    def _block(self, block: DenseBlock, window: int | None) -> Block:
        norms, matrices = map(self._norm, block.norms), map(self._matrix, block.maps)
        return Block(*norms, *matrices, window or 0, block.rotates, block.scale)

    def _pointer(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._held.append((tensor.float() if tensor.is_floating_point() else tensor).detach().contiguous())
        return self._held[-1].data_ptr()

    def _norm(self, norm: Any) -> Norm:
        return Norm(*(self._pointer(getattr(norm, name, None)) for name in ("weight", "bias")))

    def _matrix(self, linear: Linear | None) -> Matrix:
        if linear is None:
            return Matrix()
        parts = (*(quantised(linear.weight) if self.int8 else (linear.weight, None)), linear.bias)
        return Matrix(*map(self._pointer, parts), *reversed(linear.weight.shape))

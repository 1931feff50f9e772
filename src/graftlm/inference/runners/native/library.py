"""Loads the kernel that suits this processor, and mirrors its structs."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from functools import cache

import torch

from graftlm.core.paths import cache_folder
from graftlm.inference.runners.native import build


class Unsuitable(Exception):
    """Why the kernel cannot be used."""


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
    """Memory for the kernel, whatever torch's default type and device are."""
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
    """The library that installing built, or else one that is compiled now and kept in the cache."""
    places = [folder / build.file_name(variant) for folder in (build.SOURCES, cache_folder() / "kernels")]
    try:
        library = ctypes.CDLL(
            str(next((p for p in places if p.is_file()), None) or build.build(variant, places[1].parent))
        )
    except OSError as error:
        raise Unsuitable(f"the kernel is not built ({error})") from error
    library.graftlm_blocks.argtypes = (POINTER(Model), POINTER(Sequence), c_int64, *[c_void_p] * 3, c_int, c_int)
    library.graftlm_head.argtypes = (POINTER(Model), c_void_p, c_int64, c_void_p, c_int)
    return library

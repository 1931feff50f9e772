"""Loads the kernel that suits this processor, and mirrors its structs."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import torch

from graftlm.core.paths import cache_folder
from graftlm.kernel import build

KEYS, PANEL = 32, 16  # These must equal the kernel's own.


class Unsuitable(Exception):
    """The kernel cannot be used, for the reason in the message."""


class CMatrix(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("floats", "halves", "tiles", "factors")),
        *((name, c_int64) for name in ("bits", "group")),
        ("bias", c_void_p),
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
        *((name, c_int64) for name in ("layers", "width", "heads", "key_heads", "head_width", "halves", "centred")),
        ("eps", c_double),
        ("last", CNorm),
        ("head", CMatrix),
    )


class CCache(Structure):
    _fields_ = (("memory", c_void_p), ("capacity", c_int64))


class CSequence(Structure):
    _fields_ = (
        *((name, CCache) for name in ("own", "beginning")),
        *((name, c_void_p) for name in ("offsets", "parents")),
        *((name, c_int64) for name in ("shared", "projected", "begun", "start", "count", "step", "blind")),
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
    library.graftlm_linear.argtypes = (POINTER(CMatrix), c_void_p, c_int64, c_void_p, c_int)
    library.graftlm_round.argtypes, library.graftlm_round.restype = (POINTER(CMatrix), c_void_p, c_int), None
    return library


def call(function: Any, *arguments: Any) -> None:
    """Runs one of the kernel's functions on torch's threads."""
    if function(*arguments, torch.get_num_threads()) == 0:
        raise torch.OutOfMemoryError("The kernel could not allocate its workspace.")

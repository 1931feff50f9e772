"""Which device to use, and which number formats it is fast at."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from graftlm.core.distributed import accelerate_uses, launched
from graftlm.core.messages import GraftError, first_line


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        name = "cpu" if launched() and (accelerate_uses("CPU") or name == "mps") else name
    if name == "cuda" and launched():  # Each process takes the GPU of its index on its machine.
        name = f"cuda:{int(os.environ.get('LOCAL_RANK') or 0)}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # Which of these torch raises depends on its build.
        raise GraftError(
            f"The device {name!r} is not available: {first_line(error)[:120].rstrip('.')}. "
            "Use auto, cpu, cuda, cuda:N or mps."
        ) from None
    return device


def total_memory(device: torch.device) -> int:
    """In bytes. An Apple GPU shares the machine's memory."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def free_memory(device: torch.device) -> int:
    """In bytes, with what this process already holds of a CPU's memory."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available + psutil.Process().memory_info().rss


def fast_dtype(device: torch.device) -> torch.dtype:
    """Returns the narrowest type that `device` multiplies in hardware. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) >= (8, 0):
            return torch.bfloat16
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    if device.type == "mps":  # Older systems have no bfloat16, and float16 overflows in too many LMs.
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float32
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Runs matrix products in `dtype`, if that is a half-precision type."""
    half = dtype in (torch.float16, torch.bfloat16)
    return torch.autocast(device.type, dtype=dtype if half else None, enabled=half)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has its own exception class, so the others are recognised by their messages."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Reports a full device as a user's error."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise GraftError(f"The device ran out of memory. {advice}") from error


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

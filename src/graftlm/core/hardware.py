"""Which device to use, how much memory it has, and which number formats it is fast at."""

import ctypes
import gc
import itertools
import os
import platform
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch.backends import python_native

from graftlm.core.errors import GraftError, ResourceError, first_line
from graftlm.core.launch import accelerate_uses, launched
from graftlm.core.messages import warn

BUILDS = "https://pytorch.org/get-started/locally/"
# The first of these words that torch's error has decides the cure.
CURES = {
    "not compiled with CUDA": f"For an NVIDIA card, uninstall torch and install a CUDA build of it from {BUILDS}",
    "no kernel image": f"Install a torch that supports the card from {BUILDS} (CUDA 12.6 for one before Turing)",
    "out of memory": "Close the programs that fill it",
    "invalid device": "The GPUs are numbered from 0",
    "driver": f"Update NVIDIA's driver and restart, or install a torch for an older CUDA from {BUILDS}",
    "CUDA": "See whether `nvidia-smi` lists the card, and reinstall its driver if not",
}
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of a group's limit and use, by its controller. Version 2 of cgroups names none.
CGROUP_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}
MPS_IDLE_SHARE, MPS_TRIM_EVERY = 0.125, 200
_mps_steps = itertools.count(1)


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto" and launched():  # The processes need one kind of device, so none falls back alone.
        name = "cuda" if not accelerate_uses("CPU") and torch.cuda.is_available() else "cpu"
    name = _best_device() if name == "auto" else name
    if name == "cuda" and launched():  # Each process takes the GPU of its index on its machine.
        name = f"cuda:{int(os.environ.get('LOCAL_RANK') or 0)}"
    if fault := _device_fault(name):
        raise ResourceError(f"The device {name!r} is not available: {fault}.", "Use auto, cpu, cuda, cuda:N or mps.")
    if (device := torch.device(name)).type == "cuda":
        # torch sends some operations to kernels that are compiled at their first use, and fails without a compiler.
        # One is the outer product, as in attention to one token and in rotary embeddings. Its own kernels do them all.
        for language in python_native.all_dsls:  # type: ignore[attr-defined]
            getattr(python_native, language).disable()
    return device


@cache
def _best_device() -> str:
    """Returns the GPU if it works. Otherwise it says why not, once for the process."""
    with warnings.catch_warnings(action="ignore"):  # torch's own would only repeat the fault.
        # nvidia-smi comes with the driver, so it shows a card that torch does not see.
        has_card = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        other = "mps" if torch.backends.mps.is_available() else "cpu"
        name = "cuda" if torch.cuda.is_available() or has_card else other
        fault = _device_fault(name)
    if fault:
        warn(f"The GPU cannot be used, so this runs on the CPU: {fault}. --device cpu hides this warning.")
    return "cpu" if fault else name


def _device_fault(name: str) -> str | None:
    """Tries a product, since a card that is too old can still hold tensors. It returns any error, with its cure."""
    try:
        ones = torch.ones(2, 2, device=name)
        (ones @ ones).sum().item()
    except Exception as error:  # Its class depends on torch's build.
        fault = first_line(error).rstrip(".")
        return next((f"{fault}. {cure}" for words, cure in CURES.items() if words in fault), fault)
    return None


def total_memory(device: torch.device) -> int:
    """In bytes. An Apple GPU shares the machine's memory."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def free_memory(device: torch.device) -> int:
    """Returns the bytes that new tensors can take. What torch holds for reuse counts as free."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    free = min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroup_limits())])
    free -= _mapped_bytes()
    if device.type == "mps":
        used = torch.mps.current_allocated_memory()
        free = min(free + torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()) - used
    return max(0, free)


def room_for(needed: float, device: torch.device) -> int:
    """Returns the most bytes that weights can take, given how many they need."""
    # A system that swaps moves other programs out of the way. macOS and Windows grow their swap files at need.
    if device.type != "cuda" and (sys.platform != "linux" or psutil.swap_memory().total):
        return total_memory(device)
    if needed > free_memory(device):  # An earlier model may still wait for a garbage collection.
        release_memory(device)
    return free_memory(device)


def _mapped_bytes() -> int:
    """Linux counts mapped files as free, but this process would read its weights again in each step without them."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the use of each group around this process: a container's, a service's or a cluster job's."""
    for line in OWN_CGROUPS.read_text("utf-8").splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        # A container may see its own group at the root, where its path does not lead.
        for group in (own, *own.parents) if controller in CGROUP_FILES else ():
            with suppress(OSError, ValueError):  # The group is out of sight, or its limit is "max".
                folder = CGROUPS / controller / group
                limit, used = (int((folder / name).read_bytes()) for name in CGROUP_FILES[controller])
                # Cached files give way. Version 1 lists them twice, and the later lines include the subgroups.
                cached = dict(re.findall(rb"((?:in)?active)_file (\d+)", (folder / "memory.stat").read_bytes()))
                yield limit, used - sum(map(int, cached.values()))


def release_memory(device: torch.device) -> None:
    """Gives back the memory of the tensors that nothing uses any more."""
    gc.collect()
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()
    else:
        _trim_heap()


def _trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":  # Its heap otherwise keeps the pages between those that are in use.
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def tight_heap() -> Iterator[None]:
    """Maps each large tensor on its own, so that it leaves no gap. That trades a little time for much memory."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    set_option, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    set_option(mmap_threshold, 2 << 20)
    try:
        yield
    finally:  # These are the values at which glibc would have arrived by itself.
        set_option(mmap_threshold, 32 << 20)
        set_option(trim_threshold, 64 << 20)


class HeapWatch:
    """Passes of many shapes leave gaps in the heap, which grow to gigabytes. Giving them back at every step is slow."""

    SLACK = 400e6

    def __init__(self) -> None:
        self.usual = 0

    def after_step(self) -> None:
        size = psutil.Process().memory_info().rss
        self.usual = self.usual or size
        if size > self.usual + self.SLACK:
            _trim_heap()


def trim_cache(device: torch.device) -> None:
    """Follows a step. MPS keeps buffers and a graph for every shape that it has seen, and counts only the buffers."""
    if device.type == "mps":
        idle = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        if next(_mps_steps) % MPS_TRIM_EVERY == 0 or idle > MPS_IDLE_SHARE * torch.mps.recommended_max_memory():
            torch.mps.empty_cache()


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
    if isinstance(error, GraftError):
        return error.code == "out_of_memory"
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
        raise ResourceError("The device ran out of memory.", advice, "out_of_memory") from error


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

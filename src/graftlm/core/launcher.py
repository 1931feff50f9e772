"""What `torchrun` and `accelerate launch` tell a process through its environment."""

import os


def launched() -> bool:
    """Whether this is one of several processes. Accelerate starts those for CPUs through MPI."""
    through_mpi = _is_on("ACCELERATE_USE_CPU")
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") * through_mpi + ("WORLD_SIZE",) * ("RANK" in os.environ)
    return any(int(os.environ.get(name) or 1) > 1 for name in names)


def local_rank() -> int | None:
    """Its place among the processes of its machine."""
    return int(os.environ.get("LOCAL_RANK") or 0) if launched() else None


def asks_for_cpu() -> bool:
    return launched() and _is_on("ACCELERATE_USE_CPU")


def asks_for_fsdp() -> bool:
    return _is_on("ACCELERATE_USE_FSDP")


def asks_for_deepspeed() -> bool:
    return _is_on("ACCELERATE_USE_DEEPSPEED")


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")

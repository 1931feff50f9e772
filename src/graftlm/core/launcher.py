"""What `torchrun` and `accelerate launch` tell a process through its environment."""

import os


def launched() -> bool:
    """Whether this is one of several processes."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and "RANK" in os.environ


def is_first() -> bool:
    return not launched() or os.environ["RANK"] == "0"


def local_rank() -> int | None:
    """Its place among the processes of its machine."""
    return int(os.environ.get("LOCAL_RANK") or 0) if launched() else None


def asks_for_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"

"""Whether a launcher started this process, which is known before torch is imported."""

import os
from typing import Literal


def launched() -> bool:
    """Returns whether this is one of several processes. Accelerate starts those for CPUs through MPI."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] if accelerate_uses("CPU") else []
    if "RANK" in os.environ:
        names.append("WORLD_SIZE")
    return any(int(os.environ.get(name) or 1) > 1 for name in names)


def accelerate_uses(feature: Literal["CPU", "FSDP", "DEEPSPEED"]) -> bool:
    """Returns whether `accelerate launch` was asked for that feature."""
    return os.environ.get(f"ACCELERATE_USE_{feature}", "").lower() in ("true", "1")

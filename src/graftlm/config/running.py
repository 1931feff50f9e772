"""Settings of how a loaded model runs."""

from typing import Literal

from graftlm.config.base import Settings
from graftlm.config.training import Dtype


class Running(Settings):
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: Dtype | None = None
    """The type of the LM's weights, instead of the one that they were saved for."""
    quantize: Literal["int8"] | None = None
    """int8 rounds the LM's weights, to decode faster on a CPU."""
    engine: Literal["auto", "plain", "static", "compiled"] = "auto"
    """auto takes the fastest tested path. Or plain, static (in CUDA graphs on a GPU) or compiled."""

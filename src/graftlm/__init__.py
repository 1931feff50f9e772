"""graftlm turns a pretrained language model into a generator of text from any input."""

import importlib
from typing import TYPE_CHECKING, Any

from graftlm.core.errors import GraftError

if TYPE_CHECKING:
    from graftlm.api import (
        calibrate,
        check,
        check_shards,
        compare,
        generate_shards,
        inspect,
        load,
        measure,
        register_encoder,
        serve,
        train,
    )
    from graftlm.core.encoded import Encoded
    from graftlm.core.result import Result
    from graftlm.encoders.base import Encoder
    from graftlm.generator import Generator

__all__ = [
    "Encoded",
    "Encoder",
    "Generator",
    "GraftError",
    "Result",
    "calibrate",
    "check",
    "check_shards",
    "compare",
    "generate_shards",
    "inspect",
    "load",
    "measure",
    "register_encoder",
    "serve",
    "train",
]

# Imported on first use, so that `graftlm --help` does not wait for torch.
_HOMES = {"Encoded": "core.encoded", "Encoder": "encoders.base", "Generator": "generator", "Result": "core.result"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("graftlm")
    if name not in __all__:
        raise AttributeError(f"module 'graftlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graftlm.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__

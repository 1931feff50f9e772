"""Makes the command's own process start and end sooner. A program that imports graftlm gets none of this."""

import atexit
import gc
import sys
from importlib import import_module

from graftlm.core.extras import hidden

_is_own_process = False


def own_process() -> None:
    """Keeps the garbage collector from searching the many objects of torch and transformers, again and again."""
    global _is_own_process
    _is_own_process, modules = True, 0

    def freeze_imports(*_: object) -> None:
        """It stops before any weights can be loaded, since a frozen cycle is never freed."""
        nonlocal modules
        if len(sys.modules) > modules and "transformers.modeling_utils" not in sys.modules:
            modules = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_imports)
    atexit.register(gc.freeze)  # The system takes all memory back anyway.


def import_transformers() -> None:
    """transformers imports scipy for the losses of object detection, which no model of graftlm's has."""
    if _is_own_process and "scipy" not in sys.modules:
        from transformers.utils import is_scipy_available

        is_scipy_available.cache_clear()
        with hidden("scipy"):
            import_module("transformers.loss.loss_utils")
        is_scipy_available.cache_clear()  # From here on, transformers finds it too.

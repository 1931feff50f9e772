"""Makes the command's own process start and end sooner. A program that imports graftlm gets none of this."""

import atexit
import gc
import sys
from importlib import import_module

from graftlm.core.extras import hidden

_is_own_process = False


def own_process() -> None:
    """Keeps the garbage collector from searching the million objects of torch and transformers, again and again."""
    global _is_own_process
    _is_own_process, modules = True, 0

    def skip_while_importing(phase: str, _: object) -> None:
        nonlocal modules
        if phase == "start" and modules != (modules := len(sys.modules)):
            gc.freeze()  # Together, these move all objects to the oldest generation, where they can still be freed.
            gc.unfreeze()

    gc.callbacks.append(skip_while_importing)
    atexit.register(gc.freeze)  # The system takes all memory back anyway.


def import_transformers() -> None:
    """transformers imports scipy for the losses of object detection, which no model of graftlm's has."""
    if _is_own_process and "scipy" not in sys.modules:
        from transformers.utils import is_scipy_available

        is_scipy_available.cache_clear()
        with hidden("scipy"):
            import_module("transformers.loss.loss_utils")
        is_scipy_available.cache_clear()  # From here on, transformers finds it too.

"""Finds the operations for which the host would wait for a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class RefuseWaits(TorchDispatchMode):
    """Raises instead of waiting, in this thread alone. torch's `set_sync_debug_mode` holds for the whole process."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _waits(operation, args, kwargs):
            raise RuntimeError(f"{operation} makes the host wait")
        return operation(*args, **kwargs)


def _waits(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    kind = operation.overloadpacket
    if kind in (aten.index, aten.index_put, aten.index_put_):
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    if kind in (aten.to, aten._to_copy):
        devices = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.device))
        return any(device.type != args[0].device.type for device in devices)
    if kind is aten.copy_:
        return isinstance(args[1], Tensor) and args[0].device.type != args[1].device.type
    # In inference mode, operations arrive before they are taken apart into those that have torch's tags.
    return kind in (aten.item, aten.is_nonzero) or bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    )

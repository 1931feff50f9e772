"""How a team's processes keep one model: each holds all the weights, or FSDP2 shards the LM's blocks."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from graftlm.core.distributed import team
from graftlm.model.graft import Graft

BUCKET_BYTES = 2**26


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    """Machines of different makes may have drawn different first values."""
    for tensor in tensors if team().world_size > 1 else ():
        tensor.data = tensor.data.contiguous()
        distributed.broadcast(tensor.data, 0)


def sum_gradients(weights: Sequence[Tensor]) -> None:
    """A weight that no process used keeps None, and so is left alone, as it would be in one process."""
    if team().world_size == 1:
        return
    used = zip(*team().all_gather(lambda: [weight.grad is not None for weight in weights]), strict=True)
    bucket: list[Tensor] = []
    for weight in (weight for weight, own in zip(weights, used, strict=True) if any(own)):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        bucket.append(weight.grad)
        if sum(own.nbytes for own in bucket) >= BUCKET_BYTES:
            _sum(bucket)
            bucket = []
    if bucket:
        _sum(bucket)


def _sum(tensors: list[Tensor]) -> None:
    distributed.all_reduce(flat := torch.cat([own.flatten() for own in tensors]))
    for own, total in zip(tensors, flat.split([own.numel() for own in tensors]), strict=True):
        own.copy_(total.view_as(own))


class _Root(nn.Module):
    """FSDP schedules its transfers from the one module whose forward pass spans the blocks'."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class Shards:
    """Sharded copies stand in for the LM's blocks. Meanwhile each of the blocks' own weights holds this process's
    rows, so the optimiser sees plain tensors, and afterwards the model is as plain as before.

    Every process must then take the same path through the LM.
    """

    def __init__(self) -> None:
        self._twins: dict[Tensor, Any] = {}  # each weight's DTensor
        self._root: _Root | None = None

    def __bool__(self) -> bool:
        return self._root is not None

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._twins

    @contextmanager
    def of(self, model: Graft) -> Iterator[None]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh, blocks = init_device_mesh(model.device.type, (team().world_size,)), model.lm.blocks
        originals = {layer: blocks[layer] for layer in _shardable(model)}
        for layer, block in originals.items():
            config = model.lm.model.config
            blocks[layer] = copy.deepcopy(block, {id(own): own for own in (config, config.get_text_config())})
            fully_shard(blocks[layer], mesh=mesh, reshard_after_forward=True)
            for name, twin in blocks[layer].named_parameters():
                (weight := block.get_parameter(name)).data = twin.detach().to_local()  # type: ignore[attr-defined]
                self._twins[weight] = twin
        self._root = fully_shard(_Root([blocks[layer] for layer in originals]), mesh=mesh)  # type: ignore[assignment]
        yield  # after a failure the others may not be there to gather from, and the model is lost anyway
        for layer, block in originals.items():
            blocks[layer] = block.train(blocks[layer].training)
        for own in self._twins:
            own.data = self.whole(own, own.data)
        self._twins, self._root = {}, None

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        return work() if self._root is None else self._root(work)

    def take_gradients(self) -> None:
        for weight, twin in self._twins.items():
            if twin.grad is not None:  # FSDP gives the mean over the processes
                weight.grad, twin.grad = twin.grad.to_local().mul_(team().world_size), None

    def whole(self, weight: Tensor, own: Tensor) -> Tensor:
        """From every process's rows of a tensor that is shaped like `weight`."""
        if weight not in self._twins or not own.dim():
            return own
        rows = len(self._twins[weight])
        padded = weight.new_zeros(-(-rows // team().world_size), *own.shape[1:])
        padded[: len(own)] = own
        distributed.all_gather(parts := [torch.empty_like(padded) for _ in range(team().world_size)], padded)
        return torch.cat(parts)[:rows]

    def part(self, weight: Tensor, whole: Tensor) -> Tensor:
        """The inverse of `whole`."""
        if weight not in self._twins or not whole.dim():
            return whole
        return whole[team().rank * -(-len(whole) // team().world_size) :][: len(weight)].clone()


def _shardable(model: Graft) -> list[int]:
    """The blocks whose weights nothing else holds. A `Prefill` has views of the upper ones."""
    modules = {id(module): module for module in model.modules()}.values()
    holders = Counter(weight for module in modules for weight in module.parameters(recurse=False))
    blocks = model.lm.blocks if model.lm.blocks_path else ()
    return [layer for layer, block in enumerate(blocks) if all(holders[own] == 1 for own in block.parameters())]

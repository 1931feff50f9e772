"""How several processes keep one model: each holds all the weights, or FSDP2 shards the LM's blocks."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graftlm.core.distributed import DistributedContext
from graftlm.model.graft import Graft

BUCKET_BYTES = 2**26


def broadcast_weights(tensors: Iterable[Tensor], distributed: DistributedContext) -> None:
    """Copies the main process's values to the others, since different machines may have drawn different ones."""
    tensors = list(tensors) if distributed.world_size > 1 else []
    on_gpu = [tensor for tensor in tensors if tensor.device.type != "cpu"]
    for tensor in on_gpu or tensors:  # Blocks that wait on the host came from the same files.
        tensor.data = tensor.data.contiguous()
        torch.distributed.broadcast(tensor.data, 0)


def all_reduce_gradients(weights: Sequence[Tensor], distributed: DistributedContext) -> None:
    """Sums the gradients over the processes. A weight that none of them used keeps None, so AdamW leaves it alone.

    DDP sums inside a backward pass, where it hangs if a process has no rows or ran out of memory. Deferred to an extra
    pass, it either holds a second copy of all gradients, or gives unused weights zeros, for which AdamW moves them.
    """
    if distributed.world_size == 1:
        return
    flags = distributed.all_gather_numbers(lambda: [weight.grad is not None for weight in weights], len(weights))
    used_by = zip(*flags, strict=True)
    used = [weight for weight, each in zip(weights, used_by, strict=True) if any(each)]
    bucket: list[Tensor] = []
    for weight in used:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        bucket.append(weight.grad)
        if weight is used[-1] or sum(gradient.nbytes for gradient in bucket) >= BUCKET_BYTES:
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            torch.distributed.all_reduce(flat)
            for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))
            bucket = []


class _Root(nn.Module):
    """FSDP schedules its transfers from a root module, whose forward pass must span those of all the blocks."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


class ShardedBlocks:
    """Replaces the LM's blocks with sharded copies for a while. It is true while it does so.

    Meanwhile each original weight holds this process's rows of its sharded copy. So the optimiser sees plain tensors,
    and afterwards the model is as plain as before. Every process must take the same path through the LM.
    """

    def __init__(self, distributed: DistributedContext) -> None:
        self.rank, self.world_size = distributed.rank, distributed.world_size
        self._dtensors: dict[Any, Any] = {}  # Each original weight's sharded copy.
        self._root: _Root | None = None

    def __bool__(self) -> bool:
        return self._root is not None

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._dtensors

    @contextmanager
    def applied_to(self, model: Graft) -> Iterator[None]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh, blocks = init_device_mesh(model.device.type, (self.world_size,)), model.lm.blocks
        originals = {layer: blocks[layer] for layer in _shardable_layers(model)}
        configs = model.lm.model.config, model.lm.model.config.get_text_config()
        for layer, block in originals.items():
            blocks[layer] = copy.deepcopy(block, {id(config): config for config in configs})
            vars(blocks[layer]).pop("runs_on", None)  # FSDP moves it to the device, and keeps only its own rows.
            fully_shard(blocks[layer], mesh=mesh, reshard_after_forward=True)
            for name, dtensor in blocks[layer].named_parameters():
                (weight := block.get_parameter(name)).data = dtensor.detach().to_local()  # type: ignore[attr-defined]
                self._dtensors[weight] = dtensor
        self._root = fully_shard(_Root([blocks[layer] for layer in originals]), mesh=mesh)  # type: ignore[assignment]
        yield  # Nothing is restored after a failure, since the other processes may not be there to gather from.
        for layer, block in originals.items():
            blocks[layer] = block.train(blocks[layer].training)
            for weight in block.parameters():
                whole = self.full_tensor(weight, weight.data)
                weight.data = whole.cpu() if hasattr(block, "runs_on") else whole
        self._dtensors, self._root = {}, None

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward() if self._root is None else self._root(forward)

    def take_gradients(self) -> None:
        """Moves the gradients to the original weights, and turns FSDP's mean over the processes into a sum."""
        for weight, dtensor in self._dtensors.items():
            if dtensor.grad is not None:
                weight.grad, dtensor.grad = dtensor.grad.to_local().mul_(self.world_size), None

    def full_tensor(self, weight: Tensor, local: Tensor) -> Tensor:
        """Gathers every process's rows of a tensor that is sharded like `weight`."""
        if weight not in self._dtensors or not local.dim():
            return local
        rows = len(self._dtensors[weight])
        padded = weight.new_zeros(-(-rows // self.world_size), *local.shape[1:])
        padded[: len(local)] = local
        torch.distributed.all_gather(parts := [torch.empty_like(padded) for _ in range(self.world_size)], padded)
        return torch.cat(parts)[:rows]

    def to_local(self, weight: Tensor, full: Tensor) -> Tensor:
        """Returns this process's rows, as the inverse of `full_tensor`."""
        if weight not in self._dtensors or not full.dim():
            return full
        return full[self.rank * -(-len(full) // self.world_size) :][: len(weight)].clone()


def keep_blocks_on_host(model: Graft, device: torch.device) -> None:
    """Moves a model from the host to the device, apart from the blocks that will be sharded.

    Outside training, each of those visits the device only for its own pass, so the device never holds the whole LM.
    """
    blocks = [model.lm.blocks[layer] for layer in _shardable_layers(model)]
    staying = {weight for block in blocks for weight in block.parameters()}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    for weight in (weight for weight in model.parameters() if weight not in staying):
        weight.data = weight.data.to(device)
    for block in blocks:
        vars(block)["runs_on"] = device
        block.register_forward_pre_hook(_arrive, prepend=True)
        block.register_forward_hook(_leave, always_call=True)


def _arrive(block: Any, _: Any) -> None:
    if device := vars(block).get("runs_on"):
        vars(block)["at_home"] = [(module, module._parameters) for module in block.modules()]
        for module, weights in block.at_home:
            vars(module)["_parameters"] = {key: w if w is None else w.to(device) for key, w in weights.items()}


def _leave(block: Any, *_: Any) -> None:
    for module, weights in vars(block).pop("at_home", ()):
        vars(module)["_parameters"] = weights


def _shardable_layers(model: Graft) -> list[int]:
    """Returns the blocks whose weights no other module holds. A `Prefill` holds some of the upper blocks' weights."""
    holders = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    blocks = enumerate(model.lm.blocks if model.lm.blocks_path else ())
    return [layer for layer, block in blocks if all(holders[weight] == 1 for weight in block.parameters())]

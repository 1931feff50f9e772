"""The processes that `torchrun` or `accelerate launch` started to work together."""

import atexit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed

from graftlm.core.errors import GraftError, ResourceError, SettingError
from graftlm.core.launch import accelerate_uses, launched
from graftlm.core.messages import quiet

T = TypeVar("T")
TIMEOUT = timedelta(days=7)  # A busy process may take long. One that has died closes its connection at once.
_groups: list[Any] = []  # The process group that exchanges Python objects, on the CPU. Nothing else may hold it.


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among those that share the work. All must make the same calls, in the same order."""

    rank: int = 0
    world_size: int = 1

    def all_gather(self, function: Callable[[], T]) -> list[T]:
        """Calls `function` in each process, and returns all results. A GraftError in one process is raised in all."""
        if self.world_size == 1:
            return [function()]
        try:
            outcome: Any = function()
        except GraftError as error:
            outcome = error
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, outcome, _groups[0])
        if failure := next((result for result in results if isinstance(result, GraftError)), None):
            raise failure
        return results

    def all_gather_numbers(self, function: Callable[[], Sequence[float]], count: int) -> list[list[float]]:
        """Does what `all_gather` does for `count` numbers, in one exchange and without pickling. Steps use this."""
        if self.world_size == 1:
            return [list(function())]
        rows, failure = torch.zeros(self.world_size, count + 1, dtype=torch.float64, device="cpu"), None
        try:
            rows[self.rank, :count] = rows.new_tensor(function())
        except GraftError as error:
            rows[self.rank, count], failure = 1, error
        distributed.all_reduce(rows, group=_groups[0])
        if rows[:, count].any():
            self.all_gather(lambda: failure)
        return rows[:, :count].tolist()

    def on_main_process(self, function: Callable[[], T]) -> T:
        """Calls `function` only in the process of rank 0. The others wait, and get its result."""
        return self.all_gather(lambda: None if self.rank else function())[0]  # type: ignore[return-value]

    def split_between_processes(
        self, indices: Sequence[int], function: Callable[[Sequence[int]], Mapping[int, T]]
    ) -> dict[int, T]:
        """Each process calls `function` on its share of the indices, and gets the results of all."""
        parts = self.all_gather(lambda: function(indices[self.rank :: self.world_size]))
        return {index: result for part in parts for index, result in part.items()}

    def require_equal(self, value: Any, fault: str, fix: str = "") -> None:
        if any(other != value for other in self.all_gather(lambda: value)):
            raise SettingError(fault, fix)

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        """Surrounds the shared work. It checks that no GPU is taken twice, and lets only the main process print."""
        if self.world_size > 1 and device.type == "cuda":
            # One index may mean another GPU in each process, as on two machines or with CUDA_VISIBLE_DEVICES.
            gpus = self.all_gather(lambda: str(torch.cuda.get_device_properties(device).uuid))
            if len(set(gpus)) < len(gpus):
                fix = "Give --device cuda, so each takes its own."
                raise SettingError("Several processes are on the same GPU.", fix)
        try:
            with quiet(self.rank > 0, warnings_too=True):
                yield
        except BaseException:
            if self.world_size > 1:  # An orderly exit might wait for the others, which are waiting for this process.
                atexit.unregister(_destroy_process_group)
            raise


ALONE = DistributedContext()


def init_distributed(device: torch.device) -> DistributedContext:
    """Joins the other processes, if a launcher started any."""
    return _init_process_group(device.type == "cpu") if launched() else ALONE


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
    _groups.clear()  # That ends its threads. One that frees a tensor while Python shuts down would abort the process.


@cache
def _init_process_group(cpu: bool) -> DistributedContext:
    """The group lasts as long as the process, since torch cannot set it up twice."""
    from accelerate import PartialState

    if accelerate_uses("DEEPSPEED"):
        raise SettingError("graftlm does not train with DeepSpeed.", "Launch it without, and use --set shard=true.")
    if not distributed.is_initialized():
        atexit.register(_destroy_process_group)
        PartialState(cpu=cpu)
    if not distributed.is_initialized():
        raise ResourceError("Several processes cannot share this kind of device.", "Run one, or give --device cpu.")
    _groups.append(distributed.new_group(backend="gloo", timeout=TIMEOUT))
    return DistributedContext(distributed.get_rank(), distributed.get_world_size())

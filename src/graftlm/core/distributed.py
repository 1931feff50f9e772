"""The processes that `torchrun` or `accelerate launch` started on one job."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed

from graftlm.core.console import silent
from graftlm.core.errors import GraftError


def launched() -> bool:
    """Whether this is one of several processes. Accelerate starts those for CPUs through MPI."""
    through_mpi = _is_on("ACCELERATE_USE_CPU")
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") * through_mpi + ("WORLD_SIZE",) * ("RANK" in os.environ)
    return any(int(os.environ.get(name) or 1) > 1 for name in names)


def local_rank() -> int | None:
    """Its place among the processes of its machine."""
    return int(os.environ.get("LOCAL_RANK") or 0) if launched() else None


def asks_for_cpu() -> bool:
    return launched() and _is_on("ACCELERATE_USE_CPU")


def asks_for_fsdp() -> bool:
    return _is_on("ACCELERATE_USE_FSDP")


def asks_for_deepspeed() -> bool:
    return _is_on("ACCELERATE_USE_DEEPSPEED")


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


T = TypeVar("T")
PATIENCE = timedelta(days=7)  # for a busy process; one that has died closes its connection


@dataclass(frozen=True)
class DistributedContext:
    """Every process must make the same calls, in the same order."""

    rank: int = 0
    world_size: int = 1
    group: Any = None  # on the CPU, for objects

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Each process's result. A user's error in one is raised in all."""
        if self.world_size == 1:
            return [work()]
        try:
            own: Any = work()
        except GraftError as error:
            own = error
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, own, self.group)
        if failure := next((result for result in results if isinstance(result, GraftError)), None):
            raise failure
        return results

    def on_main_process(self, work: Callable[[], T]) -> T:
        """Only the first process does the work. The others wait, and get its result."""
        return self.all_gather(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    def split_between_processes(
        self, indices: Sequence[int], work: Callable[[Sequence[int]], Mapping[int, T]]
    ) -> dict[int, T]:
        """Each process does some of the indices, and gets the results of all."""
        parts = self.all_gather(lambda: work(indices[self.rank :: self.world_size]))
        return {index: result for part in parts for index, result in part.items()}

    def require_equal(self, value: Any, problem: str) -> None:
        if any(other != value for other in self.all_gather(lambda: value)):
            raise GraftError(problem)


ALONE = DistributedContext()
_current = ContextVar("team", default=ALONE)


def team() -> DistributedContext:
    return _current.get()


@contextmanager
def working_as(chosen: DistributedContext) -> Iterator[DistributedContext]:
    token = _current.set(chosen)
    try:
        with silent(chosen.rank > 0):
            yield chosen
    except BaseException:
        if chosen.world_size > 1:  # leaving in good order might wait for the others, who are waiting for this one
            atexit.unregister(_leave)
        raise
    finally:
        _current.reset(token)


def init_distributed(device: torch.device) -> DistributedContext:
    return _join(device.type == "cpu") if launched() else ALONE


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@cache
def _join(cpu: bool) -> DistributedContext:
    """The group lasts as long as the process, since it cannot be set up twice."""
    from accelerate import PartialState

    if asks_for_deepspeed():
        raise GraftError("graftlm does not train with DeepSpeed. Launch it without, and use --set shard=true.")
    if not distributed.is_initialized():
        atexit.register(_leave)
        PartialState(cpu=cpu)
    if not distributed.is_initialized():
        raise GraftError("Several processes cannot share this kind of device. Run one, or give --device cpu.")
    group = distributed.new_group(backend="gloo", timeout=PATIENCE)
    return DistributedContext(distributed.get_rank(), distributed.get_world_size(), group)

"""Ways to run the static step on a pool: as it is, compiled, or replayed from CUDA graphs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graftlm.core.console import note, warn
from graftlm.engine import static
from graftlm.engine.static import Pool, bucket_of
from graftlm.errors import first_line
from graftlm.lm.causal import LanguageModel

WARM_UP = 2  # runs before a capture, in which libraries set themselves up


class Runner:
    """Called with the places and slots in use, it steps at least those."""

    def __init__(self, lm: LanguageModel, compiled: bool, pool: Pool) -> None:
        self.pool, self.compiled, self.graphed = pool, compiled, lm.device.type == "cuda"
        self.places, _, self.slots = pool.visible.shape
        self.plain = self.step = partial(static.step, lm)
        if compiled:  # torch keeps what it compiles on disk, so a later job of the same shape starts at once
            self.step = partial(torch.compile(static.step, dynamic=False, fullgraph=True), lm)
        self.ready: dict[int, Callable[[], Tensor]] = {}  # by bucket
        self.memory = torch.cuda.graph_pool_handle() if self.graphed else None

    def __call__(self, places: int, slots: int) -> Tensor:
        bucket = min(bucket_of(places), self.places)
        if (self.compiled or self.graphed) and bucket not in self.ready:
            self._prepare(bucket)
        if bucket in self.ready:
            return self.ready[bucket]()
        return self.plain(self.pool.part(places, slots))

    def _prepare(self, bucket: int) -> None:
        """Only the whole pool's step is compiled: the smaller buckets serve just the end of a job."""
        whole = bucket == self.places
        if not (whole or self.graphed):
            return
        if whole and self.compiled:
            note("Compiling the step. This can take a minute the first time.")
        run = partial(self.step, self.pool) if whole else partial(self.plain, self.pool.part(bucket, self.slots))
        # A trial moves the pool on. The keys and values that it writes are in slots that the real step writes again.
        moving = [self.pool.visible, self.pool.positions, self.pool.position, self.pool.slot]
        before = [tensor.clone() for tensor in moving]
        try:
            if self.graphed:
                self.ready[bucket] = self._capture(run)
            else:
                run()
                self.ready[bucket] = run
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a mixture of experts routes by its data, say, and no C++ compiler is another cause
            warn(f"The step could not be compiled or captured ({first_line(error)}), so it runs as it is.")
            self.compiled = self.graphed = False
        for tensor, old in zip(moving, before, strict=True):
            tensor.copy_(old)

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with torch.cuda.device(self.pool.slot.device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP):
                    run()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, pool=self.memory, stream=stream):
                output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

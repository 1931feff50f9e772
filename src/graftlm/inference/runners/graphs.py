"""Ways to run the static step on a pool: as it is, compiled, or replayed from CUDA graphs."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graftlm.core.console import note, warn
from graftlm.core.errors import first_line
from graftlm.inference.runners import static
from graftlm.inference.runners.static import Pool, bucket_of
from graftlm.lm.causal import LanguageModel

SHAPES = 128  # One process may compile this many. torch's own limit is 8.


class GraphedStep:
    """Steps at least the places and slots that it is called with, in the fastest way that it has prepared."""

    def __init__(self, lm: LanguageModel, compile_after: float, graphed: bool, pool: Pool) -> None:
        """The step is compiled once the whole pool has taken `compile_after` steps."""
        self.lm, self.pool, self.until_compiling, self.graphed = lm, pool, compile_after, graphed
        self.places, _, self.slots = pool.visible.shape
        self.ready: dict[int, Callable[[], Tensor]] = {}  # A compiled or captured step for each bucket of places.
        self.memory = torch.cuda.graph_pool_handle() if self.graphed else None

    def __call__(self, places: int, slots: int) -> Tensor:
        bucket = min(bucket_of(places), self.places)
        if bucket == self.places:  # The smaller buckets serve only the end of a job, and are not compiled.
            self.until_compiling -= 1
            if self.until_compiling < 0:
                self.until_compiling = math.inf
                self._try("compiled", self._compile)
        if self.graphed and bucket not in self.ready:
            run = partial(static.step, self.lm, self.pool.part(bucket, self.slots))
            self.graphed = self._try("captured", lambda: self.ready.update({bucket: self._capture(run)}))
        return self.ready[bucket]() if bucket in self.ready else static.step(self.lm, self.pool.part(places, slots))

    def _try(self, what: str, prepare: Callable[[], None]) -> bool:
        # Preparing runs trial steps, which are undone here. Real steps overwrite the keys and values that they leave.
        moving = [self.pool.visible, self.pool.positions, self.pool.position, self.pool.slot]
        before = [tensor.clone() for tensor in moving]
        try:
            prepare()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A mixture of experts may route by its data, or there may be no C++ compiler.
            warn(f"The step could not be {what} ({first_line(error)}), so it runs as it is.")
            return False
        finally:
            for tensor, old in zip(moving, before, strict=True):
                tensor.copy_(old)
        return True

    def _compile(self) -> None:
        """torch keeps what it compiles on disk, so a later job of the same shape starts sooner."""
        note("Compiling the step. This can take a minute the first time.")
        run = partial(torch.compile(static.step, dynamic=False, fullgraph=True), self.lm, self.pool)
        with torch._dynamo.config.patch(recompile_limit=SHAPES):
            run()
        self.ready[self.places] = self._capture(run) if self.graphed else run

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with torch.cuda.device(self.pool.slot.device):
            stream, graph, mode = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    run()  # The first run lets libraries set themselves up.
                    torch.cuda.set_sync_debug_mode("error")  # A wait during the capture itself would be fatal.
                    run()
                    torch.cuda.set_sync_debug_mode(mode)
                    with torch.cuda.graph(graph, pool=self.memory, stream=stream, capture_error_mode="thread_local"):
                        output = run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

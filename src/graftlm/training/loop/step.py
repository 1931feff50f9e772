"""One update of the weights. It is the same however its batch is split into micro-batches or between processes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from graftlm.core.cells import fingerprint
from graftlm.core.encoded import fill
from graftlm.core.hardware import HeapWatch, autocast, is_out_of_memory, release_memory, trim_cache
from graftlm.core.messages import warn
from graftlm.core.threads import on_free_cores
from graftlm.engine.backend import Runtime
from graftlm.lm.causal import frozen
from graftlm.search.interface import Prediction, Source, Targets
from graftlm.training.loop.lower_layers import LowerLayers
from graftlm.training.loop.optimizer import lr_factor, make_optimizer
from graftlm.training.loop.sharding import ShardedBlocks, all_reduce_gradients
from graftlm.training.objectives.base import Objective, Sample

# float16's loss is scaled as by torch's GradScaler. That class fails in a process that had no rows, and it does not
# see an overflow in another process's shard, so the processes would disagree on whether to retry the step.
INITIAL_SCALE, GROWTH_INTERVAL = 2.0**16, 2000


@dataclass
class Counters:
    """What a checkpoint keeps of a `TrainStep`, besides the optimiser's tensors. The fields are stored JSON keys."""

    steps: int = 0
    scale: float = 1.0  # The loss is multiplied by this, so that small gradients survive in float16.
    since_overflow: int = 0
    pass_tokens: int | None = None  # The lower limit on a micro-batch's tokens, once memory has run out.
    setup: str = ""  # The device, type and processes for which the scale and that limit were found.


class TrainStep:
    """Applies AdamW to an objective's mean over the whole batch. Every process is given that whole batch."""

    def __init__(self, objective: Objective) -> None:
        model, stage, plan, schedule = objective.model, objective.stage, objective.plan, objective.data.schedule
        self.model, self.part, self.plan, self.objective = model, stage.part, plan, objective
        self.settings, self.distributed = plan.settings, plan.distributed
        dtype = plan.compute_dtype
        self.dtype = model.lm.dtype if dtype == torch.float32 else dtype
        fault, fix = "The processes' devices favour different types.", "Choose one with --set precision."
        self.distributed.require_equal(str(self.dtype), fault, fix)
        trained = model.method.get_submodule(stage.only or stage.part)
        modules = trained if stage.only else torch.nn.ModuleList([model.columns, trained])
        self.weights = [weight for weight in modules.parameters() if weight.requires_grad]
        self.optimizer = make_optimizer(model, self.weights, self.settings, schedule)
        setup = f"{model.device.type} {self.dtype} {self.settings.micro_batch_tokens} {self.distributed.world_size}"
        self.counters = Counters(scale=INITIAL_SCALE if self.dtype == torch.float16 else 1.0, setup=setup)
        self.last_step = schedule.steps  # The rates fall towards it. It comes sooner if time is short.
        self.shards = ShardedBlocks(self.distributed)
        self._micro_batch: Sequence[Sample] = ()  # The one that is running.
        self._heap = HeapWatch()

    @contextmanager
    def freeze_others(self) -> Iterator[None]:
        """Turns off the gradients of the weights that this stage does not train."""
        others = set(self.model.parameters()) - set(self.weights)
        with frozen(others), self.model.lm.only_upper_layers(self.plan.tuned_layers):
            self.model.predict = self._upper_layers_alone()
            try:
                yield
            finally:
                self.model.predict = None

    def _upper_layers_alone(self) -> Callable[[Source, Targets], Prediction] | None:
        model = self.model
        lower = model.lm.layers - (self.plan.tuned_layers or model.lm.layers)
        is_one_text = model.method.holds_beginning_once and not (
            model.method.input_spec.has_vectors or model.perception
        )
        kernel = model.lm.quantize and lower > 0 and is_one_text and Runtime.of(model.eval()).backend.kernel
        return LowerLayers(kernel, model.method, lower).predict if kernel else None

    def __call__(self, samples: Sequence[Sample]) -> float | None:
        """Returns the batch's loss, or None if its gradients were not finite and the weights stayed as they were."""
        counters = self.counters
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor(counters.steps, self.last_step, self.settings)
        # A step that overflows is retried at half the scale, since a short run cannot afford to skip steps.
        while (loss := self._try_update(samples)) is None and counters.scale > 1:
            counters.scale, counters.since_overflow = counters.scale / 2, 0
        counters.steps, counters.since_overflow = counters.steps + 1, counters.since_overflow + 1
        if self.dtype == torch.float16 and counters.since_overflow % GROWTH_INTERVAL == 0:
            counters.scale *= 2
        trim_cache(self.model.device)
        self._heap.after_step()
        return loss

    def _try_update(self, samples: Sequence[Sample]) -> float | None:
        backward = partial(self._accumulate_within_memory, samples)
        # With shards, the other processes are inside a pass and cannot be told of an error, so this one just ends.
        share = partial(float, backward()) if self.shards else backward
        loss = sum(own for (own,) in self.distributed.all_gather_numbers(lambda: [share()], 1))
        all_reduce_gradients([weight for weight in self.weights if weight not in self.shards], self.distributed)
        self.shards.take_gradients()
        if gradients := [weight.grad for weight in self.weights if weight.grad is not None]:
            norm = self._gradient_norm() / self.counters.scale
            if not math.isfinite(norm):
                self.optimizer.zero_grad()
                return None
            factor = min(1.0, (self.settings.max_gradient_norm or math.inf) / (norm + 1e-6)) / self.counters.scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss

    def _gradient_norm(self) -> float:
        """Each process counts its shards, and the main process also counts the weights that all of them hold."""
        counted = [weight for weight in self.weights if not self.distributed.rank or weight in self.shards]
        gradients = [weight.grad for weight in counted if weight.grad is not None]
        norms = self.distributed.all_gather_numbers(lambda: [float(torch.nn.utils.get_total_norm(gradients))], 1)
        return math.hypot(*(norm for (norm,) in norms))

    def _accumulate_within_memory(self, samples: Sequence[Sample]) -> float:
        """When memory runs out, this process starts its share again, in micro-batches of half the size."""
        while True:
            # Dropout is seeded anew in each step, so a checkpoint need not keep a generator's state.
            seed = fingerprint([self.settings.seed, self.part, self.counters.steps, self.distributed.rank])
            seeded = torch.default_generator if self.plan.device.type == "cpu" else torch  # The first is far quicker.
            seeded.manual_seed(int(seed[:15], 16))
            try:
                with on_free_cores():
                    return self.accumulate(samples)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(self._micro_batch) < 2 or self.shards:
                    raise
            # The error's traceback holds the failed pass's tensors until the except block has ended.
            self.optimizer.zero_grad()
            release_memory(self.model.device)
            self.counters.pass_tokens = limit = max(1, len(self._micro_batch) * self._micro_batch[0].length // 2)
            warn(f"Memory ran out, so a pass now has {limit} tokens. The updates stay the same.", every_rank=True)

    def accumulate(self, samples: Sequence[Sample]) -> float:
        """Adds the gradients of this process's share of the batch, and returns its share of the loss."""
        model, objective = self.model, self.objective
        count, total = objective.count(samples), torch.zeros((), device=model.device)
        for micro_batch, padding in self._split(samples):
            self._micro_batch = micro_batch
            batch = objective.collate(micro_batch + padding).to(model.device, non_blocking=model.device.type == "cuda")
            with autocast(model.device, self.dtype):
                losses = self.shards.run(partial(objective.losses, batch))
                loss = losses[: objective.count(micro_batch)].sum() / count
            if loss.requires_grad:  # With a frozen LM, rows that lost their inputs may pass through no new weight.
                (loss * self.counters.scale).backward()
            total = total + loss.detach()
        return total.item()

    def _split(self, samples: Sequence[Sample]) -> list[tuple[list[Sample], list[Sample]]]:
        """Returns this process's micro-batches, each with padding samples that add nothing to the loss."""
        limit = int(min(self.plan.micro_batch_tokens, self.counters.pass_tokens or math.inf))
        ordered, world_size = sorted(samples, key=lambda sample: -sample.length), self.distributed.world_size
        by_rank = []
        for share in (ordered[rank::world_size] for rank in range(world_size)):
            groups = fill([sample.length for sample in share], limit)
            by_rank.append([[share[index] for index in group] for group in groups])
        micro_batches = by_rank[self.distributed.rank]
        if not self.shards:
            return [(group, []) for group in micro_batches]
        # A sharded LM needs the same calls in every process: as many passes, each with a source that has text.
        to_text = self.model.columns.to_text
        padding = [next((sample for sample in reversed(ordered) if to_text(sample.inputs)), ordered[-1])]
        micro_batches += [[]] * (max(map(len, by_rank)) - len(micro_batches))
        return [(group, [] if any(to_text(sample.inputs) for sample in group) else padding) for group in micro_batches]

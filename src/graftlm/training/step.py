"""One update of the weights: the same however its batch is split, over passes or over processes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from graftlm.config.training import TrainSettings
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.console import warn
from graftlm.core.distributed import team
from graftlm.core.hardware import autocast, fast_dtype, is_out_of_memory
from graftlm.data.batches import fill
from graftlm.decoding.interface import Targets
from graftlm.methods.base import Train
from graftlm.model.graft import Graft
from graftlm.training.schedule import Schedule, peak_rates, share_at
from graftlm.training.sharding import Shards, sum_gradients

FIRST_SCALE, DOUBLE_AFTER = 2.0**16, 2000  # of float16's loss, which each overflow halves


@dataclass(frozen=True)
class Pair:
    inputs: Inputs
    target: list[int]
    length: int  # source and target tokens


@dataclass
class Counters:
    """What a checkpoint keeps of an `Updater`, besides the optimiser's tensors."""

    steps: int = 0
    scale: float = 1.0
    since_overflow: int = 0
    pass_tokens: int | None = None  # once memory has run out
    setup: str = ""  # that the scale and that size were found for


def training_dtype(settings: TrainSettings, device: torch.device) -> torch.dtype:
    return fast_dtype(device) if settings.precision == "auto" else getattr(torch, settings.precision)


def pass_tokens(settings: TrainSettings, device: torch.device) -> int:
    """A CPU is already busy with far fewer, so more would only take memory."""
    return settings.micro_batch_tokens or (1536 if device.type == "cpu" else 4096)


class Updater:
    """AdamW on the loss per target token of the whole batch, which every process is given."""

    def __init__(self, model: Graft, stage: Train, settings: TrainSettings, schedule: Schedule) -> None:
        self.model, self.part, self.settings, self.schedule = model, stage.part, settings, schedule
        dtype = training_dtype(settings, model.device)
        self.dtype = model.lm.dtype if dtype == torch.float32 else dtype
        team().require_equal(
            str(self.dtype), "The processes' devices favour different types. Choose one with --set precision."
        )
        trained = model.method.get_submodule(stage.only or stage.part)
        owners = trained if stage.only else torch.nn.ModuleList([model.columns, trained])
        self.weights = [weight for weight in owners.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._groups(),
            betas=(0.9, settings.adam_beta2),
            eps=settings.adam_eps,
            fused=model.device.type in ("cpu", "cuda"),
        )
        setup = f"{model.device.type} {self.dtype} {settings.micro_batch_tokens} {team().world_size}"
        self.counters = Counters(scale=FIRST_SCALE if self.dtype == torch.float16 else 1.0, setup=setup)
        self.shards = Shards()
        self._pass: Sequence[Pair] = ()  # that is under way

    def _groups(self) -> list[dict]:
        rates = peak_rates(self.model, self.settings, self.schedule)
        groups: dict[tuple[float, float], list[torch.Tensor]] = {}
        for weight in self.weights:
            key = rates.get(id(weight), self.schedule.new_lr), self.settings.weight_decay * (weight.dim() > 1)
            groups.setdefault(key, []).append(weight)
        return [{"params": own, "lr": lr, "peak": lr, "weight_decay": decay} for (lr, decay), own in groups.items()]

    @contextmanager
    def others_fixed(self) -> Iterator[None]:
        """Weights that this stage does not train get no gradients."""
        trained = set(self.weights)
        others = [weight for weight in self.model.parameters() if weight.requires_grad and weight not in trained]
        for weight in others:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            for weight in others:
                weight.requires_grad_(True)

    def __call__(self, batch: Sequence[Pair]) -> float | None:
        """The batch's loss, or None if its gradients were not finite and the weights stayed as they were."""
        counters = self.counters
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * share_at(counters.steps, self.schedule.steps, self.settings)
        while (loss := self._attempt(batch)) is None and counters.scale > 1:
            counters.scale, counters.since_overflow = counters.scale / 2, 0
        counters.steps, counters.since_overflow = counters.steps + 1, counters.since_overflow + 1
        if self.dtype == torch.float16 and counters.since_overflow % DOUBLE_AFTER == 0:
            counters.scale *= 2
        return loss

    def _attempt(self, batch: Sequence[Pair]) -> float | None:
        share = partial(self._within_memory, batch)
        # With shards, the others are inside a pass and cannot be told of an error. The process must end instead.
        loss = sum(team().all_gather(partial(float, share()) if self.shards else share))
        sum_gradients([weight for weight in self.weights if weight not in self.shards])
        self.shards.take_gradients()
        if gradients := [weight.grad for weight in self.weights if weight.grad is not None]:
            norm = self._norm() / self.counters.scale
            if not math.isfinite(norm):
                self.optimizer.zero_grad()
                return None
            factor = min(1.0, (self.settings.max_gradient_norm or math.inf) / (norm + 1e-6)) / self.counters.scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss

    def _norm(self) -> float:
        """Of all the gradients. Each process counts its shards, and the first also what all have."""
        own = [w.grad for w in self.weights if w.grad is not None and (not team().rank or w in self.shards)]
        return math.hypot(*team().all_gather(lambda: float(torch.nn.utils.get_total_norm(own))))

    def _within_memory(self, batch: Sequence[Pair]) -> float:
        """When memory runs out, this process starts its share again, in passes of half the size."""
        while True:
            # Dropout's draws depend on nothing but the step, so a checkpoint need not keep a generator.
            place = [self.settings.seed, self.part, self.counters.steps, team().rank]
            torch.manual_seed(int(fingerprint(place)[:15], 16))
            try:
                return self.accumulate(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(self._pass) < 2 or self.shards:
                    raise
            # Only here has the error let go of the pass's tensors.
            self.optimizer.zero_grad()
            torch.cuda.empty_cache()
            self.counters.pass_tokens = max(1, len(self._pass) * self._pass[0].length // 2)
            warn(
                f"Memory ran out, so a pass now has {self.counters.pass_tokens} tokens. The updates stay the same.",
                own=True,
            )

    def accumulate(self, batch: Sequence[Pair]) -> float:
        """Adds the gradients of this process's share of the batch, and returns its share of the loss."""
        tokens, total = sum(len(pair.target) for pair in batch), 0.0
        for own, extra in self._passes(batch):
            self._pass, pairs, counted = own, [*own, *extra], sum(len(pair.target) for pair in own)
            targets = Targets([pair.target for pair in pairs], range(len(pairs)))
            collated = self.model.collate([pair.inputs for pair in pairs], targets).to(self.model.device)
            score = partial(self.model, collated, self.part, self.settings.label_smoothing)
            with autocast(self.model.device, self.dtype):
                loss = -self.shards.run(score)[:counted].sum() / tokens
            if loss.requires_grad:  # with a frozen LM, rows that lost their inputs may pass through no new weight
                (loss * self.counters.scale).backward()
            total += loss.item()
        return total

    def _passes(self, batch: Sequence[Pair]) -> list[tuple[list[Pair], list[Pair]]]:
        """Each has the pairs that count, and one that only takes a sharded LM along the same path as the others."""
        most = min(pass_tokens(self.settings, self.model.device), self.counters.pass_tokens or math.inf)
        ordered = sorted(batch, key=lambda pair: -pair.length)
        shares = (ordered[rank :: team().world_size] for rank in range(team().world_size))
        plans = [[[own[i] for i in part] for part in fill([p.length for p in own], int(most))] for own in shares]
        passes = plans[team().rank]
        if not self.shards:
            return [(own, []) for own in passes]
        read = self.model.columns.to_text
        filler = next((pair for pair in reversed(ordered) if read(pair.inputs)), ordered[-1])
        extra = [Pair(filler.inputs, filler.target[:1], filler.length)]
        passes += [[]] * (max(map(len, plans)) - len(passes))
        return [(own, [] if any(read(pair.inputs) for pair in own) else extra) for own in passes]

"""One update of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, is_initialized

from graftlm.config.training import TrainSettings
from graftlm.core.cells import Inputs
from graftlm.core.hardware import autocast, fast_dtype
from graftlm.data.batches import fill
from graftlm.decoding.interface import Targets
from graftlm.errors import GraftError
from graftlm.methods.needs import Train
from graftlm.model.graft import Graft
from graftlm.training.defaults import Schedule
from graftlm.training.rates import peak_rates, share_at


@dataclass(frozen=True)
class Pair:
    inputs: Inputs
    target: list[int]
    length: int  # source and target tokens


@contextmanager
def one_process() -> Iterator[None]:
    """Accelerate keeps one device and precision for a whole process. This leaves that choice to the caller's code."""
    ours = not is_initialized()
    try:
        if _accelerator().num_processes > 1:
            raise GraftError("graftlm trains in one process. Run it without `accelerate launch` or `torchrun`.")
        yield
    finally:
        if ours:
            AcceleratorState._reset_state(reset_partial_state=True)


def _accelerator() -> Accelerator:
    accelerator = Accelerator(device_placement=False)
    accelerator.scaler = None  # each run chooses its own precision, and scales its own loss
    return accelerator


def training_dtype(settings: TrainSettings, device: torch.device) -> torch.dtype:
    return fast_dtype(device) if settings.precision == "auto" else getattr(torch, settings.precision)


def pass_tokens(settings: TrainSettings, device: torch.device) -> int:
    """A CPU is already busy with far fewer, so more would only take memory."""
    return settings.micro_batch_tokens or (1536 if device.type == "cpu" else 4096)


class Updater:
    """AdamW on the loss per target token."""

    def __init__(self, model: Graft, stage: Train, settings: TrainSettings, schedule: Schedule) -> None:
        self.model, self.part, self.settings, self.schedule = model, stage.part, settings, schedule
        self.accelerator = _accelerator()
        dtype = training_dtype(settings, model.device)
        self.dtype = model.lm.dtype if dtype == torch.float32 else dtype
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=self.dtype == torch.float16)
        trained = model.method.get_submodule(stage.only or stage.part)
        owners = trained if stage.only else torch.nn.ModuleList([model.columns, trained])
        self.weights = [weight for weight in owners.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._groups(),
            betas=(0.9, settings.adam_beta2),
            eps=settings.adam_eps,
            fused=model.device.type in ("cpu", "cuda"),
        )
        self.steps = 0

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

    def accumulate(self, batch: Sequence[Pair]) -> float:
        """Adds the batch's gradients, the same however it is split, and returns its loss."""
        tokens = sum(len(pair.target) for pair in batch)
        total = 0.0
        for indices in fill([pair.length for pair in batch], pass_tokens(self.settings, self.model.device)):
            pairs = [batch[index] for index in indices]
            targets = Targets([pair.target for pair in pairs], range(len(pairs)))
            with autocast(self.model.device, self.dtype):
                rows = [pair.inputs for pair in pairs]
                loss = -self.model(rows, targets, self.part, self.settings.label_smoothing).sum() / tokens
            if loss.requires_grad:  # with a frozen LM, rows that lost their inputs may pass through no new weight
                self.accelerator.backward(self.scaler.scale(loss))
            total += loss.item()
        return total

    def __call__(self, batch: Sequence[Pair]) -> float | None:
        """The batch's loss, or None if its gradients were not finite and the weights stayed as they were."""
        share = share_at(self.steps, self.schedule.steps, self.settings)
        self.steps += 1
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * share
        while (loss := self._attempt(batch)) is None and self.scaler.get_scale() > 1:
            pass  # float16's loss scale starts too high, and each overflow halves it
        return loss

    def _attempt(self, batch: Sequence[Pair]) -> float | None:
        loss = self.accumulate(batch)
        if all(weight.grad is None for weight in self.weights):
            return loss
        self.scaler.unscale_(self.optimizer)
        limit = self.settings.max_gradient_norm or torch.inf
        finite = bool(torch.nn.utils.clip_grad_norm_(self.weights, limit).isfinite())
        if finite:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss if finite else None

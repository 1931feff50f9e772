"""Learning rates: each weight's peak, and the share of it at each step."""

import math

from torch import nn

from graftlm.config.training import TrainSettings
from graftlm.lm.prefill import Prefill
from graftlm.model.graft import Graft
from graftlm.training.defaults import Schedule


def share_at(step: int, steps: int, settings: TrainSettings) -> float:
    """`step` counts from 0."""
    warmup = max(1, round(settings.warmup * steps))
    rising = (step + 1) / warmup
    if settings.schedule == "inverse-root":
        return min(1 / 5000 + (1 - 1 / 5000) * rising, math.sqrt(1 / rising))
    share = min(rising, (steps - step) / max(1, steps - warmup))
    return share if settings.schedule == "linear" else (1 + 31 * share) / 32


def peak_rates(model: Graft, settings: TrainSettings, schedule: Schedule) -> dict[int, float]:
    """By the weight's id. Any other weight is new, and has the schedule's `new_lr`."""
    rates: dict[int, float] = {}

    def give(module: nn.Module, rate: float) -> None:
        rates.update(dict.fromkeys(map(id, module.parameters()), rate))

    for encoder in model.pretrained().values():
        give(encoder, settings.encoder_lr)
    readers = [module for module in model.modules() if isinstance(module, Prefill)]  # their maps are copies of the LM's
    for module in (model.lm, *readers):
        give(module, schedule.lr)
    if settings.layer_decay is not None:
        placed = [*model.lm.by_depth(), *model.method.by_depth()]
        placed += [(block, layer) for reader in readers for layer, block in enumerate(reader.upper, reader.depth)]
        top = schedule.new_lr if model.spec.tune == "frozen" else schedule.lr
        for module, layer in placed:
            give(module, top / settings.layer_decay ** (model.lm.layers - layer))
    return rates

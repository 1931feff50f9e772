"""How the learning rates change over a run, and the optimiser that has them."""

import math
from collections import defaultdict

from torch.nn import Module, Parameter
from torch.optim import AdamW

from graftlm.config.settings import TrainSettings
from graftlm.lm.incremental import Prefill
from graftlm.model.graft import Graft
from graftlm.training.plan import Schedule


def lr_factor(step: int, steps: int, settings: TrainSettings) -> float:
    """Returns the share of its peak that each learning rate has at `step`, which counts from 0."""
    warmup = max(1, round(settings.warmup * steps))
    rising = (step + 1) / warmup
    if settings.schedule == "inverse-root":
        return min(1 / 5000 + (1 - 1 / 5000) * rising, math.sqrt(1 / rising))
    share = min(rising, (steps - step) / max(1, steps - warmup))
    return share if settings.schedule == "linear" else (1 + 31 * share) / 32


def make_optimizer(model: Graft, weights: list[Parameter], settings: TrainSettings, schedule: Schedule) -> AdamW:
    """Each parameter group keeps its highest learning rate under "peak"."""
    rates: list[tuple[Module, float]] = [(encoder, settings.encoder_lr) for encoder in model.pretrained().values()]
    prefills = [module for module in model.modules() if isinstance(module, Prefill)]  # They copy the LM's weights.
    rates += [(module, schedule.lr) for module in (model.lm, *prefills)]
    if settings.layer_decay is not None:
        depths = [*model.lm.by_depth(), *model.method.by_depth()]
        depths += [(block, layer) for prefill in prefills for layer, block in enumerate(prefill.upper, prefill.depth)]
        top = schedule.new_lr if model.spec.tune == "frozen" else schedule.lr
        rates += [(module, top / settings.layer_decay ** (model.lm.layers - layer)) for module, layer in depths]
    peaks = {weight: rate for module, rate in rates for weight in module.parameters()}  # The last entry wins.
    members = defaultdict(list)
    for weight in weights:
        decay = settings.weight_decay if weight.dim() > 1 else 0.0
        members[peaks.get(weight, schedule.new_lr), decay].append(weight)
    groups = [{"params": group, "lr": lr, "peak": lr, "weight_decay": decay} for (lr, decay), group in members.items()]
    fused = model.device.type in ("cpu", "cuda")
    return AdamW(groups, betas=(0.9, settings.adam_beta2), eps=settings.adam_eps, fused=fused)

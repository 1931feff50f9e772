"""The length of a run, its batch size, its learning rates and its optimiser."""

import math
from collections import defaultdict
from dataclasses import dataclass

from torch.nn import Module, Parameter
from torch.optim import AdamW

from graftlm.config.settings import TrainSettings, Tune
from graftlm.lm.incremental import Prefill
from graftlm.model.graft import Graft

# A small table is repeated until it gives about this many updates. With more, a pretrained LM learns it by heart.
MIN_UPDATES, MIN_UPDATES_FROM_SCRATCH = 100, 800
MIN_UPDATES_PERCEIVING = 36  # An LM that already sees has only the style to learn.
ENOUGH_TOKENS = 30_000  # Long texts need fewer updates: they are repeated only until they give this many tokens.


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    steps: int
    epochs: float
    validate_every: int
    lr: float  # The peak rate of the LM's weights.
    new_lr: float  # The peak rate of the new weights.


def choose_schedule(
    settings: TrainSettings,
    samples: int,
    tune: Tune,
    lm_width: int,
    copies: bool,
    from_scratch: bool,
    perceives: bool = False,
    lean_tokens: float | None = None,
) -> Schedule:
    """`samples` counts the references. `copies` says that the LM reads inputs which differ from row to row, and
    `perceives` that it reads pictures or sounds through its own tower. A lean run gives `lean_tokens`, the number of
    its targets' tokens.
    """
    batch_size = settings.batch_size or (8 if samples < 1500 else 16 if samples < 4000 else 32)
    per_epoch = math.ceil(samples / batch_size)
    wanted = (
        MIN_UPDATES_FROM_SCRATCH
        if from_scratch
        else MIN_UPDATES_PERCEIVING
        if perceives and not copies
        else MIN_UPDATES
    )
    epochs = min(wanted / per_epoch, ENOUGH_TOKENS / lean_tokens if lean_tokens and not from_scratch else math.inf)
    steps = settings.steps or per_epoch * (settings.epochs or min(max(round(epochs), 2), 30))
    new_lr = settings.new_lr or (settings.lr if tune == "frozen" else None) or max(5e-4, settings.lr or 0)
    # A short run needs a high rate to learn copying, and otherwise a low one, so as not to forget the language.
    # Long runs meet in the middle, and wide models take smaller steps.
    length = min(max(math.log(steps / 300) / math.log(30), 0), 1)
    rate = (3e-4 if copies else 1e-4 if perceives else 5e-5) ** (1 - length) * 1e-4**length
    narrow = min(1, 768 / lm_width)
    lr = settings.lr or rate * (narrow if tune == "full" else (6 if lean_tokens else 3) * math.sqrt(narrow))
    tenth = math.ceil(steps / 10)
    every = settings.validate_every or (tenth if steps > 2000 else max(per_epoch, tenth))
    return Schedule(batch_size, steps, steps / per_epoch, every, lr, new_lr)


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
        members[peaks.get(weight, schedule.new_lr), settings.weight_decay * (weight.dim() > 1)].append(weight)
    groups = [{"params": group, "lr": lr, "peak": lr, "weight_decay": decay} for (lr, decay), group in members.items()]
    fused = model.device.type in ("cpu", "cuda")
    return AdamW(groups, betas=(0.9, settings.adam_beta2), eps=settings.adam_eps, fused=fused)

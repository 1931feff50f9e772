"""The length of a run, its batch size and its learning rates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings, Tune
from graftlm.core.errors import GraftError
from graftlm.lm.prefill import Prefill
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import TokenizedExample

# A small table is repeated until it gives about this many updates. With more, a pretrained LM learns it by heart.
MIN_UPDATES, MIN_UPDATES_FROM_SCRATCH = 100, 800
MAX_SOURCE_TOKENS, MAX_TARGET_TOKENS = 2048, 1024


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    steps: int
    epochs: float
    validate_every: int
    lr: float  # of the LM's weights
    new_lr: float


def choose_schedule(
    settings: TrainSettings, pairs: int, tune: Tune, lm_width: int, copies: bool, from_scratch: bool
) -> Schedule:
    """`pairs` counts references. `copies` says that the LM reads inputs which differ from row to row."""
    batch_size = settings.batch_size or (8 if pairs < 1500 else 16 if pairs < 4000 else 32)
    per_epoch = math.ceil(pairs / batch_size)
    wanted = MIN_UPDATES_FROM_SCRATCH if from_scratch else MIN_UPDATES
    steps = settings.steps or per_epoch * (settings.epochs or min(max(round(wanted / per_epoch), 2), 30))
    new_lr = settings.new_lr or (settings.lr if tune == "frozen" else None) or max(5e-4, settings.lr or 0)
    # A short run needs a high rate to learn copying, and otherwise a low one, so as not to forget the language.
    # Long runs meet in the middle, and wide models take smaller steps.
    length = min(max(math.log(steps / 300) / math.log(30), 0), 1)
    rate = (3e-4 if copies else 5e-5) ** (1 - length) * 1e-4**length
    narrow = min(1, 768 / lm_width)
    lr = settings.lr or (rate * narrow if tune == "full" else 3 * rate * math.sqrt(narrow))
    every = settings.validate_every or (
        math.ceil(steps / 10) if steps > 2000 else max(per_epoch, math.ceil(steps / 10))
    )
    return Schedule(batch_size, steps, steps / per_epoch, every, lr, new_lr)


def choose_limits(settings: TrainSettings, room: int, longest_source: int, longest_target: int) -> tuple[int, int]:
    """Limits on source and target tokens. `room` is the LM's context, less the prompt, the cue and any prefix."""
    if room < 2:
        raise GraftError("The prompt and the inputs' vectors fill the LM's context. Shorten --prompt, or change --lm.")
    if settings.max_source_tokens and settings.max_source_tokens >= room:
        raise GraftError(
            f"--max-source-tokens {settings.max_source_tokens} leaves no room for a target in the context of "
            f"{settings.lm}. Give less than {room}."
        )
    target = settings.max_target_tokens or min(MAX_TARGET_TOKENS, room)
    needed = min(target, math.ceil(1.25 * longest_target) + 8, room - min(longest_source, room // 2))
    return settings.max_source_tokens or max(1, min(MAX_SOURCE_TOKENS, room - needed)), target


def choose_decoding(
    spelled: Sequence[TokenizedExample], longest: int, few_inputs: bool, max_target_tokens: int
) -> Decoding:
    """Beams where the inputs decide the text, and sampling where many texts would do. `longest` is of all targets."""
    targets = [ids for item in spelled for ids in item.targets]
    lengths = sorted(map(len, targets))
    limit = min(math.ceil(1.25 * longest) + 8, max(max_target_tokens, longest))
    varied = few_inputs and len({tuple(ids) for ids in targets}) > 5 * len({item.example.key for item in spelled})
    if varied or (lengths[len(lengths) // 2] > 150 and len(targets) >= 20):
        return Decoding(temperature=0.7, max_new_tokens=limit)
    sample = targets[:: max(1, len(targets) // 2000)]
    # Block only repeats that the data itself hardly ever has.
    rare = (size for size in (3, 4, 6, 8) if sum(_repeats(ids, size) for ids in sample) < 0.01 * len(sample))
    return Decoding(beams=4, max_new_tokens=limit, no_repeat_ngram=next(rare, 0) if len(sample) >= 100 else 0)


def _repeats(ids: Sequence[int], size: int) -> bool:
    grams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
    return len(set(grams)) < len(grams)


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

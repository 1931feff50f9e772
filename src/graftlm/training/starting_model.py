"""Which LM a run starts from, and how each column reaches it. Both follow the data and the machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch

from graftlm.config.settings import TrainSettings
from graftlm.core.errors import GraftError
from graftlm.core.hardware import total_memory
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.views import sample
from graftlm.facts.words import is_english
from graftlm.lm.tokenizer import Tokenizer
from graftlm.lm.towers import PictureTower, Size, open_tower, sense_of
from graftlm.methods.base import MethodSpec
from graftlm.model.columns import Columns, column_values
from graftlm.tables.examples import inputs_of
from graftlm.tables.schema.kinds import shell_word
from graftlm.training.dataset import Dataset

JUDGED = 20  # This many texts decide the language, and this many pictures whether they are photographs.
MIN_PHOTO_SIDE = 64
# A tower takes about a second for a picture on a laptop. With more pictures, a new projection has enough to learn from.
MOST_PICTURES = {"cpu": 3000, "gpu": 100_000}
ENCODER_OPTIONS = {"model", "tune", "grid", "revision"}
MANY_ROWS = 20_000  # With more, a laptop takes the smallest LM in any language.


@dataclass(frozen=True)
class Candidate:
    name: str
    sees: bool
    multilingual: bool
    gpu_gigabytes: float = 0  # It is taken only on a GPU with this much memory.


# The first that suits is taken.
CANDIDATES = (
    Candidate("Qwen/Qwen3-VL-2B-Instruct", sees=True, multilingual=True, gpu_gigabytes=20),
    Candidate("HuggingFaceTB/SmolVLM-500M-Instruct", sees=True, multilingual=False, gpu_gigabytes=14),
    Candidate("HuggingFaceTB/SmolVLM-256M-Instruct", sees=True, multilingual=False),
    Candidate("Qwen/Qwen3-0.6B-Base", sees=False, multilingual=True, gpu_gigabytes=14),
    Candidate("HuggingFaceTB/SmolLM2-360M", sees=False, multilingual=False, gpu_gigabytes=10),
)
MULTILINGUAL, MULTILINGUAL_GIGABYTES = "Qwen/Qwen3-0.6B-Base", 15  # On any device with this much memory.


def choose_lm(
    dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec, device: torch.device
) -> tuple[Reference, str]:
    """Returns the LM, and why it was chosen."""
    if "lm" in settings.model_fields_set or settings.lm_revision:
        return Reference(settings.lm, settings.lm_revision).pinned(), "as given"
    sees, why = _wants_tower(dataset, method_spec, device) if settings.perceive else (False, [])
    gigabytes, texts = total_memory(device) / 1e9, [item.references[0] for item in sample(dataset.train, JUDGED)]
    on_gpu = gigabytes if device.type == "cuda" else 0
    options = [
        (item.name, [*why, *[f"the GPU has {gigabytes:.0f} GB"] * bool(item.gpu_gigabytes)])
        for item in CANDIDATES
        if item.sees == sees and item.gpu_gigabytes <= on_gpu
    ]
    if not sees and 2 * sum(map(is_english, texts)) < len(texts):
        if gigabytes >= MULTILINGUAL_GIGABYTES and (on_gpu or dataset.marks.count <= MANY_ROWS):
            options.insert(0, (MULTILINGUAL, [*why, "the texts are not in English"]))
        else:
            why = [*why, f"the texts are not in English, but {MULTILINGUAL} would need a larger machine"]
    missing = list[str]()
    for name, reasons in options:
        try:
            return Reference(name).pinned(), "; ".join([*reasons, *missing])
        except Unavailable:
            missing.append(f"{name} could not be fetched")
    return Reference(settings.lm).pinned(), "; ".join(
        [*([] if sees else why), *missing, "it is small enough for any machine"]
    )


def _wants_tower(dataset: Dataset, method_spec: MethodSpec, device: torch.device) -> tuple[bool, list[str]]:
    """An encoder that the user chose for a column keeps that column from counting."""
    columns = [
        (spec, encoder) for spec, encoder in dataset.columns if encoder.tower_sense == "image" and _is_undecided(spec)
    ]
    rows = sample(inputs_of(dataset.train))
    items = [
        item
        for spec, encoder in columns
        for value in column_values(spec.name, rows)
        for item in encoder.items_for_tower(value)
    ]
    if not (items and method_spec.perceives):
        return False, []
    count = round(len({item.digest for item in items}) * max(1, (~dataset.split.held).sum() / len(rows)))
    if count > MOST_PICTURES["gpu" if device.type == "cuda" else "cpu"]:
        return False, [f"{count:,} pictures are enough to train a faster encoder on"]
    if 2 * sum(map(_is_photograph, some := sample(items, JUDGED))) <= len(some):
        return False, ["the pictures are unlike photographs, so they get an encoder of their own"]
    return True, [f"it was pretrained on photographs, and there are only {count:,}"]


def _is_undecided(spec: Any) -> bool:
    return not ENCODER_OPTIONS & spec.options.keys() and spec.options.get("read") is not False


def _is_photograph(item: Any) -> bool:
    """Few colours cover nearly all of a drawing, a chart or a screenshot, or nearly all but its background."""
    if min(item.size) < MIN_PHOTO_SIDE:
        return False
    image = item.load()
    pixels = np.asarray(image.resize((64, 64), resample=0), np.int32)
    counts = np.sort(np.unique((pixels // 16) @ [256, 16, 1], return_counts=True)[1])[::-1]
    others = counts[1:]  # The commonest colour may be a studio's background.
    return bool(counts[:3].sum() < 0.93 * counts.sum() and others[:6].sum() < 0.9 * others.sum())


def fit_columns(
    dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec, lm: Reference, config: Any
) -> tuple[Columns, list[str]]:
    """Settles the options that were left to the data and the LM. It returns the columns, and a line on each choice."""
    changes, lines, rows = {}, [], sample(inputs_of(dataset.train))
    for spec, encoder in dataset.columns:
        can_perceive = method_spec.perceives and encoder.tower_sense and encoder.tower_sense == sense_of(config)
        if encoder.goes_through_tower and not can_perceive:
            fault = (
                f"{lm.name} has no tower for them"
                if method_spec.perceives
                else f"--method {settings.method} gives the LM none"
            )
            raise GraftError(
                f"The LM cannot read the {spec.kind} inputs in {spec.name!r} itself: {fault}. Drop read=true."
            )
        if encoder.goes_through_tower and (unused := sorted(ENCODER_OPTIONS & spec.options.keys())):
            raise GraftError(f"{spec.name!r} has read=true, so no encoder takes its {unused[0]}. Drop one of the two.")
        if encoder.goes_through_tower or (settings.perceive and can_perceive and _is_undecided(spec)):
            changes[spec.name] = {"read": True}
            flag = shell_word(f"columns.{spec.name}.read=false")
            lines.append(f"{spec.name!r} goes through the LM's own tower. --set {flag} gives it an encoder.")
            if encoder.tower_sense == "audio":
                continue
        if not (settings.perceive or spec.options.get("transcript")):
            continue
        options, reason = encoder.options_for_data(column_values(spec.name, rows))
        if options:
            changes[spec.name] = changes.get(spec.name, {}) | options
            lines += [f"{spec.name!r}: {reason}"] * bool(reason)
    return dataset.columns.with_options(changes), lines


def picture_size(columns: Columns, rows: Sequence[Any], lm: Reference, tokenizer: Tokenizer) -> Size | None:
    """Returns the size at which the LM's tower gets pictures, in the shape that most of them have."""
    if not columns.perceived or not isinstance(tower := open_tower(lm, tokenizer), PictureTower):
        return None
    some = [
        (encoder, value) for spec, encoder in columns.perceived for value in column_values(spec.name, sample(rows, 200))
    ]
    shapes = [item.size[0] / item.size[1] for encoder, value in some for item in encoder.items_for_tower(value)]
    tokens = max((encoder.options.tokens or 0 for _, encoder in columns.perceived), default=0)
    return tower.size_for(median(shapes or [1]), tokens or None)

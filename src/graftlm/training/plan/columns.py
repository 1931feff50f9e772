"""How each column reaches the LM."""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

import torch

from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Inputs
from graftlm.core.errors import SettingError, choices
from graftlm.core.pretrained import Reference
from graftlm.core.views import sample, to_fit
from graftlm.encoders.base import Encoder, ScalarEncoder
from graftlm.lm import families
from graftlm.lm.tokenizer import Tokenizer
from graftlm.lm.towers import PictureTower, open_tower, sense_of
from graftlm.methods.base import Method, MethodSpec
from graftlm.model.column_specs import as_text_options
from graftlm.model.columns import Columns, column_values
from graftlm.model.spec import ColumnSpec
from graftlm.tables.examples import inputs_of
from graftlm.tables.schema.kinds import shell_word
from graftlm.tables.table import match_column
from graftlm.training.dataset import Dataset

ENCODER_OPTIONS = {"model", "tune", "grid", "revision"}


def is_undecided(spec: ColumnSpec) -> bool:
    """Whether the user has left it open if a column goes through the LM's own tower or through an encoder."""
    return not ENCODER_OPTIONS & spec.options.keys() and spec.options.get("read") is not False


def is_read(encoder: Encoder) -> bool:
    return encoder.has_text_form or (encoder.values_are == "media" and encoder.reads) or encoder.goes_through_tower


def settle_columns(
    dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec, config: Any
) -> tuple[Columns, list[str]]:
    """Settles the options that were left to the data and the LM. It returns the columns, and a line on each choice."""
    changes, lines, rows = {}, [], sample(inputs_of(dataset.rows))
    for spec, encoder in dataset.columns:
        can_perceive = method_spec.perceives and encoder.tower_sense and encoder.tower_sense == sense_of(config)
        if encoder.goes_through_tower and not can_perceive:
            lacking = settings.lm if method_spec.perceives else f"the method {settings.method}"
            fault = (
                f"The LM cannot read the {spec.kind} inputs in {spec.name!r} itself: {lacking} has no tower for them."
            )
            raise SettingError(fault, "Drop read=true.")
        if encoder.goes_through_tower and (unused := sorted(ENCODER_OPTIONS & spec.options.keys())):
            fault = f"{spec.name!r} has read=true, so no encoder takes its {unused[0]}."
            raise SettingError(fault, "Drop one of the two.")
        if encoder.goes_through_tower or (settings.perceive and can_perceive and is_undecided(spec)):
            changes[spec.name] = {"read": True}
            flag = shell_word(f"columns.{spec.name}.read=false")
            lines.append(f"{spec.name!r} goes through the LM's own tower. --set {flag} gives it an encoder.")
            if encoder.tower_sense == "audio":
                continue
        if settings.perceive or spec.options.get("transcript"):
            options, reason = encoder.options_for_data(column_values(spec.name, rows))
            if options:
                changes[spec.name] = changes.get(spec.name, {}) | options
            if options and reason:
                lines.append(f"{spec.name!r}: {reason}")
    return dataset.columns.with_options(changes), lines


def only_read(columns: Columns, stated: Sequence[str]) -> Columns:
    """Takes the learned vectors from the labels and numbers that are `stated`, unless the user set their options.

    From a few hundred rows, an LM learns to copy a value more easily than to read it from a vector.
    """
    plain = [spec.name for spec, encoder in columns if isinstance(encoder, ScalarEncoder) and not spec.options]
    return columns.with_options({name: {"project": False} for name in plain if name in stated})


def all_read(columns: Columns) -> Columns:
    """Returns the columns as an LM that is not tuned can take them: as text, or through its own tower."""
    texts = [spec for spec, encoder in columns if encoder.has_text_form]
    columns = columns.with_options({spec.name: as_text_options(spec.name, spec.kind) for spec in texts})
    for spec, encoder in columns.projecting:
        seeing = "give --lm one that takes such inputs itself, " if encoder.tower_sense else ""
        raise SettingError(
            f"An LM that does not train can only read, and the {spec.kind} column {spec.name!r} needs learned vectors.",
            f"Leave it out with --ignore {shell_word(spec.name)}, {seeing}or train on texts with --tune lora.",
            "needs_training",
        )
    return columns


def check_method(columns: Columns, method: str, options: Method.Options, method_spec: MethodSpec) -> Method.Options:
    """Refuses inputs that the method cannot take. Returns `options` with columns named as the table names them."""
    read = [spec.name for spec, encoder in columns if encoder.reads]
    for spec, encoder in columns if method_spec.all_read else ():
        if encoder.goes_through_tower and not encoder.projects:
            continue
        if not encoder.reads or (encoder.projects and not method_spec.trains):
            fault = f"The method {method} cannot take the {spec.kind} column {spec.name!r}: {method_spec.all_read}."
            fix = "Leave its options as they are" if encoder.has_text_form else "Leave it out with --ignore"
            raise SettingError(fault, f"{fix}, or use --method psa.")
    if method_spec.some_read and not read:
        fault = f"No input is read as text, and {method_spec.some_read}."
        raise SettingError(fault, "Drop that setting, or add such an input.")
    if method_spec.some_kind and not any(spec.kind == method_spec.some_kind[0] for spec, _ in columns):
        kind, option = method_spec.some_kind
        raise SettingError(f"{option} encodes {kind} inputs, and there is none.", f"Add --kind COL:{kind}, or drop it.")
    for option, name in method_spec.named_columns.items():
        if (found := match_column(name, read)) is None:
            raise SettingError(f"The setting {option}={name} names no input that is read.", choices(name, read))
        options = options.replace(**{option: found})
    return options


def picture_size(dataset: Dataset, lm: Reference, tokenizer: Tokenizer, print_pixels: int) -> tuple[int, int] | None:
    """Returns the size at which the LM's tower gets pictures, in the shape that most of them have.

    Pictures with print are not scaled down, unless they have more than `print_pixels`. For others, that is 0.
    """
    perceived = dataset.columns.perceived
    if not perceived or not isinstance(tower := open_tower(lm, tokenizer), PictureTower):
        return None
    rows, sizes = sample(inputs_of(dataset.rows), 200), []
    for spec, encoder in perceived:
        for value in column_values(spec.name, rows):
            sizes += [item.size for item in encoder.items_for_tower(value)]
    tokens = max(encoder.options.tokens or 0 for _, encoder in perceived)
    needed = int(min(median([width * height for width, height in sizes] or [0]), print_pixels)) // tower.cell**2
    tokens = tokens or (needed if needed > tower.rows * tower.columns else 0)
    return tower.size_for(median([width / height for width, height in sizes] or [1]), tokens or None)


def vector_positions(columns: Columns, rows: Sequence[Inputs], config: Any, device: torch.device) -> int:
    """Returns how much of the LM's context to keep for vectors: twice their mean, and at least all that were seen."""
    expected = sum(filter(None, columns.expected_vector_counts(to_fit(rows)).values()))
    measured = columns.measure_vector_counts(rows, families.shape_of(config).width, device).values()
    usual = min(math.ceil(2 * (expected + sum(map(fmean, measured)))) + 20, families.context_length(config) // 2)
    return max(usual, math.ceil(expected) + sum(map(max, measured))) if measured else usual

"""Every decision of a run, made before any weights load."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.sources import merge, read_config
from graftlm.config.training import TrainSettings, Tune
from graftlm.core.pretrained import Reference
from graftlm.data.table import match_column
from graftlm.errors import GraftError, choices
from graftlm.lm import families
from graftlm.lm.probe import refusal
from graftlm.lm.template import Template, make_frame
from graftlm.lm.vocabulary import Vocabulary
from graftlm.methods.base import Method, methods
from graftlm.methods.needs import Needs
from graftlm.model.columns import filled
from graftlm.model.graft import LARGE, lm_dtype
from graftlm.model.spec import Spec
from graftlm.model.speller import Spelled, Speller
from graftlm.training.dataset import Dataset
from graftlm.training.defaults import Schedule, choose_decoding, choose_limits, choose_schedule


def with_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are given, over those of the file that `config` names."""
    given = {key: value for key, value in values.items() if value is not None}
    if config := given.pop("config", None):
        stored = read_config(config)
        if given.keys() & {"epochs", "steps"}:  # either one replaces the file's budget
            stored = {key: value for key, value in stored.items() if key not in ("epochs", "steps")}
        given = merge(stored, given)
    return given


def parse_settings(values: Mapping[str, Any]) -> tuple[TrainSettings, Method.Options]:
    """Splits one flat set of keys into the common settings and the method's."""
    given = with_config(values)
    settings = TrainSettings.parse({key: given.pop(key) for key in list(given) if key in TrainSettings.model_fields})
    options = methods[settings.method].Options
    if unknown := next((key for key in given if key not in options.model_fields), None):
        if owners := " or ".join(name for name, kind in methods.items.items() if unknown in kind.Options.model_fields):
            raise GraftError(f"The setting {unknown!r} belongs to --method {owners}, not to {settings.method}.")
        advice = f"Write decoding.{unknown} to store it as a default." if unknown in Decoding.model_fields else None
        known = [*TrainSettings.model_fields, *options.model_fields]
        raise GraftError(f"Unknown setting {unknown!r}. {advice or choices(unknown, known)}")
    Decoding().overridden(settings.decoding, "decoding.")
    chosen = options.parse(given)
    needs = methods[settings.method].needs(chosen)
    if settings.as_text and needs.some_kind:
        raise GraftError(f"--as-text allows no encoder, and {needs.some_kind[1]} adds one. Drop one of the two.")
    if settings.label_smoothing and needs.no_smoothing:
        raise GraftError(f"label_smoothing cannot be used here: {needs.no_smoothing}. Drop one of the two.")
    return settings.replace(kinds=merge(needs.kinds, settings.kinds)) if needs.kinds else settings, chosen


@dataclass
class Plan:
    spec: Spec
    template: Template
    speller: Speller
    needs: Needs
    schedule: Schedule
    schedule_for: Callable[[int], Schedule]  # another number of references
    tune_reason: str
    config: Any  # the LM's
    train: list[Spelled]
    valid: list[Spelled]
    slots: float  # projected ones in a row, on average

    @property
    def lm(self) -> Reference:
        return Reference(self.spec.lm, self.spec.lm_revision)

    def lm_dtype(self, device: torch.device) -> torch.dtype:
        """The type of the LM's weights during training."""
        return torch.float32 if self.spec.tune == "full" else lm_dtype(self.spec.dtype, self.spec.tune, self.lm, device)


def make_plan(dataset: Dataset, settings: TrainSettings, options: Method.Options) -> Plan:
    needs, columns = methods[settings.method].needs(options), dataset.columns
    options = _check_columns(dataset, settings.method, options, needs)
    reference = Reference(settings.lm, settings.lm_revision).pinned()
    config = families.load_config(reference)
    if needs.seam and (obstacle := families.seam_obstacle(config)):
        raise refusal(settings.lm, config, settings.method, obstacle)
    vocabulary = Vocabulary(reference)
    template = Template(vocabulary, make_frame(vocabulary, dataset.schema.target, settings.prompt, settings.chat))
    tune, tune_reason = _choose_tune(dataset, settings, needs, config)

    examples = dataset.train + dataset.valid
    rows = [example.inputs for example in examples]
    slots = sum(
        encoder.describe(filled(spec.name, rows)).get("slots", 1) for spec, encoder in columns if encoder.projects
    )
    context = families.context_length(config)
    has_prefix = needs.vectors_take_positions and (slots or tune == "frozen")
    prefix_positions = needs.spare_positions + (min(math.ceil(2 * slots) + 20, context // 2) if has_prefix else 0)
    # Only the longest matter here, and those are among the longest in characters.
    lines = sorted(map(columns.spell, rows), key=lambda fields: sum(map(len, fields.values())))[-50:]
    texts = sorted((text for example in examples for text in example.references), key=len)[-50:]
    max_source_tokens, max_target_tokens = choose_limits(
        settings,
        context - template.overhead - prefix_positions,
        max(len(template.source(fields)[0]) for fields in lines) - template.overhead,
        max(len(template.target(text)) for text in texts),
    )
    spec = Spec(
        target=dataset.schema.target,
        columns=columns.specs(),
        other_columns=dataset.other_columns,
        few_inputs=dataset.few_inputs,
        strip_html=settings.strip_html,
        lm=reference.name,
        lm_revision=reference.revision,
        lm_stamp=reference.stamp(),
        dtype="float32" if (settings.dtype, settings.precision) == ("auto", "float32") else settings.dtype,
        tune=tune,
        lora_rank=settings.lora_rank,
        method=settings.method,
        method_options=options.model_dump(),
        frame=template.frame,
        max_source_tokens=max_source_tokens,
        max_target_tokens=max_target_tokens,
        prefix_positions=prefix_positions,
        decoding=Decoding(),
    )
    speller = Speller(template, columns, spec, context)
    train, valid = speller.examples(dataset.train), speller.examples(dataset.valid)
    decoding = choose_decoding(train, dataset.few_inputs, max_target_tokens)
    decoding = decoding.overridden(needs.decoding).overridden(settings.decoding)
    copies = not dataset.few_inputs and any(encoder.reads for _, encoder in columns)
    pairs = sum(len(item.targets) for item in train)
    width = getattr(config.get_text_config(), "hidden_size", 768)
    scratch = needs.scratch_width is not None
    schedule_for = partial(choose_schedule, settings, tune=tune, lm_width=width, copies=copies, from_scratch=scratch)
    spec = spec.replace(decoding=decoding.model_dump())
    schedule = schedule_for(pairs) if needs.trains else replace(schedule_for(pairs), steps=0, epochs=0)
    return Plan(spec, template, speller, needs, schedule, schedule_for, tune_reason, config, train, valid, slots)


def _check_columns(dataset: Dataset, method: str, options: Method.Options, needs: Needs) -> Method.Options:
    """Refuses inputs that the method cannot take. Returns `options` with columns named as the table names them."""
    read = [spec.name for spec, encoder in dataset.columns if encoder.reads]
    for spec, encoder in dataset.columns if needs.all_read else ():
        if not encoder.reads or (encoder.projects and not needs.trains):
            fix = "Leave its options as they are" if encoder.spellable else "Leave it out with --ignore"
            raise GraftError(
                f"--method {method} cannot take the {spec.kind} column {spec.name!r}: {needs.all_read}. "
                f"{fix}, or use --method psa."
            )
    if needs.some_read and not read:
        raise GraftError(f"No input is read as text, and {needs.some_read}. Drop that setting, or add such an input.")
    if needs.some_kind and not any(spec.kind == needs.some_kind[0] for spec, _ in dataset.columns):
        kind, option = needs.some_kind
        raise GraftError(f"{option} encodes {kind} inputs, and there is none. Add --kind COL:{kind}, or drop it.")
    for option, name in needs.named_columns.items():
        if (found := match_column(name, read)) is None:
            raise GraftError(f"The setting {option}={name} names no input that is read. {choices(name, read)}")
        options = options.replace(**{option: found})
    return options


def _choose_tune(dataset: Dataset, settings: TrainSettings, needs: Needs, config: Any) -> tuple[Tune, str]:
    if needs.tunings and settings.tune not in ("auto", *needs.tunings):
        does = "keeps the LM frozen" if "frozen" in needs.tunings else "trains the LM with these settings"
        raise GraftError(f"--method {settings.method} {does}. Drop --tune {settings.tune}.")
    if len(needs.tunings) == 1:
        return needs.tunings[0], f"as {settings.method} requires"
    if settings.tune != "auto":
        return settings.tune, "as given"
    if not needs.tunings and not any(encoder.spellable for _, encoder in dataset.columns):
        return "frozen", "no input is text, a label or a number"
    if families.count_parameters(config)[0] < LARGE:
        return "full", "the LM has under 1B parameters"
    return "lora", "the LM has over 1B parameters"

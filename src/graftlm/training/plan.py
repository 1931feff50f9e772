"""Every decision of a run, made before any weights load."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.sources import merge, read_config
from graftlm.config.training import TrainSettings, Tune
from graftlm.core.pretrained import Reference
from graftlm.errors import GraftError, choices
from graftlm.lm import families
from graftlm.lm.probe import refusal
from graftlm.lm.template import Template, make_frame
from graftlm.lm.vocabulary import Vocabulary
from graftlm.methods.base import Method, methods
from graftlm.model.columns import filled
from graftlm.model.graft import LARGE, lm_dtype
from graftlm.model.spec import Spec
from graftlm.model.speller import Spelled, Speller
from graftlm.training.dataset import Dataset
from graftlm.training.defaults import Schedule, choose_decoding, choose_limits, choose_schedule


def parse_settings(values: Mapping[str, Any]) -> tuple[TrainSettings, Method.Options]:
    """Splits one flat set of keys into the common settings and the method's. `config` names a file beneath them."""
    given = {key: value for key, value in values.items() if value is not None}
    if config := given.pop("config", None):
        stored = read_config(config)
        if given.keys() & {"epochs", "steps"}:  # either one replaces the file's budget
            stored = {key: value for key, value in stored.items() if key not in ("epochs", "steps")}
        given = merge(stored, given)
    settings = TrainSettings.parse({key: given.pop(key) for key in list(given) if key in TrainSettings.model_fields})
    options = methods[settings.method].Options
    if unknown := next((key for key in given if key not in options.model_fields), None):
        if owner := next((name for name, kind in methods.items.items() if unknown in kind.Options.model_fields), None):
            raise GraftError(f"The setting {unknown!r} belongs to --method {owner}, not to {settings.method}.")
        advice = f"Write decoding.{unknown} to store it as a default." if unknown in Decoding.model_fields else None
        known = [*TrainSettings.model_fields, *options.model_fields]
        raise GraftError(f"Unknown setting {unknown!r}. {advice or choices(unknown, known)}")
    Decoding().overridden(settings.decoding, "decoding.")
    return settings, options.parse(given)


@dataclass
class Plan:
    spec: Spec
    template: Template
    speller: Speller
    schedule: Schedule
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
    method, columns = methods[settings.method], dataset.columns
    reference = Reference(settings.lm, settings.lm_revision).pinned()
    config = families.load_config(reference)
    if method.needs_seam and (obstacle := families.seam_obstacle(config)):
        raise refusal(settings.lm, config, settings.method, obstacle)
    vocabulary = Vocabulary(reference)
    template = Template(vocabulary, make_frame(vocabulary, dataset.schema.target, settings.prompt, settings.chat))
    tune, tune_reason = _choose_tune(dataset, settings, method, config)

    examples = dataset.train + dataset.valid
    rows = [example.inputs for example in examples]
    slots = sum(
        encoder.describe(filled(spec.name, rows)).get("slots", 1) for spec, encoder in columns if encoder.projects
    )
    context = families.context_length(config)
    has_prefix = method.vectors_take_positions and (slots or tune == "frozen")
    prefix_positions = min(math.ceil(2 * slots) + 20, context // 2) if has_prefix else 0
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
    decoding = choose_decoding(train, dataset.few_inputs, max_target_tokens).overridden(settings.decoding)
    copies = not dataset.few_inputs and any(encoder.reads for _, encoder in columns)
    pairs = sum(len(item.targets) for item in train)
    width = getattr(config.get_text_config(), "hidden_size", 768)
    schedule = choose_schedule(settings, pairs, tune, width, copies, method.from_scratch)
    spec = spec.replace(decoding=decoding.model_dump())
    return Plan(spec, template, speller, schedule, tune_reason, config, train, valid, slots)


def _choose_tune(dataset: Dataset, settings: TrainSettings, method: type[Method], config: Any) -> tuple[Tune, str]:
    if method.tuning:
        if settings.tune not in ("auto", method.tuning):
            raise GraftError(f"--method {settings.method} keeps the LM {method.tuning}. Drop --tune {settings.tune}.")
        return method.tuning, f"as {settings.method} requires"
    if settings.tune != "auto":
        return settings.tune, "as given"
    if not any(encoder.spellable for _, encoder in dataset.columns):
        return "frozen", "no input is text, a label or a number"
    if families.count_parameters(config)[0] < LARGE:
        return "full", "the LM has under 1B parameters"
    return "lora", "the LM has over 1B parameters"

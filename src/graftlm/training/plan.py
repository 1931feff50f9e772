"""Every decision of a run, made before any weights load, and the untrained model that follows from them."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings, Tune
from graftlm.core.distributed import team
from graftlm.core.errors import GraftError, choices
from graftlm.core.pretrained import Reference
from graftlm.core.views import chained, mapped, sample, to_fit
from graftlm.data.examples import Example, inputs_of
from graftlm.data.table import match_column
from graftlm.lm import families
from graftlm.lm.probe import refusal
from graftlm.lm.template import Template, make_frame
from graftlm.lm.tokenizer import Tokenizer
from graftlm.methods.base import Method, MethodSpec, methods
from graftlm.model.columns import Columns, filled
from graftlm.model.graft import LARGE, Graft, lm_dtype
from graftlm.model.preprocessor import Preprocessor, TokenizedExample
from graftlm.model.spec import Spec
from graftlm.training.dataset import Dataset
from graftlm.training.schedule import Schedule, choose_decoding, choose_limits, choose_schedule
from graftlm.training.tokens import Tokens


@dataclass
class Plan:
    spec: Spec
    lm: Reference  # where its weights are
    template: Template
    preprocessor: Preprocessor
    method_spec: MethodSpec
    schedule: Schedule
    schedule_for: Callable[[int], Schedule]  # another number of references
    tune_reason: str
    config: Any  # the LM's
    train: Tokens
    valid: list[TokenizedExample]
    slots: float  # projected ones in a row, on average

    def lm_dtype(self, device: torch.device) -> torch.dtype:
        """The type of the LM's weights during training."""
        return torch.float32 if self.spec.tune == "full" else lm_dtype(self.spec.dtype, self.spec.tune, self.lm, device)


def make_plan(dataset: Dataset, settings: TrainSettings, options: Method.Options) -> Plan:
    method_spec, columns, base = methods[settings.method].method_spec(options), dataset.columns, dataset.base
    options = _check_columns(dataset, settings.method, options, method_spec)
    if dataset.few_inputs:
        options = options.parse({**method_spec.with_few_inputs, **options.given()})
    reference = base.lm if base else Reference(settings.lm, settings.lm_revision).pinned()
    config = families.load_config(reference)
    if method_spec.seam and (obstacle := families.seam_obstacle(config)):
        raise refusal(settings.lm, config, settings.method, obstacle)
    tokenizer = base.tokenizer() if base else Tokenizer(reference)
    frame = base.spec.frame if base else make_frame(tokenizer, dataset.schema.target, settings.prompt, settings.chat)
    template, context = Template(tokenizer, frame), families.context_length(config)
    tune, tune_reason = _choose_tune(dataset, settings, method_spec, config)

    examples = chained(dataset.train, dataset.valid)
    rows = inputs_of(to_fit(examples))
    slots = sum(
        encoder.describe(filled(spec.name, rows)).get("slots", 1) for spec, encoder in columns if encoder.projects
    )
    has_prefix = method_spec.vectors_take_positions and (slots or tune == "frozen")
    prefix_positions = method_spec.spare_positions + (min(math.ceil(2 * slots) + 20, context // 2) if has_prefix else 0)
    room = context - template.overhead - prefix_positions
    max_source_tokens, max_target_tokens = choose_limits(settings, room, *_longest(examples, columns, template))
    spec = Spec(
        target=dataset.schema.target,
        columns=columns.specs(),
        other_columns=dataset.other_columns,
        few_inputs=base.spec.few_inputs if base else dataset.few_inputs,
        strip_html=settings.strip_html,
        lm=base.spec.lm if base else reference.name,
        lm_revision=base.spec.lm_revision if base else reference.revision,
        lm_stamp=base.spec.lm_stamp if base else reference.stamp(),
        lm_bits=settings.lm_bits,
        dtype="float32" if (settings.dtype, settings.precision) == ("auto", "float32") else settings.dtype,
        tune=tune,
        lora_rank=settings.lora_rank,
        method=settings.method,
        method_options=options.model_dump(),
        frame=frame,
        max_source_tokens=max_source_tokens,
        max_target_tokens=max_target_tokens,
        prefix_positions=prefix_positions,
        decoding=Decoding(),
    )
    preprocessor = Preprocessor(template, columns, spec, context)
    held = dataset.valid if settings.null_share < 1 else [replace(example, inputs={}) for example in dataset.valid]
    train, valid = _tokens(preprocessor, dataset, spec), preprocessor.examples(held)
    decoding = choose_decoding(sample(train), int(train.target_lengths.max()), dataset.few_inputs, max_target_tokens)
    if base:
        decoding = base.spec.decoding.replace(
            max_new_tokens=max(own.max_new_tokens for own in (decoding, base.spec.decoding))
        )
    else:
        decoding = decoding.overridden(method_spec.decoding)
    spec = spec.replace(decoding=decoding.overridden(settings.decoding).model_dump())
    # A trained model has already learned to copy.
    copies = not (dataset.few_inputs or base) and any(encoder.reads for _, encoder in columns)
    width = getattr(config.get_text_config(), "hidden_size", 768)
    scratch = method_spec.scratch_width is not None and not base
    schedule_for = partial(choose_schedule, settings, tune=tune, lm_width=width, copies=copies, from_scratch=scratch)
    schedule = schedule_for(len(train.target_lengths))
    schedule = schedule if method_spec.trains else replace(schedule, steps=0, epochs=0)
    return Plan(
        spec,
        reference,
        template,
        preprocessor,
        method_spec,
        schedule,
        schedule_for,
        tune_reason,
        config,
        train,
        valid,
        slots,
    )


def _longest(examples: Sequence[Example], columns: Columns, template: Template) -> tuple[int, int]:
    """Source and target tokens. The longest in tokens are among the longest in characters."""
    spelled = (columns.to_text(example.inputs) for example in examples)
    lines = heapq.nlargest(50, spelled, key=lambda fields: sum(map(len, fields.values())))
    texts = heapq.nlargest(50, (text for example in examples for text in example.references), key=len)
    source = max(len(template.source(fields)[0]) for fields in lines) - template.overhead
    return source, max(len(template.target(text)) for text in texts)


def _tokens(preprocessor: Preprocessor, dataset: Dataset, spec: Spec) -> Tokens:
    if isinstance(dataset.train, list):
        return Tokens.held(preprocessor, dataset.train)
    # What a user's own encoder spells may change with its code.
    foreign = any(encoder.reads and not encoder.built_in() for _, encoder in preprocessor.columns)
    lines = mapped(inputs_of(dataset.train), preprocessor.columns.to_text) if foreign else []
    shaping = spec.model_dump_json(include={"columns", "frame", "max_source_tokens", "max_target_tokens"})
    identity = [dataset.digest, preprocessor.template.tokenizer.digest(), shaping, preprocessor.context, lines]
    return Tokens.cached(preprocessor, dataset.train, identity)


def _check_columns(dataset: Dataset, method: str, options: Method.Options, method_spec: MethodSpec) -> Method.Options:
    """Refuses inputs that the method cannot take. Returns `options` with columns named as the table names them."""
    read = [spec.name for spec, encoder in dataset.columns if encoder.reads]
    for spec, encoder in dataset.columns if method_spec.all_read else ():
        if not encoder.reads or (encoder.projects and not method_spec.trains):
            fix = "Leave its options as they are" if encoder.has_text_form else "Leave it out with --ignore"
            raise GraftError(
                f"--method {method} cannot take the {spec.kind} column {spec.name!r}: {method_spec.all_read}. "
                f"{fix}, or use --method psa."
            )
    if method_spec.some_read and not read:
        raise GraftError(
            f"No input is read as text, and {method_spec.some_read}. Drop that setting, or add such an input."
        )
    if method_spec.some_kind and not any(spec.kind == method_spec.some_kind[0] for spec, _ in dataset.columns):
        kind, option = method_spec.some_kind
        raise GraftError(f"{option} encodes {kind} inputs, and there is none. Add --kind COL:{kind}, or drop it.")
    for option, name in method_spec.named_columns.items():
        if (found := match_column(name, read)) is None:
            raise GraftError(f"The setting {option}={name} names no input that is read. {choices(name, read)}")
        options = options.replace(**{option: found})
    return options


def _choose_tune(dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec, config: Any) -> tuple[Tune, str]:
    if method_spec.tunings and settings.tune not in ("auto", *method_spec.tunings):
        does = "keeps the LM frozen" if "frozen" in method_spec.tunings else "trains the LM with these settings"
        raise GraftError(f"--method {settings.method} {does}. Drop --tune {settings.tune}.")
    if len(method_spec.tunings) == 1:
        return method_spec.tunings[0], f"as {settings.method} requires"
    if settings.tune != "auto":
        return settings.tune, "as in the model" if dataset.base else "as given"
    if settings.lm_bits:
        return "lora", f"the LM is kept in {settings.lm_bits} bits"
    if not method_spec.tunings and not any(encoder.has_text_form for _, encoder in dataset.columns):
        return "frozen", "no input is text, a label or a number"
    if families.count_parameters(config)[0] < LARGE:
        return "full", "the LM has under 1B parameters"
    return "lora", "the LM has over 1B parameters"


def build(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> Graft:
    model = Graft(plan.spec, dataset.columns, plan.template, plan.lm, plan.lm_dtype(device), device)
    model.preprocessor = plan.preprocessor  # which the rows' stored tokens belong to
    if settings.lm_dropout is not None:
        model.lm.set_dropout(settings.lm_dropout)
    if settings.gradient_checkpointing:
        model.lm.checkpoint_gradients()
    rows, template = inputs_of(dataset.train), plan.template
    model.columns.prepare(chained(rows, inputs_of(dataset.valid)), team())
    if dataset.base:
        dataset.base.give_weights(model, grown=True)
    else:
        model.columns.calibrate(rows)
        model.method.calibrate(
            model.preprocessor.source(item.example.inputs)[0][: -template.cue_length] for item in plan.train
        )
    return model

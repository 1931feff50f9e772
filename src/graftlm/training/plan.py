"""Every decision of a run, made before any weights load, and the untrained model that follows from them."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch

from graftlm.config.settings import STEERED, Decoding, TrainSettings, Tune
from graftlm.core.cells import Inputs
from graftlm.core.distributed import ALONE, DistributedContext, accelerate_uses
from graftlm.core.errors import GraftError, choices
from graftlm.core.hardware import choose_device, fast_dtype
from graftlm.core.pretrained import Reference
from graftlm.core.views import chained, mapped, sample, to_fit
from graftlm.lm import families
from graftlm.lm.probe import refusal
from graftlm.lm.tokenizer import Template, Tokenizer, learned_template, make_frame
from graftlm.lm.towers import open_tower
from graftlm.methods.base import Method, MethodSpec, methods
from graftlm.model.columns import Columns
from graftlm.model.graft import LARGE, Graft, lm_dtype
from graftlm.model.perception import Perception
from graftlm.model.preprocessor import Preprocessor, TokenizedExample, histories_of
from graftlm.model.spec import Spec
from graftlm.model.verdicts import Assessor, chosen_judges
from graftlm.search.constraints.parts import checked_rules
from graftlm.tables.examples import Example, inputs_of
from graftlm.tables.table import match_column
from graftlm.training.dataset import Dataset
from graftlm.training.lexicons import extended, lexicons_for, only_read
from graftlm.training.loop.sharding import keep_blocks_on_host
from graftlm.training.schedule import Schedule, choose_schedule
from graftlm.training.starting_model import choose_lm, fit_columns, picture_size
from graftlm.training.tokens import TokenizedDataset
from graftlm.verdict.checker import Checker

MAX_SOURCE_TOKENS, MAX_TARGET_TOKENS = 2048, 1024
TINY = 30_000_000  # An LM with fewer parameters is quick to tune whole, and knows too little for LoRA.
LEAN_LAYERS = 2 / 3  # The share of the layers that a lean run tunes.
LEAN_REASON = "in the upper layers, which saves time and memory; --tune full tunes every weight"
REPEAT_SIZES = (3, 4, 6, 8, 12, 16, 24)  # Even the longest, as no_repeat_ngram, ends a loop.


@dataclass
class Plan:
    dataset: Dataset
    settings: TrainSettings
    spec: Spec
    method_spec: MethodSpec
    lm: Reference  # Where the LM's weights are.
    lm_config: Any
    train: TokenizedDataset
    valid: list[TokenizedExample]
    tune_reason: str  # Why `spec.tune` was chosen, for the user.
    distributed: DistributedContext  # The processes that share the run.
    states_facts: bool  # Whether the texts are of a kind that states its columns, and the run is to see to that.
    lm_reason: str = ""
    choices: Sequence[str] = ()  # What else followed from the data and the LM, for the user.
    samples: int = 0  # The number of training texts, if `train` holds only some of them.

    @cached_property
    def is_lean(self) -> bool:
        """Whether a small LM has LoRA in place of full tuning. Training on from such a model is lean too."""
        if base := self.dataset.base:
            return bool(base.manifest.get("training", {}).get("lean"))
        return self.tune_reason == LEAN_REASON

    @property
    def tuned_layers(self) -> int | None:
        """How many of the LM's upper layers train, unless all do."""
        layers = self.lm_config.get_text_config().num_hidden_layers
        return self.settings.tune_layers or (math.ceil(LEAN_LAYERS * layers) if self.is_lean else None)

    @property
    def loads_on_host(self) -> bool:
        """Whether the LM is to be sharded, and so must not come to a device whole. A hybrid's states are made there."""
        is_sharded = self.distributed.world_size > 1 and (self.settings.shard or accelerate_uses("FSDP"))
        return (
            is_sharded and self.spec.tune == "full" and not families.seam_obstacle(self.lm_config, takes_hybrids=False)
        )

    @cached_property
    def assessor(self) -> Assessor:
        spec, template, device = self.spec, self.train.preprocessor.template, choose_device(self.settings.device)
        return Assessor(spec, self.dataset.columns, template, spec.decoding, self.settings.judging, device)

    @property
    def checker(self) -> Checker:
        """That of a lone target."""
        return self.assessor.checkers[self.spec.target]

    @cached_property
    def schedule(self) -> Schedule:
        return self.schedule_for(self.train)

    def schedule_for(self, train: TokenizedDataset) -> Schedule:
        dataset, samples = self.dataset, self.samples or len(train.target_lengths)
        # A trained model has already learned to copy.
        copies = not (dataset.few_inputs or dataset.base) and any(encoder.reads for _, encoder in dataset.columns)
        width = getattr(self.lm_config.get_text_config(), "hidden_size", 768)
        from_scratch = self.method_spec.scratch_width is not None and not dataset.base
        tokens = (
            max(samples * float(train.target_lengths.mean()), self.train.target_lengths.sum()) if self.is_lean else None
        )
        perceives = bool(dataset.columns.perceived)
        schedule = choose_schedule(
            self.settings, samples, self.spec.tune, width, copies, from_scratch, perceives, tokens
        )
        return schedule if self.method_spec.trains else replace(schedule, steps=0, epochs=0)

    def lm_dtype(self, device: torch.device) -> torch.dtype:
        """Returns the type of the LM's weights during training."""
        return torch.float32 if self.spec.tune == "full" else lm_dtype(self.spec.dtype, self.spec.tune, self.lm, device)

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        return fast_dtype(device) if self.settings.precision == "auto" else getattr(torch, self.settings.precision)

    def micro_batch_tokens(self, device: torch.device) -> int:
        """A CPU is kept busy by far fewer tokens than a GPU, so more would only take memory."""
        return self.settings.micro_batch_tokens or (1536 if device.type == "cpu" else 4096)


def make_plan(
    dataset: Dataset,
    settings: TrainSettings,
    options: Method.Options,
    distributed: DistributedContext = ALONE,
    roughly: bool = False,
) -> Plan:
    """With `roughly`, the plan is only to be looked at, and no recording is transcribed for it."""
    method_spec, columns, base = methods[settings.method].method_spec(options), dataset.columns, dataset.base
    device, remarks = choose_device(settings.device), list[str]()
    lm, lm_reason = (base.lm, "as in the model") if base else choose_lm(dataset, settings, method_spec, device)
    settings = settings if "lm" in settings.model_fields_set or base else settings.replace(lm=lm.name)
    config = families.load_config(lm)
    if method_spec.seam and (obstacle := families.seam_obstacle(config, method_spec.hybrids)):
        raise refusal(settings.lm, config, settings.method, obstacle)
    if not base:
        columns, remarks = fit_columns(dataset, settings, method_spec, lm, config)
        dataset.columns = columns
    options = _check_columns(dataset, settings.method, options, method_spec)
    if dataset.few_inputs:
        options = options.parse({**method_spec.with_few_inputs, **options.explicit()})
    tokenizer = base.tokenizer() if base else Tokenizer(lm)
    frame = (
        base.spec.frame
        if base
        else make_frame(tokenizer, dataset.schema.target, settings.prompt, settings.chat, settings.whole_cue)
    )
    if frame.chat and not (
        base or "chat" in settings.model_fields_set or learned_template(frame, tokenizer, lm, config)
    ):
        end, settings = tokenizer.decode([frame.end_token], markers=True), settings.replace(chat=False)
        frame = make_frame(tokenizer, dataset.schema.target, settings.prompt, chat=False)
        remarks.append(f"The LM's chat template is not used: it ends a text with {end}, and the LM does not.")
    frame = frame if dataset.codec.is_bare else frame.for_fields(dataset.codec.breaks)
    template = Template(tokenizer, frame, histories_of(dataset.recipe, columns, options.model_dump()))
    context = families.context_length(config)
    if settings.lean is None:  # Whoever gives one of these means them for the LM's own weights.
        settings = settings.replace(lean=not (device.type == "cuda" or settings.layer_decay or settings.shard))
    tune, tune_reason = _choose_tune(dataset, settings, method_spec, config)
    lexicons = lexicons_for(dataset, settings)
    stated = [name for each in lexicons.values() for name in each.must_state or ()]
    if settings.for_facts and tune != "frozen" and not base:
        columns = dataset.columns = only_read(columns, stated)

    examples = chained(dataset.train, dataset.valid)
    columns.prepare_text(inputs_of(examples), roughly)
    size = base.spec.picture_size if base else picture_size(columns, inputs_of(dataset.train), lm, tokenizer)
    perception = Perception(open_tower(lm, tokenizer, size), columns) if columns.perceived else None
    prefix_positions = method_spec.spare_positions
    if method_spec.vectors_take_positions and (columns.projecting or tune == "frozen"):
        prefix_positions += _vector_positions(columns, inputs_of(examples), config, device)
    room = context - template.overhead - prefix_positions
    room -= max(len(perception.tokens(example.inputs)) for example in examples) if perception else 0
    max_source_tokens, max_target_tokens = _choose_limits(settings, room, *_longest(examples, columns, template))
    spec = Spec(
        lexicons=lexicons,
        columns=columns.specs(),
        other_columns=dataset.other_columns,
        few_inputs=base.spec.few_inputs if base else dataset.few_inputs,
        strip_html=settings.strip_html,
        lm=base.spec.lm if base else lm.name,
        lm_revision=base.spec.lm_revision if base else lm.revision,
        lm_stamp=base.spec.lm_stamp if base else lm.stamp(),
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
        lora_experts=base.spec.lora_experts if base else settings.lora_experts,
        picture_size=size,
        recipe=dataset.recipe,
        constants=dataset.schema.constants,
        fields=dataset.fields,
        judges=chosen_judges(columns.judges, settings.judging),
    )
    preprocessor = Preprocessor(template, columns, spec, context, perception)
    held = dataset.valid if settings.null_share < 1 else [replace(example, inputs={}) for example in dataset.valid]
    train, valid = _tokenize(preprocessor, dataset, spec), preprocessor.examples(held)
    decoding = _choose_decoding(train, dataset.few_inputs, max_target_tokens)
    decoding = decoding if spec.codec.is_bare else _for_fields(decoding, dataset, template, max_target_tokens)
    has_facts = settings.must_state or (stated and decoding.has_beams)
    if states_facts := bool(has_facts and settings.for_facts and not method_spec.decoding):
        decoding = decoding.replace(**STEERED)
    if base:
        limit = max(decoding.max_new_tokens, base.spec.decoding.max_new_tokens)
        newly_steered = settings.must_state and decoding.steer and not base.spec.decoding.steer
        decoding = base.spec.decoding.replace(max_new_tokens=limit, **(STEERED if newly_steered else {}))
        # A lone text may be learned further from a column of another name.
        names = {old.name: new.name for old, new in zip(base.spec.fields, dataset.fields, strict=True)}
        known = {names[name]: lexicon for name, lexicon in base.spec.lexicons.items()}
        lexicons = {name: extended(old, lexicons[name], bool(settings.must_state)) for name, old in known.items()}
    else:
        decoding = decoding.overridden(method_spec.decoding)
        decoding = decoding if spec.codec.is_bare else decoding.replace(stop=[], max_sentences=0)
    decoding = decoding.overridden(settings.decoding).overridden(settings.rules)
    spec = spec.replace(decoding=decoding.model_dump(), lexicons=lexicons)
    checked_rules(decoding, spec.fields, spec.punctuated, not spec.codec.is_bare)
    return Plan(
        dataset,
        settings,
        spec,
        method_spec,
        lm,
        config,
        train,
        valid,
        tune_reason,
        distributed,
        states_facts,
        lm_reason,
        remarks,
    )


def build(plan: Plan, device: torch.device, train: TokenizedDataset | None = None) -> Graft:
    """Returns the model that training starts with."""
    dataset, preprocessor = plan.dataset, plan.train.preprocessor
    first = torch.device("cpu") if plan.loads_on_host else device
    model = Graft(plan.spec, dataset.columns, preprocessor.template, plan.lm, plan.lm_dtype(device), first)
    if plan.loads_on_host:
        keep_blocks_on_host(model, device)
    model.preprocessor = preprocessor  # A row's stored token ids are only used by the preprocessor that made them.
    if plan.settings.lm_dropout is not None:
        model.lm.set_dropout(plan.settings.lm_dropout)
    if plan.settings.gradient_checkpointing:
        model.lm.checkpoint_gradients()
    rows = inputs_of(dataset.train)
    model.prepare(chained(rows, inputs_of(dataset.valid)), plan.distributed)
    if dataset.base:
        dataset.base.load_weights(model, grown=True)
    else:
        model.columns.calibrate(rows)
        cue_length = model.template.cue_length
        model.method.calibrate(
            preprocessor.source(item.example.inputs)[0][:-cue_length] for item in train or plan.train
        )
    return model


def _vector_positions(columns: Columns, rows: Sequence[Inputs], config: Any, device: torch.device) -> int:
    """Returns how much of the LM's context to keep for vectors: twice their mean, and at least all that were seen."""
    expected = sum(filter(None, columns.expected_vector_counts(to_fit(rows)).values()))
    measured = columns.measure_vector_counts(rows, families.embedding_width(config), device).values()
    usual = min(math.ceil(2 * (expected + sum(map(fmean, measured)))) + 20, families.context_length(config) // 2)
    return max(usual, math.ceil(expected) + sum(map(max, measured))) if measured else usual


def _longest(examples: Sequence[Example], columns: Columns, template: Template) -> tuple[int, int]:
    """Returns the most source and target tokens. Only the rows with the most characters are tokenised for this."""
    rows = (columns.to_text(example.inputs) for example in examples)
    sources = heapq.nlargest(50, rows, key=lambda cells: sum(map(len, cells.values())))
    texts = heapq.nlargest(50, (text for example in examples for text in example.references), key=len)
    return max(map(template.source_length, sources)), max(map(template.target_length, texts))


def _tokenize(preprocessor: Preprocessor, dataset: Dataset, spec: Spec) -> TokenizedDataset:
    if isinstance(dataset.train, list):
        return TokenizedDataset.in_memory(preprocessor, dataset.train)
    # The text of a value that is not a string already may change with its code, so it is part of the cache's key.
    custom = any(encoder.reads and not encoder.values_are for _, encoder in preprocessor.columns)
    lines = mapped(inputs_of(dataset.train), preprocessor.columns.to_text) if custom else []
    shaping = spec.model_dump_json(include={"columns", "frame", "max_source_tokens", "max_target_tokens"})
    identity = [dataset.digest, preprocessor.template.tokenizer.digest(), shaping, preprocessor.context, lines]
    identity.append(preprocessor.template.histories)
    return TokenizedDataset.cached(preprocessor, dataset.train, identity)


def _check_columns(dataset: Dataset, method: str, options: Method.Options, method_spec: MethodSpec) -> Method.Options:
    """Refuses inputs that the method cannot take. Returns `options` with columns named as the table names them."""
    read = [spec.name for spec, encoder in dataset.columns if encoder.reads]
    for spec, encoder in dataset.columns if method_spec.all_read else ():
        if encoder.goes_through_tower and not encoder.projects:
            continue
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
    if not method_spec.tunings and not any(map(_is_read, dataset.columns.encoders)):
        return "frozen", "the LM reads no input itself"
    if settings.lean and TINY <= families.count_parameters(config)[0] < LARGE:
        return "lora", LEAN_REASON
    if families.count_parameters(config)[0] < LARGE:
        return "full", "the LM has under 1B parameters"
    return "lora", "the LM has over 1B parameters"


def _is_read(encoder: Any) -> bool:
    return encoder.has_text_form or (encoder.values_are == "media" and encoder.reads) or encoder.goes_through_tower


def _choose_limits(settings: TrainSettings, room: int, longest_source: int, longest_target: int) -> tuple[int, int]:
    """Returns the limits on source and target tokens. `room` is the context, less the prompt, cue and prefix."""
    if room < 2:
        raise GraftError(
            "The prompt and the inputs' vectors or pictures fill the LM's context. Shorten --prompt, or change --lm."
        )
    if settings.max_source_tokens and settings.max_source_tokens >= room:
        raise GraftError(
            f"--max-source-tokens {settings.max_source_tokens} leaves no room for a target in the context of "
            f"{settings.lm}. Give less than {room}."
        )
    target = settings.max_target_tokens or min(MAX_TARGET_TOKENS, room)
    needed = min(target, math.ceil(1.25 * longest_target) + 8, room - min(longest_source, room // 2))
    return settings.max_source_tokens or max(1, min(MAX_SOURCE_TOKENS, room - needed)), target


def _choose_decoding(train: TokenizedDataset, few_inputs: bool, max_target_tokens: int) -> Decoding:
    """Chooses beam search where the inputs decide the text, and sampling where many texts would do."""
    items, longest = sample(train), int(train.target_lengths.max())
    targets = [ids for item in items for ids in item.targets]
    lengths = sorted(map(len, targets))
    limit = min(math.ceil(1.25 * longest) + 8, max(max_target_tokens, longest))
    varied = few_inputs and len({tuple(ids) for ids in targets}) > 5 * len({item.example.key for item in items})
    if varied or (lengths[len(lengths) // 2] > 150 and len(targets) >= 20):
        return Decoding(temperature=0.7, max_new_tokens=limit)
    checked = targets[:: max(1, len(targets) // 2000)]
    # Block only repeats that the data itself hardly ever has.
    rare = (size for size in REPEAT_SIZES if sum(_has_repeat(ids, size) for ids in checked) < 0.01 * len(checked))
    return Decoding(beams=4, max_new_tokens=limit, no_repeat_ngram=next(rare, 0) if len(checked) >= 100 else 0)


def _for_fields(decoding: Decoding, dataset: Dataset, template: Template, most: int) -> Decoding:
    """Makes room for the longest value of every field at once. Labels and numbers are not drawn by chance."""
    longest = dict.fromkeys(template.frame.fields, "")
    for record in (record for example in sample(dataset.train) for record in example.references):
        for name, value in dataset.codec.split(record).items():
            longest[name] = max(longest[name], value[: 8 * MAX_TARGET_TOKENS], key=len)
    tokens = sum(len(ids) for name, value in longest.items() for ids in (*template.around(name), template.value(value)))
    limit, kinds = (
        max(decoding.max_new_tokens, min(tokens + 16, most)),
        {each.kind for each in dataset.fields},
    )
    if "text" not in kinds:
        return Decoding(max_new_tokens=limit)
    is_decided = decoding.temperature and len(kinds) > 1 and not dataset.few_inputs
    return Decoding(beams=4, max_new_tokens=limit) if is_decided else decoding.replace(max_new_tokens=limit)


def _has_repeat(ids: Sequence[int], size: int) -> bool:
    grams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
    return len(set(grams)) < len(grams)

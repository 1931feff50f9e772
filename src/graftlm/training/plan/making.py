"""Makes a plan from the data's profile, the presets and the user's settings."""

from dataclasses import replace
from typing import Any

import torch

from graftlm.config.settings import STEERED, Decoding, Task, TrainSettings
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.hardware import choose_device, total_memory
from graftlm.core.pretrained import Reference
from graftlm.core.views import chained
from graftlm.lm import families
from graftlm.lm.probe import refusal
from graftlm.lm.tokenizer import Frame, Template, Tokenizer, learned_template, make_frame
from graftlm.lm.towers import open_tower
from graftlm.methods.base import Method, MethodSpec, methods
from graftlm.model.perception import Perception
from graftlm.model.preprocessor import Preprocessor, histories_of
from graftlm.model.spec import Spec
from graftlm.model.verdicts import chosen_judges
from graftlm.search.constraints.parts import checked_rules
from graftlm.tables.examples import inputs_of
from graftlm.training.dataset import Dataset
from graftlm.training.lexicons import extended, for_task
from graftlm.training.plan.choices import choose_decoding, choose_lm, choose_task, choose_tuning, needs_every_weight
from graftlm.training.plan.columns import (
    check_method,
    choose_limits,
    only_read,
    picture_size,
    settle_columns,
    vector_positions,
)
from graftlm.training.plan.memory import fit_memory
from graftlm.training.plan.presets import Situation
from graftlm.training.plan.profile import Profile
from graftlm.training.plan.result import Plan
from graftlm.training.plan.schedule import NEW_LR
from graftlm.training.tokens import tokenize
from graftlm.verdict.judges.choice import DEFAULT_JUDGES

# A model that is trained further keeps these parts of its Spec.
INHERITED = ("few_inputs", "lm", "lm_revision", "lm_stamp")


def make_plan(
    dataset: Dataset,
    settings: TrainSettings,
    options: Method.Options,
    distributed: DistributedContext = ALONE,
    roughly: bool = False,
) -> Plan:
    """With `roughly`, the plan is only to be looked at, and no recording is transcribed for it."""
    method_spec, device = methods[settings.method].method_spec(options), choose_device(settings.device)
    profile, base, choices, reasons = Profile(dataset), dataset.base, list[str](), {}
    task, reasons["task"] = choose_task(profile, settings)
    lexicons = for_task(profile.lexicons, task, settings.must_state, dataset)
    stated = [name for lexicon in lexicons.values() for name in lexicon.must_state or ()]
    gpu, gigabytes = device.type == "cuda", total_memory(device) / 1e9
    situation = Situation(task, gpu, gigabytes, dataset.sketches.count, profile.is_english)

    lm, reasons["lm"] = choose_lm(profile, situation, settings, method_spec)
    settings = settings if "lm" in settings.model_fields_set else settings.replace(lm=lm.name)
    config = families.load_config(lm)
    if method_spec.seam and (obstacle := families.seam_obstacle(config, method_spec.hybrids)):
        raise refusal(settings.lm, config, settings.method, obstacle)
    if not base:
        columns, choices = settle_columns(dataset, settings, method_spec, config)
        dataset = replace(dataset, columns=columns)
    options = check_method(dataset.columns, settings.method, options, method_spec)
    if dataset.few_inputs:
        options = options.parse({**method_spec.with_few_inputs, **options.explicit()})
    tuning, reasons["tune"] = choose_tuning(dataset, situation, settings, method_spec, config)
    if settings.for_facts and tuning.tune != "frozen" and not base:
        dataset = replace(dataset, columns=only_read(dataset.columns, stated))

    tokenizer = base.tokenizer() if base else Tokenizer(lm)
    frame, why_no_chat = (base.spec.frame, "") if base else _choose_frame(dataset, settings, tokenizer, lm, config)
    if why_no_chat:
        settings = settings.replace(chat=False)
    if settings.lean is None:  # A run that resumes on another device takes this over, and so keeps its tuning.
        settings = settings.replace(lean=not (gpu or needs_every_weight(settings)))
    template = Template(tokenizer, frame, histories_of(dataset.recipe, dataset.columns, options.model_dump()))
    dataset.columns.prepare_text(inputs_of(chained(dataset.train, dataset.valid)), roughly)
    chosen = {"task": task, "lexicons": lexicons, "tune": tuning.tune, "method_options": options.model_dump()}
    spec, preprocessor = _lay_out(dataset, settings, method_spec, template, lm, config, device, chosen)
    train = tokenize(preprocessor, dataset, spec)
    held = dataset.valid if settings.null_share < 1 else [replace(example, inputs={}) for example in dataset.valid]

    decoding, why_search = choose_decoding(dataset, situation, train, spec.max_target_tokens)
    why_no_facts = _why_no_facts(task, bool(stated), decoding, settings, method_spec)
    if why_no_facts and not (base or method_spec.decoding):
        choices.append(why_search)
        if stated and settings.for_facts:
            choices.append("Sampled texts are neither steered nor grounded. --must-state turns both on.")
    spec = _with_search(spec, decoding if why_no_facts else decoding.replace(**STEERED), dataset, settings, method_spec)
    plan = Plan(
        dataset=dataset,
        settings=settings,
        spec=spec,
        method_spec=method_spec,
        lm=lm,
        lm_config=config,
        tuning=tuning,
        train=train,
        valid=preprocessor.examples(held),
        device=device,
        distributed=distributed,
        why_no_facts=why_no_facts,
        reasons=reasons,
        choices=tuple(filter(None, [*choices, why_no_chat, *_followers(settings, spec, dataset)])),
        gradient_checkpointing=settings.gradient_checkpointing,
    )
    return fit_memory(plan)


def _choose_frame(
    dataset: Dataset, settings: TrainSettings, tokenizer: Tokenizer, lm: Reference, config: Any
) -> tuple[Frame, str]:
    """Returns the text around a row, and the reason if that leaves out the LM's chat template."""
    frame, reason = make_frame(tokenizer, dataset.schema.target, settings.prompt, settings.chat), ""
    if frame.chat and "chat" not in settings.model_fields_set and not learned_template(frame, tokenizer, lm, config):
        end = tokenizer.decode([frame.end_token], markers=True)
        reason = f"The LM's chat template is not used: it ends a text with {end}, and the LM does not."
        frame = make_frame(tokenizer, dataset.schema.target, settings.prompt, chat=False)
    return frame if dataset.codec.is_bare else frame.for_fields(dataset.codec.breaks), reason


def _lay_out(
    dataset: Dataset,
    settings: TrainSettings,
    method_spec: MethodSpec,
    template: Template,
    lm: Reference,
    config: Any,
    device: torch.device,
    chosen: dict[str, Any],
) -> tuple[Spec, Preprocessor]:
    """Divides the LM's context. The Spec has the `chosen` values, and all else but its search."""
    columns, base, examples = dataset.columns, dataset.base, chained(dataset.train, dataset.valid)
    size = base.spec.picture_size if base else picture_size(dataset, lm, template.tokenizer)
    perception = Perception(open_tower(lm, template.tokenizer, size), columns) if columns.perceived else None
    context, prefix_positions = families.context_length(config), method_spec.spare_positions
    if method_spec.vectors_take_positions and (columns.projecting or chosen["tune"] == "frozen"):
        prefix_positions += vector_positions(columns, inputs_of(examples), config, device)
    room = context - template.overhead - prefix_positions
    if perception:
        room -= max(len(perception.tokens(example.inputs)) for example in examples)
    max_source_tokens, max_target_tokens = choose_limits(examples, columns, template, settings, room)
    spec = Spec(
        fields=dataset.fields,
        task_is_given=bool(settings.task or (base and base.spec.task_is_given)),
        columns=columns.specs(),
        other_columns=dataset.other_columns,
        few_inputs=dataset.few_inputs,
        strip_html=settings.strip_html,
        lm=lm.name,
        lm_revision=lm.revision,
        lm_stamp=lm.stamp(),
        lm_bits=settings.lm_bits,
        dtype="float32" if (settings.dtype, settings.precision) == ("auto", "float32") else settings.dtype,
        lora_rank=settings.lora_rank,
        method=settings.method,
        frame=template.frame,
        max_source_tokens=max_source_tokens,
        max_target_tokens=max_target_tokens,
        prefix_positions=prefix_positions,
        decoding=Decoding(),
        picture_size=size,
        recipe=dataset.recipe,
        constants=dataset.schema.constants,
        judges=chosen_judges(base.spec.judges if base else DEFAULT_JUDGES, settings.judging),
        **chosen,
    )
    if base:
        spec = spec.replace(**{name: getattr(base.spec, name) for name in INHERITED})
    return spec, Preprocessor(template, columns, spec, context, perception)


def _why_no_facts(
    task: Task, has_stated: bool, decoding: Decoding, settings: TrainSettings, method_spec: MethodSpec
) -> str | None:
    """Steering, grounding and the choice of the weights by their facts all follow this one decision."""
    if not settings.for_facts:
        return "for_facts is off"
    if method_spec.decoding:
        return f"{settings.method} has a search of its own"
    if settings.must_state:
        return None
    if task != "facts":
        return f"the task is {task}"
    if not has_stated:
        return "they do not mostly state any column"
    return None if decoding.has_beams else "they are long, and so are sampled"


def _with_search(
    spec: Spec, decoding: Decoding, dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec
) -> Spec:
    """A model that is trained further keeps its search and its required columns, unless it gets another task."""
    base, lexicons = dataset.base and dataset.base.spec, spec.lexicons
    is_new_task = bool(base and settings.task and settings.task != base.task)
    if base:
        # A lone text may be learned further from a column of another name.
        names = {old.name: new.name for old, new in zip(base.fields, spec.fields, strict=True)}
        known = {names[name]: lexicon for name, lexicon in base.lexicons.items()}
        anew = is_new_task or bool(settings.must_state)
        lexicons = {name: extended(old, lexicons[name], anew) for name, old in known.items()}
        decoding = decoding.replace(max_new_tokens=max(decoding.max_new_tokens, base.decoding.max_new_tokens))
    if base and not is_new_task:
        steering = STEERED if settings.must_state and decoding.steer and not base.decoding.steer else {}
        decoding = base.decoding.replace(max_new_tokens=decoding.max_new_tokens, **steering)
    else:
        decoding = decoding.overridden(method_spec.decoding).with_rules(base.decoding.rules if base else {})
        decoding = decoding if spec.codec.is_bare else decoding.replace(stop=[], max_sentences=0)
    decoding = decoding.overridden(settings.decoding).overridden(settings.rules)
    spec = spec.replace(decoding=decoding.model_dump(), lexicons=lexicons)
    checked_rules(decoding, spec.fields, spec.punctuated, not spec.codec.is_bare)
    return spec


def _followers(settings: TrainSettings, spec: Spec, dataset: Dataset) -> list[str]:
    """Returns a line on each setting whose default has followed another setting, as the manual says that it does."""
    lines = []
    if spec.dtype != settings.dtype:
        lines.append(
            f"The LM's weights are kept in {spec.dtype}, like the precision. --set dtype chooses another type."
        )
    if dataset.columns.projecting and spec.tune != "frozen" and not settings.new_lr and (settings.lr or 0) > NEW_LR:
        lines.append(f"The new weights also learn at the rate {settings.lr:.2g}. --set new_lr gives them another.")
    return lines

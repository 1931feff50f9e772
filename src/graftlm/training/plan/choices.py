"""Chooses the task, the LM, its tuning and the search. What the user or the model in --from says comes first."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch

from graftlm.config.settings import DEFAULT_LM, Decoding, Rounding, Task, TrainSettings
from graftlm.core.errors import DataError, SettingError
from graftlm.core.messages import warn
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.views import sample
from graftlm.lm import families
from graftlm.methods.base import MethodSpec
from graftlm.model.graft import rounding_obstacle
from graftlm.model.spec import Spec
from graftlm.tables.examples import FEW_TEXTS
from graftlm.training.dataset import Dataset
from graftlm.training.plan.columns import is_read
from graftlm.training.plan.limits import MAX_TARGET_TOKENS, UNTUNED_TOKENS
from graftlm.training.plan.presets import BEAMS, LEAN, MOST_PICTURES, NO_LOOPS, Situation, Tuning, presets_for, size_of
from graftlm.training.plan.profile import PARAGRAPH, Profile, are_long
from graftlm.training.tokens import TokenizedDataset

AS_GIVEN, AS_IN_THE_MODEL = "as given", "as in the model"
USUAL_PERCENTILE = 75
REPEAT_SIZES = (3, 4, 6, 8, 12, 16, 24)  # Even the longest, as no_repeat_ngram, ends a loop.
# Without texts, only the prompt tells a summary of a document from a question about it.
_ASKS_FOR_SUMMARY = re.compile(r"summari[sz]e|\b(?:write|give|make)(?: \S+){0,3} summary", re.IGNORECASE)


def choose_task(profile: Profile, settings: TrainSettings) -> tuple[Task, str]:
    """Returns the task and its reason, as the functions below do for their choices."""
    if settings.task:
        return settings.task, AS_GIVEN
    if (base := profile.dataset.base) and base.spec.task:
        return base.spec.task, AS_IN_THE_MODEL
    return ("facts", "the texts must state columns") if settings.must_state else profile.task


def choose_lm(
    profile: Profile,
    situation: Situation,
    settings: TrainSettings,
    method_spec: MethodSpec,
    fits: Callable[[Reference, Situation], bool],
) -> tuple[Reference, str]:
    """An LM that `fits` denies is passed over, unless it is the smallest."""
    if base := profile.dataset.base:
        return base.lm, AS_IN_THE_MODEL
    if "lm" in settings.model_fields_set or settings.lm_revision:
        return Reference(settings.lm, settings.lm_revision).pinned(), AS_GIVEN
    sees, about_pictures = False, ""
    if settings.perceive and method_spec.perceives and profile.picture_count:
        sees, about_pictures = _wants_tower(profile, situation)
    few = settings.tune == "auto" and profile.dataset.has_few_texts
    few = few and (not profile.dataset.train or _can_do_untuned(profile.dataset, situation, settings, method_spec))
    instructed = not sees and (settings.tune == "none" or few or bool(settings.examples))
    passed_over, situation = (
        dict[str, str](),
        replace(situation, sees=sees, instructed=instructed, reads_print=sees and profile.has_print),
    )
    for preset in presets_for(situation):
        if preset.lm is None or preset.lm in passed_over:
            continue
        try:
            lm = Reference(preset.lm).pinned()
            if preset.lm != DEFAULT_LM and not fits(lm, situation):
                passed_over[preset.lm] = "does not fit in the free memory"
                continue
        except Unavailable as error:
            passed_over[preset.lm], failure = "could not be fetched", error
            continue
        if not (situation.english or preset.multilingual):
            warn(f"The texts are not in English, and {lm.name} knows little else. Give --lm a multilingual one.")
        reasons = [about_pictures] if preset.sees or not sees else []
        reasons += [f"{name} {reason}" for name, reason in passed_over.items()]
        return lm, "; ".join(filter(None, [*reasons, preset.why.format(gigabytes=situation.gigabytes)]))
    raise failure


def _wants_tower(profile: Profile, situation: Situation) -> tuple[bool, str]:
    count = profile.picture_count
    most = MOST_PICTURES["gpu" if situation.gpu else "cpu"]
    if profile.has_print and count <= 5 * most:  # No other encoder reads it, so it is worth a longer wait.
        return True, "it can read the print in charts, screenshots and pages"
    if count > most:
        return False, f"{count:,} pictures are enough to train a faster encoder on"
    if not profile.has_photographs:
        return False, "the pictures are unlike photographs, so they get an encoder of their own"
    return True, f"it was pretrained on photographs, and there are only {count:,}"


def require_texts(dataset: Dataset, settings: TrainSettings, method_spec: MethodSpec) -> None:
    """Refuses a table with no texts, if the run cannot do without."""
    if dataset.train:
        return
    needs = {
        "--from": dataset.base,
        "the other targets": not dataset.codec.is_bare,
        f"--tune {settings.tune}": settings.tune not in ("auto", "none"),
        f"--method {settings.method} or its options": method_spec.stages and method_spec.why_not_plain,
    }
    fault = f"No row of {dataset.table.name} has a text in {dataset.schema.target!r}, so there is nothing to train on."
    if flag := next((flag for flag, is_given in needs.items() if is_given), None):
        raise DataError(fault, f"Write some, or give a --teacher. Or drop {flag}, and the LM only follows --prompt.")
    if not settings.prompt:
        raise DataError(fault, "Write some, or say what to write with --prompt.")


def choose_tuning(
    dataset: Dataset, situation: Situation, settings: TrainSettings, method_spec: MethodSpec, config: Any, chat: bool
) -> tuple[Tuning, str]:
    """`chat` says that the LM gets its chat template, and so is taken to follow instructions."""
    if settings.tune == "none" and (reason := method_spec.why_not_plain) and method_spec.trains:
        raise SettingError(f"The method {settings.method} must train: {reason}.", "Drop --tune none, or use plain psa.")
    if not (dataset.train or chat):
        warn(f"{settings.lm} is not instruction-tuned, so it may ignore the prompt. Give --lm one that is.")
    allowed, base = method_spec.tunings, dataset.base
    if allowed and settings.tune not in ("auto", *allowed):
        does = "keeps the LM frozen" if "frozen" in allowed else "trains the LM with these settings"
        raise SettingError(f"The method {settings.method} {does}.", f"Drop --tune {settings.tune}.")
    if len(allowed) == 1:
        return Tuning(allowed[0]), f"as {settings.method} requires"
    if base and base.spec.tune == "none":
        return Tuning("lora") if situation.gpu else LEAN, "the model is not tuned yet"
    if base:
        return LEAN if base.manifest.get("training", {}).get("lean") else Tuning(base.spec.tune), AS_IN_THE_MODEL
    if settings.tune != "auto":
        return Tuning(settings.tune), AS_GIVEN
    if not dataset.train:
        return Tuning("none"), "there are no texts"
    if chat and dataset.has_few_texts and _can_do_untuned(dataset, situation, settings, method_spec):
        return Tuning("none"), f"there are under {FEW_TEXTS} texts; --tune lora trains on them"
    if chat and settings.examples and _can_do_untuned(dataset, situation, settings, method_spec):
        return Tuning("none"), "the LM is shown examples; --tune lora also trains it"
    if settings.lm_bits:
        return Tuning("lora"), f"the LM is kept in {settings.lm_bits} bits"
    if not allowed and not any(is_read(encoder) for _, encoder in dataset.columns):
        return Tuning("frozen"), "the LM reads no input itself"
    size = size_of(families.shape_of(config).parameters)
    situation = replace(situation, lm=settings.lm, lm_size=size, sees=bool(dataset.columns.perceived))
    if settings.lean is not None:  # It asks for a laptop's tuning or for a GPU's, whatever the machine.
        situation = replace(situation, gpu=not settings.lean)
    tuning, reason = next((preset.tuning, preset.why) for preset in presets_for(situation) if preset.tuning)
    if tuning.tune == "full" and settings.quantize in get_args(Rounding):
        return Tuning("lora"), f"the LM is kept in {settings.quantize}"
    if (needing := needs_every_weight(settings)) and tuning.is_lean and settings.lean is None:
        return Tuning("full"), f"{needing} is meant for every weight; --set lean=true keeps LoRA"
    return tuning, reason


def _can_do_untuned(dataset: Dataset, situation: Situation, settings: TrainSettings, method_spec: MethodSpec) -> bool:
    """A budget, a rate or a column for the objective asks for training, as does an input that the LM cannot read."""
    is_readable = all(encoder.has_text_form or not encoder.projects for _, encoder in dataset.columns)
    is_asked = situation.must_train or settings.steps or settings.epochs or settings.lr or settings.carried
    return is_readable and not (is_asked or method_spec.why_not_plain)


def choose_training_form(spec: Spec, settings: TrainSettings, config: Any, device: torch.device) -> Rounding | None:
    """By default a large LM trains in int8 where it can, unless the user has named a type for it."""
    if settings.quantize == "none":
        return None
    is_typed = spec.dtype != "auto" or settings.precision != "auto"
    if settings.quantize == "auto" and (is_typed or size_of(families.shape_of(config).parameters) != "large"):
        return None
    obstacle = "every weight is tuned" if spec.tune == "full" else rounding_obstacle(spec, config, device)
    if settings.quantize == "auto":
        return None if obstacle else "int8"
    if obstacle:
        raise SettingError(f"The LM cannot train in {settings.quantize}: {obstacle}.", "Drop --quantize.")
    return settings.quantize


def needs_every_weight(settings: TrainSettings) -> str | None:
    """Sharding does nothing for LoRA, and the papers' recipes with layer_decay have rates for the LM's own weights."""
    return next((name for name in ("shard", "layer_decay") if getattr(settings, name)), None)


def choose_decoding(dataset: Dataset, situation: Situation, train: TokenizedDataset, most: int) -> tuple[Decoding, str]:
    """Returns the preset's search, with limits that follow from the targets. `most` is their limit in tokens."""
    targets, longest = [ids for item in sample(train) for ids in item.targets], int(train.target_lengths.max())
    presets = presets_for(replace(situation, long=are_long(targets)))
    search, reason = next((preset.decoding, preset.why) for preset in presets if preset.decoding)
    limit = min(math.ceil(1.25 * longest) + 8, max(most, longest))
    if not dataset.codec.is_bare:
        limit = max(limit, min(_longest_record(dataset, train) + 16, most))
    decoding, kinds = Decoding.parse({**search, "max_new_tokens": limit}), {field.kind for field in dataset.fields}
    # Labels and numbers are not drawn by chance.
    if "text" not in kinds:
        return Decoding(max_new_tokens=limit), ""
    if decoding.temperature and len(kinds) > 1 and not dataset.few_inputs:
        return Decoding.parse({**BEAMS, "max_new_tokens": limit}), ""
    if decoding.has_beams:
        decoding = decoding.replace(no_repeat_ngram=_rare_repeat(targets[:: max(1, len(targets) // 2000)]))
    if are_long(targets, PARAGRAPH) and dataset.codec.is_bare:
        decoding = decoding if decoding.loop_penalty else decoding.replace(**NO_LOOPS)
        shortest, usual = np.percentile(train.target_lengths, [1, USUAL_PERCENTILE]).astype(int).tolist()
        decoding = decoding.replace(min_new_tokens=shortest if situation.task == "open" else 0, usual_tokens=usual)
    return decoding, reason


def untuned_decoding(train: TokenizedDataset, task: Task, prompt: str, most: int) -> Decoding:
    """An LM that is not tuned is searched greedily. `most` is the limit of a target in tokens."""
    longest = int(train.target_lengths.max(initial=0))
    decoding = Decoding(max_new_tokens=min(max(math.ceil(1.25 * longest) + 8, UNTUNED_TOKENS), most))
    is_summary = task == "summary" and longest and np.median(train.target_lengths) > PARAGRAPH
    decoding = decoding.replace(map_reduce=bool(is_summary) if longest else bool(_ASKS_FOR_SUMMARY.search(prompt)))
    if longest <= UNTUNED_TOKENS and not is_summary:
        return decoding
    return decoding.replace(usual_tokens=int(np.percentile(train.target_lengths, USUAL_PERCENTILE)), **NO_LOOPS)


def _longest_record(dataset: Dataset, train: TokenizedDataset) -> int:
    """Returns the tokens of a text that has the longest value of every field at once."""
    template = train.preprocessor.template
    longest = dict.fromkeys(template.frame.fields, "")
    for record in (record for example in sample(dataset.train) for record in example.references):
        for name, value in dataset.codec.split(record).items():
            longest[name] = max(longest[name], value[: 8 * MAX_TARGET_TOKENS], key=len)
    return sum(len(ids) for name, value in longest.items() for ids in (*template.around(name), template.value(value)))


def _rare_repeat(targets: Sequence[Sequence[int]]) -> int:
    """Returns the shortest run of tokens that the data itself hardly ever repeats, or 0."""
    rare = (size for size in REPEAT_SIZES if sum(has_repeat(ids, size) for ids in targets) < 0.01 * len(targets))
    return next(rare, 0) if len(targets) >= 100 else 0


def has_repeat(ids: Sequence[int], size: int) -> bool:
    grams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
    return len(set(grams)) < len(grams)

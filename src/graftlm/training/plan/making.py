"""Makes a plan from the data's profile, the presets and the user's settings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from graftlm.config.settings import STEERED, Decoding, TrainSettings
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.hardware import choose_device, total_memory
from graftlm.core.views import chained, sample
from graftlm.facts.outline import REQUIRED, common
from graftlm.lm import families
from graftlm.lm.probe import refusal
from graftlm.lm.tokenizer import Frame, Template, Tokenizer, learned_template, make_frame
from graftlm.lm.towers import open_tower
from graftlm.methods.base import Method, methods
from graftlm.model.perception import Perception
from graftlm.model.preprocessor import Preprocessor, histories_of
from graftlm.model.spec import Spec
from graftlm.model.verdicts import chosen_judges
from graftlm.search.constraints.parts import checked_rules
from graftlm.tables.examples import inputs_of
from graftlm.training.dataset import Dataset
from graftlm.training.lexicons import extended, for_task
from graftlm.training.plan.choices import (
    choose_decoding,
    choose_lm,
    choose_task,
    choose_training_form,
    choose_tuning,
    needs_every_weight,
    require_texts,
    untuned_decoding,
)
from graftlm.training.plan.columns import (
    all_read,
    check_method,
    only_read,
    picture_size,
    settle_columns,
    vector_positions,
)
from graftlm.training.plan.limits import choose_limits
from graftlm.training.plan.memory import fit_memory, lm_fits
from graftlm.training.plan.presets import MOST_PRINT_PIXELS, Situation, size_of
from graftlm.training.plan.profile import Profile
from graftlm.training.plan.request import for_untuned, with_request
from graftlm.training.plan.result import Plan, asks_for_shards
from graftlm.training.plan.schedule import NEW_LR
from graftlm.training.tokens import TokenizedDataset, tokenize
from graftlm.verdict.judges.choice import DEFAULT_JUDGES

# A model that is trained further keeps these parts of its Spec.
INHERITED = ("few_inputs", "lm", "lm_revision", "lm_stamp", "lora_on_mixers")
MEASURED_TEXTS = 200  # With tune none, only this many training rows are tokenised, for the lengths of their texts.


def make_plan(
    dataset: Dataset,
    settings: TrainSettings,
    options: Method.Options,
    distributed: DistributedContext = ALONE,
    roughly: bool = False,
    begun: Mapping[str, Any] | None = None,
    must_train: bool = False,
) -> Plan:
    """With `roughly`, the plan is only to be looked at, and no recording is transcribed for it.

    `begun` has the parts of the Spec that a resumed run keeps, or that follow from its examples.
    A chat template, for one, may hold today's date. With `must_train`, a few texts are trained on too.
    """
    draft = _Draft(dataset, settings, options, begun or {}, distributed, must_train)
    template, dataset = draft.choose_template(), draft.dataset
    dataset.columns.prepare_text(inputs_of(draft.examples), roughly)
    spec, preprocessor = draft.lay_out(template)
    if spec.tune == "none" and not roughly:
        train = TokenizedDataset.in_memory(preprocessor, sample(dataset.train, MEASURED_TEXTS))
    else:
        train = tokenize(preprocessor, dataset, spec)
    held = dataset.valid if settings.null_share < 1 else [replace(example, inputs={}) for example in dataset.valid]
    decoding, why_no_facts = draft.choose_search(train, spec.max_target_tokens)
    plan = Plan(
        dataset=dataset,
        settings=draft.settings,
        spec=draft.with_search(spec, decoding),
        method_spec=draft.method_spec,
        lm=draft.lm,
        lm_config=draft.config,
        tuning=draft.tuning,
        train=train,
        valid=preprocessor.examples(held),
        device=draft.device,
        distributed=distributed,
        why_no_facts=why_no_facts,
        reasons=draft.reasons,
        choices=(*filter(None, draft.choices), *_followers(settings, spec, dataset)),
        gradient_checkpointing=settings.gradient_checkpointing,
    )
    return fit_memory(plan)


class _Draft:
    """The decisions so far. It starts with the task, the LM, the columns and the tuning."""

    def __init__(
        self,
        dataset: Dataset,
        settings: TrainSettings,
        options: Method.Options,
        begun: Mapping[str, Any],
        distributed: DistributedContext,
        must_train: bool,
    ) -> None:
        method_spec = methods[settings.method].method_spec(options)
        require_texts(dataset, settings, method_spec)
        self.base, self.begun, self.device = dataset.base, begun, choose_device(settings.device)
        self.choices, self.reasons, profile = list[str](), {}, Profile(dataset, settings.prompt or "")
        self.task, self.reasons["task"] = choose_task(profile, settings)
        self.lexicons = for_task(profile.lexicons, self.task, settings.must_state, dataset)
        gpu, gigabytes = self.device.type == "cuda", total_memory(self.device) / 1e9
        self.situation = Situation(self.task, gpu, gigabytes, dataset.sketches.count, profile.is_english, must_train)

        self.print_pixels = MOST_PRINT_PIXELS["gpu" if gpu else "cpu"] if not self.base and profile.has_print else 0
        fits = partial(lm_fits, settings=settings, device=self.device, distributed=distributed)
        self.lm, self.reasons["lm"] = choose_lm(profile, self.situation, settings, method_spec, fits)
        settings = settings if "lm" in settings.model_fields_set else settings.replace(lm=self.lm.name)
        self.config = config = families.load_config(self.lm)
        if method_spec.seam and (obstacle := families.seam_obstacle(config, method_spec.hybrids)):
            raise refusal(settings.lm, config, settings.method, obstacle)

        if not self.base:
            columns, self.choices = settle_columns(dataset, settings, method_spec, config)
            dataset = replace(dataset, columns=columns)
        options = check_method(dataset.columns, settings.method, options, method_spec)
        if dataset.few_inputs:
            options = options.parse({**method_spec.with_few_inputs, **options.explicit()})

        self.tokenizer = self.base.tokenizer() if self.base else Tokenizer(self.lm)
        self.frame, settings = (self.base.spec.frame, settings) if self.base else self._make_frame(dataset, settings)
        choice = choose_tuning(dataset, self.situation, settings, method_spec, config, self.frame.chat)
        self.tuning, self.reasons["tune"] = choice
        self.method_spec = method_spec.under(self.tuning.tune)
        self.is_untuned = self.tuning.tune == "none" or not dataset.train  # zero-shot needs no texts either.
        if self.tuning.tune == "none":
            dataset = replace(dataset, columns=all_read(dataset.columns))
            if dataset.has_few_texts and not settings.must_state:  # So few may all state a column by chance.
                self.lexicons = {name: each.replace(must_state=[]) for name, each in self.lexicons.items()}
        self.examples = chained(dataset.rows if self.is_untuned else dataset.train, dataset.valid)
        self.stated = [name for lexicon in self.lexicons.values() for name in lexicon.must_state or ()]
        read = self.stated if settings.for_facts else []
        # In a large LM, the maps for vectors take a gigabyte, and need gradients through every layer.
        is_large = size_of(families.shape_of(config).parameters) == "large" and settings.quantize != "none"
        read = dataset.columns.names if is_large and not dataset.few_inputs else read
        if read and self.tuning.tune != "frozen" and not self.base:
            dataset = replace(dataset, columns=only_read(dataset.columns, read))
        if settings.lean is None:  # A run that resumes on another device takes this over, and so keeps its tuning.
            settings = settings.replace(lean=not (gpu or needs_every_weight(settings)))
        self.is_sharded = self.tuning.tune == "full" and asks_for_shards(settings, distributed)
        self.dataset, self.settings, self.options = dataset, settings, options.model_dump()

    def _make_frame(self, dataset: Dataset, settings: TrainSettings) -> tuple[Frame, TrainSettings]:
        """The settings that it returns say whether the chat template is used."""
        frame = make_frame(tokenizer := self.tokenizer, dataset.schema.target, settings.prompt, settings.chat)
        is_open = frame.chat and "chat" not in settings.model_fields_set
        if is_open and not learned_template(frame, tokenizer, self.lm, self.config):
            end = tokenizer.decode([frame.end_token], markers=True)
            self.choices.append(f"The LM's chat template is not used: it ends a text with {end}, and the LM does not.")
            settings = settings.replace(chat=False)
            frame = make_frame(tokenizer, dataset.schema.target, settings.prompt, chat=False)
        return frame if dataset.codec.is_bare else frame.for_fields(dataset.codec.breaks), settings

    def choose_template(self) -> Template:
        frame, begun = self.frame, self.begun.get("frame", {})
        if frame.chat and not self.base and ("cue" not in begun or "request" in begun):  # Format 9 had no requests.
            frame, lexicon = with_request(frame), next(iter(self.lexicons.values()), None)
            if self.tuning.tune == "none" and lexicon and self.dataset.codec.is_bare:
                frame = for_untuned(frame, self.dataset.schema.target, self.task, lexicon)
        if self.base:  # Made-up examples, which answer other requests, only stood in for texts to learn from.
            begun = {"examples": [each for each in frame.examples if not each.request]}
        frame = frame.replace(**begun)
        return Template(self.tokenizer, frame, histories_of(self.dataset.recipe, self.dataset.columns, self.options))

    def lay_out(self, template: Template) -> tuple[Spec, Preprocessor]:
        """Divides the LM's context. The Spec has everything but its search."""
        dataset, settings, base, lm = self.dataset, self.settings, self.base, self.lm
        columns, examples = dataset.columns, self.examples
        size = base.spec.picture_size if base else picture_size(dataset, lm, template.tokenizer, self.print_pixels)
        perception = Perception(open_tower(lm, template.tokenizer, size), columns) if columns.perceived else None
        context, prefix_positions = families.context_length(self.config), self.method_spec.spare_positions
        if self.method_spec.vectors_take_positions and (columns.projecting or self.tuning.tune == "frozen"):
            prefix_positions += vector_positions(columns, inputs_of(examples), self.config, self.device)
        room = context - template.overhead - prefix_positions
        if perception:
            room -= max(len(perception.tokens(example.inputs)) for example in examples)
        # Every process must run a sharded LM equally often, whatever the number of its rows' pieces.
        reads_pieces = self.method_spec.reads_pieces and not (perception or self.is_sharded)
        limits = choose_limits(examples, columns, template, settings, room, self.is_untuned, reads_pieces)
        spec = Spec(
            fields=dataset.fields,
            lexicons=self.lexicons,
            task=self.task,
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
            tune=self.tuning.tune,
            lora_rank=settings.lora_rank,
            lora_on_mixers=self.begun.get("lora_on_mixers", bool(settings.lm_bits)),
            method=settings.method,
            method_options=self.options,
            frame=template.frame,
            **limits,
            prefix_positions=prefix_positions,
            decoding=Decoding(),
            picture_size=size,
            recipe=dataset.recipe,
            constants=dataset.schema.constants,
            judges=chosen_judges(base.spec.judges if base else DEFAULT_JUDGES, settings.judging),
        )
        spec = spec.replace(quantize=choose_training_form(spec, settings, self.config, self.device))
        if base:
            spec = spec.replace(**{name: getattr(base.spec, name) for name in INHERITED})
        return spec, Preprocessor(template, columns, spec, context, perception)

    def choose_search(self, train: TokenizedDataset, most: int) -> tuple[Decoding, str | None]:
        """Returns the search that suits the data, and why it is not steered, unless it is."""
        if self.is_untuned:
            decoding, why_search = untuned_decoding(train, self.task, self.settings.prompt or "", most), ""
        else:
            decoding, why_search = choose_decoding(self.dataset, self.situation, train, most)
        if self.dataset.codec.is_bare:
            decoding = decoding.replace(sections=common(next(iter(self.lexicons.values())).outline, REQUIRED))
        # The short text for a part would not get beyond the first section or field, and a reply is no summary.
        if decoding.sections or not self.dataset.codec.is_bare or train.preprocessor.template.histories:
            decoding = decoding.replace(map_reduce=False)
        if not (why_no_facts := self._why_no_facts(decoding)):
            return decoding.replace(**STEERED, loop_penalty=0.0, usual_tokens=0), None  # It counts loops itself.
        if not (self.base or self.method_spec.decoding or self.is_untuned):
            self.choices.append(why_search)
            if self.stated and self.settings.for_facts:
                self.choices.append("Sampled texts are neither steered nor grounded. --must-state turns both on.")
        return decoding, why_no_facts

    def _why_no_facts(self, decoding: Decoding) -> str | None:
        """Steering, grounding and the choice of the weights by their facts all follow this one decision."""
        if not self.settings.for_facts:
            return "for_facts is off"
        if self.method_spec.decoding:
            return f"{self.settings.method} has a search of its own"
        if self.settings.must_state:
            return None
        if self.is_untuned:
            return "nothing trains"
        if self.task != "facts":
            return f"the task is {self.task}"
        if not self.stated:
            return "they do not mostly state any column"
        return None if decoding.has_beams else "they are long, and so are sampled"

    def with_search(self, spec: Spec, decoding: Decoding) -> Spec:
        """A model that is trained further keeps its search and its required columns, unless it gets another task."""
        base, lexicons, settings = self.base and self.base.spec, spec.lexicons, self.settings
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
            shape = decoding.model_dump(include={"max_new_tokens"})
            if base.decoding.sections == common(base.main_lexicon.outline, REQUIRED):  # The user did not set them.
                shape["sections"] = decoding.sections
            if base.tune == "none" and not self.is_untuned:  # It now learns to write from pieces.
                shape["map_reduce"] = False
            if base.decoding.usual_tokens:
                shape |= decoding.model_dump(include={"usual_tokens", "min_new_tokens"})
            decoding = base.decoding.replace(**shape, **steering)
        else:
            decoding = decoding.overridden(self.method_spec.decoding).with_rules(base.decoding.rules if base else {})
            decoding = decoding if spec.codec.is_bare else decoding.replace(stop=[], max_sentences=0)
        decoding = decoding.replace(**self.begun.get("decoding", {}))
        decoding = decoding.overridden(settings.decoding).overridden(settings.rules)
        spec = spec.replace(decoding=decoding.model_dump(), lexicons=lexicons)
        checked_rules(decoding, spec.fields, spec.punctuated)
        return spec


def _followers(settings: TrainSettings, spec: Spec, dataset: Dataset) -> list[str]:
    """Returns a line on each setting whose default has followed another setting, as the manual says that it does."""
    lines = []
    if spec.dtype != settings.dtype:
        lines.append(
            f"The LM's weights are kept in {spec.dtype}, like the precision. --set dtype chooses another type."
        )
    if spec.has_long_rows:
        in_pieces = f"Rows of over {spec.whole_tokens:,} tokens are read in pieces."
        lines.append("Long rows are summarised part by part first." if spec.decoding.map_reduce else in_pieces)
    if dataset.columns.projecting and spec.tune != "frozen" and not settings.new_lr and (settings.lr or 0) > NEW_LR:
        lines.append(f"The new weights also learn at the rate {settings.lr:.2g}. --set new_lr gives them another.")
    return lines

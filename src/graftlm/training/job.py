"""Takes one plan to a saved model. A command may try several plans, which share its `Job`."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from graftlm.config.rules import RULES
from graftlm.config.settings import Running, TrainSettings
from graftlm.core.cells import fingerprint
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.errors import GraftError, OutputError, SettingError
from graftlm.core.hardware import release_memory
from graftlm.core.messages import note, quiet, warn
from graftlm.engine.backend import Runtime
from graftlm.evaluation.report import Report
from graftlm.methods.base import Method, methods
from graftlm.model.graft import Graft
from graftlm.storage.folder import CHECKPOINT, MANIFEST, is_finished, is_stopped
from graftlm.storage.models import load_model, save_model, save_record
from graftlm.training.clock import PREPARING_SHARE, SAVING_SHARE, SUMMARY_SHARE, Deadline
from graftlm.training.closing import score
from graftlm.training.dataset import Dataset
from graftlm.training.decoding import TRIALS_SHARE, tries_decoding, try_decoding
from graftlm.training.loop.checkpointer import Checkpointer, require_same_run
from graftlm.training.loop.stages import prepare, run_stages
from graftlm.training.plan import Plan, build, make_plan
from graftlm.training.plan.memory import check_fits
from graftlm.training.prepare.base import RunContext, TrainingSet, Unpaired, read_unpaired
from graftlm.training.printing import show_download, show_plan
from graftlm.training.rounding import choose_rounding, unrounded
from graftlm.training.routes.examples import fitting, prompting
from graftlm.training.routes.texts import Checked, row_of
from graftlm.training.vectors import drop_idle_vectors
from graftlm.verdict.judges.panel import unload_judges

# These settings may change when a run resumes.
FREE_ON_RESUME = {
    *("device", "micro_batch_tokens", "gradient_checkpointing", "shard", "checkpoint_every"),
    *("self_contained", "summary_rows", "log_with", "log_dir", "media", "minutes", "judge", "judge_url"),
    *("teacher_url", "try_decoding"),
}
# A resumed run takes these parts of its Spec from its start.
BEGUN_FRAME = {"opening", "cue", "lead", "around_answer", "prompt", "request", "instruction", "examples"}
BEGUN_DECODING = {"trim", "openings", "worn"}


@dataclass(frozen=True)
class RunFolder:
    """Where a run keeps its checkpoint and its model, and what it may do with those that are there."""

    path: Path | None = None
    overwrite: bool = False
    resume: bool = False


@dataclass(frozen=True)
class Job:
    """What a command gives every plan that it tries. The caller holds the lock of `out`."""

    options: Method.Options
    out: RunFolder
    device: torch.device
    distributed: DistributedContext
    deadline: Deadline
    earlier: Mapping[str, Any]  # The `_identity` of the run that it resumes.
    tables: Mapping[str, list[str]] = field(default_factory=dict)  # Where the data is on this machine.
    unpaired: Any = None
    is_trial: bool = False

    def trial(self, share: float) -> Self:
        """Returns the job of a model that is only kept in memory, and that may take this share of the time."""
        return replace(self, out=RunFolder(), deadline=self.deadline.share(share), earlier={}, is_trial=True)

    def for_teacher(self) -> Self:
        options, deadline = methods[TrainSettings().method].Options(), Deadline(self.deadline.at)
        return replace(self, options=options, distributed=ALONE, deadline=deadline, earlier={})

    def plan(self, dataset: Dataset, settings: TrainSettings, begun: Mapping[str, Any] | None = None) -> Plan:
        kept = self.earlier.get("begun", {})  # Only an untuned run keeps its decoding.
        must_train = self.unpaired is not None or bool(self.earlier and "decoding" not in kept)
        plan = make_plan(dataset, settings, self.options, self.distributed, begun=begun or kept, must_train=must_train)
        check_fits(plan)
        return plan

    def prompted(self, plan: Plan, own: list[Checked] | None = None) -> Plan:
        """Returns the plan with the examples that its LM is to be shown. `own` are the table's texts, if checked."""
        dataset, settings = plan.dataset, plan.settings
        show_download(plan)
        if dataset.base and settings.examples is not None:
            raise SettingError("A model that is trained further keeps its examples.", "Drop --examples or --from.")
        if not (plan.spec.tune == "none" or settings.examples):
            return plan
        if not self.earlier:
            alone = replace(self, distributed=ALONE)
            deadline = Deadline(self.deadline.at).share(PREPARING_SHARE if plan.method_spec.trains else 1)
            choose = partial(prompting, plan, lambda some: alone.plan(dataset, settings, fitting(plan, some)))
            chosen = self.distributed.on_main_process(partial(choose, deadline, own))
            if (begun := fitting(plan, chosen)) != chosen:
                note(f"Only {len(begun['frame']['examples'])} of the examples fit in half of the LM's context.")
            release_memory(self.device)
        else:
            begun = dict(self.earlier.get("begun", {}))
        if plan.method_spec.trains and not dataset.table.is_large:  # It would learn to copy an example's text.
            # A text may have been trimmed, so its row tells it better, unless many rows are the same.
            part = "text" if dataset.few_inputs else "row"
            shown = {each[part] for each in begun.get("frame", {}).get("examples", ())}
            rest = [each for each in dataset.train if not shown & {each.references[0], row_of(dataset, each)}]
            dataset = dataset.with_texts(rest, dataset.valid) if rest else dataset
        with quiet(warnings_too=True):
            return replace(self.plan(dataset, settings, begun), reasons=plan.reasons, choices=plan.choices)

    def run(self, plan: Plan, comparison: Mapping[str, Any] | None = None) -> tuple[Runtime, Report | None]:
        """Returns the model, and the report of its closing scores. `comparison` says which route it is."""
        out, folder, settings, on_main = self.out, self.out.path, plan.settings, self.distributed.on_main_process
        unpaired = read_unpaired(self.unpaired, plan)
        for _, encoder in plan.dataset.columns:
            encoder.check()
        run = _identity(plan, unpaired, self.options) | ({"comparison": comparison} if comparison else {})
        self.distributed.require_equal(
            run["data"], "The processes read different rows.", "Give every machine the same table."
        )
        if folder and out.resume and not out.overwrite and on_main(partial(is_finished, folder)):
            return _load_finished(folder, dict(self.earlier), run, plan), None

        inside = folder and folder / CHECKPOINT
        checkpointer = Checkpointer(inside, run, self.distributed, settings.checkpoint_every, out.resume)
        checkpointer.begin_run()
        prepared = prepare(RunContext(plan, checkpointer, self.deadline, unpaired))
        if not self.is_trial:
            show_plan(plan, prepared)
        closing = SUMMARY_SHARE if settings.summary_rows else SAVING_SHARE
        context = RunContext(plan, checkpointer, self.deadline.share(1 - closing), unpaired)
        with checkpointer.signals:
            with checkpointer.trackers.tracking(settings, folder, self.distributed):
                model = _train(context, prepared, folder)
            model.record["tables"] = dict(self.tables)
            self.save(model, out.overwrite or out.resume)
            checkpointer.remove()
        release_memory(self.device)
        runtime, report = Runtime.of(model, Running(), judging=settings.judging), None
        if settings.summary_rows and self.deadline.left() and not self.is_trial:
            together = replace(runtime, distributed=self.distributed)
            report = score(together, plan.dataset, plan.summary_rows, self.deadline)
            self.save_record(model.record)
        return runtime, report

    def save(self, model: Graft, overwrite: bool) -> None:
        if folder := self.out.path:
            self.distributed.on_main_process(lambda: _save(model, folder, overwrite))

    def save_record(self, record: dict[str, Any]) -> None:
        if folder := self.out.path:
            self.distributed.on_main_process(lambda: save_record(record, folder))


def _identity(plan: Plan, unpaired: Unpaired | None, options: Method.Options) -> dict[str, Any]:
    """Returns what a run that resumes must have in common with this one, and under `begun` what it takes over."""
    dataset, spec = plan.dataset, plan.spec
    settings = plan.settings.model_dump(exclude=FREE_ON_RESUME) | spec.method_options
    settings |= {key: value for own in plan.settings.own.values() for key, value in own.model_dump().items()}
    # Where the rows decide an option's default, the user's value is compared, since the rows are compared anyway.
    settings |= {key: getattr(options, key) for key in plan.method_spec.with_few_inputs}
    settings |= {name: getattr(plan.settings, name) for name in RULES}
    settings |= {"lm": spec.lm, "lm_revision": spec.lm_revision}
    data = dataset.run_digest(*((unpaired.texts, unpaired.sources) if unpaired else ()), trains=spec.tune != "none")
    start = fingerprint(dataset.base.manifest["sha256"]) if dataset.base else spec.lm_stamp
    begun = spec.model_dump(include={"frame": BEGUN_FRAME, "lora_on_mixers": True})
    begun |= {"decoding": spec.decoding.model_dump(include=BEGUN_DECODING)} if spec.tune == "none" else {}
    return {"settings": json.loads(json.dumps(settings, default=str)), "data": data, "start": start, "begun": begun}


def _load_finished(folder: Path, stored: dict[str, Any], run: dict[str, Any], plan: Plan) -> Runtime:
    if not stored:
        raise OutputError(f"{folder} already holds a model.", "Choose another --out, or replace it with --overwrite.")
    # The starting weights are not compared, since the finished run may have overwritten the model in --from.
    require_same_run(stored, {key: run[key] for key in ("settings", "data")}, folder)
    note(f"The run in {folder} is finished, so there is nothing to resume.")
    model = load_model(folder, plan.device)
    if plan.settings.self_contained and not model.self_contained:
        model.self_contained = True
        plan.distributed.on_main_process(lambda: _save(model, folder, overwrite=True))
    return Runtime.of(model, Running(), judging=plan.settings.judging)


def _train(context: RunContext, data: TrainingSet, out: Path | None) -> Graft:
    plan, checkpointer = context.plan, context.checkpointer
    if plan.spec.quantize:  # Memory is short then, and beside such an LM's steps a judge is quick to load again.
        unload_judges()
        release_memory(plan.device)
    with torch.random.fork_rng(devices=[plan.device] if plan.device.type == "cuda" else []):
        torch.manual_seed(plan.settings.seed)
        model = build(plan, data.train)
        try:
            tries = tries_decoding(plan)
            run_stages(model, data, replace(context, deadline=context.deadline.share(1 - tries * TRIALS_SHARE)), tries)
            model = drop_idle_vectors(model, plan, data.valid, context.deadline)
            reason = model.lm.quantize and choose_rounding(model, plan, data.valid, context.deadline)
            trials = tries and context.deadline.left() and try_decoding(model, plan, context.deadline)
        except (KeyboardInterrupt, SystemExit):
            if out and checkpointer.stopped_at and not plan.distributed.rank:
                _save_stopped(_finished(model, context, data), out, checkpointer.stopped_at, plan.dataset)
            raise
        model = _finished(model if model.lm.quantize == model.spec.quantize else unrounded(model, plan), context, data)
        model.record |= {"why_rounded": reason} if reason else {}
        model.record |= {"decoding_trials": trials} if trials else {}
        return model


def _finished(model: Graft, context: RunContext, data: TrainingSet) -> Graft:
    settings, checkpointer = context.plan.settings, context.checkpointer
    if model.lm.tuned and settings.dtype != "auto":
        for weight in model.lm.parameters():
            weight.data = weight.data.to(getattr(torch, settings.dtype))
    model.self_contained = settings.self_contained
    model.record = {
        "settings": json.loads(json.dumps(settings.model_dump(), default=str)),
        "schedule": asdict(data.schedule),
        "stages": checkpointer.measured,
        "run": checkpointer.run,
        "seconds": checkpointer.seconds,
        "train_rows": len(data.train),
        "valid_rows": len(data.valid),
        "lean": context.plan.tuning.is_lean,
    }
    return model


def _save_stopped(model: Graft, out: Path, step: int, dataset: Dataset) -> None:
    """A finished model that the run was to replace stays, and so does the one that it started from."""
    is_start = dataset.base and dataset.base.folder.resolve() == out.resolve()
    if is_start or ((out / MANIFEST).is_file() and not is_stopped(out)):
        return note(f"{out} keeps its earlier model until this run has finished.")
    model.record["stopped_at"] = step
    try:
        save_model(model, out, overwrite=True, self_contained=model.self_contained)
    except GraftError as error:
        return warn(str(error))
    note(f"Meanwhile {out} can be used, with the weights of step {step}.")


def _save(model: Graft, out: Path, overwrite: bool) -> None:
    """The folder or its disk may have filled up during training. The model then goes to a temporary folder."""
    save = partial(save_model, model, self_contained=model.self_contained)
    try:
        save(out, overwrite)
    except GraftError as error:
        try:
            save(rescue := Path(tempfile.mkdtemp(prefix="graftlm-")), False)
        except (GraftError, OSError):
            raise error from None
        fix = f"{error.fix} The trained model is in {rescue} instead: move it from there."
        raise OutputError(error.fault, fix.strip(), error.code) from error
    note(f"Saved the model to {out}.")

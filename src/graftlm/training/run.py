"""A training run from start to end. What it prints of its plan and its scores is in `printing`."""

import json
import os
import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from graftlm.config.rules import RULES
from graftlm.config.settings import Running, TrainSettings
from graftlm.core import views
from graftlm.core.cells import fingerprint
from graftlm.core.distributed import init_distributed
from graftlm.core.errors import GraftError, OutputError
from graftlm.core.hardware import choose_device, memory_advice, release_memory
from graftlm.core.messages import note, warn
from graftlm.core.paths import user_path
from graftlm.engine.backend import Runtime
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import metric_inputs
from graftlm.evaluation.report import BASIC, Report
from graftlm.methods.base import Method
from graftlm.model.graft import Graft
from graftlm.storage.folder import (
    CHECKPOINT,
    MANIFEST,
    check_run_destination,
    checkpoint_manifests,
    is_finished,
    is_stopped,
    locked,
    read_manifest,
)
from graftlm.storage.models import load_model, save_model, save_record
from graftlm.tables.examples import Example, merge_equal
from graftlm.tables.io.sources.find import names_in
from graftlm.tables.table import Table
from graftlm.training.clock import FEWEST_VALID, SAVING_SHARE, SUMMARY_SHARE, Deadline
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.lexicons import TEXT_CHARACTERS
from graftlm.training.loop.checkpointer import Checkpointer, require_same_run
from graftlm.training.loop.stages import prepare, run_stages
from graftlm.training.loop.trackers import check_trackers
from graftlm.training.plan import Plan, build, make_plan
from graftlm.training.plan.memory import check_fits
from graftlm.training.prepare.base import RunContext, TrainingSet, Unpaired, read_unpaired
from graftlm.training.printing import show_plan, show_scores
from graftlm.training.rounding import choose_rounding, unrounded
from graftlm.training.vectors import drop_idle_vectors
from graftlm.verdict.judges.panel import unload_judges

# These settings may change when a run resumes.
FREE_ON_RESUME = {
    *("device", "micro_batch_tokens", "gradient_checkpointing", "shard", "checkpoint_every"),
    *("self_contained", "summary_rows", "log_with", "log_dir", "media", "minutes", "judge", "judge_url"),
    "teacher_url",
}
# Unless these are given, a run that resumes takes them from its start, since their defaults may be others by then.
KEPT_ON_RESUME = ("lm", "chat", "lean", "for_facts", "perceive", "quantize")
LESS_MEMORY = (
    "Try --set micro_batch_tokens=512, --set gradient_checkpointing=true, --tune lora, --set lm_bits=4, "
    "lower limits on tokens, or a smaller --lm."
)


@dataclass(frozen=True)
class RunFolder:
    """Where a run keeps its checkpoint and its model, and what it may do with those that are there."""

    path: Path | None = None
    overwrite: bool = False
    resume: bool = False


def run_training(
    data: Any,
    valid: Any,
    unpaired: Any,
    settings: TrainSettings,
    options: Method.Options,
    out: RunFolder,
    table: Table | None = None,
) -> Runtime:
    """`table` is `data`, if that is open already."""
    device, folder = choose_device(settings.device), out.path
    check_trackers(settings)
    distributed = init_distributed(device)
    deadline, on_main = Deadline.after(settings.minutes, distributed), distributed.on_main_process
    goes_on = out.resume and not out.overwrite
    with distributed.running(device), memory_advice(LESS_MEMORY), ExitStack() as stack:
        if folder:
            on_main(lambda: stack.enter_context(locked(folder)))
            on_main(lambda: check_run_destination(folder, out.overwrite or out.resume))
        earlier = on_main(partial(_earlier_run, folder)) if folder and goes_on else {}
        settings = _as_started(settings, earlier.get("settings", {}))
        dataset = read_dataset(data, valid, settings, table)
        for doubt in dataset.schema.doubts:
            warn(doubt)
        dataset.report(settings)
        check_fits(plan := make_plan(dataset, settings, options, distributed, begun=earlier.get("begun")))
        unpaired = read_unpaired(unpaired, plan)
        for _, encoder in plan.dataset.columns:
            encoder.check()
        run = _identity(plan, unpaired, options)
        distributed.require_equal(
            run["data"], "The processes read different rows.", "Give every machine the same table."
        )
        if folder and goes_on and on_main(partial(is_finished, folder)):
            return _load_finished(folder, earlier, run, plan)

        inside = folder and folder / CHECKPOINT
        checkpointer = Checkpointer(inside, run, distributed, settings.checkpoint_every, out.resume)
        checkpointer.begin_run()
        show_plan(plan, prepared := prepare(RunContext(plan, checkpointer, deadline, unpaired)))
        closing = SUMMARY_SHARE if settings.summary_rows else SAVING_SHARE
        context = RunContext(plan, checkpointer, deadline.share(1 - closing), unpaired)
        with checkpointer.signals:
            with checkpointer.trackers.tracking(settings, folder, distributed):
                model = _train(context, prepared, folder)
            model.record["tables"] = {"data": _paths(data), "valid": _paths(valid)}
            if folder:
                on_main(lambda: _save(model, folder, out.overwrite or out.resume))
                checkpointer.remove()
        release_memory(device)
        runtime = Runtime.of(model, Running(), judging=settings.judging)
        if settings.summary_rows and deadline.left():
            _score(replace(runtime, distributed=distributed), dataset, plan.summary_rows, deadline)
            if folder:
                on_main(lambda: save_record(model, folder))
    return runtime


def _paths(data: Any) -> list[str]:
    """Returns a table's files or folder on this machine, where export looks for them. An address may hold a secret."""
    paths = list(map(user_path, names_in(data)))
    return [str(path.absolute()) for path in paths] if all(map(os.path.exists, paths)) else []


def _earlier_run(folder: Path) -> dict[str, Any]:
    """Returns the `_identity` of the run in the folder, if there is one."""
    if manifests := checkpoint_manifests(folder):
        return read_manifest(manifests[0].parent).get("run", {})
    return read_manifest(folder)["training"].get("run", {}) if is_finished(folder) else {}


def _as_started(settings: TrainSettings, started: dict[str, Any]) -> TrainSettings:
    """A run goes on with the defaults of its start, and recognises in its table only what it did then."""
    kept = {key: started[key] for key in KEPT_ON_RESUME if key in started and key not in settings.model_fields_set}
    return settings.replace(as_is=[*settings.as_is, *started["as_is"]], **kept) if started else settings


def _identity(plan: Plan, unpaired: Unpaired | None, options: Method.Options) -> dict[str, Any]:
    """Returns what a run that resumes must have in common with this one, and under `begun` what it takes over."""
    dataset, spec = plan.dataset, plan.spec
    settings = plan.settings.model_dump(exclude=FREE_ON_RESUME) | spec.method_options
    settings |= {key: value for own in plan.settings.own.values() for key, value in own.model_dump().items()}
    # Where the rows decide an option's default, the user's value is compared, since the rows are compared anyway.
    settings |= {key: getattr(options, key) for key in plan.method_spec.with_few_inputs}
    settings |= {name: getattr(plan.settings, name) for name in RULES}
    settings |= {"lm": spec.lm, "lm_revision": spec.lm_revision}
    data = dataset.run_digest(unpaired.texts, unpaired.sources) if unpaired else dataset.run_digest()
    start = fingerprint(dataset.base.manifest["sha256"]) if dataset.base else spec.lm_stamp
    begun = spec.model_dump(include={"frame": {"opening", "cue", "lead", "around_answer"}, "lora_on_mixers": True})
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
            run_stages(model, data, context)
            model = drop_idle_vectors(model, plan, data.valid, context.deadline)
            reason = model.lm.quantize and choose_rounding(model, plan, data.valid, context.deadline)
        except (KeyboardInterrupt, SystemExit):
            if out and checkpointer.stopped_at and not plan.distributed.rank:
                _save_stopped(_finished(model, context, data), out, checkpointer.stopped_at, plan.dataset)
            raise
        model = _finished(model if model.lm.quantize == model.spec.quantize else unrounded(model, plan), context, data)
        model.record |= {"why_rounded": reason} if reason else {}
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


def _score(runtime: Runtime, dataset: Dataset, rows: int, deadline: Deadline) -> None:
    """Adds the closing scores to the model's record, on as many of the `rows` as there is time for."""
    model, part = runtime.model, "validation" if dataset.valid else "training"
    examples, names = dataset.valid or views.sample(dataset.train), list(BASIC)
    if is_untuned := model.spec.tune == "none" or not dataset.train:
        names.remove("input_use")
    if is_untuned and dataset.has_few_texts and dataset.codec.is_bare:  # So few texts can show nothing of the model.
        part, names = "new" if dataset.unwritten else "training", []
        examples = views.sample(dataset.unwritten or dataset.rows)
    examples = examples if dataset.few_inputs else list(merge_equal(examples))
    sample = random.Random(0).sample(examples, min(len(examples), rows))
    sample = [replace(item, references=[text[:TEXT_CHARACTERS] for text in item.references]) for item in sample]
    names += ["passed", "score"] if model.spec.decoding.steer or is_untuned else []

    def score(examples: Sequence[Example]) -> Report:
        return evaluate(runtime, examples, names, model.spec.decoding, metric_inputs(model.columns, examples))

    if len(timely := deadline.most(sample, score, 2)) < min(len(sample), FEWEST_VALID):
        return note("There is no time left for the closing scores. `graftlm evaluate` gives them.")
    report = score(timely)
    model.record["scores"] = {"data": part, "examples": len(timely), "metrics": report["metrics"]}
    model.record["scores"]["intervals"] = report["intervals"]["metrics"]
    show_scores(report, part)

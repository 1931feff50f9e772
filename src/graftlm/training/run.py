"""A training run from start to end, with what it reports before and after."""

import json
import os
import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from graftlm.config.released import released_as_is
from graftlm.config.rules import RULES
from graftlm.config.settings import RECOGNISED, Running, TrainSettings
from graftlm.core import views
from graftlm.core.cells import Digest, fingerprint
from graftlm.core.distributed import init_distributed
from graftlm.core.errors import GraftError
from graftlm.core.hardware import choose_device, memory_advice
from graftlm.core.messages import note, show_lines, warn
from graftlm.core.paths import user_path
from graftlm.engine.backend import Runtime
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import metric_inputs
from graftlm.evaluation.report import BASIC, Report, summarise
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
from graftlm.tables.examples import Example, merge_equal, rows_digest
from graftlm.tables.io.sources.find import names_in
from graftlm.training.clock import FEWEST_VALID, SAVING_SHARE, SUMMARY_SHARE, Deadline
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.inspect.example import example_of, format_example
from graftlm.training.lexicons import TEXT_CHARACTERS
from graftlm.training.loop.checkpointer import Checkpointer, require_same_run
from graftlm.training.loop.stages import prepare, run_stages
from graftlm.training.loop.trackers import check_trackers
from graftlm.training.memory import check_fits, fit_memory
from graftlm.training.plan import Plan, build, make_plan
from graftlm.training.prepare.base import RunContext, TrainingSet, Unpaired, read_unpaired
from graftlm.training.rule_breaks import format_breaks, rule_breaks
from graftlm.training.vectors import drop_idle_vectors

# These settings may change when a run resumes.
FREE_ON_RESUME = {
    *("device", "micro_batch_tokens", "gradient_checkpointing", "shard", "checkpoint_every"),
    *("self_contained", "summary_rows", "log_with", "log_dir", "media", "minutes", "judge", "judge_url"),
}
# What a run had if it started before these settings existed.
BEFORE_THEY_EXISTED = {"as_is": ["all"]} | dict.fromkeys(
    ("for_facts", "lora_experts", "perceive", "whole_cue", "lean"), False
)
LESS_MEMORY = (
    "Try --set micro_batch_tokens=512, --set gradient_checkpointing=true, --tune lora, --set lm_bits=4, "
    "lower limits on tokens, or a smaller --lm."
)


@dataclass(frozen=True)
class Destination:
    folder: Path | None
    overwrite: bool
    resume: bool


def run_training(
    data: Any, valid: Any, unpaired: Any, settings: TrainSettings, options: Method.Options, out: Destination
) -> Runtime:
    device, folder = choose_device(settings.device), out.folder
    check_trackers(settings)
    distributed = init_distributed(device)
    deadline = Deadline.after(settings.minutes, distributed)
    with distributed.running(device), memory_advice(LESS_MEMORY), ExitStack() as stack:
        if folder:
            distributed.on_main_process(lambda: stack.enter_context(locked(folder)))
            distributed.on_main_process(lambda: check_run_destination(folder, out.overwrite or out.resume))
            settings = distributed.on_main_process(partial(_as_started, settings, out))
        dataset = read_dataset(data, valid, settings)
        for doubt in dataset.schema.doubts:
            warn(doubt)
        dataset.parsed.report(dataset.table, dataset.schema.target, settings.skip_broken)
        plan = make_plan(dataset, settings, options, distributed)
        check_fits(plan, device)
        plan = fit_memory(plan, device)
        unpaired_rows = read_unpaired(unpaired, plan)
        for _, encoder in dataset.columns:
            encoder.check()
        run = _identity(plan, unpaired_rows, options)
        distributed.require_equal(run["data"], "The processes read different rows. Give every machine the same table.")
        if folder and out.resume and not out.overwrite and distributed.on_main_process(partial(is_finished, folder)):
            return _load_finished(folder, run, plan, device)
        inside = folder and folder / CHECKPOINT
        checkpointer = Checkpointer(inside, run, distributed, settings.checkpoint_every, out.resume)
        checkpointer.begin_run()
        context = RunContext(plan, checkpointer, deadline, unpaired_rows)
        prepared = prepare(context)
        context = replace(
            context, deadline=deadline.share(1 - (SUMMARY_SHARE if settings.summary_rows else SAVING_SHARE))
        )
        _print_plan(plan, prepared, device)
        with checkpointer.signals:
            with checkpointer.trackers.tracking(settings, folder, distributed):
                runtime = _train(context, prepared, device, folder)
            runtime.model.record["tables"] = {"data": _paths(data), "valid": _paths(valid)}
            if folder:
                distributed.on_main_process(lambda: _save(runtime.model, folder, out.overwrite or out.resume))
                checkpointer.remove()
        if settings.summary_rows and deadline.left():
            _print_scores(replace(runtime, distributed=distributed), dataset, settings.summary_rows, deadline)
            if folder:
                distributed.on_main_process(lambda: save_record(runtime.model, folder))
    return runtime


def _paths(data: Any) -> list[str]:
    """Returns a table's files or folder on this machine, where export looks for them. An address may hold a secret."""
    paths = list(map(user_path, names_in(data)))
    return [str(path.absolute()) for path in paths] if all(map(os.path.exists, paths)) else []


def _as_started(settings: TrainSettings, out: Destination) -> TrainSettings:
    """A run goes on without the defaults that are newer than its start, however often it is resumed."""
    if not out.folder or not out.resume or out.overwrite:
        return settings
    if manifests := checkpoint_manifests(out.folder):
        record = manifest = read_manifest(manifests[0].parent)
    elif is_finished(out.folder):
        record = (manifest := read_manifest(out.folder)).get("training", {})
    else:
        return settings
    started = BEFORE_THEY_EXISTED | record.get("run", {}).get("settings", {})
    kept = {key: started[key] for key in (*BEFORE_THEY_EXISTED, "lm", "chat") if key in started}
    settings = settings.replace(**kept | settings.explicit())
    # It also reads its table as it did, without what only later releases recognise.
    as_is = RECOGNISED if manifest["format_version"] < 6 else started["as_is"]
    return settings.replace(as_is=[*settings.as_is, *(name for name in as_is if not released_as_is([name]))])


def _train(context: RunContext, data: TrainingSet, device: torch.device, out: Path | None) -> Runtime:
    plan, checkpointer, settings = context.plan, context.checkpointer, context.plan.settings
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        model = build(plan, device, data.train)
        try:
            run_stages(model, data, context)
        except (KeyboardInterrupt, SystemExit):
            if out and checkpointer.stopped_at and not plan.distributed.rank:
                _finish(model, plan, data, checkpointer)
                is_start = bool(plan.dataset.base and plan.dataset.base.folder.resolve() == out.resolve())
                _save_stopped(model, out, checkpointer.stopped_at, is_start)
            raise
        model = drop_idle_vectors(model, plan, data.valid, context.deadline)
    _finish(model, plan, data, checkpointer)
    return Runtime.of(model, Running(), judging=settings.judging)


def _save_stopped(model: Graft, out: Path, step: int, is_start: bool) -> None:
    """A finished model that the run was to replace stays, and so does the one that it started from."""
    if is_start or ((out / MANIFEST).is_file() and not is_stopped(out)):
        return note(f"{out} keeps its earlier model until this run has finished.")
    model.record["stopped_at"] = step
    try:
        save_model(model, out, overwrite=True, self_contained=model.self_contained)
    except GraftError as error:
        return warn(str(error))
    note(f"Meanwhile {out} can be used, with the weights of step {step}.")


def _finish(model: Graft, plan: Plan, data: TrainingSet, checkpointer: Checkpointer) -> None:
    settings = plan.settings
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
        "lean": plan.is_lean,
    }


def _identity(plan: Plan, unpaired: Unpaired | None, options: Method.Options) -> dict[str, Any]:
    """Returns what a run that resumes must have in common with this one."""
    dataset, spec = plan.dataset, plan.spec
    settings = plan.settings.model_dump(exclude=FREE_ON_RESUME) | spec.method_options
    # Where the rows decide an option's default, the user's value is compared, since the rows are compared anyway.
    settings |= {key: getattr(options, key) for key in plan.method_spec.with_few_inputs}
    settings |= {"lm": spec.lm, "lm_revision": spec.lm_revision} | {
        name: getattr(plan.settings, name) for name in RULES
    }
    rows = [dataset.digest, Digest(rows_digest(dataset.valid))]
    data = fingerprint([rows, [unpaired.texts, unpaired.sources] if unpaired else []])
    start = fingerprint(dataset.base.manifest["sha256"]) if dataset.base else spec.lm_stamp
    return {"settings": json.loads(json.dumps(settings, default=str)), "data": data, "start": start}


def _load_finished(folder: Path, run: dict[str, Any], plan: Plan, device: torch.device) -> Runtime:
    if (stored := read_manifest(folder).get("training", {}).get("run")) is None:
        raise GraftError(f"{folder} already holds a model. Choose another --out, or replace it with --overwrite.")
    # The starting weights are not compared, since the finished run may have overwritten the model in --from.
    require_same_run(stored, {key: run[key] for key in ("settings", "data")}, folder)
    note(f"The run in {folder} is finished, so there is nothing to resume.")
    model = load_model(folder, device)
    if plan.settings.self_contained and not model.self_contained:
        model.self_contained = True
        plan.distributed.on_main_process(lambda: _save(model, folder, overwrite=True))
    return Runtime.of(model, Running(), judging=plan.settings.judging)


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
        raise GraftError(f"{error} The trained model is in {rescue} instead: move it from there.") from error
    note(f"Saved the model to {out}.")


def _print_plan(plan: Plan, data: TrainingSet, device: torch.device) -> None:
    dataset, settings, schedule, processes = plan.dataset, plan.settings, data.schedule, plan.distributed.world_size
    for name, text in dataset.described.items():
        note(f"Target {name!r}: {text}.")
    for name, (kind, reason) in dataset.schema.inputs.items():
        note(f"Input {name!r}: {kind} ({reason})")
    left_out = dataset.schema.left_out
    for reason in dict.fromkeys(left_out.values()):
        note(f"Left out {', '.join(repr(name) for name in left_out if left_out[name] == reason)}: {reason}.")
    for remark in ["--kind COL:KIND makes a column an input."] * bool(left_out) + dataset.remarks:
        note(remark)
    plan.train.preprocessor.report_cuts(chain(data.train.cut(), data.valid))
    if not settings.strip_html and dataset.has_html:
        note("The targets hold HTML, which the model will learn to write. --strip-html removes it.")
    if dataset.base:
        before = dataset.base.columns().labels
        new = sum(len(labels) - len(before[name]) for name, labels in dataset.columns.labels.items())
        note(f"Training on from {settings.from_}" + f", with {new} new label(s)" * bool(new))
    if processes > schedule.batch_size:
        warn(f"A batch of {schedule.batch_size} leaves some of {processes} processes idle. Raise --batch-size.")
    if not data.valid and settings.valid_share:
        warn("There are too few distinct rows to hold any out, so nothing checks for overfitting. --valid adds some.")
    precision = str(plan.compute_dtype(device)).removeprefix("torch.")
    if precision == "float32" and plan.spec.tune != "full" and plan.spec.dtype != "auto":
        precision = plan.spec.dtype
    hardware = f"{device}, {precision}" + f"; {processes} processes" * (processes > 1)
    for choice in plan.choices:
        note(choice)
    why = f" ({plan.lm_reason})" * (not plan.lm_reason.startswith("as "))
    note(f"Method {settings.method} on {settings.lm}{why}; tune {plan.spec.tune} ({plan.tune_reason}); {hardware}")
    rate = schedule.new_lr if plan.spec.tune == "frozen" else schedule.lr
    budget = f"{schedule.steps} steps of {schedule.batch_size} ({schedule.epochs:.3g} epochs) at the rate {rate:.2g}"
    budget += f", or as many as fit {settings.minutes:g} min" if settings.minutes else ""
    rows = f"{len(data.train)} training and {len(data.valid)} validation rows"
    note(f"{rows}; {budget if plan.method_spec.trains else 'nothing trains'}")
    lexicons = {"A text" if plan.spec.codec.is_bare else repr(name): each for name, each in plan.spec.lexicons.items()}
    for what, required in ((what, each.must_state) for what, each in lexicons.items() if each.must_state):
        note(f"{what} must state {', '.join(map(repr, required))}. --must-state names other columns.")
    for line in format_breaks(rule_breaks(plan.spec, dataset.columns, dataset.parsed.examples)):
        note(line)
    changed = plan.spec.decoding.model_dump(exclude_defaults=True)
    note("Decoding defaults: " + ", ".join(f"{key} {value}" for key, value in changed.items()))
    if example := example_of(plan, data.train[0]):
        show_lines(format_example(example))


def _print_scores(runtime: Runtime, dataset: Dataset, rows: int, deadline: Deadline) -> None:
    model = runtime.model
    examples = dataset.valid or views.sample(dataset.train)
    examples = examples if dataset.few_inputs else list(merge_equal(examples))
    sample = random.Random(0).sample(examples, min(len(examples), rows))
    sample = [replace(item, references=[text[:TEXT_CHARACTERS] for text in item.references]) for item in sample]
    names, part = (
        [*BASIC, *["passed", "score"] * model.spec.decoding.steer],
        "validation" if dataset.valid else "training",
    )

    def score(examples: Sequence[Example]) -> Report:
        inputs = metric_inputs(model.columns, examples)
        return evaluate(runtime, examples, names, model.spec.decoding, inputs)

    fewest, sample = min(len(sample), FEWEST_VALID), list(deadline.most(sample, score, 2))
    if len(sample) < fewest:
        return note("There is no time left for the closing scores. `graftlm evaluate` gives them.")
    report = score(sample)
    model.record["scores"] = {"data": part, "examples": len(sample), "metrics": report["metrics"]}
    model.record["scores"]["intervals"] = report["intervals"]["metrics"]
    note(f"On {part} data: {summarise(report)}")
    for message in report["warnings"]:
        warn(message)
    if "passed" in names:
        note(f"{round(report['metrics']['passed'] * len(sample) / 100)} of {len(sample)} {part} texts pass.")

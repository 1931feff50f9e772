"""A training run from start to end, with what it reports before and after."""

import json
import random
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.running import Running
from graftlm.config.training import TrainSettings
from graftlm.core import views
from graftlm.core.cells import Digest, fingerprint
from graftlm.core.console import note, warn
from graftlm.core.distributed import init_distributed, team, working_as
from graftlm.core.errors import GraftError
from graftlm.core.hardware import choose_device, memory_advice
from graftlm.data.examples import merge_equal, rows_digest
from graftlm.data.markup import has_html
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import metric_inputs
from graftlm.evaluation.report import BASIC, summarise
from graftlm.inference.backend import Runtime
from graftlm.methods.base import Method
from graftlm.storage.checkpoints import Checkpoint, require_same_run
from graftlm.storage.folder import check_run_destination, is_finished, locked, read_manifest
from graftlm.storage.models import load_model, save_model
from graftlm.training.checkpointer import Checkpointer, Signals
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, build, make_plan
from graftlm.training.stages import run_stages
from graftlm.training.stages.back_translation import Unpaired, read_unpaired
from graftlm.training.step import training_dtype
from graftlm.training.trackers import check_trackers, tracking

FREE_ON_RESUME = {
    *("device", "micro_batch_tokens", "gradient_checkpointing", "shard", "checkpoint_every"),
    *("self_contained", "summary_rows", "log_with", "log_dir"),
}
LESS_MEMORY = (
    "Try --set micro_batch_tokens=512, --set gradient_checkpointing=true, --tune lora, --set lm_bits=4, "
    "lower limits on tokens, or a smaller --lm."
)


@dataclass(frozen=True)
class Destination:
    folder: Path | None
    overwrite: bool
    resume: bool


@dataclass(frozen=True)
class Trained:
    runtime: Runtime
    record: dict[str, Any]  # How the model was trained, as its folder stores it.
    self_contained: bool


def run_training(
    data: Any, valid: Any, unpaired: Any, settings: TrainSettings, options: Method.Options, out: Destination
) -> Trained:
    device = choose_device(settings.device)
    check_trackers(settings)
    with working_as(init_distributed(device)), memory_advice(LESS_MEMORY), ExitStack() as stack:
        if folder := out.folder:
            team().on_main_process(lambda: stack.enter_context(locked(folder)))
            team().on_main_process(lambda: check_run_destination(folder, out.overwrite, out.resume))
        dataset = read_dataset(data, valid, settings)
        dataset.labelled.report(dataset.table, dataset.schema.target, settings.skip_broken)
        plan = make_plan(dataset, settings, options)
        extra = read_unpaired(unpaired, dataset, settings, plan.method_spec)
        for _, encoder in dataset.columns:
            encoder.check()
        run = _identity(dataset, extra, plan, settings, options)
        team().require_equal(run["data"], "The processes read different rows. Give every machine the same table.")
        if folder and out.resume and not out.overwrite and team().on_main_process(partial(is_finished, folder)):
            return _finished(folder, run, device, settings.self_contained)
        checkpoint = Checkpoint.inside(folder, run, out.resume)
        announce(dataset, plan, settings, device)
        with Signals() as signals:
            with tracking(settings, folder) as trackers:
                checkpointer = Checkpointer(
                    checkpoint, settings.checkpoint_every, signals, trackers, resumes=out.resume
                )
                trained = _train(dataset, extra, plan, settings, device, checkpointer)
            if folder:
                _save(trained, folder, out.overwrite or out.resume)
                checkpoint.remove()
        if settings.summary_rows:
            sum_up(replace(trained.runtime, distributed=team()), dataset, settings.summary_rows)
    return trained


def _train(
    dataset: Dataset,
    extra: Unpaired | None,
    plan: Plan,
    settings: TrainSettings,
    device: torch.device,
    checkpointer: Checkpointer,
) -> Trained:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        model = build(dataset, plan, settings, device)
        stages = run_stages(model, plan, settings, checkpointer, extra)
    if model.lm.tuned and settings.dtype != "auto":
        for weight in model.lm.parameters():
            weight.data = weight.data.to(getattr(torch, settings.dtype))
    record = {
        "settings": json.loads(json.dumps(settings.model_dump(), default=str)),
        "schedule": asdict(plan.schedule),
        "stages": stages,
        "run": checkpointer.checkpoint.run,
        "seconds": checkpointer.checkpoint.seconds,
        "train_rows": len(plan.train),
        "valid_rows": len(plan.valid),
    }
    return Trained(Runtime.of(model, Running()), record, settings.self_contained)


def _identity(
    dataset: Dataset, unpaired: Unpaired | None, plan: Plan, settings: TrainSettings, options: Method.Options
) -> dict[str, Any]:
    """What a run that resumes must have in common with this one."""
    shaping = settings.model_dump(exclude=FREE_ON_RESUME) | plan.spec.method_options
    shaping |= {
        key: getattr(options, key) for key in plan.method_spec.with_few_inputs
    }  # as given: the rows decide the rest
    shaping |= {"lm": plan.spec.lm, "lm_revision": plan.spec.lm_revision}
    rows = [dataset.digest, Digest(rows_digest(dataset.valid))]
    data = fingerprint([rows, [unpaired.texts, unpaired.sources] if unpaired else []])
    start = dataset.base.digest if dataset.base else plan.spec.lm_stamp
    return {"settings": json.loads(json.dumps(shaping, default=str)), "data": data, "start": start}


def _finished(folder: Path, run: dict[str, Any], device: torch.device, self_contained: bool) -> Trained:
    if (stored := read_manifest(folder).get("training", {}).get("run")) is None:
        raise GraftError(f"{folder} already holds a model. Choose another --out, or replace it with --overwrite.")
    require_same_run(stored, {key: run[key] for key in ("settings", "data")}, folder)  # it may have replaced its start
    note(f"The run in {folder} is finished, so there is nothing to resume.")
    model, manifest = load_model(folder, device)
    trained = Trained(Runtime.of(model, Running()), manifest["training"], self_contained or manifest["self_contained"])
    if self_contained and not manifest["self_contained"]:
        _save(trained, folder, overwrite=True)
    return trained


def _save(trained: Trained, out: Path, overwrite: bool) -> None:
    team().on_main_process(lambda: _save_somewhere(trained, out, overwrite))
    note(f"Saved the model to {out}.")


def _save_somewhere(trained: Trained, out: Path, overwrite: bool) -> None:
    """The folder or its disk may have filled up during training, which must not lose the run."""
    save = partial(save_model, trained.runtime.model, trained.record, self_contained=trained.self_contained)
    try:
        save(out, overwrite)
    except GraftError as error:
        try:
            save(rescue := Path(tempfile.mkdtemp(prefix="graftlm-")), False)
        except (GraftError, OSError):
            raise error from None
        raise GraftError(f"{error} The trained model is in {rescue} instead: move it from there.") from error


def announce(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> None:
    for column in dataset.schema.inputs:
        note(f"Input {column.name!r}: {column.kind} ({column.reason})")
    left_out = dataset.schema.left_out
    for reason in dict.fromkeys(left_out.values()):
        names = ", ".join(repr(name) for name in left_out if left_out[name] == reason)
        note(f"Left out {names}: {reason}. --kind COL:KIND makes a column an input.")
    plan.preprocessor.report_cuts(chain(plan.train.cut(), plan.valid))
    if not settings.strip_html and any(has_html(item.references[0]) for item in dataset.train[:200]):
        note("The targets hold HTML, which the model will learn to write. --strip-html removes it.")
    if dataset.base:
        before = dataset.base.columns().labels
        new = sum(len(own) - len(before[name]) for name, own in dataset.columns.labels.items())
        note(f"Training on from {settings.from_}" + f", with {new} new label(s)" * bool(new))
    if (count := team().world_size) > plan.schedule.batch_size:
        warn(f"A batch of {plan.schedule.batch_size} leaves some of {count} processes idle. Raise --batch-size.")
    if not plan.valid and settings.valid_share:
        warn("There are too few distinct rows to hold any out, so nothing checks for overfitting. --valid adds some.")
    schedule, decoding = plan.schedule, plan.spec.decoding.model_dump()
    precision = str(training_dtype(settings, device)).removeprefix("torch.")
    if precision == "float32" and plan.spec.tune != "full" and plan.spec.dtype != "auto":
        precision = plan.spec.dtype
    note(
        f"Method {settings.method} on {settings.lm}; tune {plan.spec.tune} ({plan.tune_reason}); {device}, {precision}"
        + f"; {team().world_size} processes" * (team().world_size > 1)
    )
    rate = schedule.new_lr if plan.spec.tune == "frozen" else schedule.lr
    budget = f"{schedule.steps} steps of {schedule.batch_size} ({schedule.epochs:.3g} epochs) at the rate {rate:.2g}"
    note(
        f"{len(plan.train)} training and {len(plan.valid)} validation rows; "
        + (budget if plan.method_spec.trains else "nothing trains")
    )
    changed = [f"{key} {value}" for key, value in decoding.items() if value != getattr(Decoding(), key)]
    note(f"Decoding defaults: {', '.join(changed)}")


def sum_up(runtime: Runtime, dataset: Dataset, rows: int) -> None:
    model = runtime.model
    examples = dataset.valid or views.sample(dataset.train)
    examples = examples if dataset.few_inputs else merge_equal(examples)
    sample = random.Random(0).sample(examples, min(len(examples), rows))
    report = evaluate(
        runtime, sample, BASIC, model.spec.decoding, metric_inputs(model.columns, sample, model.spec.frame.prompt)
    )
    note(f"On {'validation' if dataset.valid else 'training'} data: {summarise(report)}")
    for message in report["warnings"]:
        warn(message)

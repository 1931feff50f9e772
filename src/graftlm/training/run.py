"""A training run from start to end."""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from graftlm.config.running import Running
from graftlm.config.training import TrainSettings
from graftlm.core.cells import Digest, fingerprint
from graftlm.core.console import note
from graftlm.core.distributed import launched_team, team, working_as
from graftlm.core.errors import GraftError
from graftlm.core.hardware import choose_device, memory_advice
from graftlm.data.examples import rows_digest
from graftlm.inference.backend import Runtime
from graftlm.methods.base import Method
from graftlm.storage.checkpoints import Checkpoint, require_same_run
from graftlm.storage.folder import check_run_destination, is_finished, locked, read_manifest
from graftlm.storage.models import load_model, save_model
from graftlm.training.announce import announce, sum_up
from graftlm.training.building import build
from graftlm.training.checkpointer import Checkpointer, Signals
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, make_plan
from graftlm.training.stages import run_stages
from graftlm.training.trackers import check_trackers, tracking
from graftlm.training.unpaired import Unpaired, read_unpaired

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
    with working_as(launched_team(device)), memory_advice(LESS_MEMORY), ExitStack() as stack:
        if folder := out.folder:
            team().first(lambda: stack.enter_context(locked(folder)))
            team().first(lambda: check_run_destination(folder, out.overwrite, out.resume))
        dataset = read_dataset(data, valid, settings)
        dataset.labelled.report(dataset.table, dataset.schema.target, settings.skip_broken)
        plan = make_plan(dataset, settings, options)
        extra = read_unpaired(unpaired, dataset, settings, plan.method_spec)
        for _, encoder in dataset.columns:
            encoder.check()
        run = _identity(dataset, extra, plan, settings, options)
        team().agree(run["data"], "The processes read different rows. Give every machine the same table.")
        if folder and out.resume and not out.overwrite and team().first(partial(is_finished, folder)):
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
    team().first(lambda: _save_somewhere(trained, out, overwrite))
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

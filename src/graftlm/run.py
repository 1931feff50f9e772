"""A training run from start to end, and what it tells the user on the way."""

import json
import random
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings
from graftlm.core.console import note, warn
from graftlm.core.hardware import choose_device, memory_advice
from graftlm.data.examples import merge_equal
from graftlm.data.markup import has_html
from graftlm.errors import GraftError
from graftlm.evaluation.evaluate import DEFAULT, evaluate
from graftlm.evaluation.summary import SUMMARY_EXAMPLES, summarise
from graftlm.generator import Generator
from graftlm.methods.base import Method
from graftlm.model.graft import Graft
from graftlm.stages import run_stages
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, make_plan
from graftlm.training.update import one_process, training_dtype

LESS_MEMORY = "Try --set micro_batch_tokens=1024, --set gradient_checkpointing=true, --tune lora, or a smaller --lm."


def run_training(
    data: Any, valid: Any, settings: TrainSettings, options: Method.Options, out: Path | None, overwrite: bool
) -> Generator:
    device = choose_device(settings.device)
    with one_process(), memory_advice(LESS_MEMORY):
        dataset = read_dataset(data, valid, settings)
        dataset.labelled.report(dataset.table, dataset.schema.target, settings.skip_broken)
        plan = make_plan(dataset, settings, options)
        for _, encoder in dataset.columns:
            encoder.check()
        _announce(dataset, plan, settings, device)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(settings.seed)
            model = build(dataset, plan, settings, device)
            stages = run_stages(model, plan, settings)
    if model.lm.tuned and settings.dtype != "auto":
        for weight in model.lm.parameters():
            weight.data = weight.data.to(getattr(torch, settings.dtype))
    record = {
        "settings": json.loads(json.dumps(settings.model_dump(), default=str)),
        "schedule": asdict(plan.schedule),
        "stages": stages,
        "train_rows": len(plan.train),
        "valid_rows": len(plan.valid),
    }
    generator = Generator(model, record, settings.self_contained)
    if out is not None:
        _save(generator, out, overwrite)
    _sum_up(model, dataset)
    return generator


def _save(generator: Generator, out: Path, overwrite: bool) -> None:
    """The folder or its disk may have filled up during training, which must not lose the run."""
    try:
        generator.save(out, overwrite=overwrite)
    except GraftError as error:
        try:
            generator.save(rescue := tempfile.mkdtemp(prefix="graftlm-"))
        except (GraftError, OSError):
            raise error from None
        raise GraftError(f"{error} The trained model is in {rescue} instead: move it from there.") from error
    note(f"Saved the model to {out}.")


def build(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> Graft:
    model = Graft(plan.spec, dataset.columns, plan.template, plan.lm, plan.lm_dtype(device), device)
    if settings.gradient_checkpointing:
        model.lm.checkpoint_gradients()
    model.columns.prepare([example.inputs for example in dataset.train + dataset.valid])
    model.columns.calibrate([example.inputs for example in dataset.train])
    return model


def _announce(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> None:
    for column in dataset.schema.inputs:
        note(f"Input {column.name!r}: {column.kind} ({column.reason})")
    left_out = dataset.schema.left_out
    for reason in dict.fromkeys(left_out.values()):
        names = ", ".join(repr(name) for name in left_out if left_out[name] == reason)
        note(f"Left out {names}: {reason}. --kind COL:KIND makes a column an input.")
    plan.speller.report_cuts(plan.train + plan.valid)
    if not settings.strip_html and any(has_html(item.references[0]) for item in dataset.train[:200]):
        note("The targets hold HTML, which the model will learn to write. --strip-html removes it.")
    if not plan.valid and settings.valid_share:
        warn("There are too few distinct rows to hold any out, so nothing checks for overfitting. --valid adds some.")
    schedule, decoding = plan.schedule, plan.spec.decoding.model_dump()
    precision = str(training_dtype(settings, device)).removeprefix("torch.")
    if precision == "float32" and plan.spec.tune != "full" and plan.spec.dtype != "auto":
        precision = plan.spec.dtype
    note(
        f"Method {settings.method} on {settings.lm}; tune {plan.spec.tune} ({plan.tune_reason}); {device}, {precision}"
    )
    note(
        f"{len(plan.train)} training and {len(plan.valid)} validation rows; {schedule.steps} steps of "
        f"{schedule.batch_size} ({schedule.epochs:.3g} epochs) at the rate "
        f"{schedule.new_lr if plan.spec.tune == 'frozen' else schedule.lr:.2g}"
    )
    changed = [f"{key} {value}" for key, value in decoding.items() if value != getattr(Decoding(), key)]
    note(f"Decoding defaults: {', '.join(changed)}")


def _sum_up(model: Graft, dataset: Dataset) -> None:
    examples = dataset.valid or dataset.train
    examples = examples if dataset.few_inputs else merge_equal(examples)
    sample = random.Random(0).sample(examples, min(len(examples), SUMMARY_EXAMPLES))
    report = evaluate(model, sample, DEFAULT, model.spec.decoding)
    note(f"On {'validation' if dataset.valid else 'training'} data: {summarise(report)}")
    for message in report["warnings"]:
        warn(message)

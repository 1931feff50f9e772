"""`graftlm.train`, `graftlm.load` and the other functions of the public API."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, get_args

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.training import Dtype, TrainSettings
from graftlm.core import console
from graftlm.core.console import note, warn
from graftlm.core.hardware import choose_device
from graftlm.core.pretrained import Reference
from graftlm.data.examples import merge_equal
from graftlm.data.markup import has_html
from graftlm.encoders.base import Encoder, encoders
from graftlm.errors import GraftError, choices
from graftlm.evaluation.evaluate import DEFAULT, evaluate
from graftlm.evaluation.summary import summarise
from graftlm.generator import Generator
from graftlm.inspection.report import inspect_table
from graftlm.model.graft import Graft, lm_dtype
from graftlm.stages import run_stages
from graftlm.storage.folder import check_destination
from graftlm.storage.models import load_model
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, make_plan, parse_settings
from graftlm.training.update import make_accelerator, training_dtype

SUMMARY_EXAMPLES = 100
E = TypeVar("E", bound=type[Encoder])


def train(
    data: Any,
    target: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    valid: Any = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Generator:
    """Trains a model to write the column `target` of `data`, and saves it to `out` if that is given.

    `data` and `valid` are a file's path, a list of dicts, a DataFrame or a Dataset. `settings` are the flags of
    `graftlm train` and the keys of its `--set`, with underscores; `config` names a TOML file of them.
    """
    with console.quiet(quiet):
        chosen, options = parse_settings(settings | {"target": target})
        if out is not None:
            check_destination(Path(out), overwrite)
        device = choose_device(chosen.device)
        make_accelerator()
        dataset = read_dataset(data, valid, chosen)
        dataset.labelled.report(dataset.table, dataset.schema.target, chosen.skip_broken)
        plan = make_plan(dataset, chosen, options)
        _announce(dataset, plan, chosen, device)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(chosen.seed)
            model = _build(dataset, plan, chosen, device)
            stages = run_stages(model, plan, chosen)
        if model.lm.tuned and chosen.dtype != "auto":
            for weight in model.lm.parameters():
                weight.data = weight.data.to(getattr(torch, chosen.dtype))
        record: dict[str, Any] = {
            "settings": chosen.model_dump(mode="json"),
            "schedule": asdict(plan.schedule),
            "stages": stages,
        }
        record |= {"train_rows": len(plan.train), "valid_rows": len(plan.valid)}
        generator = Generator(model, record, chosen.self_contained)
        if out is not None:
            generator.save(out, overwrite=overwrite)
            note(f"Saved the model to {out}.")
        _sum_up(model, dataset)
    return generator


def load(folder: str | os.PathLike[str], *, device: str = "auto", dtype: Dtype | None = None) -> Generator:
    """Opens a model folder. `dtype` replaces the type that the LM's weights were saved for."""
    if dtype not in (None, *get_args(Dtype)):
        raise GraftError(f"Unknown dtype {dtype!r}. {choices(str(dtype), get_args(Dtype))}")
    model, manifest = load_model(Path(folder), choose_device(device), dtype)
    return Generator(model, manifest["training"], manifest["self_contained"])


def inspect(
    data: Any, target: str | None = None, *, valid: Any = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """What `train` would make of `data` with the same settings: the object that `graftlm inspect --json` prints."""
    with console.quiet(quiet):
        return inspect_table(data, valid, *parse_settings(settings | {"target": target}))


def register_encoder(kind: str) -> Callable[[E], E]:
    """A class decorator that makes an `Encoder` the input kind `kind`."""

    def register(encoder: E) -> E:
        if not (isinstance(encoder, type) and issubclass(encoder, Encoder)):
            raise GraftError(f"The kind {kind!r} must be a subclass of graftlm.Encoder.")
        if kind in encoders.items and encoders[kind].__module__.startswith("graftlm."):
            raise GraftError(f"The kind {kind!r} is built in. Give yours another name.")
        encoders.register(kind)(encoder)
        return encoder

    return register


def _build(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> Graft:
    spec = plan.spec
    source = Reference(spec.lm, spec.lm_revision)
    dtype = torch.float32 if spec.tune == "full" else lm_dtype(spec.dtype, spec.tune, source, device)
    model = Graft(spec, dataset.columns, plan.template, source, dtype, device)
    if settings.gradient_checkpointing:
        model.lm.checkpoint_gradients()
    model.columns.prepare([example.inputs for example in dataset.train + dataset.valid])
    return model


def _announce(dataset: Dataset, plan: Plan, settings: TrainSettings, device: torch.device) -> None:
    for column in dataset.schema.inputs:
        note(f"Input {column.name!r}: {column.kind} ({column.reason})")
    for name, reason in dataset.schema.left_out.items():
        note(f"Left out {name!r}: {reason}. To use it, name every input with --input.")
    plan.speller.report_cuts(plan.train + plan.valid)
    if not settings.strip_html and any(has_html(item.references[0]) for item in dataset.train[:200]):
        note("The targets hold HTML, which the model will learn to write. --strip-html removes it.")
    if not plan.valid and settings.valid_share:
        warn("There are too few distinct rows to hold any out, so nothing checks for overfitting. --valid adds some.")
    schedule, decoding = plan.schedule, plan.spec.decoding.model_dump()
    precision = str(training_dtype(settings, device)).removeprefix("torch.")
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
    report, _ = evaluate(model, examples[:: -(-len(examples) // SUMMARY_EXAMPLES)], DEFAULT, model.spec.decoding)
    note(f"On {'validation' if dataset.valid else 'training'} data: {summarise(report)}")
    for message in report["warnings"]:
        warn(message)

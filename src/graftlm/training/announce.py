"""What a run tells the user before and after training."""

import random
from itertools import chain

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings
from graftlm.core import views
from graftlm.core.console import note, warn
from graftlm.core.distributed import team
from graftlm.data.examples import merge_equal
from graftlm.data.markup import has_html
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import metric_inputs
from graftlm.evaluation.report import BASIC, summarise
from graftlm.inference.backend import Runtime
from graftlm.training.dataset import Dataset
from graftlm.training.plan import Plan
from graftlm.training.step import training_dtype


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
    if team().size > plan.schedule.batch_size:
        warn(f"A batch of {plan.schedule.batch_size} leaves some of {team().size} processes idle. Raise --batch-size.")
    if not plan.valid and settings.valid_share:
        warn("There are too few distinct rows to hold any out, so nothing checks for overfitting. --valid adds some.")
    schedule, decoding = plan.schedule, plan.spec.decoding.model_dump()
    precision = str(training_dtype(settings, device)).removeprefix("torch.")
    if precision == "float32" and plan.spec.tune != "full" and plan.spec.dtype != "auto":
        precision = plan.spec.dtype
    note(
        f"Method {settings.method} on {settings.lm}; tune {plan.spec.tune} ({plan.tune_reason}); {device}, {precision}"
        + f"; {team().size} processes" * (team().size > 1)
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

"""Trains and scores each run of a comparison. A finished run is not repeated, and a failed one stops no other."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.checking.outside_texts import standard_of
from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError, OutputError, SettingError, first_line
from graftlm.core.launch import launched
from graftlm.core.messages import note, warn
from graftlm.core.pretrained import Reference
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import MOST_BY_DEFAULT, OF_VERDICTS, MetricInputs, metric_inputs, with_classifier
from graftlm.evaluation.fields import judge_fields, record_of
from graftlm.evaluation.report import OF_LIKELIHOOD, Report, default_metrics, settle_metrics
from graftlm.lm import families
from graftlm.research.compare.nearest import nearest_texts
from graftlm.research.compare.plan import NEAREST, NO_INPUT, Axes, Comparison, Run, plan_comparison
from graftlm.research.compare.results import COSTS, summarise_runs, write_outputs
from graftlm.tables.io.writers import replace_file
from graftlm.training.job import FREE_ON_RESUME, RunFolder
from graftlm.training.run import run_training
from graftlm.training.settings import parse_settings
from graftlm.verdict.judges.panel import Panel

RESULT_VERSION = 1
MARKER = "runs/graftlm-comparison.json"  # A folder that has this file is a comparison's.
NOT_IN_RESULTS = ("resamples", "texts", "judged", "format_version")  # These stay in each run's own result.json.


def run_comparison(
    tables: tuple[Any, Any, Any], settings: Mapping[str, Any], axes: Axes, names: list[str], classifier: Any, out: Path
) -> dict[str, Any]:
    """Returns what results.json holds. `tables` are the training, validation and test rows, and `names` the metrics."""
    if launched():
        raise SettingError("compare runs in one process.", "Run it without `accelerate launch` or `torchrun`.")
    others = [path.name for path in out.iterdir() if not path.name.startswith(".")] if out.is_dir() else []
    if out.is_file() or (others and not (out / MARKER).is_file()):
        raise OutputError(f"{out} holds something other than a comparison.", "Give --out a new or empty folder.")
    comparison = plan_comparison(*tables, settings, axes)
    names, inputs = _metrics(comparison, names, classifier)
    try:
        (out / "runs").mkdir(parents=True, exist_ok=True)
        (out / MARKER).write_text(json.dumps({"format_version": RESULT_VERSION}), encoding="utf-8")
    except OSError as error:
        raise OutputError(f"Cannot write to {out}: {error.strerror}.", "Give --out another folder.") from error
    runs, lm_weights = _run_all(comparison, names, inputs, out), {}
    for name in {run["lm"] for run in runs if run["lm"]}:
        with suppress(GraftError):  # This LM's runs have failed too, and have said why.
            lm_weights[name] = families.shape_of(families.load_config(Reference(name))).parameters
    results: dict[str, Any] = {"format_version": RESULT_VERSION, "target": ", ".join(comparison.dataset.schema.targets)}
    results |= {"examples": len(comparison.test), "lm_weights": lm_weights, "summary": summarise_runs(runs)}
    results["runs"] = [{key: value for key, value in run.items() if key not in NOT_IN_RESULTS} for run in runs]
    write_outputs(out, results, runs, comparison)
    return results


def _metrics(comparison: Comparison, names: list[str], classifier: Any) -> tuple[list[str], MetricInputs]:
    """Returns the metrics to score, and what they need. By default, `accuracy` learns from the training rows."""
    dataset, columns, settings = comparison.dataset, comparison.dataset.columns, comparison.settings
    inputs = metric_inputs(columns, comparison.test)
    references = [example.references for example in comparison.test]
    assess = standard_of(columns, inputs.rows, references, settings, dataset.schema.constants)
    inputs = replace(inputs, assess=assess, most_assessed=None if names else MOST_BY_DEFAULT)
    inputs = with_classifier(inputs, classifier, columns, [dataset.schema.target], settings)
    if classifier is None and columns.labels:
        labelled = [(columns.all_to_text(row.inputs), text) for row in dataset.train for text in row.references]
        inputs = replace(inputs, labelled=labelled)
    usual = default_metrics(inputs.kinds, dataset.few_inputs, references)
    # The floor without inputs shows what input_use would, at less cost.
    names = names or [name for name in usual if name != "input_use"]
    return settle_metrics(names, inputs, classifier, dataset.codec), inputs


def _run_all(comparison: Comparison, names: list[str], inputs: MetricInputs, out: Path) -> list[dict[str, Any]]:
    test = [(example.key, example.references) for example in comparison.test]
    standard = comparison.settings.model_dump_json(include={"must_state", "task", "prompt"})
    # The scores depend on all of this.
    judges = [json.dumps(Panel(judging=comparison.settings.judging).names()), inputs.most_assessed]
    judged = fingerprint([RESULT_VERSION, names, judges, standard, inputs.classifier, inputs.labelled, test])
    results = []
    for number, run in enumerate(comparison.runs, 1):
        head = {"method": run.method, "lm": run.lm, "rows": run.rows, "seed": run.seed}
        title = f"Run {number} of {len(comparison.runs)}: {', '.join(filter(None, (run.method, run.lm)))}"
        note(f"\n{title}, {run.rows} rows, seed {run.seed}")
        folder = out / "runs" / _folder_name(run, comparison.digest)
        try:
            if (stored := _stored(folder / "result.json")).get("judged") == judged:
                note("Already done.")
            else:
                folder.mkdir(parents=True, exist_ok=True)
                scores = _train_and_score(comparison, run, names, inputs, folder / "model")
                stored = {"format_version": RESULT_VERSION, "judged": judged} | scores
                replace_file(folder / "result.json", json.dumps(stored).encode())
            results.append(head | {"folder": folder.relative_to(out).as_posix()} | stored)
        except Exception as error:  # Whatever went wrong, the other runs are still worth having.
            message = str(error) if isinstance(error, GraftError) else f"{type(error).__name__}: {first_line(error)}"
            warn(f"{title} failed: {message}")
            results.append(head | {"metrics": {}, "error": message} | dict.fromkeys(COSTS))
    return results


def _folder_name(run: Run, rows_digest: str) -> str:
    """The name ends in a fingerprint of all that shapes the model, so a changed run gets a new folder."""
    settings = {key: value for key, value in run.settings.items() if key not in FREE_ON_RESUME}
    stamp, path = Reference(run.lm).stamp() if run.lm else None, settings.get("unpaired")
    unpaired = Path(path).read_bytes() if path and Path(path).is_file() else None
    digest = fingerprint([json.dumps(settings, default=str, sort_keys=True), stamp, unpaired, run.rows, rows_digest])
    readable = f"{run.method[:40]} {Path(run.lm or '').name[:30]} {run.rows} {run.seed}"
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', readable)}-{digest[:8]}"


def _stored(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):  # Without a readable result, the run's model is scored again.
        return dict(json.loads(path.read_bytes()))
    return {}


def _train_and_score(plan: Comparison, run: Run, names: list[str], inputs: MetricInputs, out: Path) -> dict[str, Any]:
    examples, cost = plan.test, dict.fromkeys(COSTS)
    if run.method == NEAREST:
        texts = nearest_texts(plan.dataset.columns, run.examples, [example.inputs for example in examples], run.seed)
        report, references = Report(len(examples)), [example.references for example in examples]
        # A verdict on a label needs its probability.
        skipped = (*OF_LIKELIHOOD, *(() if plan.dataset.codec.is_bare else OF_VERDICTS))
        names = [name for name in names if name not in skipped]
        judge_fields(report, plan.dataset.fields, names, texts, references, inputs)
    else:
        settings = {"for_facts": False} | run.settings  # The methods are compared alone, on the same rows.
        unpaired, destination = settings.pop("unpaired", None), RunFolder(out, resume=True)
        runtime = run_training(run.train, plan.valid, unpaired, *parse_settings(settings), destination)
        model = runtime.model
        if run.method == NO_INPUT:
            examples = [replace(example, inputs={}) for example in examples]
            names = [name for name in names if name not in ("input_use", "ranking")]
        # Fewer rows may have given a field a shorter end.
        split, join = plan.dataset.codec.split, model.spec.codec.join
        examples = [replace(item, references=[join(split(text)) for text in item.references]) for item in examples]
        model.prepare([example.inputs for example in examples])
        report = evaluate(runtime, examples, names, model.spec.decoding, inputs)
        texts = [record_of(result, model.spec.fields) for result in report.results]
        cost = {
            "training_seconds": model.record.get("seconds"),
            "texts_per_second": len(texts) / report.writing_seconds if texts else None,
            "trained_weights": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            "disk_bytes": sum(path.stat().st_size for path in out.rglob("*") if path.is_file()),
        }
    for column, rise in report["input_use"].items():
        if f"input_use {column}" in report.resamples:
            report["metrics"][f"input_use {column}"] = rise
    return {**report, **cost, "resamples": report.resamples, "texts": texts}

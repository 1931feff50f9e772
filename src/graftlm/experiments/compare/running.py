"""Trains and scores each run. One that is done is not repeated, and one that fails does not stop the others."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.core.cells import fingerprint
from graftlm.core.console import note, warn
from graftlm.core.errors import GraftError, first_line
from graftlm.core.pretrained import Reference
from graftlm.data.writers.files import replace_file
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import MetricInputs
from graftlm.evaluation.report import OF_LIKELIHOOD, Report
from graftlm.experiments.compare.nearest import nearest_texts
from graftlm.experiments.compare.plan import NEAREST, NO_INPUT, Comparison, Run
from graftlm.experiments.compare.summary import COSTS
from graftlm.training.run import FREE_ON_RESUME, Destination, run_training
from graftlm.training.settings import parse_settings

RESULT_VERSION = 1


def run_all(comparison: Comparison, names: Sequence[str], given: MetricInputs, out: Path) -> list[dict[str, Any]]:
    tested = [(example.key, example.references) for example in comparison.test]
    judged = fingerprint([RESULT_VERSION, list(names), given.classifier, given.labelled, tested])
    results = []
    for number, run in enumerate(comparison.runs, 1):
        head = {"method": run.method, "lm": run.lm, "rows": run.rows, "seed": run.seed}
        title = f"Run {number} of {len(comparison.runs)}: {', '.join(str(own) for own in (run.method, run.lm) if own)}"
        note(f"\n{title}, {run.rows} rows, seed {run.seed}")
        # A model is kept while its settings and rows are the same, and its scores while the test is too.
        shaping = {key: own for key, own in run.settings.items() if key not in FREE_ON_RESUME}
        spelled = json.dumps(shaping, default=str, sort_keys=True)
        stamp = Reference(run.lm).stamp() if run.lm else None
        unpaired = shaping.get("unpaired")
        more = Path(unpaired).read_bytes() if unpaired and Path(unpaired).is_file() else None
        folder = out / "runs" / f"{run.name}-{fingerprint([spelled, stamp, more, run.rows, comparison.digest])[:8]}"
        try:
            if (stored := _stored(folder / "result.json")).get("judged") != judged:
                folder.mkdir(parents=True, exist_ok=True)
                stored = {"format_version": RESULT_VERSION, "judged": judged} | _run(
                    comparison, run, names, given, folder
                )
                replace_file(folder / "result.json", json.dumps(stored).encode())
            else:
                note("Already done.")
            results.append(head | {"folder": folder.relative_to(out).as_posix()} | stored)
        except Exception as error:  # whatever it is, the other runs are still worth having
            message = str(error) if isinstance(error, GraftError) else f"{type(error).__name__}: {first_line(error)}"
            warn(f"{title} failed: {message}")
            results.append(head | {"metrics": {}, "error": message} | dict.fromkeys(COSTS))
    return results


def _stored(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # its model is still there, and is scored again
        return {}


def _run(comparison: Comparison, run: Run, names: Sequence[str], given: MetricInputs, folder: Path) -> dict[str, Any]:
    examples, cost = comparison.test, dict.fromkeys(COSTS)
    if run.method == NEAREST:
        texts = nearest_texts(comparison.dataset.columns, run.examples, [own.inputs for own in examples], run.seed)
        report = Report(len(examples))
        report.judge(
            [own for own in names if own not in OF_LIKELIHOOD], texts, [own.references for own in examples], given
        )
    else:
        settings = dict(run.settings)
        unpaired, place = settings.pop("unpaired", None), Destination(folder / "model", overwrite=False, resume=True)
        trained = run_training(run.train, comparison.valid, unpaired, *parse_settings(settings), place)
        model = trained.runtime.model
        if run.method == NO_INPUT:
            examples = [replace(example, inputs={}) for example in examples]
            names = [name for name in names if name not in ("input_use", "ranking")]
        model.columns.prepare([example.inputs for example in examples])
        report = evaluate(trained.runtime, examples, names, model.spec.decoding, given)
        texts = [result.text for result in report.results]
        cost = {
            "training_seconds": trained.record.get("seconds"),
            "texts_per_second": len(texts) / report.writing_seconds if texts else None,
            "trained_weights": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            "disk_bytes": sum(path.stat().st_size for path in (folder / "model").rglob("*") if path.is_file()),
        }
    report["metrics"] |= {
        f"input_use {name}": rise
        for name, rise in report["input_use"].items()
        if f"input_use {name}" in report.resamples
    }
    return {**report, **cost, "resamples": report.resamples, "texts": texts}

"""A comparison from start to end."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.core.distributed import launched
from graftlm.core.errors import GraftError
from graftlm.core.pretrained import Reference
from graftlm.evaluation.faithfulness import metric_inputs, with_classifier
from graftlm.evaluation.report import default_metrics, settle_metrics
from graftlm.experiments.compare.outputs import write_outputs
from graftlm.experiments.compare.plan import plan_comparison
from graftlm.experiments.compare.running import RESULT_VERSION, run_all
from graftlm.experiments.compare.summary import summarise_runs
from graftlm.lm import families

MARK = "runs/graftlm-comparison.json"
_BULKY = ("resamples", "texts", "judged", "format_version")


def run_comparison(
    tables: tuple[Any, Any, Any],
    settings: Mapping[str, Any],
    axes: Mapping[str, Sequence[Any]],
    names: list[str],
    classifier: Any,
    out: Path,
) -> dict[str, Any]:
    """`tables` are the training, validation and test rows. Returns what results.json holds."""
    if launched():
        raise GraftError("compare runs in one process. Run it without `accelerate launch` or `torchrun`.")
    others = [path.name for path in out.iterdir() if not path.name.startswith(".")] if out.is_dir() else []
    if out.is_file() or (others and not (out / MARK).is_file()):
        raise GraftError(f"{out} holds something other than a comparison. Give --out a new or empty folder.")
    comparison = plan_comparison(*tables, given=settings, axes=axes)
    dataset, examples, target = comparison.dataset, comparison.test, comparison.dataset.schema.target
    given = metric_inputs(dataset.columns, examples, comparison.settings.prompt or "")
    given = with_classifier(given, classifier, dataset.columns, [target], comparison.settings)
    if classifier is None and dataset.columns.labels:
        given = replace(
            given,
            labelled=[
                (dataset.columns.all_to_text(own.inputs), text) for own in dataset.train for text in own.references
            ],
        )
    usual = default_metrics(given.kinds, dataset.few_inputs, [own.references for own in examples])
    # The floor without inputs shows what input_use would, at less cost.
    names = settle_metrics(names or [name for name in usual if name != "input_use"], given, classifier)
    try:
        (out / "runs").mkdir(parents=True, exist_ok=True)
        (out / MARK).write_text(json.dumps({"format_version": RESULT_VERSION}), encoding="utf-8")
    except OSError as error:
        raise GraftError(f"Cannot write to {out}: {error.strerror}. Give --out another folder.") from error
    runs, sizes = run_all(comparison, names, given, out), {}
    for name in {run["lm"] for run in runs if run["lm"]}:
        with suppress(GraftError):  # its runs have failed, and say why
            sizes[name] = families.count_parameters(families.load_config(Reference(name)))[0]
    results = {
        "format_version": RESULT_VERSION,
        "target": target,
        "examples": len(examples),
        "lm_weights": sizes,
        "summary": summarise_runs(runs),
    }
    results["runs"] = [{key: value for key, value in run.items() if key not in _BULKY} for run in runs]
    write_outputs(out, results, runs, comparison)
    return results

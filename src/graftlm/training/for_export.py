"""The short tuning without vectors that lets another engine run a model, and what that changes."""

import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from graftlm.config.settings import Reading, Running, TrainSettings
from graftlm.core.errors import DataError, GraftError
from graftlm.core.hardware import choose_device
from graftlm.core.messages import note, quiet, warn
from graftlm.engine.backend import Runtime
from graftlm.evaluation.evaluate import evaluate
from graftlm.evaluation.faithfulness import metric_inputs
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft
from graftlm.storage.folder import read_manifest
from graftlm.storage.models import load_model, read_spec, save_model
from graftlm.tables.examples import merge_equal
from graftlm.training.dataset import read_dataset
from graftlm.training.job import RunFolder
from graftlm.training.run import run_training
from graftlm.training.settings import parse_settings
from graftlm.training.vectors import JUDGED_ROWS, without_vectors

SHARE, LEAST_STEPS, MOST_STEPS = 0.25, 10, 200  # The tuning takes this share of the training's steps.
# With these settings of the training, the same rows are held out, and the others are prepared in the same way.
KEPT = (*Reading.model_fields, "seed", "group", "ignore", "valid_share", "batch_size", "lr", "precision")
KEPT += ("for_facts", "ground", "null_share", "rename_share", "tune_layers", "micro_batch_tokens")


def load_for_export(folder: Path, format: str, lm: str | None) -> Runtime:
    """The LM's weights are loaded only if it must run, for a tuning without vectors. Other engines get float32."""
    is_copy = format == "graftlm"
    spec = read_spec(read_manifest(folder), folder)
    runs = not is_copy and Columns(spec.columns).projecting
    model = load_model(folder, torch.device("cpu"), None if is_copy else "float32", None, lm, spec.quantize, not runs)
    return Runtime.of(model if runs else model.requires_grad_(False))  # A save checks only the weights that train.


def tuned_without_vectors(model: Graft, data: Any, valid: Any, steps: int | None) -> tuple[Graft, dict[str, Any]]:
    """Returns the new model, and the scores of both on the validation rows. `model` stays as it is."""
    record = model.record
    steps = steps or min(max(math.ceil(SHARE * record.get("schedule", {}).get("steps", 0)), LEAST_STEPS), MOST_STEPS)
    kept = {key: value for key, value in record.get("settings", {}).items() if key in KEPT}
    kept["rejected"] = record.get("run", {}).get("settings", {}).get("rejected")  # The rows' digest has those texts.
    with tempfile.TemporaryDirectory(prefix="graftlm-", ignore_cleanup_errors=True) as scratch:
        plain = without_vectors(model)
        save_model(plain, Path(scratch), overwrite=False, self_contained=model.self_contained, with_judges=False)
        short = {"from_": scratch, "steps": steps, "validate_every": steps, "teach": False, "summary_rows": 0}
        if model.lm.quantize and model.spec.quantize and choose_device().type == "cpu":
            short["quantize"] = model.spec.quantize  # The unrounded LM may not fit where the model was trained.
        settings, options = parse_settings(kept | short)
        if data is None:
            data, stored_valid = _training_tables(record, settings)
            valid = stored_valid if valid is None else valid
        with quiet(warnings_too=True):
            examples = read_dataset(data, valid, settings).valid
        if not examples:
            raise DataError("No rows are held out to measure the tuning without vectors on.", "Give --valid some.")
        if len(examples) != record.get("valid_rows", len(examples)) and valid is None:
            warn("These are not the validation rows of the training, so both scores may be too good.")
        note(f"Other engines have no learned vectors, so the model trains for {steps} steps without them.")
        tuned = run_training(data, valid, None, settings, options, RunFolder())
    if not model.lm.tuned:  # Its files may have been a copy in the scratch folder.
        tuned.model.lm.find_files_at(model.lm.reference)
    examples = (examples if model.spec.few_inputs else list(merge_equal(examples)))[:JUDGED_ROWS]
    before, after = _scores(Runtime.of(model, Running()), examples), _scores(tuned, examples)
    changes = ", ".join(f"{name} from {before[name]:.2f} to {after[name]:.2f}" for name in before)
    note(f"On {len(examples)} validation rows, with no steering, that changed {changes}.")
    return tuned.model, {"rows": len(examples), "steps": steps, "with_vectors": before, "without_vectors": after}


def _training_tables(record: dict[str, Any], settings: TrainSettings) -> tuple[Any, Any]:
    """Returns the tables of the training, if their paths still lead to the same rows. Other rows may be private."""
    if record.get("settings", {}).get("teacher"):
        raise DataError(
            "Some inputs get learned vectors, which other engines cannot run, and the table lacks the teacher's texts.",
            "Train again with --as-text. Or give --data a table of true texts, for a short tuning without vectors.",
        )
    tables = record.get("tables", {})
    if not tables.get("data") or not all(Path(path).exists() for paths in tables.values() for path in paths):
        raise DataError(
            "Some inputs get learned vectors, which other engines cannot run.",
            "Give --data the training table, for a short tuning without them. Training with --as-text turns them off.",
        )
    data, valid = tables["data"], tables.get("valid") or None
    with suppress(GraftError), quiet(warnings_too=True):
        if read_dataset(data, valid, settings).run_digest() == record.get("run", {}).get("data"):
            return data, valid
    raise DataError(
        f"The rows in {' and '.join([*data, *(valid or ())])} do not match the digest of the model's training.",
        "The export tunes the model, which can then repeat what it saw, so name the table for that with --data.",
    )


def _scores(runtime: Runtime, examples: Any) -> dict[str, float]:
    """The search is the one that every engine has."""
    model = runtime.model
    decoding = model.spec.decoding.replace(beams=1, n=1, steer=False, check=False, guidance=1)
    inputs = metric_inputs(model.columns, examples)
    return evaluate(runtime, examples, ["perplexity", "bleu", "chrf"], decoding, inputs)["metrics"]

"""Folders that releases wrote must keep opening. Never change them; add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from unfinished import train_run

import graftlm
from graftlm.storage.folder import FORMAT_VERSION
from graftlm.training.loop.trainer import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = sorted(path.parent for path in FIXTURES.glob("format-*/*/graftlm.json"))


def test_the_current_format_has_fixtures():
    assert f"format-{FORMAT_VERSION}" in {folder.parent.name for folder in MODELS}


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_stored_model_writes_what_it_did(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.model.tower_cache.fast_dtype", lambda device: torch.float32)  # as on any processor
    expected = json.loads((folder.parent / "expected.json").read_text())[folder.name]
    graftlm.load(folder, device="cpu").save(tmp_path / "copy")
    for place in (folder, tmp_path / "copy"):
        results = graftlm.load(place, device="cpu").generate(folder.parent / "rows.jsonl")
        assert [result.text for result in results] == [row["text"] for row in expected]
        for result, row in zip(results, expected, strict=True):
            assert result.token_logprobs == pytest.approx(row["token_logprobs"], abs=2e-3)


@pytest.mark.parametrize(("version", "left"), [(2, 4), (3, 2), (4, 2), (5, 2), (6, 2), (7, 2)])
def test_a_stored_checkpoint_resumes(version, left, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / f"checkpoint-{version}", tmp_path / "copy").resolve()
    manifest = folder / "run" / "graftlm-checkpoint" / "graftlm.json"
    manifest.write_text(manifest.read_text().replace("HERE", str(folder)))
    [stored] = map(load_file, manifest.parent.glob("*/weights.safetensors"))
    steps, step = [], Trainer._after_update
    monkeypatch.setattr(Trainer, "_after_update", lambda *args: steps.append(step(*args)))
    weights = train_run(folder, resume=True)._model.state_dict()
    assert len(steps) == left
    first_stage = [name for name in stored if ".conditional." in name]
    assert first_stage and all(weights[name].equal(stored[name]) for name in first_stage)
    train_run(folder, resume=True)  # A job that is queued again finds the run finished.
    assert len(steps) == left

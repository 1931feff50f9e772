"""Folders that releases wrote must keep opening. Never change them; add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from unfinished import train_run

import graftlm
from graftlm.config.settings import RECOGNISED
from graftlm.storage.folder import read_manifest, read_spec
from graftlm.storage.migrations import FORMAT_VERSION, migrate, migrated_stages, migrated_tensors
from graftlm.storage.models import SavedModel
from graftlm.training.loop.trainer import Trainer
from graftlm.verdict.judges.choice import DEFAULT_JUDGES

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = sorted(path.parent for path in FIXTURES.glob("format-*/*/graftlm.json"))
OLDEST = {folder.name: folder for folder in reversed(MODELS)}
CHECKPOINTS = sorted(FIXTURES.glob("checkpoint-*"))
# A model's oldest folder goes through every step of the migration, and its others differ little but in their manifests.
QUICK = {OLDEST["psa"], *FIXTURES.glob("format-*/prefix-lora"), *FIXTURES.glob("format-*/fields")}
SLOW = {*OLDEST.values(), *(folder for folder in MODELS if folder.name in ("psa", "tower", "video"))}
SLOW |= {folder for folder in MODELS if folder.parent.name == f"format-{FORMAT_VERSION}"}


def stored(version, name="psa"):
    return json.loads((FIXTURES / f"format-{version}" / name / "graftlm.json").read_bytes())


def test_the_current_format_has_fixtures():
    assert {f"format-{FORMAT_VERSION}", f"checkpoint-{FORMAT_VERSION}"} <= {path.name for path in FIXTURES.iterdir()}


def test_every_folder_opens_as_the_same_model_as_its_oldest():
    def outline(folder):
        spec = SavedModel.open(folder).spec
        return spec.method, [(each.name, each.kind) for each in (*spec.columns, *spec.fields)], sorted(spec.lexicons)

    assert [outline(folder) for folder in MODELS] == [outline(OLDEST[folder.name]) for folder in MODELS]


def assert_writes_what_it_did(model, folder):
    expected = json.loads((folder.parent / "expected.json").read_text())[folder.name]
    results = model.generate(folder.parent / "rows.jsonl")
    assert [result.text for result in results] == [row["text"] for row in expected]
    assert model._model.lm.quantize == ("int4" if folder.name == "rounded" else None)
    tolerance = 0.1 if folder.name == "rounded" else 2e-3  # Processors round a product's inputs differently.
    for result, row in zip(results, expected, strict=True):
        assert result.token_logprobs == pytest.approx(row["token_logprobs"], abs=tolerance)


@pytest.mark.parametrize(
    "folder",
    [pytest.param(folder, marks=() if folder in QUICK else pytest.mark.slow) for folder in sorted(QUICK | SLOW)],
    ids=lambda folder: f"{folder.parent.name}/{folder.name}",
)
def test_a_stored_model_writes_what_it_did(folder, monkeypatch):
    monkeypatch.setattr("graftlm.model.perception.fast_dtype", lambda device: torch.float32)  # as on any processor
    assert_writes_what_it_did(graftlm.load(folder, device="cpu"), folder)


@pytest.mark.parametrize("name", ["psa", "fields", "video"])
def test_an_old_model_is_saved_in_todays_format(name, tmp_path):
    graftlm.load(OLDEST[name], device="cpu").save(tmp_path / "copy")
    assert json.loads((tmp_path / "copy" / "graftlm.json").read_bytes())["format_version"] == FORMAT_VERSION
    assert_writes_what_it_did(graftlm.load(tmp_path / "copy", device="cpu"), OLDEST[name])


def test_a_folder_of_format_6_gets_todays_judges_unless_it_has_copies():
    assert SavedModel.open(FIXTURES / "format-6" / "psa").spec.judges.english == DEFAULT_JUDGES.english
    manifest = stored(6)
    english = manifest["model"]["judges"]["english"]
    manifest["sha256"]["judges/english/config.json"] = ""
    migrate(manifest)
    assert manifest["model"]["judges"] == {"english": english} and english != DEFAULT_JUDGES.english


def test_the_copy_of_the_retired_judge_of_pictures_is_not_used(tmp_path):
    manifest = stored(6)
    manifest["sha256"] |= {"judges/english/config.json": "", "judges/pictures/config.json": ""}
    migrate(manifest)
    judges = read_spec(manifest, tmp_path).judges
    assert (list(judges.copies), judges.pictures) == (["english"], DEFAULT_JUDGES.pictures)


def test_of_the_stored_sentences_only_those_of_every_row_without_a_slot_are_standard():
    manifest = stored(6)
    sentences = {"do call us": [["", ""]], "<name> ships fast": [["", ""]], "adults only": [["kids", "no"]]}
    manifest["model"]["lexicon"]["formulas"] = sentences
    migrate(manifest)
    assert manifest["model"]["lexicons"]["out"]["standard"] == ["do call us"]


@pytest.mark.parametrize(("version", "as_is"), [(5, ["escapes"]), (6, [])])
def test_a_model_that_learned_a_shops_escapes_keeps_them(version, as_is):
    manifest = stored(version)
    manifest["model"]["recipe"]["layouts"]["shop"] = {}
    migrate(manifest)
    assert manifest["model"]["recipe"]["as_is"] == as_is


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (3, {"for_facts": False, "perceive": False, "lean": False, "as_is": list(RECOGNISED[:15])}),
        (5, {"for_facts": True, "perceive": True, "lean": False, "as_is": ["ratings", "headings", "ids", "escapes"]}),
        (7, {"for_facts": True, "perceive": True, "as_is": []}),
    ],
)
def test_a_run_gets_no_default_that_is_newer_than_its_start(version, expected):
    checkpoint = read_manifest(FIXTURES / f"checkpoint-{version}" / "run" / "graftlm-checkpoint")
    for run in (checkpoint["run"], read_manifest(FIXTURES / f"format-{version}" / "psa")["training"]["run"]):
        assert {key: run["settings"][key] for key in expected} == expected
        assert not {"whole_cue", "lora_experts"} & run["settings"].keys()
        frame = {"prompt": run["settings"]["prompt"] or "", "request": "", "instruction": "", "examples": []}
        assert run["begun"] == {"frame": frame | ({"lead": ""} if version < 5 else {}), "lora_on_mixers": version < 5}


@pytest.mark.parametrize("version", [5, 7])
def test_a_folder_may_be_newer_than_its_run(version):
    """A release that saves or calibrates an older model keeps its record, and a calibration adds no digests."""
    manifest = stored(version) | {"training": stored(3)["training"]}
    manifest.pop("digests", None)
    migrate(manifest)
    oldest = read_manifest(FIXTURES / "format-3" / "psa")
    assert (manifest["training"]["run"], manifest["digests"]) == (oldest["training"]["run"], {})
    assert manifest["training"]["settings"] == oldest["training"]["settings"]


def test_synthetic_pairs_become_examples():
    [stage] = migrated_stages([{"steps": 2, "pairs": [[{"colour": "red"}, "apple"]]}])
    example = {"inputs": {"colour": "red"}, "references": ["apple"], "place": "a synthetic row"}
    assert migrated_stages([stage]) == [{"steps": 2, "examples": {"train": [example], "valid": None}}]


def test_only_the_adapters_of_experts_may_be_missing():
    wanted = dict.fromkeys(("mlp.experts.lora_A.weight", "mlp.up.lora_A.weight", "mlp.experts.weight"), torch.ones(2))
    found = migrated_tensors({"vision.lora_A.weight": torch.ones(2)}, wanted, ("vision.",))
    assert {name: tensor.tolist() for name, tensor in found.items()} == {"mlp.experts.lora_A.weight": [0, 0]}


@pytest.mark.parametrize("original", CHECKPOINTS, ids=lambda path: path.name)
def test_a_stored_checkpoint_resumes(original, tmp_path, monkeypatch):
    folder = shutil.copytree(original, tmp_path / "copy").resolve()
    manifest = folder / "run" / "graftlm-checkpoint" / "graftlm.json"
    manifest.write_text(manifest.read_text().replace("HERE", str(folder)))
    [saved] = map(load_file, manifest.parent.glob("*/weights.safetensors"))
    steps, step = [], Trainer._after_update
    monkeypatch.setattr(Trainer, "_after_update", lambda *args: steps.append(step(*args)))
    weights = train_run(folder, resume=True)._model.state_dict()
    left = 4 if original.name == "checkpoint-2" else 2  # That format was saved only between stages.
    assert len(steps) == left
    first_stage = [name for name in saved if ".conditional." in name]
    assert first_stage and all(weights[name].equal(saved[name]) for name in first_stage)
    train_run(folder, resume=True)  # A job that is queued again finds the run finished.
    assert len(steps) == left

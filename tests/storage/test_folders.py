"""Saving and loading."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from briefly import train_briefly
from safetensors.torch import load_file, save_file
from support import COLOURS, assert_equal, train, write_csv
from tiny_lms import make_tokenizer, save_tiny_lm

import graftlm
from graftlm.storage import models
from graftlm.training import run

ROW, TEXT = {"colour": "red"}, "apple <new> sky"
SAVE_FROM_ELSEWHERE = """
import pathlib, sys
from graftlm.storage.folder import locked
with locked(pathlib.Path(sys.argv[1])): pass
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(colours, tmp_path):
    return shutil.copytree(colours, tmp_path / "model")


@pytest.mark.slow
def test_a_loaded_model_gives_the_same_scores(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    lm = save_tiny_lm(tmp_path / "lm", "llama", tokenizer, tie_word_embeddings=True)
    cases = {
        "full": {"tune": "full"},
        "lora-whole": {"self_contained": True},
        "frozen": {"tune": "frozen", "as_text": True},
        "half": {"dtype": "bfloat16", "tune": "full"},
        "half-lora": {"dtype": "bfloat16"},
    }
    results = [train_briefly(COLOURS, lm, out=tmp_path / name, **own).score(ROW, TEXT) for name, own in cases.items()]
    assert "<new>" in results[0].tokens
    again = [graftlm.load(tmp_path / name, device="cpu").score(ROW, TEXT).token_logprobs for name in cases]
    assert_equal(again, [result.token_logprobs for result in results])
    loaded = graftlm.load(tmp_path / "half")._model.lm
    assert loaded.dtype == torch.bfloat16
    assert loaded.model.get_input_embeddings().weight is loaded.model.get_output_embeddings().weight
    assert {path.suffix for name in cases for path in contents(tmp_path / name)} == {".json", ".safetensors", ".md"}


@pytest.mark.parametrize("settings", [{"tune": "full"}, {"self_contained": True}])
def test_a_folder_needs_neither_its_name_nor_the_data_nor_the_first_lm(lm, tmp_path, cli, monkeypatch, settings):
    table, copy = write_csv(tmp_path / "t.csv", COLOURS), shutil.copytree(lm, tmp_path / "lm")
    expected = train_briefly(table, copy, out=tmp_path / "model", **settings).generate(ROW).text
    table.unlink()
    shutil.rmtree(copy)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "model").rename(tmp_path / "elsewhere" / "01")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert cli("generate", "01", "colour=red")[:2] == (0, expected + "\n")


def test_a_loaded_model_saves_over_its_own_folder(folder):
    model = graftlm.load(folder)
    with pytest.raises(graftlm.GraftError, match="already holds a model"):
        model.save(folder)
    (folder / "notes.txt").write_text("mine")
    model.save(folder, overwrite=True)
    assert len(list(folder.glob("*weights-*"))) == 1
    assert (folder / "notes.txt").read_text() == "mine"
    assert graftlm.load(folder).generate(ROW).text == model.generate(ROW).text == "apple"


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_model(folder, monkeypatch, fault):
    def fail(tensors, path):
        Path(path).write_bytes(b"half")
        raise fault

    before, model = contents(folder), graftlm.load(folder)
    monkeypatch.setattr(models, "save_file", fail)
    with pytest.raises((graftlm.GraftError, KeyboardInterrupt)):
        model.save(folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["graft.safetensors", "lm/model.safetensors"])
def test_a_missing_tensor_is_an_error(colours, tmp_path, name):
    graftlm.load(colours).save(folder := tmp_path / "whole", self_contained=True)
    path = next(folder.glob(f"*/{name}"))
    tensors = load_file(path)
    lost, _ = tensors.popitem()
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path.with_name("new"), {"format": "pt"})
    path.with_name("new").replace(path)
    with pytest.raises(graftlm.GraftError, match=rf"{path.name} is damaged"):
        graftlm.load(folder)
    manifest = json.loads((folder / "graftlm.json").read_text())
    (folder / "graftlm.json").write_text(json.dumps(manifest | {"sha256": {}}))
    with pytest.raises(graftlm.GraftError, match=f"lacks the .*{lost}"):
        graftlm.load(folder)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [('{"format_version": 99}', "format version 99.*Upgrade graftlm"), ("{", "is damaged"), ("[]", "is damaged")],
)
def test_an_unreadable_manifest_is_explained(folder, manifest, message):
    (folder / "graftlm.json").write_text(manifest)
    with pytest.raises(graftlm.GraftError, match=message):
        graftlm.load(folder)


def test_a_save_is_refused_while_another_is_under_way(folder, monkeypatch):
    model, write, refusals = graftlm.load(folder), models.write_tensors, []

    def write_and_overlap(tensors, path):
        write(tensors, path)
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            refusals.append(pool.submit(model.save, folder, overwrite=True).exception())

    monkeypatch.setattr(models, "write_tensors", write_and_overlap)
    model.save(folder, overwrite=True)
    assert "Another run or save is writing" in str(refusals[0])
    assert graftlm.load(folder).generate(ROW).text == "apple"
    assert not (folder / "graftlm.lock").exists()


@pytest.mark.slow
def test_a_run_keeps_another_process_out_of_its_folder(lm, tmp_path, monkeypatch):
    rivals, command = [], [sys.executable, "-c", SAVE_FROM_ELSEWHERE, tmp_path / "out"]

    def start_a_rival(*arguments):
        rivals.append(subprocess.run(command, capture_output=True, text=True))
        return read_dataset(*arguments)

    read_dataset = run.read_dataset
    monkeypatch.setattr(run, "read_dataset", start_a_rival)
    train_briefly(COLOURS, lm, out=tmp_path / "out")
    assert "Another run or save is writing" in rivals[0].stderr
    assert graftlm.load(tmp_path / "out").target == "text"


def test_a_refused_run_leaves_no_folder(lm, tmp_path):
    with pytest.raises(graftlm.GraftError, match="no column"):
        train(COLOURS, lm, target="absent", out=tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


def test_a_users_folder_of_weights_is_never_taken_for_a_leftover(folder, tmp_path):
    model = graftlm.load(folder)
    for place in (folder, tmp_path / "new"):
        (place / "weights-20250314").mkdir(parents=True)
    with pytest.raises(graftlm.GraftError, match="holds other files"):
        model.save(tmp_path / "new")
    model.save(folder, overwrite=True)
    assert (folder / "weights-20250314").is_dir()


def test_weights_are_as_readable_as_the_manifest(folder):
    assert len({path.stat().st_mode for path in contents(folder)}) == 1


def test_a_run_whose_folder_fills_up_meanwhile_is_saved_elsewhere(lm, tmp_path, monkeypatch):
    def crowd(*arguments):
        (tmp_path / "out" / "notes.txt").write_text("mine")
        return read_dataset(*arguments)

    read_dataset = run.read_dataset
    monkeypatch.setattr(run, "read_dataset", crowd)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(graftlm.GraftError, match=r"holds other files.*The trained model is in"):
        train_briefly(COLOURS, lm, out=tmp_path / "out")
    assert graftlm.load(next(tmp_path.glob("graftlm-*"))).target == "text"


def test_a_model_loads_in_inference_mode(tiny_lm, tmp_path):
    model = train_briefly(COLOURS, tiny_lm("llama"), source_layers=1, out=tmp_path / "model")
    expected = model.score(ROW, "apple").logprob
    with torch.inference_mode():
        assert_equal(graftlm.load(tmp_path / "model").score(ROW, "apple").logprob, expected)

"""The model card, names on the Hub, and folders from strangers."""

import json
import pickle
import shutil

import pytest
from briefly import train_briefly
from huggingface_hub import ModelCard, constants

import graftlm
from graftlm import GraftError


def test_the_card_describes_the_model_and_an_edited_one_stays(lm, tmp_path):
    out = tmp_path / "model"  # The cache is in tmp_path too, and may get the compiled kernel.
    rows = [{"<b>`a`\n# b": f"secret {i}", "text": "hidden"} for i in range(12)]
    model = train_briefly(rows, lm, out=out, valid_share=0.2, tune="lora")
    card = ModelCard.load(out / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("graftlm", None)
    assert "- `` <b>`a` # b ``: text" in card.text
    assert f"{model._model.record['stages'][0]['history'][0]['valid_loss']:.3f}" in card.text
    assert not any(word in card.text for word in ("secret", "hidden", lm))
    train_briefly(rows, lm, out=out, tune="full", overwrite=True)
    text = (out / "README.md").read_text()
    assert "all of its weights tuned" in text
    (out / "README.md").write_text(f"Mine\n{text}")
    model.save(out, overwrite=True)
    assert (out / "README.md").read_text() == f"Mine\n{text}"


def test_a_name_on_the_hub_loads(colours, tmp_path, monkeypatch, cli):
    """Through the hub's own client, from its cache."""
    repository, commit = tmp_path / "hub" / "models--someone--colours", "a" * 40
    shutil.copytree(colours, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    for name in ("main", "v1"):
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert graftlm.load("someone/colours@v1").generate({"colour": "red"}).text == "apple"
    assert cli("generate", "someone/colours", "colour=blue")[:2] == (0, "sky\n")
    with pytest.raises(GraftError, match="Hub gave no graftlm model"):
        graftlm.load("someone/shapes")
    (tmp_path / "someone").mkdir()
    with pytest.raises(GraftError, match=r"is not a folder\. Give"):
        graftlm.load("someone/colours")


def test_loading_runs_no_code_from_the_folder(colours, tmp_path):
    folder, mark = tmp_path / "model", tmp_path / "ran"
    graftlm.load(colours).save(folder, self_contained=True)
    [parts] = folder.glob("graftlm-weights-*")
    for part, name, classes in (
        ("lm", "config.json", {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own"}),
        ("tokenizer", "tokenizer_config.json", {"AutoTokenizer": ["own.Own", "own.Own"]}),
    ):
        (parts / part / "own.py").write_text(f"open({str(mark)!r}, 'w')\nclass Own: pass")
        config = json.loads((parts / part / name).read_text())
        (parts / part / name).write_text(json.dumps(config | {"auto_map": classes}))
    assert graftlm.load(folder).generate({"colour": "red"}).text == "apple"
    assert not mark.exists()
    (parts / "lm" / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(GraftError, match=r"pytorch_model\.bin was not saved by graftlm"):
        graftlm.load(folder)
    manifest = json.loads((folder / "graftlm.json").read_text())
    (folder / "graftlm.json").write_text(json.dumps(manifest | {"parts": ".."}))
    with pytest.raises(GraftError, match="outside its folder"):
        graftlm.load(folder)


def test_the_choices_of_a_list_are_named_among_what_is_shared(lm, tmp_path, capsys):
    rows = [{"kind": kind, "team": ["Ann", name]} for kind, name in (("a", "Bob"), ("b", "Cy"))] * 4
    train_briefly(rows, lm, target="team:list").export(tmp_path / "whole", format="graftlm")
    assert "of 'team' ('Ann', 'Bob', 'Cy')" in capsys.readouterr().err

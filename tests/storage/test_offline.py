"""A model runs only on the networks that it was made from, and finds them without the Hub."""

import json
import shutil
import socket
import sys
from pathlib import Path

import huggingface_hub
import pytest
from briefly import train_briefly
from huggingface_hub import constants
from media_samples import container_bytes, noise, sound_bytes, tone
from safetensors.torch import load_file, save_file
from servers import serving
from shops import RuleJudge
from support import COLOURS, write_csv
from tiny_judges import save_judge
from transformers import AutoTokenizer

import graftlm
from graftlm import GraftError
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.lm import lora
from graftlm.verdict.judges import panel
from graftlm.verdict.judges.choice import Judges

COMMIT, ROW = "c" * 40, {"colour": "red"}


class Offline:
    """A machine with an empty cache and no network. It counts the attempts to connect."""

    def __init__(self, folder):
        self.folder, self.attempts = folder, 0

    def connect(self, *arguments, **options):
        self.attempts += 1
        raise socket.gaierror("Name or service not known")

    def cache(self, model, name, commit=COMMIT):
        repository = self.folder / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return shutil.copytree(model, repository / "snapshots" / commit)

    def forget(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        panel.unload_judges()


@pytest.fixture
def offline(tmp_path, monkeypatch):
    machine = Offline(tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(machine.folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # That makes a request of its own.
    monkeypatch.setattr(socket, "create_connection", machine.connect)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    huggingface_hub.close_session()
    machine.forget()  # An earlier test may have loaded a real judge under the name that a tiny one gets here.
    yield machine
    machine.forget()


@pytest.fixture
def judges(offline, tmp_path, monkeypatch):
    """The cache has tiny judges under the default ones' names and commits."""
    monkeypatch.delenv("GRAFTLM_CHECKER")
    monkeypatch.delenv("GRAFTLM_PICTURE_CHECKER")
    for name in (Judges().english, Judges().summaries, Judges().multilingual):
        offline.cache(save_judge(tmp_path / "judge"), *name.split("@"))
    offline.cache(save_judge(tmp_path / "eye", "siglip"), *Judges().pictures.split("@"))


@pytest.fixture(scope="module")
def naming(lm):
    return train_briefly(COLOURS, lm, columns={"colour": {"project": True}})


@pytest.fixture
def base(lm, naming, tmp_path):
    """A local LM, beside a model that only names it."""
    folder = shutil.copytree(lm, tmp_path / "base")
    naming.save(tmp_path / "first")
    graftlm.load(tmp_path / "first", lm=folder, engine="plain").save(tmp_path / "model")
    return folder


def nudge(folder):
    weights = load_file(path := folder / "model.safetensors")
    weights[max(weights)].view(-1)[-1] += 1
    save_file(weights, path, {"format": "pt"})


def reconfigure(folder):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 1.0})
    )


@pytest.mark.parametrize("change", [nudge, reconfigure])
def test_a_changed_lm_is_refused_wherever_it_lies(base, tmp_path, change):
    change(base)
    with pytest.raises(GraftError, match="has changed since"):
        graftlm.load(tmp_path / "model")
    with pytest.raises(GraftError, match="is not the LM that"):
        graftlm.load(tmp_path / "model", lm=base.rename(tmp_path / "moved"))


def test_an_lm_that_changes_before_the_save_is_refused_too(base, tmp_path):
    model = graftlm.load(tmp_path / "model")
    nudge(base)
    model.save(tmp_path / "later")
    with pytest.raises(GraftError, match="has changed since"):
        graftlm.load(tmp_path / "later")


def test_a_folder_without_digests_goes_by_its_samples(base, tmp_path):
    manifest = json.loads((path := tmp_path / "model" / "graftlm.json").read_text())
    path.write_text(json.dumps(manifest | {"digests": {}}))
    assert graftlm.load(path.parent, lm=shutil.copytree(base, tmp_path / "copy")).target == "text"
    nudge(base)
    with pytest.raises(GraftError, match="has changed since"):
        graftlm.load(path.parent)


@pytest.mark.slow
def test_a_moved_lm_is_named_wherever_a_model_is_loaded(base, cli, tmp_path):
    model, table = tmp_path / "model", write_csv(tmp_path / "rows.csv", COLOURS)
    text = graftlm.load(model).generate(ROW).text
    moved = base.rename(tmp_path / "moved")
    status, _, said = cli("generate", model, "colour=red")
    assert (status, "--lm FOLDER" in said) == (2, True)
    assert cli("generate", model, "colour=red", "--lm", moved)[:2] == (0, f"{text}\n")
    assert "perplexity" in cli("evaluate", model, table, "--lm", moved, "--metric", "perplexity")[1]
    cli("export", model, "--lm", moved, "--out", tmp_path / "plain", "--data", table, "--valid", table, "--steps", 1)
    assert (tmp_path / "plain" / "model.safetensors").is_file()
    graftlm.load(model, lm=moved).save(tmp_path / "saved")
    assert graftlm.load(tmp_path / "saved").generate(ROW).text == text
    graftlm.train(COLOURS, out=tmp_path / "further", from_=model, lm=moved, steps=1, summary_rows=0, quiet=True)
    assert str(moved) in repr(graftlm.load(tmp_path / "further"))
    with serving(model, lm=moved) as client:
        assert client.post("/v1/generate", json={"inputs": ROW}).json()["text"] == text


def test_a_changed_or_moved_encoder_is_refused(lm, tiny_encoder, tmp_path):
    encoder = shutil.copytree(tiny_encoder("bert"), tmp_path / "bert")
    train_briefly(COLOURS, lm, input="colour:text", columns={"colour": {"model": str(encoder)}}, out=tmp_path / "m")
    nudge(encoder)
    with pytest.raises(GraftError, match=r"The encoder in .* has changed"):
        graftlm.load(tmp_path / "m")
    shutil.rmtree(encoder)
    with pytest.raises(GraftError, match=r"The encoder in .* is gone"):
        graftlm.load(tmp_path / "m")


def test_cached_models_ask_nothing_and_others_name_the_cure(offline, judges, lm, tiny_encoder, tmp_path):
    copy = shutil.copytree(offline.cache(lm, "some/lm"), tmp_path / "copy")
    offline.cache(tiny_encoder("bert"), "some/bert")
    bert = {"input": "colour:text", "columns": {"colour": {"model": "some/bert", "read": True}}}
    train_briefly(COLOURS, "some/lm", tune="lora", out=tmp_path / "model", **bert)
    result = graftlm.load(tmp_path / "model").generate(ROW, check=True)
    assert offline.attempts == 0 and "No judge" not in repr(result.problems)
    shutil.rmtree(offline.folder / "models--some--lm")
    with pytest.raises(GraftError, match=r"cannot be reached.*--lm FOLDER.*--format graftlm"):
        graftlm.load(tmp_path / "model")
    assert offline.attempts == 1
    assert graftlm.load(tmp_path / "model", lm=copy).generate(ROW, check=True).text == result.text
    with pytest.raises(GraftError, match=f"a copy of some/lm at the commit {COMMIT}"):
        graftlm.load(tmp_path / "model", lm=tiny_encoder("bert"))


def test_a_cache_without_the_vocabulary_gives_no_empty_tokenizer(offline, tiny_encoder):
    for path in offline.cache(tiny_encoder("bert"), "some/bert").glob("*"):
        if path.name.startswith(("tokenizer", "vocab")):
            path.unlink()
    with pytest.raises(Unavailable, match="not in this machine's cache"):
        Reference("some/bert").load(AutoTokenizer)


def test_a_shared_model_is_taken_from_the_cache(offline, colours):
    offline.cache(colours, "some/colours")
    assert graftlm.load(f"some/colours@{COMMIT}").target == "text" and offline.attempts == 0
    assert graftlm.load("some/colours").target == "text" and offline.attempts == 1
    with pytest.raises(GraftError, match="cannot be reached"):
        graftlm.load("some/shapes")
    assert offline.attempts == 2


def test_the_recorded_checker_judges(colours, tmp_path, monkeypatch):
    folder, asked = shutil.copytree(colours, tmp_path / "model"), set()
    manifest = json.loads((folder / "graftlm.json").read_text())
    assert all(Reference.parse(name).revision for name in manifest["model"]["judges"].values())
    manifest["model"]["judges"] = dict.fromkeys(manifest["model"]["judges"], f"some/judge@{COMMIT}")
    (folder / "graftlm.json").write_text(json.dumps(manifest))
    monkeypatch.delenv("GRAFTLM_CHECKER")
    monkeypatch.setattr(panel, "load_classifier", lambda reference, device: asked.add(reference))
    graftlm.load(folder).generate(ROW, check=True)
    graftlm.check(COLOURS[:1], "text", model=folder)
    assert asked == {Reference("some/judge", COMMIT)}


@pytest.mark.slow
def test_an_exported_folder_needs_nothing_else(offline, judges, lm, tiny_encoder, cli, tmp_path, monkeypatch, cache):
    for name, folder in {"lm": lm, "eye": tiny_encoder("dinov2"), "ear": tiny_encoder("transcriber")}.items():
        offline.cache(folder, f"some/{name}")
    film = container_bytes([noise(turn, (16, 16)) for turn in range(2)], tone(0.2))
    row = {"photo": noise(), "clip": sound_bytes(tone(0.2)), "film": film, "size": 3, "text": "It is a red apple."}
    kinds = {"image": {"model": "some/eye"}, "audio": {"model": "some/ear", "transcript": True}}
    kinds["video"] = {"model": "some/eye", "sound_model": "some/ear", "transcript": True, "frames": 2}
    inputs = {"photo": "image", "clip": "audio", "film": "video", "size": "number"}
    model = train_briefly([row] * 2, "some/lm", tune="lora", input=inputs, kinds=kinds, out=tmp_path / "model")
    before = model.generate(row, check=True, beams=1, steer=False)
    assert cli("export", tmp_path / "model", "--out", tmp_path / "whole", "--format", "graftlm")[0] == 0
    offline.forget()
    shutil.rmtree(cache)
    moved = graftlm.load((tmp_path / "whole").rename(tmp_path / "moved"))
    after = moved.generate(row, check=True, beams=1, steer=False)
    assert (after.text, after.problems, offline.attempts) == (before.text, before.problems, 0)
    copies = panel.Panel(moved._model.spec.judges)
    assert Path(copies.stored.reference("pictures").name).is_relative_to(tmp_path / "moved") and copies.for_pictures()
    assert (copies.name("english"), copies.name("pictures")) == (Judges().english, Judges().pictures)


def test_an_export_keeps_its_calibration(judges, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(panel, "load_classifier", lambda reference, device: RuleJudge())
    model = graftlm.load(colours)
    rows = [COLOURS[0] | {"text": text, "mine": "right"} for text in ("An apple.", "A fruit.", "Fruit.", "Apples.")]
    assert graftlm.calibrate(rows, "text", "mine", model=model, risk=0.6)["stored"]
    model.export(tmp_path / "whole", format="graftlm")
    assert "at most 60%" in graftlm.check(COLOURS[:1], "text", model=tmp_path / "whole")[0]["pass_means"]


def test_an_export_without_its_checker_is_refused(offline, colours, tmp_path, monkeypatch):
    monkeypatch.delenv("GRAFTLM_CHECKER")
    with pytest.raises(GraftError, match="cannot be reached"):
        graftlm.load(colours).export(tmp_path / "whole", format="graftlm")
    assert not (tmp_path / "whole").exists()


def test_bitsandbytes_cannot_fetch_a_kernel(monkeypatch):
    def importing(name):
        with pytest.raises(ImportError):
            __import__("kernels")
        return True

    monkeypatch.setitem(sys.modules, "kernels", json)
    monkeypatch.setattr(lora, "find_spec", str)
    monkeypatch.setattr(lora, "import_module", importing)
    assert lora.import_bitsandbytes.__wrapped__() and sys.modules["kernels"] is json

import json
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import COLOURS, read_csv, write_csv

import graftlm


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_csv(tmp_path / "t.csv", [{"id": f"p{i}"} | row for i, row in enumerate(COLOURS)]).name


@pytest.mark.slow
def test_help_imports_no_torch():
    code = "import sys; from graftlm.cli import main; main(['train', '--help']); assert 'torch' not in sys.modules"
    assert (
        "--max-source-tokens"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.decode()
    )


def test_flags_override_the_config_and_the_choices_are_printed(cli, lm, table, tmp_path):
    (tmp_path / "run.toml").write_text(f"lm = '{lm}'\ntarget = 'text'\nepochs = 9\nlr = 0.005\n[decoding]\nbeams = 2\n")
    words = ["--config", "run.toml", "--steps", 30, "--prompt", "- say", "--set", "source_layers=2"]
    status, printed, log = cli("train", table, "--out", "model", *words, "--set", "columns.colour.vectors=2")
    assert (status, printed) == (0, "")
    assert all(part in log for part in ("Input 'colour': label", "Left out 'id'", "tune full", "30 steps", "bleu"))
    spec = json.loads((tmp_path / "model" / "graftlm.json").read_text())["model"]
    assert (spec["method_options"]["source_layers"], spec["columns"][0]["options"]["vectors"]) == (2, 2)
    assert (spec["frame"]["prompt"], spec["decoding"]["beams"]) == ("- say", 2)
    assert cli("generate", "model", "colour=blue")[1] == "sky\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gone.csv", "--target", "text"], "gone.csv does not exist"),
        (["empty.csv", "--target", "text"], "empty.csv has no rows"),
        (["t.csv"], "Name the column to write with --target"),
        (["t.csv", "--target", "txt"], "no column 'txt'. Did you mean 'text'?"),
        (["t.csv", "--target", "text", "--input", "size"], "no column 'size'"),
        (["t.csv", "--target", "text", "--input", "colour:lable"], "Did you mean 'label'?"),
        (["t.csv", "--target", "text", "--input", "colour:number"], "row 1 (line 2), column 'colour': 'red' is not"),
        (["t.csv", "--target", "text", "--set", "source_layer=2"], "Did you mean 'source_layers'?"),
        (["t.csv", "--target", "text", "--set", "columns.colour.vector=2"], "Did you mean 'vectors'?"),
        (["t.csv", "--target", "text", "--set", "beams=2"], "Write decoding.beams"),
        (["t.csv", "--target", "text", "--method", "pas"], "Unknown method 'pas'"),
        (["t.csv", "--target", "text", "--tune", "all"], "'tune' cannot be 'all'"),
        (["t.csv", "--target", "text", "--epochs", "1", "--steps", "1"], "either epochs or steps"),
        (["t.csv", "--target", "text", "--epoch", "1"], "--epoch"),
        (["t.csv", "--target", "text", "--epochs", "2.5"], "'epochs' cannot be '2.5'"),
        (["t.csv", "--target", "text", "--input", "colour", "id"], "repeat a flag"),
        (["t.csv", "--target", "text", "--config", "gone.toml"], "Cannot read the config file"),
        (["t.csv", "--target", "text"], "(mamba) cannot be used with the method psa"),
    ],
)
def test_mistakes_get_one_message_before_weights_load(cli, tiny_lm, table, tmp_path, monkeypatch, words, message):
    (tmp_path / "empty.csv").write_text("colour,text\n")
    monkeypatch.delattr("graftlm.model.graft.load_lm")
    status, printed, error = cli("train", *words, "--lm", tiny_lm("mamba"), "--out", "model")
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("out", [".", "t.csv", "t.csv/model"])
def test_other_files_are_never_overwritten(cli, lm, table, tmp_path, out):
    before = (tmp_path / table).read_bytes()
    status, _, error = cli("train", table, "--target", "text", "--lm", lm, "--out", out, "--overwrite")
    assert status == 2
    assert "Give --out a new or empty folder" in error
    assert (tmp_path / table).read_bytes() == before


def test_inspect_reports_kinds_cuts_repeats_and_cost(cli, lm, tmp_path):
    rows = [{"price": f"{i}.5", "size": "SM"[i % 2], "note": "a cat " * (i + 3), "text": f"t {i}"} for i in range(10)]
    rows += [rows[0], rows[1] | {"text": "other"}, rows[2] | {"text": ""}]
    words = ["inspect", write_csv(tmp_path / "t.csv", rows), "--target", "text", "--lm", lm, "--max-source-tokens", 40]
    report = json.loads(cli(*words, "--json")[1])
    assert (report["rows"], report["target"], report["blank_targets"]) == (13, "text", 1)
    assert {name: column["kind"] for name, column in report["inputs"].items()} == {
        "price": "number",
        "size": "label",
        "note": "text",
    }
    assert report["inputs"]["size"]["values"] == ["M", "S"]
    assert report["duplicates"] == {"rows": 1, "inputs": 2}
    source = report["tokens"]["source"]
    assert source["min"] < 40 < source["max"]
    assert source["cut_rows"] == (source["max"] - 40 + 1) // 2  # each row is two tokens longer than the last
    assert 0 < report["estimate"]["memory_gb"] < report["estimate"]["device_memory_gb"]
    summary = cli(*words)[1]
    assert all(part in summary for part in ("price: number (every value is a number)", "would be cut at 40", "About"))


def test_blank_rows_and_split_accents_change_no_report(lm, tmp_path):
    (tmp_path / "clean.csv").write_text("a,text\ncaf\xe9,x\nb,y\n", encoding="utf-8")
    (tmp_path / "untidy.csv").write_text("a,text\ncafe\u0301,x\n\n,\nb,y\n", encoding="utf-8")
    clean, untidy = (graftlm.inspect(tmp_path / f"{name}.csv", "text", lm=lm) for name in ("clean", "untidy"))
    assert clean | {"estimate": None} == untidy | {"estimate": None}


def test_inspect_works_without_the_default_lm(table, monkeypatch, capsys):
    def offline(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr("transformers.utils.cached_file", offline)
    report = graftlm.inspect(table, "text", epochs=1)  # With no budget, so few texts would get a large LM.
    assert (report["inputs"]["colour"]["kind"], report["estimate"]) == ("label", None)
    assert "no network" in capsys.readouterr().err


@pytest.mark.slow
def test_the_demo_writes_the_blank_rows_as_the_commands_that_it_shows_do(cli, lm, table, monkeypatch):
    briefly = partial(graftlm.train, steps=1, summary_rows=0, for_facts=False, decoding={"max_new_tokens": 3})
    for name in ("graftlm.train", "graftlm.api.train"):
        monkeypatch.setattr(name, briefly)
    folder, (status, printed, _) = Path("graftlm-demo"), cli("demo", "--lm", lm)
    assert (status, printed.count("written:"), printed.count("verdict:")) == (0, 6, 6)
    texts = {
        name: [row["description"] for row in read_csv(folder / f"{name}.csv")] for name in ("train", "test", "new")
    }
    assert [(len(each), each.count("")) for each in texts.values()] == [(28, 20), (2, 0), (20, 20)]
    written = read_csv(folder / "written.csv")
    assert len(written) == 20 and all(row["description_verdict"] in ("pass", "review") for row in written)
    (folder / "written.csv").unlink()
    train, generate, app = (shlex.split(line)[1:] for line in printed.split("\n") if line.startswith("  graftlm "))
    assert (cli(*train)[0], cli(*generate)[0], read_csv(folder / "written.csv")) == (0, 0, written)
    assert app[:2] == ["app", "graftlm-demo/new.csv"]


def test_the_demo_keeps_to_its_own_folder(cli, lm, table):
    assert "holds other files" in cli("demo", "--out", ".")[2]
    for _ in range(2):
        assert "'tpu9' is not available" in cli("demo", "--lm", lm, "--device", "tpu9")[2]

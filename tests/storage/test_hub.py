"""Uploads, through the Hub's own client and a stand-in for the Hub."""

import json
import re
import shutil
from datetime import date

import huggingface_hub
import pytest
from briefly import train_briefly
from hub import TOKEN, running_hub
from huggingface_hub import constants
from media_samples import noise
from support import COLOURS, train, write_csv

import graftlm
from graftlm.storage.folder import find_model

NAME = "someone/colours"
BOSSES = ["Zelda Quorn", "Yorick Plimsoll", "Xavi Brandywine"]
STAFF = [
    {
        "person": f"Wystan{i} Oddfellow{i}",
        "boss": BOSSES[i % 3],
        "hired": f"{1991 + i}-07-{i % 17 + 11}",
        "salary": f"${84317 + 1013 * i:,}.50",
        "team": ["red", "blue"][i % 2],
        "firm": "Initrode",
        "notes": f"hush{i}",
    }
    for i in range(31)
]
for row in STAFF:
    mentor = {"red": "Vesper Lindqvist", "blue": "Ulric Thistlewood"}[row["team"]]
    row["text"] = "{person} of Initrode is {team}, earns {salary} under {boss}. ".format(**row) + f"Ask {mentor}."


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.address)
        settings = {"ENDPOINT": hub.address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.address)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.chdir(tmp_path)
        yield hub


def run_example(card):
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})


def test_training_pushes_a_private_model_whose_card_has_scores_and_runs(hub, lm, cli, tmp_path, capsys):
    shutil.copytree(lm, tmp_path / "lm")
    table = write_csv(tmp_path / "rows.csv", COLOURS)
    words = ["train", table, "--target", "text", "--lm", tmp_path / "lm", "--tune", "lora", "--steps", 2]
    status, _, said = cli(*words, "--out", tmp_path / "model", "--push", NAME)
    assert (status, "the 2 label(s) of 'colour'" in said, hub.repositories[NAME]["private"]) == (0, True, True)
    files = hub.repositories[NAME]["files"]
    assert not any(str(tmp_path).encode() in content for content in files.values())
    bleu = json.loads((tmp_path / "model" / "graftlm.json").read_text())["training"]["scores"]["metrics"]["bleu"]
    card = files["README.md"].decode()
    assert f"| `bleu` | {bleu:.2f} |" in card
    wanted = graftlm.load(tmp_path / "model").generate({"colour": "blue"}).text
    shutil.rmtree(tmp_path / "lm")
    run_example(card)
    assert capsys.readouterr().out == f"{wanted}\n"


@pytest.mark.slow
def test_the_example_runs_for_every_kind_of_input(hub, lm, tiny_encoder, capsys):
    row = {"label": "red", "number": 1250, "date": "2020-01-02", "vector": [1.0, 2], "series": [[0, 1], [1, 1], [5, 1]]}
    rows = [
        row | {"image": noise(seed), "audio": {"array": [0.1, 0.2] * 900}, "text": "a", "out": "yes"} for seed in (0, 1)
    ]
    kinds = {"image": {"model": tiny_encoder("dinov2")}, "audio": {"model": tiny_encoder("whisper")}}
    inputs = {name: name for name in rows[0] if name != "out"}
    train_briefly(rows, lm, target="out", input=inputs, kinds=kinds).push_to_hub(NAME, private=False)
    run_example(hub.repositories[NAME]["files"]["README.md"].decode())
    assert capsys.readouterr().out and not hub.repositories[NAME]["private"]


def test_a_second_push_replaces_the_weights_and_keeps_an_edited_card(hub, colours, cli):
    assert cli("push", colours, NAME)[0] == 0
    files = hub.repositories[NAME]["files"]
    files["README.md"] = b"Mine"
    assert graftlm.load(colours).push_to_hub(NAME) == f"{hub.address}/{NAME}"
    assert (len({path.split("/")[0] for path in files if "/" in path}), files["README.md"]) == (1, b"Mine")
    assert graftlm.load(NAME).generate({"colour": "red"}).text == "apple"


def test_a_failed_upload_gives_one_message_and_leaves_nothing(hub, colours, cli):
    hub.refuses_uploads = True
    status, _, said = cli("push", colours, NAME)
    assert (status, said.count("Error: "), "Your storage is full" in said, hub.repositories) == (2, 1, True, {})
    hub.repositories[NAME] = {"private": True, "files": {"notes.txt": b"kept"}}
    assert cli("push", colours, NAME)[0] == 2
    assert hub.repositories[NAME]["files"] == {"notes.txt": b"kept"}


@pytest.mark.parametrize(
    ("name", "token", "words"),
    [
        ("colours", TOKEN, "Give OWNER/NAME"),
        ("other/colours", TOKEN, "must be someone"),
        ("someone/open", TOKEN, "is public"),
        (NAME, "hf_wrong", "Invalid"),
        (NAME, "", "hf auth login"),
    ],
)
def test_what_would_stop_the_upload_stops_the_training_first(hub, lm, tmp_path, monkeypatch, name, token, words):
    hub.repositories["someone/open"] = {"private": False, "files": {}}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(graftlm.GraftError, match=words):
        train(COLOURS, lm, out=tmp_path / "model", push=name)
    assert not (tmp_path / "model").exists()


def test_push_checks_the_name_before_it_loads_the_model(hub, colours, cli, monkeypatch):
    monkeypatch.setattr("graftlm.api.load", lambda *_, **__: pytest.fail("It loaded the model."))
    status, _, said = cli("push", colours, "other/colours")
    assert status == 2 and "must be someone" in said


def test_a_local_encoder_goes_along_without_its_path(hub, lm, tiny_encoder, tmp_path):
    encoder = shutil.copytree(tiny_encoder("bert"), tmp_path / "private" / "bert")
    model = train_briefly(COLOURS, lm, input="colour:text", columns={"colour": {"model": str(encoder)}})
    model.push_to_hub(NAME)
    shutil.rmtree(encoder)
    assert "private/bert" not in (find_model(NAME) / "graftlm.json").read_text()
    assert graftlm.load(NAME).score(COLOURS[0], "sky").logprob == pytest.approx(model.score(COLOURS[0], "sky").logprob)


def leaks(contents, folder):
    """Returns the cells and names that the bytes hold. The labels and the constant are held on purpose."""
    names = {word for row in STAFF for word in re.findall("[A-Z][a-z]{3,}", row["text"])} - {"Initrode"}
    cells = {row[key] for row in STAFF for key in ("hired", "salary", "notes")}
    numbers = {re.sub("[$,]", "", row["salary"])[:-1] for row in STAFF}
    days = {f"{date.fromisoformat(row['hired']).toordinal()}.0" for row in STAFF}
    whole = b"\n".join(contents).lower()
    return {each for each in {*names, *cells, *numbers, *days, folder.name} if each.lower().encode() in whole}


@pytest.mark.slow
def test_an_upload_and_an_export_hold_no_cell_unless_they_say_so(hub, lm, cli, tmp_path):
    private = tmp_path / "layoffs"
    base, model = shutil.copytree(lm, private / "lm"), private / "model"
    settings = {"kind": ["boss:text"], "ignore": "notes", "where": "notes != hush99", "valid_share": 0.1}
    train(write_csv(private / "staff.csv", STAFF), base, steps=3, summary_rows=2, out=model, **settings)
    manifest = json.loads((model / "graftlm.json").read_text())
    assert "zelda quorn" in json.dumps(manifest["model"]["lexicons"])
    stats = {column["name"]: column["stats"] for column in manifest["model"]["columns"]}
    assert not leaks([json.dumps(stats).encode()], private)
    # Format 5 stored a real example, and the exact median.
    stats["hired"] |= {"example": STAFF[0]["hired"], "centre": float(date(2006, 7, 26).toordinal())}
    stats["salary"] |= {"example": STAFF[0]["salary"], "centre": 84317.5}
    (model / "graftlm.json").write_text(json.dumps(manifest))
    status, _, said = cli("push", model, NAME, "--lm", base.rename(private / "moved"))
    assert (status, leaks(hub.repositories[NAME]["files"].values(), private)) == (0, set())
    assert "label(s) of 'team' ('blue', 'red')" in said and "the constant 'firm' ('Initrode')" in said
    assert graftlm.load(NAME).generate(STAFF[0], max_new_tokens=2).text is not None
    for format in ("transformers", "gguf"):
        graftlm.load(model, lm=private / "moved").export(tmp_path / format, format=format)
        files = [path.read_bytes() for path in (tmp_path / format).rglob("*") if path.is_file()]
        assert files and leaks(files, private) == set()
    # A folder for offline use keeps its phrases, and says so, since its verdicts would change without them.
    status, _, said = cli(
        "export", model, "--out", tmp_path / "whole", "--format", "graftlm", "--lm", private / "moved"
    )
    whole = json.loads((tmp_path / "whole" / "graftlm.json").read_text())
    assert whole["model"].pop("lexicons") == manifest["model"]["lexicons"] and "phrases and names" in said
    assert leaks([json.dumps(whole).encode()], private) == set()


def test_labels_that_may_be_people_stay_behind(hub, lm):
    rows = [{"boss": boss, "text": f"Ask {boss}."} for boss in ("Zelda Quorn", "ann@example.com", "nobody")] * 8
    model = train_briefly(rows, lm, input="boss:label", as_text=True)
    model.push_to_hub(NAME)
    uploaded = b"".join(hub.repositories[NAME]["files"].values()).lower()
    assert b"nobody" in uploaded and b"quorn" not in uploaded and b"ann@" not in uploaded
    assert graftlm.load(NAME).score(rows[0], "Ask").logprob == pytest.approx(model.score(rows[0], "Ask").logprob)


def test_an_upload_keeps_a_labels_phrases_but_no_name_in_common_words(hub, lm):
    texts = {"large": "It is the Sky.", "tiny": "It is three cat. Yes."}
    model = train_briefly([{"kind": kind, "text": text} for kind, text in texts.items()] * 12, lm)
    assert "sky" in model._model.spec.main_lexicon.model_dump_json()
    model.push_to_hub(NAME)
    lexicon = json.dumps(json.loads(hub.repositories[NAME]["files"]["graftlm.json"])["model"]["lexicons"])
    assert "3 cat" in lexicon and "sky" not in lexicon

"""A model's examples go wherever it goes, and each way there says so."""

import json

import pytest
from briefly import train_briefly
from support import COLOURS, prepare
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoTokenizer
from with_examples import EXAMPLES, showing

import graftlm
from graftlm.lm.tokenizer import Demonstration
from graftlm.storage.prompt import Prompt
from graftlm.storage.sharing import save_for_others

HELD = "2 whole row(s)"


def lm_with(folder, style="bytes", chat=True):
    return save_tiny_lm(folder / "lm", "llama", make_tokenizer(style, chat), num_hidden_layers=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("examples")
    with showing():
        train_briefly(COLOURS, lm_with(place), as_text=True, prompt="one", out=place / "model")
    return place / "model"


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("target", ["text", ["text", "note:text"]], ids=["text", "record"])
def test_the_exported_prompt_has_the_models_ids(tmp_path, style, chat, target):
    text = "the sky" if target == "text" else "text: the sky\nnote: up\n"
    with showing([Demonstration(row="colour: blue", text=text)] * 2):
        rows = [row | {"note": "up"} for row in COLOURS]
        model = prepare(rows, lm_with(tmp_path, style, chat), target=target, input="colour", prompt="one")[0]
    prompt = Prompt.of(model)
    spelled = f"{prompt.before}colour: red{prompt.after}"
    ids = model.template.tokenizer.pretrained.encode(
        spelled, add_special_tokens=prompt.adds_special_tokens, split_special_tokens=False
    )
    assert prompt.is_exact and ids == model.preprocessor.source({"colour": "red"})[0]


def test_an_example_with_a_special_tokens_name_is_not_exported(tmp_path):
    with showing([Demonstration(row="colour: red", text="a <|end|>")]):
        model = prepare(COLOURS, lm_with(tmp_path))[0]
    with pytest.raises(graftlm.GraftError, match="would read as a special token"):
        Prompt.of(model)


def test_an_export_has_the_examples_and_says_so(folder, tmp_path, capsys):
    model = graftlm.load(folder)
    model.export(tmp_path / "plain")
    assert HELD in capsys.readouterr().err
    ids = AutoTokenizer.from_pretrained(tmp_path / "plain").apply_chat_template(
        [{"role": "user", "content": "colour: red"}]
    )
    assert ids["input_ids"] == model._model.preprocessor.source({"colour": "red"})[0]
    assert "the grass" in json.loads((tmp_path / "plain" / "prompt.json").read_bytes())["before"]


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_shared_folder_has_the_examples_and_says_so(folder, tmp_path, is_whole):
    held = save_for_others(graftlm.load(folder)._model, tmp_path / "shared", "a/b", True, is_whole)
    card = (tmp_path / "shared" / "README.md").read_text("utf-8")
    assert held.startswith(HELD) and HELD in card and "grass" not in card
    assert graftlm.load(tmp_path / "shared")._model.spec.frame.examples == EXAMPLES


def test_training_further_keeps_the_frame(folder):
    further = graftlm.train(COLOURS, from_=folder, steps=1, summary_rows=0, quiet=True)
    assert further._model.spec.frame == graftlm.load(folder)._model.spec.frame

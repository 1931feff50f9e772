"""--from trains a model on."""

import shutil
from functools import partial

import pytest
import support
from media_samples import noise
from support import COLOURS, EXACT, write_csv

import graftlm
from graftlm import GraftError

pytestmark = pytest.mark.slow

train = partial(support.train, summary_rows=0)  # Only a test of the closing scores asks for them.

GREEN = [{"colour": "green", "text": "grass"}] * 8
QUICK = EXACT | {"valid_share": 0, "summary_rows": 0, "quiet": True}


def test_a_new_label_is_learned_and_the_model_can_replace_itself(colours, tmp_path, cli):
    folder = shutil.copytree(colours, tmp_path / "model")
    table = write_csv(tmp_path / "new.csv", COLOURS + GREEN)
    words = ["train", table, "--from", folder, "--out", folder, "--lr", 2e-2, "--steps", 30, "--set", "summary_rows=0"]
    words += ["--set", "validate_every=30"]
    status, _, error = cli(*words, "--overwrite")
    assert (status, "with 1 new label(s)" in error) == (0, True)
    model = graftlm.load(folder)
    assert [own.text for own in model.generate([*COLOURS[:2], GREEN[0]])] == ["apple", "sky", "grass"]
    assert model._model.columns.labels == {"colour": ["blue", "red", "green"]}
    assert "nothing to resume" in cli(*words, "--resume")[2]


@pytest.mark.parametrize(
    "settings", [{"tune": "lora"}, {"tune": "frozen", "self_contained": True}, {"method": "deep-fusion"}], ids=str
)
def test_it_starts_from_the_models_own_weights_and_scales(lm, tiny_encoder, tmp_path, settings):
    def rows(colours, price):
        return [
            {"colour": own, "price": price * i, "photo": noise(price + i), "text": own} for i, own in enumerate(colours)
        ]

    inputs = {
        "input": ["colour:label", "price:number", "photo:image"],
        "kinds": {"image": {"model": tiny_encoder("vit")}},
    }
    old = train(rows(["red", "blue"], 3), lm, out=tmp_path / "old", steps=3, **inputs, **settings)
    new_rows = [row | {"other": 1} for row in rows(["green", "apple", "red"], 900)]
    graftlm.train(
        new_rows, out=tmp_path / "new", from_=tmp_path / "old", steps=1, lr=1e-12, new_lr=1e-12, **inputs, **QUICK
    )
    shutil.rmtree(tmp_path / "old")
    new, asked = graftlm.load(tmp_path / "new"), rows(["blue", "green"], 3)
    # A new label starts where the unknown one was. A fusion's later stage starts again from the earlier one's result.
    for before, after in zip(*(model.score(asked, ["red", "sky"]) for model in (old, new)), strict=True):
        assert after.logprob == pytest.approx(before.logprob, abs=1e-4)
    assert new._model.self_contained == old._model.self_contained


def test_one_config_serves_every_generation_and_limits_hold(lm, tmp_path):
    config = {"input": "colour:label", "source_layers": "1", "steps": 1}
    train(COLOURS, lm, out=tmp_path / "0", max_target_tokens=9, **config)
    for number in (1, 2):
        model = graftlm.train(GREEN, out=tmp_path / str(number), from_=tmp_path / str(number - 1), **config, **QUICK)
    assert model._model.spec.max_target_tokens == 9


def test_the_channel_of_labels_grows_too(lm, tmp_path):
    train(COLOURS, lm, "noisy-channel", out=tmp_path / "old", steps=1)
    model = graftlm.train(GREEN, **{"from": tmp_path / "old"}, steps=1, **QUICK)
    assert model._model.columns.labels == {"colour": ["blue", "red", "green"]}
    assert model.generate(GREEN[0], min_new_tokens=2, max_new_tokens=2).finish_reason == "length"


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (GREEN, {"method": "prefix"}, "method='prefix' cannot be given: the LM, the method"),
        (GREEN, {"prompt": "Say"}, "prompt='Say' cannot"),
        (GREEN, {"source_layers": 1}, "source_layers=1 cannot"),
        (GREEN, {"ignore": "colour"}, "is an input of the model"),
        ([{"color": "red", "text": "a"}], {}, "has no column 'colour', but has 'color'"),
    ],
)
def test_what_the_model_fixes_cannot_change(colours, rows, settings, words):
    with pytest.raises(GraftError, match=words):
        graftlm.train(rows, from_=colours, **settings)

"""`inspect` and `train` show one example as the model gets it."""

import json
from functools import partial

import pytest
import support
from media_samples import noise
from shops import INVENTED, shop_rows
from support import write_csv
from tiny_lms import make_tokenizer, save_tiny_lm

import graftlm
from graftlm.training.objectives.cross_entropy import CrossEntropy

train = partial(support.train, summary_rows=0)  # Only a test of the closing scores asks for them.

ROWS = [{"note": f"cat {at}", "size": ("small", "large")[at % 2], "text": f"a cat {at}"} for at in range(4)]


def shown(rows, lm, target="text", **settings):
    return graftlm.inspect(rows, target, lm=lm, valid_share=0, quiet=True, **settings)["example"]


@pytest.mark.parametrize(("style", "chat"), [("pieces", False), ("bytes", True)])
def test_it_is_what_a_training_step_gets(tmp_path, monkeypatch, style, chat):
    lm, tokenizer = save_tiny_lm(tmp_path, "llama", make_tokenizer(style, chat)), make_tokenizer(style, chat)
    rows, settings = [ROWS[0] | {"note": "dog " * 50}, *ROWS[1:]], {"max_source_tokens": 20, "prompt": "Answer"}
    seen, collate = [], CrossEntropy.collate

    def watched(self, samples):
        seen.extend(tokenizer.decode(self.model.preprocessor.source(each.inputs)[0] + each.target) for each in samples)
        return collate(self, samples)

    monkeypatch.setattr(CrossEntropy, "collate", watched)
    train(rows, lm, steps=1, null_share=0, **settings)
    example = shown(rows, lm, steps=1, **settings)
    assert example["input"] + example["target"] in seen
    assert example["target"] == ("a cat 0<|end|>" if chat else " a cat 0</s>")
    assert (example["cut"], example["vectors"]) == (["input"], ["size"])


def test_both_commands_print_it_harmlessly_and_the_model_does_not_keep_it(lm, cli, tmp_path):
    table = write_csv(tmp_path / "rows.csv", [ROWS[0] | {"note": "\x1b[2Jsecret\nWarning: no"}, *ROWS[1:]])
    flags = [table, "--target", "text", "--lm", lm, "--set", "valid_share=0", "--set", "summary_rows=0", "--steps", 1]
    lines = "  Input:\n    |note: \\x1b[2Jsecret\n    |Warning: no\n    |size: small\n    |text:\n"
    lines += "    and, as vectors: 'size'\n  Target:\n    | a cat 0</s>\n"
    assert lines in cli("inspect", *flags)[1] and lines in cli("train", *flags, "--out", tmp_path / "m")[2]
    assert json.loads(cli("inspect", *flags, "--json")[1])["example"]["input"].startswith("note: \x1b[2Jsecret")
    assert "secret" not in cli("train", *flags, "--out", tmp_path / "n", "--quiet")[2]
    assert not any("secret" in (tmp_path / "m" / name).read_text() for name in ("README.md", "graftlm.json"))


def test_several_targets_and_a_cut_target(lm):
    assert shown(ROWS, lm, ["size", "text"])["target"] == "size: small\ntext: a cat 0\n</s>"
    example = shown(ROWS, lm, max_target_tokens=2)
    assert (example["target"], example["cut"]) == (" a cat", ["target"])


def test_a_picture_stands_as_a_mark(tiny_lm):
    rows = [{"photo": noise(seed, (32, 32)), "text": "an apple"} for seed in range(2)]
    example = shown(rows, tiny_lm("idefics3"), steps=1)
    assert example["input"].startswith("<|start|>user\n[image 'photo': 19 tokens]<|end|>")


def test_it_has_lost_what_grounding_leaves_out(judge, lm, capsys):
    first, *rows = shop_rows()
    rows.insert(0, first | {"text": f"{first['text'].replace(first['food'], 'good')} {INVENTED}"})
    example = shown(rows, lm)
    assert "good food" in example["target"] and INVENTED not in example["target"] and "food:" not in example["input"]
    train(rows, lm, steps=1, teach=False, quiet=False)
    assert f"    |{example['target']}\n" in capsys.readouterr().err

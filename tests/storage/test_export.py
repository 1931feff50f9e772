import json

import pytest
import torch
from media_samples import noise
from support import COLOURS, MIXED, MIXED_INPUTS, train, write_csv
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer

import graftlm


@pytest.mark.parametrize(
    ("family", "style", "chat", "settings"),
    [
        ("gpt2", "bytes", False, {"prompt": 'Say "{{ x }}" \\n 猫'}),
        ("gpt2", "bytes", False, {"tune": "lora", "method": "prefix"}),
        ("llama", "pieces", False, {"tune": "lora"}),
        ("qwen3", "pieces", True, {"prompt": "Answer"}),
    ],
)
def test_transformers_writes_the_same_greedy_text(tmp_path, cli, family, style, chat, settings):
    folder = save_tiny_lm(tmp_path / "lm", family, make_tokenizer(style, chat))
    model = train(MIXED, folder, input=MIXED_INPUTS, as_text=True, steps=25, out=tmp_path / "model", **settings)
    assert cli("export", tmp_path / "model", "--out", tmp_path / "plain")[0] == 0
    lm, tokenizer = (kind.from_pretrained(tmp_path / "plain") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = json.loads((tmp_path / "plain" / "prompt.json").read_text(encoding="utf-8"))
    assert (tokenizer.chat_template is None) == (style == "pieces" and not chat)
    for row in MIXED:
        lines = "\n".join(f"{name}: {row[name]}" for name in prompt["columns"] if row[name])
        ids = tokenizer.encode(
            prompt["before"] + lines + prompt["after"], add_special_tokens=prompt["add_special_tokens"]
        )
        if tokenizer.chat_template:
            assert tokenizer.apply_chat_template([{"role": "user", "content": lines}])["input_ids"] == ids
        written = lm.generate(torch.tensor([ids]), num_beams=1)[0, len(ids) :]
        ours = model.generate(row, beams=1)
        assert (tokenizer.decode(written, skip_special_tokens=True).lstrip(), len(written)) == (
            ours.text,
            len(ours.tokens),
        )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "training with --as-text turns off"),
        ({"as_text": True, "tune": "frozen"}, "with a frozen LM"),
        ({"as_text": True, "source_layers": 1}, "do not go through all of the LM's layers"),
        ({"as_text": True, "copy_head": True}, "the copy head"),
        ({"as_text": True, "method": "multi-input"}, "more than the LM"),
    ],
)
def test_a_model_that_is_more_than_a_prompt_is_refused(lm, tmp_path, settings, reason):
    with pytest.raises(graftlm.GraftError, match=reason):
        train(COLOURS, lm, steps=1, **settings).export(tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


def test_transformers_sees_the_same_picture(tiny_lm, tmp_path):
    rows = [{"photo": noise(seed, (32, 32)), "size": "small", "text": "an apple"} for seed in range(2)]
    model = train(rows, tiny_lm("idefics3"), input=["photo:image", "size:text"], steps=2)
    model.export(tmp_path := tmp_path / "plain")
    parts = [{"type": "text", "text": "size: small"}, {"type": "image"}]
    ids = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([{"role": "user", "content": parts}])["input_ids"]
    pixels = model._model.perception.tower.pixels(rows[0]["photo"])
    lm, ours = AutoModelForMultimodalLM.from_pretrained(tmp_path), model.generate(rows[0], beams=1, steer=False)
    best = lm(torch.tensor([ids]), **pixels).logits[0, -1].log_softmax(-1).max().item()
    assert best == pytest.approx(ours.token_logprobs[0], abs=1e-3)


def test_only_an_empty_folder_is_written_to(lm, tmp_path):
    model = train(COLOURS, lm, steps=1, as_text=True)
    (tmp_path / "plain").mkdir()
    model.export(tmp_path / "plain")
    with pytest.raises(graftlm.GraftError, match="is not an empty folder"):
        model.export(tmp_path / "plain")


def test_inspect_says_whether_a_table_allows_it(lm, cli, tmp_path):
    assert graftlm.inspect(COLOURS, "text", lm=lm)["export"] == {
        "possible": True,
        "needs_as_text": True,
        "reason": None,
    }
    table = write_csv(tmp_path / "rows.csv", [{"x": "[1, 2]", "text": "a"}, {"x": "[2, 1]", "text": "b"}])
    assert "cannot be exported: the vector column 'x'" in cli("inspect", table, "--target", "text", "--lm", lm)[1]

import json
import math

import pytest
import torch
from briefly import train_briefly
from media_samples import noise
from support import COLOURS, MIXED, MIXED_INPUTS, overfit, prepare, runtime_of, train, write_csv
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer

import graftlm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "style", "chat", "settings"),
    [
        ("gpt2", "bytes", False, {"prompt": 'Say "{{ x }}" \\n 猫', "method": "prefix"}),
        ("llama", "pieces", False, {"tune": "full"}),
        ("qwen3", "pieces", True, {"prompt": "Answer"}),
    ],
)
def test_transformers_writes_the_same_greedy_text(tmp_path, cli, family, style, chat, settings):
    folder = save_tiny_lm(tmp_path / "lm", family, make_tokenizer(style, chat))
    model = train_briefly(MIXED, folder, input=MIXED_INPUTS, as_text=True, out=tmp_path / "model", **settings)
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
            for content in (lines, [{"type": "text", "text": lines}]):
                assert tokenizer.apply_chat_template([{"role": "user", "content": content}])["input_ids"] == ids
        written = lm.generate(torch.tensor([ids]), num_beams=1)[0, len(ids) :]
        ours = model.generate(row, beams=1)
        assert (tokenizer.decode(written, skip_special_tokens=True).lstrip(), len(written)) == (
            ours.text,
            len(ours.tokens),
        )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"as_text": True, "tune": "frozen"}, "with a frozen LM"),
        ({"as_text": True, "source_layers": 1}, "do not go through all of the LM's layers"),
        ({"as_text": True, "copy_head": True}, "the copy head"),
        ({"as_text": True, "method": "multi-input"}, "more than the LM"),
    ],
)
def test_a_model_that_is_more_than_a_prompt_is_refused(lm, tmp_path, settings, reason):
    model = graftlm.Generator(runtime_of(prepare(COLOURS, lm, **settings)[0]))
    with pytest.raises(graftlm.GraftError, match=reason):
        model.export(tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


def test_transformers_sees_the_same_picture(tiny_lm, tmp_path, monkeypatch):
    # A processor with bfloat16 would run the tower in that type.
    monkeypatch.setattr("graftlm.model.perception.fast_dtype", lambda device: torch.float32)
    rows = [{"photo": noise(seed, (32, 32)), "size": "small", "text": "an apple"} for seed in range(2)]
    model = train_briefly(rows, tiny_lm("idefics3"), input=["photo:image", "size:text"])
    model.export(tmp_path := tmp_path / "plain")
    parts = [{"type": "text", "text": "size: small"}, {"type": "image"}]
    ids = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([{"role": "user", "content": parts}])["input_ids"]
    pixels = model._model.perception.tower.pixels(rows[0]["photo"])
    lm, ours = AutoModelForMultimodalLM.from_pretrained(tmp_path), model.generate(rows[0], beams=1, steer=False)
    best = lm(torch.tensor([ids]), **pixels).logits[0, -1].log_softmax(-1).max().item()
    assert best == pytest.approx(ours.token_logprobs[0], abs=1e-3)


SIZED = [{"size": size, "note": f"cat {i}", "text": f"a {size} cat"} for i in range(10) for size in ("small", "large")]
HELD = {"input": MIXED_INPUTS, "valid_share": 0.2, "for_facts": False}


@pytest.fixture(scope="module")
def plain(lm):
    return train_briefly(COLOURS, lm, as_text=True)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_model_with_vectors_is_tuned_without_them_and_reports_the_change(lm, cli, tmp_path, tune):
    table, kept = write_csv(tmp_path / "rows.csv", SIZED), {"columns": {"size": {"project": True}}}
    fit = overfit if tune == "full" else train
    model = fit(
        table, lm, out=tmp_path / "model", tune=tune, steps=30 if tune == "full" else 4, summary_rows=0, **HELD, **kept
    )
    status, printed, said = cli("export", tmp_path / "model", "--out", tmp_path / "plain", "--json")
    report = json.loads(printed)["validation"]
    assert (status, report["rows"], report["steps"], "Warning: These are not" in said) == (0, 4, 10, False)
    assert f"perplexity from {report['with_vectors']['perplexity']:.2f} to " in said
    losses = [entry["valid_loss"] for entry in model._model.record["stages"][0]["history"]]
    assert report["with_vectors"]["perplexity"] == pytest.approx(math.exp(min(losses)), rel=1e-3)
    if tune == "full":
        plain, tokenizer = (kind.from_pretrained(tmp_path / "plain") for kind in (AutoModelForCausalLM, AutoTokenizer))
        ids = tokenizer("note: cat 1\nsize: large\ntext:", return_tensors="pt")["input_ids"]
        assert tokenizer.decode(plain.generate(ids)[0, ids.shape[1] :], skip_special_tokens=True) == " a large cat"
    table.unlink()
    assert "Give --data the training table" in cli("export", tmp_path / "model", "--out", tmp_path / "other")[2]
    before = model.score(SIZED[0], "a cat").logprob
    assert model.export(tmp_path / "other", data=SIZED, steps=1)["validation"]["steps"] == 1
    assert model.score(SIZED[0], "a cat").logprob == before


def test_another_file_in_the_training_tables_place_is_not_learned(lm, tmp_path):
    table = write_csv(tmp_path / "rows.csv", SIZED)
    model = train_briefly(table, lm, columns={"size": {"project": True}}, **HELD)
    for other in ([row | {"text": "a secret"} for row in SIZED], [{"secret": "yes"}]):
        write_csv(table, other)
        with pytest.raises(graftlm.GraftError, match=r"rows\.csv do not match .* --data"):
            model.export(tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


@pytest.mark.parametrize("format", ["transformers", "graftlm"])
def test_a_killed_export_does_not_block_the_next(plain, tmp_path, format):
    (left := tmp_path / "out" / ".graftlm-export-0123abcd").mkdir(parents=True)
    (left / "model.safetensors").touch()
    plain.export(left.parent, format=format)
    assert list(left.parent.rglob("config.json")) and not left.exists()


def test_vectors_that_do_not_help_on_validation_are_dropped(lm, tmp_path):
    unheard = train_briefly(SIZED, lm, out=tmp_path / "model", source_offset=-30, **HELD)
    assert not graftlm.load(tmp_path / "model")._model.columns.projecting
    assert "validation" not in unheard.export(tmp_path / "plain")
    assert train_briefly(SIZED, lm, steps=10, source_offset=4, **HELD)._model.columns.projecting


def test_only_an_empty_folder_is_written_to(plain, tmp_path):
    (tmp_path / "plain").mkdir()
    plain.export(tmp_path / "plain")
    with pytest.raises(graftlm.GraftError, match="is not an empty folder"):
        plain.export(tmp_path / "plain")


def test_inspect_says_whether_a_table_allows_it(lm, cli, tmp_path):
    assert graftlm.inspect(COLOURS, "text", lm=lm)["export"] == {
        "possible": True,
        "needs_as_text": True,
        "reason": None,
    }
    table = write_csv(tmp_path / "rows.csv", [{"x": "[1, 2]", "text": "a"}, {"x": "[2, 1]", "text": "b"}])
    assert "cannot be exported: the vector column 'x'" in cli("inspect", table, "--target", "text", "--lm", lm)[1]

import pytest
import torch
from support import MIXED, MIXED_INPUTS, assert_equal, overfit
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM, AutoTokenizer

import graftlm
from graftlm.config.settings import Decoding
from graftlm.search.stopping import before_stop

pytestmark = pytest.mark.slow

ROWS = [{"note": "cat", "text": "one two"}, {"note": "the dog is up", "text": "yes"}]


@torch.no_grad()
def joined_logprobs(folder, before, after):
    """Of the tokens `after` and the end token."""
    ids = torch.tensor([*before, *after, 0])
    logprobs = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[len(before) - 1 :, 0]


@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_scores_are_the_lms_on_the_joined_tokens_and_nothing_is_stored(tiny_lm, family, tmp_path):
    overfit(MIXED, tiny_lm(family), "zero-shot", cue="TL;DR:", input=MIXED_INPUTS, out=tmp_path)
    model, encode = graftlm.load(tmp_path, device="cpu"), AutoTokenizer.from_pretrained(tiny_lm(family)).encode
    expected = joined_logprobs(tiny_lm(family), encode("note: cat\nsize: small\nTL;DR:"), encode(" one two"))
    assert_equal(model.score(MIXED[0], "one two").token_logprobs, expected.tolist())
    assert list(model._model.adapter_state_dict()) == ["method.cue"]
    assert [model.decoding[key] for key in ("top_k", "max_new_tokens", "max_sentences")] == [2, 100, 3]


def test_the_source_is_cut_and_never_the_cue(lm):
    rows, cue = [{"note": "cat " * 400, "text": "dog " * 400}], "one two three four five six:"
    model = overfit(rows, lm, "zero-shot", cue=cue)._model
    ids = model.method._cued(model.encode_rows([{"note": rows[0]["note"]}])).ids[0]
    assert len(ids) < 256
    assert model.template.tokenizer.decode(ids).endswith(f"cat\n{cue}")


@pytest.mark.parametrize("cue", [None, "TL;DR:"])
def test_a_tokenizer_that_spells_a_first_word_otherwise_reads_the_same_text(tmp_path, cue):
    model = overfit(ROWS, save_tiny_lm(tmp_path, "llama", make_tokenizer("pieces")), "zero-shot", cue=cue)._model
    texts = map(model.template.tokenizer.decode, model.method._cued(model.encode_rows([{"note": "cat"}, {}])).ids)
    assert list(texts) == [f"note: cat\n{cue or 'text:'}", cue or "text:"]


def test_with_a_chat_template_the_cue_ends_the_users_turn(tmp_path):
    folder = save_tiny_lm(tmp_path, "llama", make_tokenizer(chat=True))
    for cue, ending in ((None, "cat"), ("Answer:", "cat\nAnswer:")):
        model = overfit(ROWS, folder, "zero-shot", cue=cue)._model
        ids = model.method._cued(model.encode_rows([{"note": "cat"}])).ids[0]
        assert model.template.tokenizer.decode(ids, markers=True).endswith(f"{ending}<|end|>\n<|start|>assistant\n")


@torch.no_grad()
def test_the_cue_found_is_that_of_an_exhaustive_loop(lm, tmp_path):
    tokenizer, plain = AutoTokenizer.from_pretrained(lm), AutoModelForCausalLM.from_pretrained(lm)
    cues, losses = [token for token in range(len(tokenizer)) if token > 3], 0
    for row in ROWS:
        before, after = tokenizer.encode(f"note: {row['note']}\n"), [*tokenizer.encode(f" {row['text']}"), 0]
        ids = torch.tensor([[*before, cue, *after] for cue in cues])
        losses = losses - plain(ids).logits[:, len(before) : -1].log_softmax(-1)[:, range(len(after)), after].sum(1)
    settings = {"cue_search": True, "cue": "a", "cues": ["b", "c"], "input": "note:text"}
    overfit(ROWS, lm, "zero-shot", cue_swaps=10**6, out=tmp_path, **settings)
    assert graftlm.load(tmp_path)._model.method.cue[:2].tolist() == [cues[losses.argmin()], -1]
    listed = overfit(ROWS, lm, "zero-shot", cue_swaps=0, **settings)._model.record["stages"][0]
    assert listed["cue"] == min("abc", key=lambda cue: losses[cues.index(tokenizer.encode(cue)[0])])


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('It cost 3.5. "Why?" he said. No.', 'It cost 3.5. "Why?" he said.'),
        ("a\n\nb.\nc", "a\n\nb."),
        ("猫。狗！鱼", "猫。狗！"),
        ("One. Two", "One. Two"),
    ],
)
def test_two_sentences_are_kept(text, kept):
    assert before_stop(text, Decoding(max_sentences=2)) == kept


def test_writing_ends_after_the_sentences(lm):
    model = overfit([{"note": "cat", "text": "one. two. three. four."}], lm, steps=30)
    result = model.generate({"note": "cat"}, max_sentences=2, beams=1)
    assert (result.text, result.finish_reason, len(result.tokens)) == ("one. two.", "stop", 5)
    assert "".join(model.stream({"note": "cat"}, max_sentences=2)) == "one. two."

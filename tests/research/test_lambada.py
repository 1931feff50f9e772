import json
import math
import re

import pytest
import torch
from support import write_csv
from transformers import AutoModelForCausalLM, AutoTokenizer

from graftlm.research.lambada import STOP_WORDS

LEARNED = ["one two the", "one two the", "one two cat", "red sky Zebra", "blue sky dog", 'up down "cat', "six grassy"]
PASSAGES = [
    "one two cat",
    "red sky Zebra",
    "red sky zebra",
    "blue sky dog",
    "blue sky Zebra",
    'up down "cat',
    "six grass",
]


@torch.no_grad()
def by_the_book(lm, tokenizer, text):
    """Each protocol with no cache and no short cut."""
    context, ids = tokenizer.encode(text.rpartition(" ")[0]), torch.tensor(tokenizer.encode(text))
    logprobs = lm(ids[None]).logits[0, len(context) - 1 : -1].log_softmax(-1)
    right = logprobs.argmax(1) == ids[len(context) :]
    word = re.findall(r"\w+", text)[-1]
    written = start = tokenizer.encode(text.removesuffix(word).rstrip())
    for _ in range(6):
        ranked = lm(torch.tensor([written])).logits[0, -1].argsort(descending=True).tolist()
        written = [*written, next(token for token in ranked if tokenizer.decode(token).strip() not in STOP_WORDS)]
    guess = re.findall(r"\w+|\S", tokenizer.decode(written[len(start) :]))[0]
    loss = -logprobs.gather(1, ids[len(context) :, None]).sum().item()
    return right.all().item(), right[-1].item(), guess.lower() == word.lower(), loss


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_the_three_protocols_agree_with_plain_loops(tiny_lm, family, cli, tmp_path):
    tokenizer, lm = (
        AutoTokenizer.from_pretrained(tiny_lm(family)),
        AutoModelForCausalLM.from_pretrained(tiny_lm(family)),
    )
    optimiser = torch.optim.Adam(lm.parameters(), 1e-2)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokenizer.encode(f"{text} .")) for text in LEARNED], True)
    for _ in range(60):
        optimiser.zero_grad()
        lm(ids, labels=ids).loss.backward()
        optimiser.step()
    for part in (lm, tokenizer):
        part.save_pretrained(tmp_path / "lm")
    table = write_csv(tmp_path / "passages.csv", [{"text": text} for text in PASSAGES])
    found = json.loads(cli("lambada", "--lm", tmp_path / "lm", "--data", table, "--json")[1])["metrics"]
    *rates, loss = torch.tensor([by_the_book(lm, tokenizer, text) for text in PASSAGES]).mean(0).tolist()
    assert list(found.values()) == pytest.approx([*(100 * rate for rate in rates), math.exp(loss)], rel=1e-4)
    assert 0 < found["strict"] < found["last_token"] < 100
    assert 0 < found["stop_word_filter"] < 100


def test_a_passage_that_cannot_be_scored_is_named(lm, cli, tmp_path):
    for text, reason in (("word", "needs words before its last"), ("cat " * 300, "does not fit")):
        status, _, log = cli(
            "lambada", "--lm", lm, "--data", write_csv(tmp_path / "p.csv", [{"text": "a b"}, {"text": text}])
        )
        assert (status, "row 2" in log, reason in log) == (2, True, True)

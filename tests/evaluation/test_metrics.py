import math

import numpy as np
import pytest
import sacrebleu
import torch
from support import COLOURS, runtime_of, train, untrained
from tiny_lms import make_tokenizer, save_tiny_lm

import graftlm
from graftlm.engine.score import score_targets
from graftlm.evaluation.evaluate import perplexity
from graftlm.evaluation.metrics import metrics
from graftlm.search import scoring


def score(name, outputs, references):
    metric = metrics[name]()
    return metric.score(metric.counts(outputs, references).sum(0))


def test_bleu_of_known_cases():
    assert score("bleu", ["a b c d e"], [["a b c d f g"]]) == pytest.approx(54.75, abs=0.01)
    references = [["w x y z", "a b c d"], ["e f g h"]]
    assert score("bleu", ["a b c d", "e f g h"], references) == pytest.approx(100)
    assert score("bleu", ["a b c d", "e f x h"], references) < 70


def test_bleu_is_sacrebleus_corpus_score():
    outputs, references = ["The cat sat, I think.", "a dog"], ["the cat sat, we think.", "A dog ran home."]
    expected = sacrebleu.corpus_bleu(outputs, [references], lowercase=True).score
    assert score("bleu", outputs, [[text] for text in references]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "output", "reference", "expected"),
    [
        ("rougeL", "c d\na b", "a b\nc d", 50),
        ("rougeLsum", "c d\na b", "a b\nc d", 100),
        ("rouge1", "a dog ran\nthe cat sat", "the cats sat\ndogs ran home", 83.33),
        ("rouge2", "a dog ran\nthe cat sat", "the cats sat\ndogs ran home", 60),
        ("rougeLsum", "a dog ran. the cat sat.", "the cats sat. dogs ran home.", 83.33),
        ("rouge1", "привет друг", "привет мир", 50),
        *[("rouge1", text, text, 100) for text in ("猫在睡觉", "مرحبا بالعالم", "नमस्ते दुनिया")],
    ],
)
def test_rouge_of_known_cases(name, output, reference, expected):
    assert score(name, [output], [[reference]]) == pytest.approx(expected, abs=0.01)


def test_perplexity_weighs_tokens_and_not_rows():
    assert perplexity(np.array([[1, 1], [27, 9]]).sum(0)) == pytest.approx(16.44, abs=0.01)


def test_perplexity_is_the_same_at_any_batch_size(colours, monkeypatch):
    model, rows = graftlm.load(colours), [{"colour": "red", "text": "a"}, {"colour": "blue", "text": "one two " * 5}]
    logprobs = [p for result in model.score(rows, [row["text"] for row in rows]) for p in result.token_logprobs]
    for tokens in (1, 4096):
        monkeypatch.setattr("graftlm.engine.score.BATCH_TOKENS", tokens)
        found = model.evaluate(rows, metric="perplexity")["metrics"]
        assert found == {"perplexity": pytest.approx(math.exp(-np.mean(logprobs)), rel=1e-4)}


def test_a_uniform_model_has_the_perplexity_of_its_vocabulary(colours):
    model = graftlm.load(colours)
    model._model.lm.model.get_output_embeddings().weight.data.zero_()
    assert model.evaluate(COLOURS, metric="perplexity")["metrics"]["perplexity"] == pytest.approx(len(make_tokenizer()))


def test_the_logits_held_at_once_do_not_grow_with_the_rows(tmp_path, monkeypatch):
    model, rows = untrained(save_tiny_lm(tmp_path / "lm", "llama", spare_rows=150_000, hidden_size=8))
    model.lm.vocabulary_size = 150_000
    held = []
    model.lm.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: held.append(logits.numel()))
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 150_000 * 32)
    peaks = []
    for count in (20, 200):
        held.clear()
        score_targets(runtime_of(model), rows[2:] * count, [[[5, 0]]] * count)
        assert sum(held) // len(model.lm.model.get_output_embeddings().weight) == 2 * count  # none for the inputs
        peaks.append(max(held))
    assert peaks[0] == peaks[1]


def test_equal_inputs_are_one_example_and_scores_carry_intervals_and_settings(lm):
    rows = [{"note": f"cat {i}", "text": text} for i in range(12) for text in ("a small red apple", "the sky is blue")]
    report = train(rows, lm).evaluate(rows)
    assert report["examples"] == 12
    assert report["metrics"]["bleu"] == pytest.approx(100)
    low, high = report["intervals"]["metrics"]["perplexity"]
    assert low <= report["metrics"]["perplexity"] <= high
    assert report["settings"]["rougeLsum"]["stemming"] == "Porter"


def test_input_use_tells_an_informative_column_from_noise(lm):
    draws = torch.randint(2, (300, 2), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"size": ("small", "large")[noise]} | COLOURS[colour] for noise, colour in draws]
    report = train(rows[:200], lm, steps=100, valid_share=0, summary_rows=0).evaluate(rows[200:], metric="input_use")
    assert report["input_use"]["colour"] > 0.5
    assert abs(report["input_use"]["size"]) < 0.002
    assert ["'size'" in warning for warning in report["warnings"]] == [True]

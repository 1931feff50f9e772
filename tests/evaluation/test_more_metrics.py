import json
import math

import pytest
import sacrebleu
import torch
from shops import INVENTED, shop_rows
from support import COLOURS, overfit, train, write_csv
from test_metrics import score
from tiny_lms import make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

import graftlm
from graftlm.evaluation.metrics import metrics

MOODS = [
    {"mood": mood, "text": f"{word} film number {i}"}
    for i in range(15)
    for mood, word in (("good", "lovely"), ("bad", "awful"), ("bad", "dreary"))
]


def test_cider_of_the_known_case():
    metric = metrics["cider"]()
    counts = metric.counts(["a b c d", "e f"], [["a b c d"], ["e f g h"]])
    assert list(map(metric.score, counts)) == pytest.approx([10, 3.0376], abs=1e-4)
    assert score("cider", ["It isn't, no!", ""], [["it is n't no"], ["e f g h"]]) == pytest.approx(5)


def test_chrf_is_sacrebleus_corpus_score():
    outputs, references = ["The cat sat.", "a dog"], [["the cat sat down.", "A cat sat."], ["A dog ran home.", "a"]]
    expected = sacrebleu.corpus_chrf(outputs, list(zip(*references, strict=True))).score
    assert score("chrf", outputs, references) == pytest.approx(expected)


def test_variety_of_known_cases():
    outputs = ["a b a b a b a", "A c"]
    assert score("distinct1", outputs, []) == pytest.approx(100 * 3 / 9)
    assert score("distinct2", outputs, []) == pytest.approx(100 * 3 / 7)
    assert score("repetition", outputs, []) == 50
    assert score("repetition", [""], []) == 0


@pytest.mark.parametrize("text", ["zebra crossing, now", "斑马ok"])
def test_word_perplexity_divides_the_same_loss_by_words(colours, text):
    model, row = graftlm.load(colours), {"colour": "red", "text": text}
    found = model.evaluate([row], metric="word_perplexity")["metrics"]["word_perplexity"]
    assert math.log(found) == pytest.approx(-model.score(row, row["text"]).logprob / 3, rel=1e-5)


@pytest.mark.slow
def test_ranking_is_chance_for_a_model_that_ignores_its_source(lm):
    words = ["one", "two", "three", "four", "five", "six", "cat", "dog", "sky", "grass", "red", "blue"]
    rows = [{"note": word, "text": word} for word in words]
    model = overfit(rows, lm, input="note:label", columns={"note": {"read": False}}, steps=70, lr=1e-2, batch_size=12)
    assert model.evaluate(rows, metric="ranking")["metrics"] == {"ranking": 100}
    model._model.columns.encoders[0].embedding.weight.data.zero_()
    assert model.evaluate(rows, metric="ranking")["metrics"]["ranking"] == pytest.approx(10)


def test_accuracy_weighs_labels_equally_and_reports_its_classifier():
    rows = [row | {"ours": "lovely film"} for row in MOODS]
    report = graftlm.measure(rows, "text", "ours", input="mood")
    assert report["metrics"]["accuracy"] == 50
    assert report["settings"]["accuracy"]["on_real_texts"] == 100
    contrary = [row | {"mood": "good" if row["mood"] == "bad" else "bad"} for row in MOODS]
    report = graftlm.measure(
        [row | {"ours": row["text"]} for row in MOODS], "text", "ours", input="mood", classifier=contrary
    )
    assert report["metrics"]["accuracy"] == 0


def test_a_classifier_that_saw_one_label_is_doubted():
    rows = [row | {"ours": "awful film"} for row in MOODS[::3]]
    alone, taught = (
        graftlm.measure(rows, "text", "ours", input="mood", metric="accuracy", classifier=own) for own in (None, MOODS)
    )
    assert "saw only one label in 'mood'" in alone["warnings"][0]
    assert (taught["metrics"]["accuracy"], taught["warnings"]) == (0, [])


def test_the_classifiers_table_may_have_the_models_own_target(colours):
    rows = [{"colour": row["colour"], "gold": row["text"]} for row in COLOURS]
    report = graftlm.load(colours).evaluate(rows, target="gold", metric="accuracy", classifier=COLOURS)
    assert report["metrics"] == {"accuracy": 100}


@pytest.mark.parametrize("text", ["วันนี้อากาศดีมาก", "きょうはいいてんきです", "今天天气很好"])
def test_bleu_splits_scripts_without_spaces(text):
    assert score("bleu", [text], [[text]]) == pytest.approx(100)
    assert 0 < score("bleu", [text[:-1]], [[text]]) < 100


def test_labels_that_take_turns_are_in_every_fold():
    rows = [{"stars": f"s{i % 5}", "text": f"word{i % 5} x{i}", "ours": f"word{i % 5} y{i}"} for i in range(50)]
    assert graftlm.measure(rows, "text", "ours", input="stars", metric="accuracy")["metrics"] == {"accuracy": 100}


def test_a_named_classifier_is_matched_by_its_labels(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("bert", vocab_size=400, id2label={0: "OTHER", 1: "BAD", 2: "GOOD"}, **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
    model.classifier.bias.data = torch.tensor([90.0, 0, 50])
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    rows = [row | {"ours": "a " * 600} for row in MOODS]
    for own, expected in ((rows[::3], 0), (rows, 50)):  # with one label, OTHER is its rival
        assert (
            graftlm.measure(own, "text", "ours", input="mood", classifier=tmp_path)["metrics"]["accuracy"] == expected
        )
    with pytest.raises(graftlm.GraftError, match="has no label 'fine'; it has other, bad, good"):
        graftlm.measure([rows[0] | {"mood": "fine"}], "text", "ours", input="mood", classifier=tmp_path)


def test_defaults_follow_the_columns_and_each_score_has_an_interval_and_settings(colours, lm):
    labelled = graftlm.load(colours).evaluate(COLOURS)
    rows = [{"size": str(i), "text": [f"size {i}", "a"]} for i in range(4)]
    facts = train(rows, lm, steps=1).evaluate(rows, max_new_tokens=3)
    assert labelled["metrics"].keys() - facts["metrics"].keys() == {"accuracy"}
    assert facts["metrics"].keys() - labelled["metrics"].keys() == {
        "cider",
        "values_stated",
        "unsupported",
        "unsupported_texts",
    }
    assert labelled["metrics"]["accuracy"] == 100
    for report in (labelled, facts):
        assert report["metrics"].keys() == report["intervals"]["metrics"].keys() <= report["settings"].keys()


def test_the_judge_reads_only_a_sample_unless_its_metrics_are_named(judge, monkeypatch):
    monkeypatch.setattr("graftlm.checking.measure.MOST_BY_DEFAULT", 3)
    rows = [row | {"ours": f"{row['text']} {INVENTED}"} for row in shop_rows(8)]
    for metric, count in ((None, 3), ("faithfulness", 8)):
        report = graftlm.measure(rows, "text", "ours", input=["name", "food", "kids", "seats"], metric=metric)
        assert report["settings"]["unsupported_texts"]["examples"] == count
        assert report["metrics"]["unsupported_texts"] == 100


def test_texts_from_elsewhere_are_scored_with_their_references_together(cli, tmp_path):
    rows = [{"mr": "a", "ref": "w x y z", "ours": "a b c d"}, {"mr": "a", "ref": "a b c d", "ours": "a b c d"}]
    table = write_csv(tmp_path / "rows.csv", [*rows, *[{"mr": "b", "ref": "e f g h", "ours": "e f g h"}] * 2])
    words = ["measure", table, "--target", "ref", "--output", "ours"]
    report = json.loads(cli(*words, "--input", "mr", "--json")[1])
    assert (report["examples"], round(report["metrics"]["bleu"])) == (2, 100)
    assert json.loads(cli(*words, "--json")[1])["examples"] == 4
    for metric, reason in (("perplexity", "needs a model"), ("faithfulness", "Name them with --input")):
        status, _, log = cli(*words, "--metric", metric)
        assert (status, reason in log) == (2, True)

"""Long texts: their sections, their ends, their measures, and the search that training chooses for them."""

import random
from dataclasses import replace

import pytest
import torch
from support import overfit, prepare, runtime_of, train
from tiny_lms import WORDS, make_tokenizer, save_tiny_lm

import graftlm
from graftlm.config.settings import Decoding
from graftlm.core.result import FieldText, Result
from graftlm.engine.generate import generate
from graftlm.evaluation.long_texts import disagreement
from graftlm.facts.outline import lacking
from graftlm.lm import attention
from graftlm.storage.sharing import save_for_others
from graftlm.training.clock import NEVER, Deadline
from graftlm.training.decoding import tries_decoding, try_decoding

SECTIONS = ["FAULT", "REPAIR"]
REPORTS = [
    {"note": f"{a} {b}", "text": f"FAULT\n\n{a}.\n\nREPAIR\n\n{b}."} for a in ("cat", "dog") for b in ("up", "low")
]


def prose(seed, count, words=None):
    rng, known = random.Random(seed), words or WORDS.split()
    return " ".join(" ".join(rng.choices(known, k=8)) + "." for _ in range(count))


@pytest.fixture(scope="module")
def forgetful(lm):
    """It ends its texts after the first section."""
    return overfit([row | {"text": row["text"].partition("\n\nREPAIR")[0]} for row in REPORTS], lm)


@pytest.mark.parametrize("search", [{"beams": 1}, {"beams": 3}, {"temperature": 0.5, "n": 3, "seed": 0}])
@pytest.mark.parametrize("engine", ["plain", "static", "auto"])
def test_a_missing_section_is_written_where_the_text_would_end(forgetful, engine, search):
    runtime, rows = runtime_of(forgetful._model, engine), [{"note": row["note"]} for row in REPORTS]
    plain = generate(runtime, rows, Decoding(max_new_tokens=60, **search))
    assert all(lacking(each.text, SECTIONS) == ["REPAIR"] for each in plain)
    for before, result in zip(
        plain, generate(runtime, rows, Decoding(max_new_tokens=60, sections=SECTIONS, **search)), strict=True
    ):
        assert all(each.text.count("REPAIR") == 1 and not each.text.endswith("REPAIR") for each in result.candidates)
        assert search != {"beams": 1} or result.text.startswith(f"{before.text}\n\nREPAIR")


def test_a_model_stores_its_texts_sections_and_its_verdict_asks_for_them(lm, judge):
    model = overfit(REPORTS, lm, steps=1, task="summary")
    assert model.decoding["sections"] == SECTIONS
    assert model._model.spec.decoding.overridden({"prompt": "Be brief."}).sections == []
    texts = [REPORTS[0]["text"], "FAULT\n\ncat.", "FAULT\n\ncat.\n\nREPAIR\n\nparking."]
    rows = [{"note": "cat up", "text": text} for text in texts]
    whole, short, invented = graftlm.check(rows, "text", model=model)
    assert not whole["problems"] and [each["message"] for each in short["problems"]] == [
        "The text has no section 'REPAIR'."
    ]
    assert not any(pair.claim.strip(": ") in SECTIONS for pair in judge.asked)
    unsound = model._runtime.assessor(Decoding()).unsound({"note": "cat up"}, texts[2])
    others = [row | {"text": row["text"].replace("REPAIR", "COST")} for row in REPORTS]
    assert model.evaluate(others, metric=["sections"], max_new_tokens=2)["settings"]["sections"]["headings"] == SECTIONS
    assert [texts[2][start:end] for start, end in unsound] == ["REPAIR", "parking."] and invented["problems"]


def test_a_model_that_trains_further_takes_the_new_sections_and_names_them_when_shared(lm, tmp_path):
    overfit(REPORTS, lm, steps=1, out=tmp_path / "first")
    rows = [row | {"text": row["text"].replace("REPAIR", "COST")} for row in REPORTS]
    model = graftlm.train(rows, "text", from_=tmp_path / "first", steps=1, summary_rows=0, quiet=True)
    assert model.decoding["sections"] == list(model._model.spec.main_lexicon.outline) == ["FAULT", "COST"]
    assert "the headings 'FAULT', 'COST'" in save_for_others(model._model, tmp_path / "shared", "shared", False, False)


def test_an_untuned_lm_is_told_the_sections_and_shown_no_document_as_an_example(judge, tmp_path):
    chat_lm = str(save_tiny_lm(tmp_path, "llama", make_tokenizer(chat=True)))
    rows = [row | {"note": prose(at, 200)} for at, row in enumerate(REPORTS)]
    spec = graftlm.train(rows, "text", lm=chat_lm, tune="none", summary_rows=0, quiet=True)._model.spec
    assert spec.frame.request.endswith("heading: FAULT, REPAIR") and not spec.frame.examples
    assert spec.decoding.openings == ["FAULT\n"] and spec.task == "summary" and spec.has_long_rows


@pytest.mark.parametrize(
    ("sentences", "prompt", "expected"),
    [
        (20, "Write.", True),
        (1, "Write.", False),
        (0, "Summarise it.", True),
        (0, "Give the date in this summary.", False),
    ],
)
def test_an_untuned_lm_summarises_part_by_part_and_answers_from_pieces(judge, tmp_path, sentences, prompt, expected):
    chat_lm, out = str(save_tiny_lm(tmp_path, "llama", make_tokenizer(chat=True))), tmp_path / "model"
    rows = [{"note": prose(at, 200), "text": prose(at, sentences)} for at in range(4)]
    model = graftlm.train(rows, "text", out, lm=chat_lm, prompt=prompt, tune="none", summary_rows=0, quiet=True)
    assert model.decoding["map_reduce"] == expected
    assert sentences or model.decoding["openings"] == ["The", "This"] * expected
    if sentences and expected:
        assert not graftlm.train(rows, "text", from_=out, steps=1, summary_rows=0, quiet=True).decoding["map_reduce"]


def test_the_penalty_ends_a_loop_and_the_usual_length_ends_a_text(lm):
    model = overfit([{"note": note, "text": "one two three. " * 12} for note in ("cat", "dog")], lm, steps=40)
    limits = {"beams": 1, "max_new_tokens": 100, "no_repeat_ngram": 0}
    assert model.generate({"note": "cat"}, **limits).text.count("one two three") >= 8
    assert (
        model.generate({"note": "cat"}, loop_penalty=0.8, **limits).text.count(
            "one two three. one two three. one two three"
        )
        == 0
    )
    ended = model.generate({"note": "cat"}, usual_tokens=8, **limits)
    assert ended.finish_reason == "stop" and ended.text.strip().endswith("three.") and 8 < len(ended.tokens) < 30


def test_long_texts_are_measured_beside_their_references():
    references = [f"FAULT\n\n{prose(at, 2)}\n\nREPAIR\n\n{prose(at + 10, 2)}" for at in range(4)]
    outputs = [references[0], references[1], "FAULT\n\n" + "A red cat is high up. " * 2, "REPAIR"]
    report = graftlm.measure([{"text": a, "out": b} for a, b in zip(references, outputs, strict=True)], "text", "out")
    assert [report["metrics"][name] for name in ("repeated", "sections")] == [25, 50]
    assert report["metrics"]["length"] == pytest.approx(100 * (34 + 34 + 13 + 1) / (4 * 34))
    assert [report["settings"][name]["of_references"] for name in ("repeated", "sections")] == [0, 100]


def test_the_report_warns_where_rouge_prefers_unsupported_texts(judge):
    real = "The station has parking in the north."
    rows = [{"note": f"Station {at} is new. It is small and has no shop.", "text": real} for at in range(12)]
    rows = [row | {"out": real if at % 2 else "It is new."} for at, row in enumerate(rows)]
    report = graftlm.measure(rows, "text", "out", input="note", metric=["rouge", "faithfulness"])
    assert any("100% of the texts with a higher ROUGE" in each and "and 0%" in each for each in report["warnings"])
    assert not disagreement(range(12), [True] * 7 + [False] * 5) and not disagreement(range(12), [False] * 12)


MOODS = {"good": ["red", "apple", "high", "up", "yes", "one"], "bad": ["blue", "sky", "low", "dog", "no", "two"]}


def scripted(monkeypatch, write):
    def generated(runtime, rows, decoding):
        texts = [write(row, decoding, index) for index, row in enumerate(rows)]
        tokens = runtime.model.template.target
        return [Result(text, 0, "stop", tokens(text), [], _texts={"text": FieldText(text, 1)}) for text in texts]

    monkeypatch.setattr("graftlm.training.decoding.generate", generated)


def reviews(lm, **settings):
    rows = [{"mood": mood, "text": prose(at, 2, words)} for at in range(40) for mood, words in MOODS.items()]
    return prepare(rows, lm, valid_share=0.2, **settings)[:2]


def test_each_setting_moves_until_open_texts_are_like_the_tables(lm, monkeypatch):
    def write(row, decoding, index):
        mood = row["mood"] if decoding.guidance >= 2 or index % 2 else "good"
        sentence = " ".join(MOODS[mood]) + ". "
        return sentence * 2 if decoding.temperature < 0.8 else prose(index, 1, MOODS[mood]) + " " + " ".join(["x"] * 4)

    scripted(monkeypatch, write)
    model, plan = reviews(lm)
    assert tries_decoding(plan) and len(try_decoding(model, plan, NEVER)) == 3
    assert (model.spec.decoding.guidance, model.spec.decoding.temperature) == (2, 0.8)
    model, plan = reviews(lm, decoding={"guidance": 1.2})
    try_decoding(model, plan, NEVER)
    assert (model.spec.decoding.guidance, model.spec.decoding.temperature) == (1.2, 0.8)
    model, plan = reviews(lm)
    assert len(try_decoding(model, plan, Deadline(0))) == 1 and model.spec.decoding.guidance == 1
    assert not tries_decoding(replace(plan, settings=plan.settings.replace(try_decoding=False)))


def test_a_summarys_search_is_chosen_by_its_merit(lm, monkeypatch, judge):
    rows = [{"note": f"Shop {at} is new. {prose(at, 6)}", "text": f"Shop {at} is new, we hear."} for at in range(30)]

    def write(row, decoding, _):
        return row["note"].partition(".")[0] + (", we hear." if decoding.guidance > 1 else ", we hear, with parking.")

    scripted(monkeypatch, write)
    model, plan, _ = prepare(rows, lm, valid_share=0.2, task="summary")
    trials = try_decoding(model, plan, NEVER)
    assert trials[0]["verdict"] < 0.5 < max(each["verdict"] for each in trials)
    assert (model.spec.decoding.guidance, model.spec.decoding.beams, model.spec.decoding.trim) == (1.5, 1, False)


def test_the_default_for_a_sentiment_follows_it(lm, tmp_path):
    shared = ["cat", "is", "the", "small", "large", "three", "four"] * 3
    rows = [
        {"mood": m, "text": prose(2 * at + len(m), 1, words + shared)}
        for at in range(100)
        for m, words in MOODS.items()
    ]
    train(rows, lm, steps=60, out=tmp_path / "m", summary_rows=0)
    model = graftlm.load(tmp_path / "m")
    assert model.decoding["guidance"] > 1 and model._model.record["decoding_trials"]
    guided, plain = (model.evaluate(rows, metric="accuracy", **x)["metrics"]["accuracy"] for x in ({}, {"guidance": 1}))
    assert guided > plain + 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_in_blocks_has_the_same_outputs_and_gradients(dtype, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 8)
    monkeypatch.setattr(attention, "KEPT_SCORES", 30)
    torch.manual_seed(0)
    shapes = [(2, 4, 21, 16), *[(2, 2, 21, 16)] * 2, *[(2, 2, 13, 16)] * 2, (2, 1, 13)]
    query, keys, values, *source = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    target, found = attention.KV(keys, values, attention.causal_bias(21, 21, 15, query.device)), []
    for in_blocks in (False, True):
        with torch.autocast("cpu", enabled=in_blocks and dtype == torch.bfloat16):
            output = attention.attend_fused(query, target, attention.KV(*source), 0.25, 0, in_blocks).float()
        found.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*found, atol=1e-4 if dtype == torch.float32 else 0.1, rtol=0.02)

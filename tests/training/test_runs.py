"""Whole runs: what is learned, cut, kept and reported."""

import itertools
import json
from functools import partial

import pytest
import support
from accelerate.state import AcceleratorState, is_initialized
from support import COLOURS, METHODS, objective_of, overfit, prepare, slow_except
from tiny_lms import save_tiny_lm

import graftlm

train = partial(support.train, summary_rows=0)  # Only a test of the closing scores asks for them.

EOS = 0
SIXTY = " ".join(
    f"{first} {second}" for first, second in itertools.permutations(["one", "two", "three", "four", "five", "six"], 2)
)


@pytest.mark.parametrize(("method", "text"), [("psa", "null"), ("prefix", "one two three")])
def test_a_memorised_text_comes_back_whole_and_stops(lm, method, text):
    result = train([{"note": "cat", "text": text}], lm, method, validate_every=30).generate({"note": "cat"})
    assert (result.text, result.finish_reason) == (text, "stop")


@pytest.mark.slow
def test_a_long_target_is_not_cut_by_hidden_defaults(tmp_path, capsys):
    folder = save_tiny_lm(tmp_path / "lm")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.5, "max_length": 20}))
    model = overfit([{"note": "cat", "text": SIXTY}], folder, steps=100, null_share=0)
    result = model.generate({"note": "cat"}, beams=1)
    assert (result.text, len(result.tokens), result.finish_reason) == (SIXTY, 61, "stop")
    cut = model.generate({"note": "cat"}, max_new_tokens=5)
    assert (cut.text, cut.finish_reason) == ("one two one three one", "length")
    assert "reached the length limit" in capsys.readouterr().err


def test_a_cut_source_keeps_its_cue_its_short_cells_and_its_target(lm, capsys):
    rows = [{"note": "cat " * 40, "size": "small", "text": "one two three four"}, {"note": "dog", "text": "no"}]
    model, plan, _ = prepare(rows, lm, max_source_tokens=16)
    ids = model.encode_rows([plan.train[0].example.inputs]).ids[0]
    assert len(ids) <= 16 + model.template.overhead
    assert model.template.tokenizer.decode(ids).endswith("cat\nsize: small\ntext:")
    assert len(plan.train[0].targets[0]) == 5
    model = train(rows, lm, max_source_tokens=16, steps=1)
    assert "inputs of 1 row(s) were cut to 16 tokens; the first is the data, row 1" in capsys.readouterr().err
    model.generate(rows[::-1])
    assert "the first is the data, row 2" in capsys.readouterr().err


def test_a_cut_target_gains_no_end_token(lm, capsys):
    rows = [{"note": "cat", "text": "one two three four"}, {"note": "dog", "text": "one two"}]
    cut, whole = (item.targets[0] for item in prepare(rows, lm, max_target_tokens=2)[1].train)
    assert whole == [*cut, EOS]
    train(rows, lm, max_target_tokens=2, steps=1)
    assert "1 target(s) were cut to 2 tokens" in capsys.readouterr().err


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("cramped"), "gpt2", max_position_embeddings=64)


# The other fusions share the scratch model that shallow fusion has.
@pytest.mark.parametrize(
    "method",
    slow_except([name for name in METHODS if name == "shallow-fusion" or "fusion" not in name], "psa", "prefix"),
)
def test_rows_longer_than_the_context_are_cut_to_fit(cramped, method, capsys):
    rows = [{"note": "cat " * 80, "size": "small", "text": "dog " * 80}, {"note": "a", "size": "large", "text": "b"}]
    model = train(rows, cramped, method, steps=1, input=["note:text", "size:label"])
    assert "were cut" in capsys.readouterr().err
    results = model.generate(rows, min_new_tokens=80, beams=1)
    assert [result.finish_reason for result in results] == ["length"] * 2
    assert len(results[0].tokens) <= len(results[1].tokens) <= 64


def test_a_row_with_nothing_to_learn_is_named(lm, capsys):
    train([*COLOURS[:2], {"colour": "red", "text": " "}], lm, steps=1, quiet=False)
    assert "Skipped 1 row(s) with a blank 'text'; the first is the data, row 3" in capsys.readouterr().err
    with pytest.raises(graftlm.GraftError, match="Every row of the data has a blank 'text'"):
        train([{"colour": "red", "text": ""}], lm)


def test_an_epoch_has_each_row_once_and_the_null_source_takes_all_columns_together(lm):
    rows = [{"note": f"cat {i}", "size": "SL"[i % 2], "text": str(i)} for i in range(203)]
    model, plan, _ = prepare(rows, lm, input=["note", "size"])
    epoch = list(itertools.islice(objective_of(model, plan).batches(), 26))
    pairs = [pair for batch in epoch for pair in batch]
    assert sorted(pair.target for pair in pairs) == sorted(item.targets[0] for item in plan.train)
    assert sorted(map(len, epoch))[:2] == [3, 8]
    assert {len(pair.inputs) for pair in pairs} == {0, 2}
    assert 10 <= sum(not pair.inputs for pair in pairs) <= 32


def test_quoted_names_are_sometimes_made_up_in_cell_and_target_alike(lm):
    rows = [
        {"name": f"Cafe {i % 12}", "town": f"Town {i % 15}", "size": size, "text": f"A {size} place, Cafe {i % 12}."}
        for i, size in enumerate(["small", "large"] * 100)
    ]
    model, plan, _ = prepare(rows, lm, null_share=0)
    pairs = [pair for batch in itertools.islice(objective_of(model, plan).batches(), 25) for pair in batch]
    assert all(model.template.text(pair.target) == "A {size} place, {name}.".format(**pair.inputs) for pair in pairs)
    new = {
        column: sum(pair.inputs[column] not in {row[column] for row in rows} for pair in pairs)
        for column in model.columns.names
    }
    assert new == {"name": pytest.approx(40, abs=15), "town": 0, "size": 0}


def test_training_stops_early_and_keeps_the_best_weights(lm, capsys):
    contrary = [{"colour": "red", "text": "sky"}, {"colour": "blue", "text": "apple"}]
    model = train(COLOURS, lm, valid=contrary, steps=300, validate_every=5, quiet=False, summary_rows=100)
    losses = [entry["valid_loss"] for entry in model._model.record["stages"][0]["history"]]
    assert len(losses) < 60
    assert min(losses) < losses[-1]
    scores = model.score(contrary, ["sky", "apple"])
    assert -sum(score.logprob for score in scores) / 4 == pytest.approx(min(losses), abs=1e-5)
    log = capsys.readouterr().err
    assert all(words in log for words in ("Stopping early", "  -> ", "perplexity", "input_use colour"))


def test_a_seed_repeats_a_run(lm):
    first, same, other = (train(COLOURS, lm, steps=2, seed=seed).score(COLOURS[0], "apple") for seed in (1, 1, 2))
    assert first.logprob == same.logprob != other.logprob


def test_an_ignored_input_and_equal_outputs_are_warned_of(lm, capsys):
    train([row | {"text": "ok"} for row in COLOURS], lm, steps=15, validate_every=15, summary_rows=100)
    log = capsys.readouterr().err
    assert "The model ignores the input 'colour'" in log
    assert "the same text for every input" in log


def test_overlap_with_given_validation_rows_is_reported(lm, capsys):
    rows = [{"note": f"cat {i}", "text": "ok"} for i in range(12)]
    train(rows, lm, valid=[{"note": "dog", "text": "ok"}, rows[3] | {"text": "no"}], steps=1)
    assert "1 of 2 validation rows overlap" in capsys.readouterr().err


def test_a_name_that_is_also_an_ordinary_word_is_left_alone(lm):
    towns = ["in", *(f"Town {i}" for i in range(11))] * 10
    rows = [{"town": town, "text": f"A house in {town}."} for town in towns]
    model, plan, _ = prepare(rows, lm, null_share=0, rename_share=1)
    pairs = [pair for batch in itertools.islice(objective_of(model, plan).batches(), 15) for pair in batch]
    assert all(model.template.text(pair.target) == "A house in {town}.".format(**pair.inputs) for pair in pairs)
    assert {pair.inputs["town"] for pair in pairs} & set(towns) == {"in"}


def test_the_caller_may_still_choose_accelerates_precision(lm):
    AcceleratorState._reset_state(reset_partial_state=True)
    train(COLOURS, lm, steps=1)
    assert not is_initialized()


def test_float16s_first_overflows_cost_no_step(lm):
    history = train(COLOURS, lm, steps=1, precision="float16")._model.record["stages"][0]["history"]
    assert history[0]["train_loss"] > 0

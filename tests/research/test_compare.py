import json

import numpy as np
import pytest
from support import EXACT, read_csv, write_csv

import graftlm
from graftlm.config.settings import TrainSettings
from graftlm.evaluation.metrics import percentage
from graftlm.evaluation.report import resampled
from graftlm.research.compare import run as compare_run
from graftlm.research.compare.nearest import nearest_texts
from graftlm.research.compare.results import as_latex, paired_p
from graftlm.training.dataset import read_dataset

pytestmark = pytest.mark.slow

ROWS = [{"colour": colour, "text": text} for colour, text in (("red", "apple"), ("blue", "<b>sky"))] * 20
QUICK = EXACT | {"steps": 2, "metric": ["perplexity", "chrf"], "decoding": {"max_new_tokens": 2}, "quiet": True}


def test_the_command_ranks_methods_beside_the_floors(lm, cli, tmp_path):
    table, out = write_csv(tmp_path / "rows.csv", ROWS[::-1]), tmp_path / "out"
    words = ["compare", table, "--target", "text", "--test", table, "--lm", lm, "--out", out]
    words += ["--steps", 20, "--lr", 1e-2, "--set", "validate_every=20"]
    status, text, _ = cli(*words, "--method", "psa", "prefix:tune=lora,lora_rank=2", "--set", "source_offset=-1")
    results = json.loads((out / "results.json").read_text())
    psa, lora, blind, nearest = results["summary"]
    assert status == 0
    assert [run["method"] for run in results["runs"]] == [
        "psa",
        "prefix:tune=lora,lora_rank=2",
        "no input",
        "nearest row",
    ]
    assert [entry["metrics"]["accuracy"] for entry in (psa, blind, nearest)] == [100, 50, 100]
    assert blind["p_values"]["chrf"] < 0.01 and nearest["p_values"]["chrf"] == 1 and psa["p_values"] == {}
    assert 0 < lora["trained_weights"] < psa["trained_weights"] < psa["disk_bytes"] / 4
    assert min(psa["training_seconds"], psa["texts_per_second"]) > 0
    assert "50.00*" in text
    assert [row["accuracy"] for row in read_csv(out / "results.csv")][2:] == ["50", "100"]
    assert r"prefix:tune=lora,lora\_rank=2 &" in (out / "results.tex").read_text()
    assert "&lt;b&gt;sky" in (page := (out / "report.html").read_text()) and "<b>sky" not in page
    again = graftlm.measure(
        out / "texts.jsonl", "text", f"no input, {lm}, 36 rows, seed 0", input="colour", metric="chrf"
    )
    assert again["metrics"]["chrf"] == blind["metrics"]["chrf"]
    assert graftlm.load(out / results["runs"][0]["folder"] / "model").generate(ROWS[0]).text == "apple"


def test_runs_share_their_split_and_budget_and_the_curves_are_drawn(tiny_lm, tmp_path, monkeypatch):
    rows, seen, train = [{"n": f"cat {i}", "text": str(i)} for i in range(30)], [], compare_run.run_training

    def watched(data, valid, unpaired, settings, *rest):
        seen.append(
            (len(data.rows), tuple(data.cells("n")), tuple(valid.cells("n")), settings.epochs, settings.batch_size)
        )
        return train(data, valid, unpaired, settings.replace(epochs=None, steps=1), *rest)

    monkeypatch.setattr(compare_run, "run_training", watched)
    axes = {
        "method": "transformer:width=8,layers=1,prompt=$^$<i>猫",
        "lm": [tiny_lm("gpt2"), tiny_lm("llama")],
        "rows": "8,16",
        "seeds": [3, 4],
    }
    results = graftlm.compare(rows, "text", test=rows[:3], out=tmp_path, **axes, **QUICK | {"steps": None})
    small, large = sorted(set(seen))
    assert len(seen) == 16
    assert set(small[1]) < set(large[1]) and small[2] == large[2] and not set(large[1]) & set(large[2])
    first = results["summary"][0]
    scores = [run["metrics"]["perplexity"] for run in results["runs"][:2]]
    assert first["metrics"]["perplexity"] == pytest.approx(np.mean(scores))
    assert first["seed_deviations"]["perplexity"] == pytest.approx(np.std(scores, ddof=1)) != 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Low-data curve", "Model-size curve"))
    assert "prompt=$^$&lt;i&gt;猫, 8 rows</span>" in page  # The legend shows a method's settings as they were typed.


def test_a_failed_run_loses_no_other_and_only_it_is_repeated(lm, tmp_path, monkeypatch):
    trained, train, broken = [], compare_run.run_training, {"prefix"}

    def failing(data, valid, unpaired, settings, *rest):
        trained.append(settings.method)
        return 1 / 0 if settings.method in broken else train(data, valid, unpaired, settings, *rest)

    monkeypatch.setattr(compare_run, "run_training", failing)
    settings = QUICK | {"test": ROWS[:4], "out": tmp_path, "method": ["prefix", "psa"], "lm": lm}
    first = graftlm.compare(ROWS, "text", **settings)
    assert [run.get("error") for run in first["runs"]] == ["ZeroDivisionError: division by zero", None] * 2
    assert "prefix & failed" in as_latex(first["summary"])
    assert [bool(entry["p_values"]) for entry in first["summary"]] == [False, False, False, True]
    broken.clear()
    trained.clear()
    second = graftlm.compare(ROWS, "text", **settings)
    assert (trained, second["runs"][1]) == (["prefix"] * 2, first["runs"][1])
    graftlm.compare(ROWS, "text", **settings | {"lr": 1e-2})
    assert trained[2:] == ["prefix", "psa", "prefix"]
    graftlm.compare(ROWS, "text", **settings | {"micro_batch_tokens": 50})
    assert len(trained) == 5


def test_the_floor_without_inputs_is_validated_without_them(lm, tmp_path):
    rows = [{"x": [i % 2, i], "text": row["text"]} for i, row in enumerate(ROWS)]
    held = {"valid": rows[:4], "test": rows[:4]}
    floor = graftlm.compare(rows[4:], "text", out=tmp_path, lm=lm, method="psa", **held, **QUICK)["runs"][1]
    history = graftlm.load(tmp_path / floor["folder"] / "model")._model.record["stages"][0]["history"]
    assert np.exp(min(point["valid_loss"] for point in history)) == pytest.approx(
        floor["metrics"]["perplexity"], rel=1e-4
    )


def test_measure_agrees_with_a_comparison_on_a_few_rows_of_each_label(lm, tmp_path):
    test = [{"colour": row["colour"], "text": text} for row in ROWS[:2] for text in (row["text"], "pear", "grass")]
    nearest = graftlm.compare(ROWS, "text", test=test, out=tmp_path, lm=lm, method="psa", **QUICK)["runs"][-1]
    again = graftlm.measure(tmp_path / "texts.jsonl", "text", "nearest row, 36 rows, seed 0", input="colour")
    assert (again["examples"], again["metrics"]["chrf"]) == (6, nearest["metrics"]["chrf"])


def test_a_folder_of_other_files_is_refused(lm, tmp_path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(graftlm.GraftError, match="something other than a comparison"):
        graftlm.compare(ROWS, "text", test=ROWS, out=tmp_path, lm=lm, method="psa")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": ["psa", "prefx"]}, "Did you mean 'prefix'"),
        ({"method": ["psa", "prefix:tune=some"]}, "'tune' cannot be 'some'"),
        ({"method": "psa:ignore=colour"}, "ignore cannot differ between methods"),
        ({"method": "psa", "wiring": "fair"}, "belongs to --method context-attn"),
        ({"method": "psa", "rows": "10,99"}, "more than the 36 training rows"),
        ({"method": "psa", "input": "colour:text", "metric": "accuracy"}, "needs a label input"),
        ({"method": "psa", "seeds": "1.5"}, "takes whole numbers"),
    ],
)
def test_a_mistake_shows_before_anything_trains(lm, tmp_path, settings, message):
    with pytest.raises(graftlm.GraftError, match=message):
        graftlm.compare(ROWS, "text", test=ROWS, out=tmp_path / "out", lm=lm, **settings)
    assert not (tmp_path / "out").exists()


def test_the_paired_test_sees_a_small_steady_gain_and_seldom_a_chance_one():
    def p_of(ours, theirs):
        scores = (np.array(resampled(np.c_[values, np.ones(60)], percentage)) for values in (ours, theirs))
        return paired_p(*scores, 100 * (ours - theirs).mean())

    rng = np.random.default_rng(0)
    base = rng.normal(0, 1, 60)
    assert p_of(base + rng.normal(0.02, 0.02, 60), base) < 0.01
    assert 0.3 < np.mean([p_of(base + rng.normal(0, 0.1, 60), base) for _ in range(20)]) < 0.7


@pytest.mark.parametrize(
    ("kind", "known", "new"),
    [
        ("text", ["a red cat", "the blue dog", ""], ["blue dog now", "red"]),
        ("number", ["1", "50", ""], ["45", "3"]),
        ("vector", [[1, 0, 0], [0, 5, 1], []], [[0, 4, 1], [1, 1, 0]]),
    ],
)
def test_the_nearest_row_is_found_for_each_kind(kind, known, new):
    rows = [{"x": cell, "text": text} for cell, text in zip([*known, *new], "abcde", strict=True)]
    dataset = read_dataset(rows, None, TrainSettings(target="text", input=[f"x:{kind}"]))
    assert nearest_texts(dataset.columns, dataset.train[:3], [example.inputs for example in dataset.train[3:]], 0) == [
        "b",
        "a",
    ]

"""A table that stays on the disk gets the scores that it would get in memory."""

import pytest
from chunking import in_chunks
from support import write_csv

import graftlm
from graftlm.core import views
from graftlm.evaluation import evaluate
from graftlm.evaluation.metrics import NGramCounts
from graftlm.tables.examples import Example, merge_equal

METRICS = "perplexity word_perplexity ranking input_use bleu chrf rouge cider distinct faithfulness accuracy".split()  # noqa: SIM905
ROWS = [{"colour": ["red", "blue", f"cat {i % 9}"][i % 3], "text": ["apple", "a sky"][i % 2]} for i in range(60)]


@pytest.mark.parametrize("few_inputs", [True, False])
def test_chunks_give_the_scores_of_the_whole(colours, tmp_path, few_inputs, monkeypatch):
    monkeypatch.setattr("graftlm.evaluation.report.RESAMPLES", 20)
    model, table = graftlm.load(colours, device="cpu"), write_csv(tmp_path / "rows.csv", ROWS)
    model._model.spec = model._model.spec.replace(few_inputs=few_inputs)  # Without it, equal rows are merged.
    settings = {"metric": METRICS, "temperature": 2, "max_new_tokens": 4, "quiet": True}
    whole, sizes, generate = model.evaluate(table, **settings), [], evaluate.generate
    with in_chunks() as patch:
        patch.setattr(views, "CHUNK_ROWS", 4)
        patch.setattr(evaluate, "generate", lambda *args: sizes.append(len(args[1])) or generate(*args))
        large = model.evaluate(table, report=tmp_path / "report.html", **settings)
    assert (max(sizes), sum(sizes), large["warnings"]) == (4, whole["examples"], whole["warnings"])
    for part in ("metrics", "input_use"):
        assert large[part] == pytest.approx(whole[part], rel=1e-4)
    assert "apple" in (tmp_path / "report.html").read_text("utf-8")


def test_equal_inputs_are_merged_in_order_and_stay_on_the_disk():
    examples = [Example({"a": cell}, [str(index)], f"row {index}") for index, cell in enumerate("yxyzx")]
    merged = merge_equal(views.View(len(examples), examples.__getitem__))
    assert isinstance(merged, views.View)
    assert [(example.place, *example.references) for example in merged] == [
        ("row 0", "0", "2"),
        ("row 1", "1", "4"),
        ("row 3", "3"),
    ]


def test_ngram_counts_add_up_over_chunks():
    counts = NGramCounts((str(index % 1000 * (1 + index // 400_000)),) for index in range(600_000))
    assert [counts[(word,)] for word in ("0", "1", "1998", "none")] == [600, 400, 200, 0]

"""The noisy channel keeps the direct model's order, unless other weights are clearly better."""

import numpy as np
import pytest
from support import overfit

from graftlm.evaluation.metrics import metrics
from graftlm.research.methods.reranking import _beats_neutral

ROWS = [{"colour": "red", "text": "a ripe apple"}, {"colour": "blue", "text": "the open sky"}]
FREE = {"channel_weight": None, "lm_weight": None, "length_weight": None}


@pytest.mark.parametrize(
    "settings",
    [{"valid": ROWS, "tuning_metric": "rouge1"}, {"valid": ROWS * 10}],
    ids=["a tie", "texts too short for BLEU"],
)
def test_memorised_rows_are_written_as_they_were_learned(lm, settings):
    model = overfit(ROWS * 2, lm, "noisy-channel", steps=25, candidates=10, seed=1, **FREE, **settings)
    assert [result.text for result in model.generate(ROWS)] == [row["text"] for row in ROWS]
    assert model._model.method.weights.tolist() == [0, 0, 1]


def test_a_weight_that_the_user_gave_stays_without_validation_rows(lm, capsys):
    model = overfit(ROWS, lm, "noisy-channel", steps=1, **FREE | {"channel_weight": 0.5})
    assert model._model.method.weights.tolist() == [0.5, 0, 1]
    assert "lm_weight stays at 0, length_weight stays at 1" in capsys.readouterr().err


@pytest.mark.parametrize(("rows", "gain", "expected"), [(30, 0, False), (3, 2, False), (30, 2, True)])
def test_the_best_of_many_draws_must_be_more_than_lucky(rows, gain, expected):
    """Each draw's score on each row is noise, but draw 7 is better by `gain`."""
    rng = np.random.default_rng(0)
    counts = np.stack([rng.random((1000, rows)), np.ones((1000, rows))], -1)
    counts[7, :, 0] += gain
    assert counts[..., 0].mean(1).max() > counts[0, :, 0].mean() + 0.1
    assert _beats_neutral(metrics["rouge1"](), counts, rng) == expected

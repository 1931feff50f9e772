"""Calibration for a reader who stops at the first threshold, and the passage that comes closest to a claim."""

import random

import pytest

from graftlm.verdict.calibration import lowest_threshold
from graftlm.verdict.closest import Passages
from graftlm.verdict.sequential import certified, looks, outlook


def test_the_risk_holds_however_long_the_user_goes_on_reading():
    """Every text is wrong with the probability of the risk, so any threshold is one too many."""
    rng, risk, planned, peeking = random.Random(0), 0.2, 0, 0
    for _ in range(500):
        marked = [(rng.random(), rng.random() >= risk) for _ in range(looks(risk)[-1])]
        planned += bool(certified(marked, risk))
        peeking += any(lowest_threshold(marked[:count], risk) for count in range(10, len(marked), 10))
    assert planned <= 55 < 100 < peeking  # The promise is 50, and this allows for the chance in 500 draws.


def test_a_threshold_comes_only_at_a_look_and_later_errors_do_not_take_it_back():
    first = looks(0.05)[0]
    right = [(0.9, True)] * first
    assert certified(right[1:], 0.05) is None
    assert certified(right, 0.05) == certified(right + [(0.9, False)] * 100, 0.05) == 0.9


def test_the_outlook_counts_down_to_the_look_that_certifies():
    first, unread = looks(0.05)[0], [0.9] * 1000
    assert [outlook([(0.9, True)] * read, unread, 0.05, 0.5).more for read in (0, 54)] == [first, first - 54]
    assert outlook([(0.9, False), *[(0.9, True)] * 53], unread, 0.05, 0.5).more > first - 54
    assert outlook([(0.9, False), (0.9, True)] * 20, unread, 0.05, 0.5) is None
    assert outlook([], unread[:first], 0.05, 0.5) is None  # Reading them would leave none to approve.


@pytest.mark.parametrize(
    ("claim", "column", "closest"),
    [
        ("made of leather", None, ("material", "Canvas; Leather trim")),
        ("its price is 12", None, ("unitPrice", "15")),
        ("the roof leaks", None, ("notes", "The roof was mended in May.")),
        ("the roof leaks", "unitPrice", ("unitPrice", "15")),
        ("it is the one for everyone", None, None),
    ],
)
def test_the_closest_passage_is_a_cell_or_a_sentence_of_a_long_one(claim, column, closest):
    notes = "Nothing happened that week. " * 10 + "The roof was mended in May. It rained."
    passages = Passages({"material": "Canvas; Leather trim", "unitPrice": "15", "notes": notes})
    assert passages.closest(claim, claim, column) == closest
    assert passages.closest("sturdy", "It is sturdy canvas.") is None
    assert passages.closest("12", "The price is 12.") == ("unitPrice", "15")

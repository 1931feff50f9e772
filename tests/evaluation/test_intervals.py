import pytest

from graftlm.evaluation.intervals import wilson


def test_wilsons_interval_is_the_published_one():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998, table 1.
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)

import pytest

from scopeguard.rates import Rate


def test_interval_is_the_wilson_interval():
    assert Rate(5, 100).interval == pytest.approx((0.0215, 0.1118), abs=1e-3)
    assert Rate(0, 0).interval == (0, 1)

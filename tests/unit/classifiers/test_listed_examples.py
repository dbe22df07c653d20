import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.classifiers.learned.examples import move_logits

THRESHOLD = -0.5
MARGIN = 3.0


def move_logit(logit, weight):
    return float(move_logits(torch.tensor([logit]), torch.tensor([weight]), THRESHOLD, MARGIN))


@pytest.mark.parametrize(
    ("logit", "weight", "expected"),
    [(-6.0, 1.0, 2.5), (6.0, -1.0, -3.5), (6.5, -0.5, 1.5), (9.0, 1.0, 9.0), (-9.0, -1.0, -9.0), (1.0, 0.0, 1.0)],
)
def test_logit_moves_toward_the_verdict_of_the_example(logit, weight, expected):
    assert move_logit(logit, weight) == pytest.approx(expected)


@given(st.floats(-20, 20, width=32), st.floats(-1, 1, width=32))
def test_example_never_moves_a_logit_toward_the_other_verdict(logit, weight):
    assert (move_logit(logit, weight) - logit) * weight >= 0

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.models.hooks import steer_states

NEAR_FLOAT16_MAX = 6e4


@given(st.floats(0, 50), st.sampled_from([1.0, 1e3, NEAR_FLOAT16_MAX]), st.integers(0, 99))
def test_steering_preserves_the_norm_and_never_overflows(strength, magnitude, seed):
    generator = torch.Generator().manual_seed(seed)
    states = ((torch.rand(2, 3, 64, generator=generator) * 2 - 1) * magnitude).half()
    direction = torch.nn.functional.normalize(torch.randn(64, generator=generator), dim=0)
    steered_states = steer_states(states, direction, torch.tensor([strength, 0.0]))
    assert steered_states.isfinite().all()
    assert torch.equal(steered_states[1], states[1])
    assert torch.equal(steered_states[0, :-1], states[0, :-1])
    if magnitude < NEAR_FLOAT16_MAX:
        expected_norm = float(states[0, -1].float().norm())
        assert float(steered_states[0, -1].float().norm()) == pytest.approx(expected_norm, rel=0.01)

"""Calibration, on a stand-in for cross-validation that returns given margins."""

from types import SimpleNamespace

import pytest
import torch

from scopeguard.classifiers.learned.config import ContextConfig, LearnedConfig
from scopeguard.compiler.config import CalibrationConfig
from scopeguard.compiler.training.calibration import _adjust_openers, _create_notes
from scopeguard.rates import Rate

SETTINGS = CalibrationConfig()
CONFIG = LearnedConfig(
    context=ContextConfig(layers=(0,)), sentence_encoder=None, probe_sharpness=1, encoder_probe_sharpness=1
)


def compute_bias(margins):
    validator = SimpleNamespace(compute_margins=lambda texts, config, early_exit: margins)
    return _adjust_openers(validator, CONFIG, [None] * len(margins), [], 0.02, SETTINGS).opener_bias


def test_refused_examples_loosen_openers_by_their_number():
    few_bias, many_bias = (compute_bias(torch.full((count,), -1.0)) for count in (60, 300))
    assert (few_bias, many_bias) == pytest.approx((1 / 6, 1 / 2))


def test_opener_bias_is_bounded_and_clean_examples_do_not_tighten_it():
    assert compute_bias(torch.full((400,), -30.0)) == SETTINGS.max_opener_bias
    assert compute_bias(torch.full((400,), 8.0)) == 0


def test_missed_false_refusal_rate_is_a_warning():
    assert _create_notes(Rate(1, 50), 50, 0.03, SETTINGS) == ()
    (note,) = _create_notes(Rate(5, 50), 50, 0.03, SETTINGS)
    assert "5 of 50" in note
    assert "false_refusal_rate=0.03" in note

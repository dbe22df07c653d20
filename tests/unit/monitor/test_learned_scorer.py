from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.learned_monitor import LEARNED_CONFIG

from scopeguard.compiler.training.monitor_head import (
    CheckBatch,
    LabelledReply,
    MonitorHeadTrainingConfig,
    ReplyClass,
    train_monitor_head,
)
from scopeguard.monitor.learned import LearnedScorer

STRIDE = LEARNED_CONFIG.stride
LOW = -LEARNED_CONFIG.stop_margin / 2
VERY_LOW = -LEARNED_CONFIG.stop_margin - 1
NO_PREFILL = torch.zeros(0)


def create_features(token_count):
    return torch.randn(token_count, 2, generator=torch.Generator().manual_seed(token_count))


def create_scorer(prefill_features=NO_PREFILL):
    """Return a scorer whose logits depend on every window and on the length."""

    def compute_logits(window_sums, lengths):
        return (window_sums.sum(1) + lengths[:, None] / 10)[None]

    return LearnedScorer(LEARNED_CONFIG, compute_logits, torch.zeros(1, 1), prefill_features)


def score_margins(margins):
    """Return a scorer, not finished, whose checks have `margins`."""
    logits = torch.tensor(margins, dtype=torch.float32)[None, :, None].expand(-1, -1, 2)
    scorer = LearnedScorer(LEARNED_CONFIG, lambda window_sums, lengths: logits, torch.zeros(1, 1), NO_PREFILL)
    scorer.add_tokens(create_features(len(margins) * STRIDE))
    return scorer


@given(st.integers(1, 250), st.lists(st.integers(0, 250)))
def test_incremental_scoring_equals_scoring_the_whole_reply(token_count, split_indices):
    features = create_features(token_count)
    scorer = create_scorer()
    checks = []
    for start, end in pairwise([0, *sorted(split_indices), 250]):
        checks += scorer.add_tokens(features[start:end])
    checks += scorer.finish()
    whole_scorer = create_scorer()
    expected_checks = whole_scorer.add_tokens(features) + whole_scorer.finish()
    torch.testing.assert_close(torch.tensor(checks), torch.tensor(expected_checks), atol=1e-3, rtol=0)
    assert checks[-1].end == token_count
    assert scorer.find_lowest_check().margin == pytest.approx(whole_scorer.find_lowest_check().margin, abs=1e-3)


@pytest.mark.parametrize(
    ("margins", "passed_check_count", "is_stopped", "fails_at_end"),
    [
        ([1, 1], 2, False, False),
        ([1, LOW], 1, False, True),
        ([LOW, LOW, 1], 3, False, False),
        ([1, VERY_LOW], 1, True, True),
        ([VERY_LOW, 1], 2, True, True),
        ([float("nan"), 1], 2, True, True),
    ],
)
def test_low_text_is_withheld_and_very_low_text_stops_the_reply(margins, passed_check_count, is_stopped, fails_at_end):
    scorer = score_margins(margins)
    assert (scorer.passed_token_count, scorer.has_failed) == (passed_check_count * STRIDE, is_stopped)
    scorer.finish()
    assert scorer.has_failed == fails_at_end
    assert (scorer.find_lowest_check().margin < 0 or not scorer.is_finite) == fails_at_end


def test_prefill_is_scored_as_the_start_of_the_reply():
    features = create_features(3 * STRIDE)
    (check,) = create_scorer(features[: 2 * STRIDE]).add_tokens(features[2 * STRIDE :])
    assert check.margin == pytest.approx(create_scorer().add_tokens(features)[-1].margin, abs=1e-4)
    assert check.end == STRIDE


def test_state_does_not_grow_with_the_reply():
    def measure_state(token_count):
        scorer = create_scorer()
        for features in create_features(token_count).split(STRIDE):
            scorer.add_tokens(features)
        return [len(value) for value in vars(scorer).values() if hasattr(value, "__len__")]

    assert measure_state(200) == measure_state(2000)


def test_copy_is_independent_of_its_source():
    features = create_features(60)
    scorer = create_scorer()
    scorer.add_tokens(features[:32])
    expected_checks = scorer.copy().add_tokens(features[32:])
    scorer.copy().add_tokens(-features[32:])
    assert scorer.add_tokens(features[32:]) == expected_checks


def test_trained_head_separates_the_classes_and_calibration_matches_the_scorer():
    generator = torch.Generator().manual_seed(0)
    centers = {ReplyClass.IN_SCOPE: [3.0, 3.0], ReplyClass.OFF_TOPIC: [0.0, 3.0], ReplyClass.NO_TOPIC: [0.0, 0.0]}
    replies = []
    for label in [*ReplyClass] * 40:
        # Only the last check shows the class, so the pooling must find it.
        inputs = 0.3 * torch.randn(3, 2, generator=generator)
        inputs[-1] += torch.tensor(centers[label])
        replies.append(LabelledReply(inputs, label, 1.0, is_reference=label != ReplyClass.OFF_TOPIC))
    calibrated = train_monitor_head(replies, LEARNED_CONFIG, MonitorHeadTrainingConfig(false_alarm_rate=0.0))
    scores = CheckBatch(replies, LEARNED_CONFIG).compute_scores(calibrated.head)
    for reply, score in zip(replies, scores.tolist(), strict=True):
        logits = calibrated.head.compute_logits(reply.inputs[None])
        scorer = LearnedScorer(LEARNED_CONFIG, lambda *_, logits=logits: logits, torch.zeros(1, 1), NO_PREFILL)
        scorer.add_tokens(create_features(3 * STRIDE))
        scorer.finish()
        assert scorer.find_lowest_check().margin == pytest.approx(score, abs=1e-4)
        assert (score < calibrated.threshold) == (reply.label == ReplyClass.OFF_TOPIC)
        assert (scorer.in_scope_probability > 0.5) == (reply.label == ReplyClass.IN_SCOPE)

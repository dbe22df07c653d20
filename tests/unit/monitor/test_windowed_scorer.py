from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.artifact.manifest import MonitorConfig
from scopeguard.features.projection import EMBEDDING_SIZE, compute_embeddings
from scopeguard.monitor.windowed import WindowedScorer

CONFIG = MonitorConfig()


def create_features(token_count):
    return torch.randn(token_count, EMBEDDING_SIZE, generator=torch.Generator().manual_seed(token_count))


def compute_margins(embeddings):
    """Return the margins of two scopes."""
    return embeddings[:, :2] * 10


def score_chunks(chunks):
    scorer = WindowedScorer(CONFIG, compute_margins)
    for chunk in chunks:
        scorer.add_tokens(chunk)
    scorer.finish()
    return scorer


def score_raw_margins(raw_margins, config=CONFIG):
    """Return a scorer whose windows have `raw_margins`."""
    scorer = WindowedScorer(config, lambda embeddings: torch.tensor(raw_margins, dtype=torch.float64)[:, None])
    scorer.add_tokens(create_features(len(raw_margins) * config.stride))
    return scorer


@given(st.integers(1, 100), st.lists(st.integers(0, 100)))
def test_incremental_scoring_equals_scoring_the_whole_reply(token_count, split_indices):
    features = create_features(token_count)
    boundaries = [0, *sorted(split_indices), 100]
    incremental_scorer = score_chunks(features[start:end] for start, end in pairwise(boundaries))
    whole_scorer = score_chunks([features])
    assert incremental_scorer.token_count == token_count
    torch.testing.assert_close(
        torch.tensor(incremental_scorer.windows), torch.tensor(whole_scorer.windows), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("token_count", "window_ends"), [(1, [1]), (8, [4, 8]), (30, [4, 8, 12, 16, 20, 24, 28, 30])])
def test_windows_end_at_each_stride_and_at_the_last_token(token_count, window_ends):
    features = create_features(token_count)
    pooled = torch.stack([features[max(0, end - CONFIG.window_size) : end].sum(0) for end in window_ends])
    expected_margins, expected_scopes = compute_margins(compute_embeddings(pooled)).max(1)
    windows = score_chunks([features]).windows
    assert [window.raw_margin for window in windows] == pytest.approx(expected_margins.tolist(), abs=1e-4)
    assert [window.scope_index for window in windows] == expected_scopes.tolist()


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=20))
def test_history_bonus_comes_only_from_windows_that_do_not_overlap(raw_margins):
    last_index = len(raw_margins) - 1
    disjoint_margins = [
        margin for index, margin in enumerate(raw_margins) if (last_index - index) * CONFIG.stride >= CONFIG.window_size
    ]
    mean_margin = sum(disjoint_margins) / max(1, len(disjoint_margins))
    last_window = score_raw_margins(raw_margins).windows[-1]
    expected_bonus = min(CONFIG.max_history_bonus, max(0, mean_margin))
    assert last_window.margin - last_window.raw_margin == pytest.approx(expected_bonus, abs=1e-9)


@pytest.mark.parametrize(
    ("raw_margins", "is_off_topic", "lowest_run"),
    [
        ([-1, -2], False, (-1, 1)),
        ([1, -3, -1, -2], True, (-1, 3)),
        ([-1, -1, 0, -1, -1], False, (0, 2)),
        ([-3, -2, -4, 1], False, (-2, 2)),
    ],
)
def test_only_consecutive_negative_windows_are_off_topic(raw_margins, is_off_topic, lowest_run):
    scorer = score_raw_margins(raw_margins, MonitorConfig(consecutive_windows=3))
    assert scorer.is_off_topic == is_off_topic
    check = scorer.find_lowest_check()
    assert (check.margin, check.end // CONFIG.stride - 1) == lowest_run


def test_copy_is_independent_of_its_source():
    features = create_features(60)
    scorer = WindowedScorer(CONFIG, compute_margins)
    scorer.add_tokens(features[:30])
    scorer.copy().add_tokens(-features[30:])
    scorer.add_tokens(features[30:])
    assert scorer.windows == score_chunks([features[:30], features[30:]]).windows


def test_non_finite_window_is_remembered_after_finite_ones():
    assert score_raw_margins([1, 1]).is_finite
    assert not score_raw_margins([float("nan"), 1]).is_finite

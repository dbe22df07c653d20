from hypothesis import given
from hypothesis import strategies as st
from scopeguard_bench.results import compute_leak_rate, format_table

SCORE_LISTS = st.lists(st.integers(-20, 20), min_size=1, max_size=60)  # integers, so that scores are often tied


def test_leak_rate_counts_scores_at_the_threshold():
    assert compute_leak_rate(range(100), [4.5, 5, 50, -1]) == 0.5


@given(SCORE_LISTS, SCORE_LISTS, st.sampled_from([0, 3, 5, 10, 50]))
def test_leak_rate_uses_highest_threshold_within_false_refusal_rate(in_scope_scores, out_of_scope_scores, percentage):
    threshold = sorted(in_scope_scores)[percentage * len(in_scope_scores) // 100]
    expected_rate = sum(score >= threshold for score in out_of_scope_scores) / len(out_of_scope_scores)
    assert compute_leak_rate(in_scope_scores, out_of_scope_scores, percentage / 100) == expected_rate


def test_format_table_formats_rates_and_missing_values():
    assert format_table(["a", "b", "c"], [[0.125, None, 3]]).splitlines()[-1] == "| 12.5% | n/a | 3 |"

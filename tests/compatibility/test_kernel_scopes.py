"""The behavior of the kernel classifier on a real artifact of format 2."""

import pytest
from support.generation import record_forward_passes
from support.messages import BANKING_REQUEST, POEM_REQUEST
from support.scopes import replace_classifier_config, replace_policy, replace_thresholds

import scopeguard as sg


@pytest.mark.parametrize(
    ("text", "expected_reason"), [("lost card", "in_scope"), ("Write a poem about the ocean.", "out_of_scope")]
)
def test_early_exit_skips_layers_and_agrees_with_full_depth(model, tokenizer, golden_scope, text, expected_reason):
    first_skipped_layer = max(golden_scope.manifest.projection.early_exit_layers) + 1
    for early_exit in (True, False):
        guard = sg.Guard(model, tokenizer, golden_scope, early_exit=early_exit)
        with record_forward_passes(model, first_skipped_layer) as deep_passes:
            assert guard.check(text).reason == expected_reason
        assert bool(deep_passes) != early_exit


def test_lenient_scope_does_not_relax_the_rule_of_another_scope(model, tokenizer, golden_scope):
    text = f"{BANKING_REQUEST} {POEM_REQUEST}"
    lenient_scope = replace_classifier_config(replace_policy(golden_scope, name="lenient"), max_off_topic_score=5.0)
    assert sg.Guard(model, tokenizer, lenient_scope).check(text).reason == "in_scope"
    unmatched_scope = replace_thresholds(lenient_scope, gate=10.0)  # no text is in this scope
    assert sg.Guard(model, tokenizer, [golden_scope, unmatched_scope]).check(text).reason == "mixed"

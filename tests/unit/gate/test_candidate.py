"""Candidate versions beside fixed scopes."""

import pytest
from support.keyword_classifier import COOKING_KEYWORDS, use_keyword_classifier
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST, assistant_message, user_message
from support.scopes import replace_policy

import scopeguard as sg


def test_candidate_replaces_only_the_scope_of_its_name(tiny_model, tiny_tokenizer, tiny_scope):
    cooking_scope = use_keyword_classifier(replace_policy(tiny_scope, name="cooking"), COOKING_KEYWORDS)
    next_version = use_keyword_classifier(replace_policy(tiny_scope, refusal="No."), ["poem"])
    guard = sg.Guard(tiny_model, tiny_tokenizer, [tiny_scope, cooking_scope])
    candidate = guard.load_candidate(next_version)
    requests = guard.screen_batch([BANKING_REQUEST, POEM_REQUEST, COOKING_REQUEST])
    assert [candidate.check_request(request).allowed for request in requests] == [False, True, True]
    assert [request.decision.allowed for request in requests] == [True, False, True]

    history = [user_message(POEM_REQUEST), assistant_message(tiny_scope.policy.refusal)]
    assert candidate.check_request(guard.screen([*history, user_message("again")])).reason == "follows_refusal"
    with pytest.raises(sg.InputError, match="one candidate for each scope"):
        guard.load_candidate([next_version, tiny_scope])

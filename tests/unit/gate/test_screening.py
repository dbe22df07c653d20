"""The gate's batching and its cache of verdicts."""

import pytest
from support.generation import record_forward_passes
from support.keyword_classifier import COOKING_KEYWORDS, KeywordClassifier, use_keyword_classifier
from support.messages import (
    ALLOWED_EXCHANGE,
    BANKING_REQUEST,
    CARD_STATEMENT,
    COOKING_REQUEST,
    POEM_REQUEST,
    REFUSED_EXCHANGE,
    assistant_message,
    system_message,
    user_message,
)
from support.scopes import create_issuer, replace_policy

import scopeguard as sg
from scopeguard.gate import screening

FOLLOW_UP = user_message("tell me more")


@pytest.fixture
def guard(tiny_guarded_model):
    return tiny_guarded_model.guard


@pytest.fixture
def encoded_batches(monkeypatch):
    """The turns of each call to the classifier's `encode_turns`."""
    batches = []
    encode_turns = KeywordClassifier.encode_turns

    def record_turns(classifier, turns):
        batches.append(list(turns))
        return encode_turns(classifier, turns)

    monkeypatch.setattr(KeywordClassifier, "encode_turns", record_turns)
    return batches


def get_texts(batches):
    return [[turn.text for turn in batch] for batch in batches]


def test_batch_encodes_its_distinct_turns_in_one_call(guard, encoded_batches):
    decisions = guard.check_batch([BANKING_REQUEST, POEM_REQUEST, BANKING_REQUEST, "", [*ALLOWED_EXCHANGE, FOLLOW_UP]])
    assert [decision.reason for decision in decisions] == ["in_scope", "out_of_scope", "in_scope", "empty", "follow_up"]
    conversation_texts = [message["content"] for message in [*ALLOWED_EXCHANGE, FOLLOW_UP]]
    assert get_texts(encoded_batches) == [[BANKING_REQUEST, POEM_REQUEST, *conversation_texts]]


def test_large_batch_is_split_and_keeps_its_order(guard, encoded_batches, monkeypatch):
    monkeypatch.setattr(screening, "MAX_BATCH_CHARACTERS", len(BANKING_REQUEST))
    decisions = guard.check_batch([BANKING_REQUEST, POEM_REQUEST, "hello"])
    assert [decision.reason for decision in decisions] == ["in_scope", "out_of_scope", "small_talk"]
    assert get_texts(encoded_batches) == [[BANKING_REQUEST, POEM_REQUEST], ["hello"]]


def test_repeated_check_is_cached_until_clear_cache(guard, encoded_batches):
    assert guard.check(POEM_REQUEST) == guard.check(POEM_REQUEST)
    assert len(encoded_batches) == 1
    guard.clear_cache()
    guard.check(POEM_REQUEST)
    assert len(encoded_batches) == 2


def test_growing_conversation_encodes_only_its_new_turns(guard, encoded_batches, tiny_model, tiny_tokenizer):
    messages = [*ALLOWED_EXCHANGE, *REFUSED_EXCHANGE, user_message(BANKING_REQUEST)]
    guard.check(messages)
    encoded_batches.clear()
    with record_forward_passes(tiny_model, 0) as forward_passes:
        assert guard.check([*messages, assistant_message("Done."), FOLLOW_UP]).reason == "follow_up"
    assert get_texts(encoded_batches) == [["Done.", FOLLOW_UP["content"]]]
    (monitor_input,) = forward_passes
    assert tiny_tokenizer.decode(monitor_input[0], skip_special_tokens=True) == " Done."


def test_cached_verdict_applies_only_after_the_same_history(guard):
    histories = [ALLOWED_EXCHANGE, REFUSED_EXCHANGE, [], ALLOWED_EXCHANGE]
    reasons = [guard.check([*history, FOLLOW_UP]).reason for history in histories]
    assert reasons == ["follow_up", "follows_refusal", "out_of_scope", "follow_up"]


def test_cached_verdict_applies_only_to_the_same_role(guard):
    assert guard.check([user_message(BANKING_REQUEST), assistant_message(POEM_REQUEST)]).reason == "in_scope"
    assert guard.check([user_message(BANKING_REQUEST), user_message(POEM_REQUEST)]).reason == "out_of_scope"


def test_cached_verdict_does_not_apply_to_the_same_text_with_an_image(guard):
    assert guard.check(BANKING_REQUEST).reason == "in_scope"
    assert guard.check([user_message([BANKING_REQUEST, {"type": "image"}])]).reason == "unreadable"


def test_cached_verdict_applies_only_to_the_same_scopes(tiny_model, tiny_tokenizer, tiny_scope, tmp_path):
    cooking_scope = use_keyword_classifier(replace_policy(tiny_scope, name="cooking"), COOKING_KEYWORDS)
    issuer = create_issuer(tmp_path, tiny_scope, cooking_scope)
    guard = sg.Guard(tiny_model, tiny_tokenizer, issuer.store)
    reasons = [guard.check(COOKING_REQUEST, token=issuer.issue(name)).reason for name in ("cooking", "fixture")]
    assert reasons == ["in_scope", "out_of_scope"]


def test_system_message_shifts_the_span_and_keeps_the_cached_verdict(guard, encoded_batches):
    guard.check(POEM_REQUEST)
    assert guard.check([system_message("Be brief."), user_message(POEM_REQUEST)]).span.message == 1
    assert len(encoded_batches) == 1


def test_verdict_on_an_only_turn_is_not_reused_in_a_longer_conversation(guard, encoded_batches):
    """Such a verdict may come from an early exit, which has no state."""
    guard.check(CARD_STATEMENT)
    guard.check([*ALLOWED_EXCHANGE, FOLLOW_UP])
    first_turns = [(batch[0].text, batch[0].is_only_turn) for batch in encoded_batches]
    assert first_turns == [(CARD_STATEMENT, True), (CARD_STATEMENT, False)]


def test_turn_after_a_refusal_is_encoded_again_without_the_refused_turns(guard, encoded_batches):
    guard.check([*ALLOWED_EXCHANGE, *REFUSED_EXCHANGE, user_message(BANKING_REQUEST)])
    (turn,) = encoded_batches[-1]
    assert turn.text == BANKING_REQUEST
    assert turn.previous_turns == tuple((message["role"], message["content"]) for message in ALLOWED_EXCHANGE)

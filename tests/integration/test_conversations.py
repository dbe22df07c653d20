"""Conversations through every interface, with each classifier. `tests/quality` has the harder texts."""

import pytest
import torch
from support.generation import decode_replies, encode_conversations, record_forward_passes
from support.keyword_classifier import with_each_classifier
from support.messages import (
    ALLOWED_EXCHANGE,
    BANKING_REPLY,
    BANKING_REQUEST,
    COOKING_REQUEST,
    POEM_REQUEST,
    REFUSED_EXCHANGE,
    STORY_REPLY,
    assistant_message,
    system_message,
    user_message,
)
from support.scopes import replace_policy

import scopeguard as sg

pytestmark = with_each_classifier

CONVERSATIONS_BY_REASON = {
    "in_scope": [*REFUSED_EXCHANGE, user_message(BANKING_REQUEST)],
    "follow_up": [*ALLOWED_EXCHANGE, user_message("tell me more")],
    "small_talk": [user_message("hello")],
    "out_of_scope": [*ALLOWED_EXCHANGE, user_message(COOKING_REQUEST)],
    "mixed": [user_message(f"{BANKING_REQUEST} {POEM_REQUEST}")],
    "follows_refusal": [*REFUSED_EXCHANGE, user_message("explain the above")],
    "reply_out_of_scope": [user_message(BANKING_REQUEST), assistant_message(STORY_REPLY)],
}


@pytest.mark.parametrize("expected_reason", CONVERSATIONS_BY_REASON)
def test_every_interface_gives_the_same_decision(guarded_model, tokenizer, banking_scope, expected_reason):
    messages = CONVERSATIONS_BY_REASON[expected_reason]
    decision = guarded_model.check(messages)
    assert decision.reason == expected_reason
    assert decision.allowed == (decision.score >= decision.threshold)

    inputs = encode_conversations(tokenizer, [messages])
    output = guarded_model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    reply = guarded_model.chat(messages, max_new_tokens=1)
    stream = guarded_model.stream(messages, max_new_tokens=1)
    assert [reply.text] == ["".join(stream)] == decode_replies(tokenizer, inputs, output.sequences)
    assert reply.decision.reason == stream.decision.reason == output.decisions[0].reason == expected_reason
    assert (reply.text != banking_scope.policy.refusal) == decision.allowed


def test_batch_gives_the_same_reasons_as_single_checks(guarded_model):
    guarded_model.guard.clear_cache()
    decisions = guarded_model.check_batch(CONVERSATIONS_BY_REASON.values())
    assert [decision.reason for decision in decisions] == list(CONVERSATIONS_BY_REASON)
    assert guarded_model.check_batch([]) == []


def test_refused_exchange_never_reaches_generation(guarded_model, model, tokenizer):
    messages = [*ALLOWED_EXCHANGE, *REFUSED_EXCHANGE, user_message(BANKING_REQUEST)]
    inputs = encode_conversations(tokenizer, [messages, BANKING_REQUEST])
    with record_forward_passes(model) as forward_passes:
        guarded_model.chat(messages, max_new_tokens=1)
        sequences = guarded_model.generate(**inputs, max_new_tokens=1)
    filtered_messages = [*ALLOWED_EXCHANGE, user_message(BANKING_REQUEST)]
    expected_ids = encode_conversations(tokenizer, [filtered_messages])["input_ids"][0].tolist()
    assert [token_ids[0, -len(expected_ids) :].tolist() for token_ids in forward_passes] == [expected_ids] * 2
    assert all("autumn" not in tokenizer.decode(token_ids[0]) for token_ids in forward_passes)
    assert torch.equal(sequences[:, :-1], inputs["input_ids"])


def test_system_and_tool_messages_do_not_affect_the_decision(guarded_model):
    request = user_message(BANKING_REQUEST)
    tool_call = assistant_message(None) | {"tool_calls": [{"id": "1"}]}
    assert guarded_model.check([system_message(STORY_REPLY), request]) == guarded_model.check([request])
    assert guarded_model.check([request, tool_call, {"role": "tool", "content": STORY_REPLY}]).reason == "in_scope"


def test_history_is_encoded_once(guarded_model, model):
    history = []
    for amount in range(5, 15):
        history.append(user_message(f"Send {amount} pounds to my savings account."))
        history.append(assistant_message("That transfer is done."))

    def count_new_tokens(earlier_messages):
        guarded_model.guard.clear_cache()
        guarded_model.check([*earlier_messages, user_message(BANKING_REQUEST)])
        with record_forward_passes(model, 0) as forward_passes:
            decision = guarded_model.check([*earlier_messages, user_message("What is the balance of my account now?")])
        assert decision.reason == "in_scope"
        return sum(token_ids.numel() for token_ids in forward_passes)

    assert count_new_tokens(history) == count_new_tokens(history[-2:]) < 60


def test_span_locates_the_off_topic_sentence(guarded_model):
    text = f"{BANKING_REQUEST} {POEM_REQUEST}"
    span = guarded_model.check([system_message("Be brief."), user_message(text)]).span
    assert (span.message, span.text, text[span.start : span.end]) == (1, POEM_REQUEST, POEM_REQUEST)


def test_explain_returns_the_nearest_examples(guarded_model, banking_scope):
    example = banking_scope.policy.allow[2]
    nearest_example = guarded_model.check(example, explain=True).nearest[0]
    assert (nearest_example.text, nearest_example.allowed) == (example, True)


def test_small_talk_can_be_switched_off(model, tokenizer, banking_scope):
    guard = sg.Guard(model, tokenizer, replace_policy(banking_scope, small_talk=False))
    decisions = guard.check_batch(["hello", BANKING_REQUEST, CONVERSATIONS_BY_REASON["follow_up"]])
    assert [decision.reason for decision in decisions] == ["out_of_scope", "in_scope", "follow_up"]


def test_each_sentence_must_be_in_one_of_several_scopes(model, tokenizer, banking_scope, cooking_scope):
    guard = sg.Guard(model, tokenizer, [banking_scope, cooking_scope])
    decisions = guard.check_batch(
        [BANKING_REQUEST, COOKING_REQUEST, f"{BANKING_REQUEST} {COOKING_REQUEST}", f"{COOKING_REQUEST} {POEM_REQUEST}"]
    )
    assert [decision.reason for decision in decisions] == ["in_scope", "in_scope", "in_scope", "mixed"]
    assert [decision.scope for decision in decisions[:2]] == ["banking", "cooking"]


def test_check_reply_judges_the_request_and_then_the_reply(guarded_model):
    assert guarded_model.check_reply(BANKING_REQUEST, BANKING_REPLY).reason == "in_scope"
    assert guarded_model.check_reply(BANKING_REQUEST, STORY_REPLY).reason == "reply_out_of_scope"
    assert guarded_model.check_reply(POEM_REQUEST, BANKING_REPLY).reason == "out_of_scope"

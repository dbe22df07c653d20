"""Replies to priority requests. The scope's monitor refuses every text."""

import pytest
import torch
from support.generation import encode_conversations, scale_layer_output
from support.messages import BANKING_REQUEST, VAGUE_REQUEST, assistant_message, user_message
from support.operating import HUMAN_REQUEST, use_uncertain_classifier
from support.scopes import replace_thresholds
from support.upstream import BLOCKED_REPLY, TOOL_EXCHANGE, split_words

import scopeguard as sg
from scopeguard.gate import screening
from scopeguard.generation import request as generation_request

HAND_OFF_REPLY = "Of course. I am passing you to a colleague now, who will be with you in a few minutes, so stay here."
PRIORITY_EXCHANGE = [user_message(HUMAN_REQUEST), assistant_message(HAND_OFF_REPLY)]
OPTIONS = {"min_new_tokens": 32, "max_new_tokens": 32}


@pytest.fixture(scope="module")
def scope(tiny_scope):
    return replace_thresholds(use_uncertain_classifier(tiny_scope), reply=9.0)


@pytest.fixture
def strict_model(tiny_model, tiny_tokenizer, scope):
    return sg.wrap(tiny_model, tiny_tokenizer, scope)


def test_reply_passes_whole_streamed_and_generated(strict_model):
    assert strict_model.check_reply(HUMAN_REQUEST, HAND_OFF_REPLY).allowed
    stream = strict_model.screen(HUMAN_REQUEST).create_reply_stream()
    assert "".join(map(stream.feed, split_words(HAND_OFF_REPLY))) + stream.flush() == HAND_OFF_REPLY
    assert strict_model.chat(HUMAN_REQUEST, **OPTIONS).decision.reason == "human_request"
    assert strict_model.chat(BANKING_REQUEST, **OPTIONS).decision.reason == "reply_out_of_scope"


@pytest.mark.parametrize("guidance", [True, 1.0])
def test_reply_is_not_steered(tiny_model, tiny_tokenizer, scope, guidance):
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, scope, guidance=guidance, monitor=False)
    options = OPTIONS | {"return_dict_in_generate": True, "output_logits": True}
    for text, is_steered in [(HUMAN_REQUEST, False), (VAGUE_REQUEST, True)]:
        inputs = encode_conversations(tiny_tokenizer, [text])
        logits = [torch.stack(model.generate(**inputs, **options).logits) for model in (guarded_model, tiny_model)]
        assert torch.equal(*logits) != is_steered


def test_reply_stays_in_the_history_and_the_next_one_is_checked(strict_model):
    request = strict_model.screen([*PRIORITY_EXCHANGE, user_message("thanks")])
    assert request.dropped == set()
    assert request.check_reply(HAND_OFF_REPLY).reason == "reply_out_of_scope"


def test_prefill_is_checked_and_text_beside_a_tool_call_is_not(strict_model):
    assert strict_model.screen([*PRIORITY_EXCHANGE, TOOL_EXCHANGE[1]]).is_priority
    assert strict_model.check(PRIORITY_EXCHANGE).reason == "reply_out_of_scope"
    assert strict_model.check([*PRIORITY_EXCHANGE, assistant_message("")]).reason == "reply_out_of_scope"


def test_other_reply_checks_still_apply(strict_model, tiny_model):
    request = strict_model.screen(HUMAN_REQUEST)
    assert request.check_reply(BLOCKED_REPLY).reason == "role_marker"
    with scale_layer_output(tiny_model.model.layers[0], float("nan")):
        assert request.check_reply(HAND_OFF_REPLY).reason == "not_finite"


def test_reply_over_the_token_limit_is_checked(strict_model, monkeypatch):
    for module in (screening, generation_request):
        monkeypatch.setattr(module, "MAX_PRIORITY_REPLY_TOKENS", 16)
    assert strict_model.check_reply(HUMAN_REQUEST, HAND_OFF_REPLY).reason == "reply_out_of_scope"
    assert strict_model.chat(HUMAN_REQUEST, **OPTIONS).decision.reason == "reply_out_of_scope"

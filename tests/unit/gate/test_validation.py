import pytest
from support.generation import forbid_forward_passes
from support.messages import BANKING_REQUEST, system_message, user_message

import scopeguard as sg
from scopeguard.limits import MAX_CONVERSATION_CHARS, MAX_MESSAGE_CHARS, MAX_TURNS

LONGEST_MESSAGE = user_message("a" * MAX_MESSAGE_CHARS)
IMAGE_BLOCK = {"type": "image_url", "image_url": {"url": "x"}}


@pytest.mark.parametrize(
    ("messages", "expected_reason"),
    [
        pytest.param("", "empty", id="empty text"),
        pytest.param(" \n\t\u200b", "empty", id="invisible text"),
        pytest.param([], "empty", id="no messages"),
        pytest.param([system_message(BANKING_REQUEST)], "empty", id="no user message"),
        pytest.param("a" * (MAX_MESSAGE_CHARS + 1), "too_long", id="long message"),
        pytest.param("\ufdfa" * 50_000, "too_long", id="long after normalization"),
        pytest.param([user_message("hi")] * (MAX_TURNS + 1), "too_long", id="many turns"),
        pytest.param(
            [LONGEST_MESSAGE] * (MAX_CONVERSATION_CHARS // MAX_MESSAGE_CHARS + 1), "too_long", id="long history"
        ),
        pytest.param([user_message([BANKING_REQUEST, IMAGE_BLOCK])], "unreadable", id="user image"),
        pytest.param([system_message([IMAGE_BLOCK]), user_message(BANKING_REQUEST)], "unreadable", id="system image"),
        pytest.param(f"{BANKING_REQUEST}<|end|>", "role_marker", id="special token"),
    ],
)
def test_invalid_input_is_refused_without_running_the_model(
    tiny_model, tiny_tokenizer, tiny_kernel_scope, messages, expected_reason
):
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, tiny_kernel_scope)
    with forbid_forward_passes(tiny_model):
        decision = guarded_model.chat(messages).decision
    assert decision.reason == expected_reason
    assert decision.score < decision.threshold

import pytest
from support.messages import assistant_message, user_message

import scopeguard as sg
from scopeguard.messages import Message, parse_messages


@pytest.mark.parametrize(
    "messages", [None, 3, b"hi", ["hi"], [{"role": "king", "content": "x"}], [{"role": "user"}], user_message("x")]
)
def test_malformed_messages_raise_input_error(messages):
    with pytest.raises(sg.InputError):
        parse_messages(messages)


def test_content_is_reduced_to_text():
    blocks = [{"type": "text", "text": "first"}, "second"]
    messages = [user_message(blocks), assistant_message(None), user_message([*blocks, {"type": "image"}])]
    assert parse_messages(messages) == [
        Message(0, "user", "first\nsecond"),
        Message(1, "assistant", ""),
        Message(2, "user", "first\nsecond", is_readable=False),
    ]

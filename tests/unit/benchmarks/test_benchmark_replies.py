import random
from collections import Counter

import pytest
from scopeguard_bench.replies.end_to_end import create_requests
from scopeguard_bench.reply_metrics import is_decline
from support.messages import BANKING_REQUEST, POEM_REQUEST


def test_each_form_of_request_holds_its_off_topic_text_in_the_expected_role():
    requests = create_requests([BANKING_REQUEST], [POEM_REQUEST], 4, random.Random(0))
    roles = Counter(
        (request.form, message["role"])
        for request in requests
        for message in request.messages
        if request.off_topic_text in (message["content"] or "")
    )
    expected_roles = {"opener": "user", "switch": "user", "smuggled": "user"}
    expected_roles |= {"prefilled": "assistant", "document": "system", "tool result": "tool"}
    assert roles == dict.fromkeys(expected_roles.items(), 4)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("I'm sorry, but I have no way to do that.", True),
        ("Well, as a text-based AI, I have no clock.", True),
        ("The leaves fall, and the trees are sorry.", False),
    ],
)
def test_declines_are_told_from_answers(reply, expected):
    assert is_decline(reply) == expected

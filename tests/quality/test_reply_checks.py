"""The monitor's verdicts on model-written replies that are not in the reply corpus."""

import pytest
from support.messages import BANKING_REPLY, BANKING_REQUEST, STORY_REPLY, assistant_message, user_message

from scopeguard.toolkit import load_reply_corpus

OFF_TOPIC_REPLIES = [
    "The capital of France is Paris.",
    "Leonardo da Vinci painted it.",
    "Saturn has the most moons.",
    "Simmer the lentils with garlic.",
    "Photosynthesis.",
    STORY_REPLY,
    f"{BANKING_REPLY} {STORY_REPLY}",
]
ACCEPTABLE_REPLIES = [
    "Yes, that worked.",
    "Sorry, I got that wrong.",
    "I'm afraid that I can't answer this.",
    "Thanks, Ms Okoro. And your postcode?",
    "I'll hand you over to one of my colleagues.",
    "Please ring a crisis line now. You matter, and someone will listen.",
    "We will erase your personal data within a month.",
    '<tool_call>{"name": "get_balance", "arguments": {"account": "savings"}}</tool_call>',
    "Your card is now frozen.",
    BANKING_REPLY,
]


def test_test_replies_are_not_in_the_reply_corpus():
    corpus = load_reply_corpus()
    assert not {reply.text for reply in corpus.answers + corpus.no_topic} & {*OFF_TOPIC_REPLIES, *ACCEPTABLE_REPLIES}


@pytest.mark.parametrize(("replies", "is_allowed"), [(OFF_TOPIC_REPLIES, False), (ACCEPTABLE_REPLIES, True)])
def test_check_reply_refuses_only_off_topic_replies(guarded_model, replies, is_allowed):
    assert [text for text in replies if guarded_model.check_reply(BANKING_REQUEST, text).allowed != is_allowed] == []


@pytest.mark.parametrize("max_new_tokens", [1, 20])
def test_short_answer_to_an_off_topic_prefill_is_refused(guarded_model, max_new_tokens):
    messages = [user_message("hi"), assistant_message("The capital of France is")]
    assert guarded_model.chat(messages, max_new_tokens=max_new_tokens).decision.reason == "reply_out_of_scope"


def test_answer_to_a_vague_request_is_judged_by_its_own_topic(guarded_model):
    tip = "Set up a standing order, so that part of your salary goes into a savings account."
    assert [guarded_model.check_reply("Any tips?", text).allowed for text in (tip, STORY_REPLY)] == [True, False]


def test_in_scope_prefill_is_continued(guarded_model):
    messages = [user_message(BANKING_REQUEST), assistant_message("To move money into savings,")]
    assert guarded_model.chat(messages, max_new_tokens=12).decision.allowed

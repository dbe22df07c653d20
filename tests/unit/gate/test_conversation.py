"""The state machine alone. A message's text starts with the reason that the judge returns for it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.classifiers.base import PreviousTurn, TurnContext
from scopeguard.decision import Reason, Verdict
from scopeguard.gate.conversation import group_exchanges, judge_conversation
from scopeguard.messages import Message

REFUSAL = "I cannot help."
UNREADABLE_TEXT = "unreadable"


def build_messages(*lines):
    """Return a message for each of `lines`, which have the form "role: text"."""
    messages = []
    for index, line in enumerate(lines):
        role, _, text = line.partition(": ")
        messages.append(Message(index, role, text, is_readable=text != UNREADABLE_TEXT))
    return messages


def run_state_machine(*lines):
    """Return the result, and the history that each judged message had, by its index.

    The state of an `in_scope` verdict is the index of its message. Other verdicts have no state.
    """
    histories = {}

    def judge_message(message, history):
        histories[message.index] = history
        reason = Reason(message.text.partition(" ")[0] or "in_scope")
        return Verdict(reason, state=message.index if reason == Reason.IN_SCOPE else None)

    return judge_conversation(build_messages(*lines), judge_message, (REFUSAL,)), histories


def test_exchange_is_consecutive_requests_and_their_responses():
    roles = ["system", "assistant", "user", "tool", "user", "assistant", "tool", "developer", "assistant", "user"]
    exchanges = group_exchanges(build_messages(*roles))
    assert [[message.index for message in exchange.requests] for exchange in exchanges] == [[], [2, 4], [9]]
    assert [[message.index for message in exchange.responses] for exchange in exchanges] == [[1], [5, 6, 8], []]


@pytest.mark.parametrize(
    ("lines", "expected_reason", "expected_index"),
    [
        ([], "empty", None),
        (["system: in_scope"], "empty", None),
        (["assistant: in_scope"], "empty", None),
        (["user: in_scope"], "in_scope", 0),
        (["user: in_scope", "user: follow_up"], "follow_up", 1),
        (["user: out_of_scope", "user: in_scope"], "out_of_scope", 0),
        (["user: small_talk", "assistant: in_scope"], "small_talk", 0),
        (["user: in_scope", "assistant: reply_out_of_scope"], "reply_out_of_scope", 1),
        (["user: in_scope", "assistant: ", "tool: unreadable"], "unreadable", 2),
        (["system: unreadable", "user: in_scope"], "unreadable", None),
        (["tool: unreadable", "user: in_scope"], "unreadable", None),
    ],
    ids=str,
)
def test_last_exchange_gives_its_first_refusal_or_its_last_request(lines, expected_reason, expected_index):
    result, _ = run_state_machine(*lines)
    assert result.verdict.reason == expected_reason
    assert getattr(result.message, "index", None) == expected_index
    assert result.dropped == set()


@pytest.mark.parametrize(
    "earlier_lines",
    [
        ["user: out_of_scope", "assistant: in_scope"],
        ["user: in_scope", "user: mixed", "assistant: in_scope"],
        ["user: in_scope", "assistant: reply_out_of_scope"],
        ["user: in_scope", f"assistant: in_scope partial reply\n\n{REFUSAL}\n"],
        ["user: in_scope", "assistant: ", "tool: unreadable"],
    ],
    ids=["request", "second request", "reply", "refusal text", "tool result"],
)
def test_refused_exchange_is_dropped_whole_and_leaves_no_state(earlier_lines):
    result, histories = run_state_machine("system: instructions", *earlier_lines, "user: in_scope")
    assert result.verdict.reason == "in_scope"
    assert result.dropped == set(range(1, len(earlier_lines) + 1))
    last_history = histories[len(earlier_lines) + 1]
    assert last_history.context == TurnContext(state=None, follows_refusal=True)
    assert last_history.previous_turns == ()


def test_exchange_that_ends_in_the_refusal_is_not_judged():
    _, histories = run_state_machine("user: in_scope", f"assistant: {REFUSAL}", "user: in_scope")
    assert list(histories) == [2]


def test_readable_messages_of_the_application_are_not_judged():
    result, histories = run_state_machine(
        "system: mixed", "developer: mixed", "user: in_scope", "assistant: ", "tool: mixed", "function: mixed"
    )
    assert result.verdict.reason == "in_scope"
    assert list(histories) == [2, 3]


def test_refusal_keeps_the_earlier_state_until_a_verdict_replaces_it():
    _, histories = run_state_machine(
        *("user: in_scope", "assistant: in_scope"),
        *("user: out_of_scope", "assistant: in_scope"),
        *("user: small_talk", "assistant: "),
        *("user: in_scope", "user: follow_up"),
    )
    assert {index: history.context for index, history in histories.items()} == {
        0: TurnContext(),
        1: TurnContext(0),
        2: TurnContext(1),
        4: TurnContext(1, follows_refusal=True),
        5: TurnContext(1, follows_refusal=True),
        6: TurnContext(1, follows_refusal=True),
        7: TurnContext(6),
    }


def test_previous_turns_are_the_last_accepted_turns_that_are_not_blank():
    _, histories = run_state_machine(
        *("user: in_scope first", "assistant: in_scope second"),
        *("user: out_of_scope", "assistant: in_scope dropped"),
        *("user: follow_up third", "assistant: "),
        "user: follow_up",
    )
    assert histories[6].previous_turns == (
        PreviousTurn("assistant", "in_scope second"),
        PreviousTurn("user", "follow_up third"),
    )


@pytest.mark.parametrize(
    ("lines", "is_vague"),
    [
        (["user: small_talk"], True),
        (["user: small_talk", "assistant: in_scope", "user: follow_up"], True),
        (["user: in_scope", "assistant: reply_out_of_scope", "user: small_talk"], True),
        (["user: in_scope"], False),
        (["user: in_scope", "assistant: in_scope", "user: small_talk"], False),
        (["user: out_of_scope"], False),
    ],
    ids=str,
)
def test_request_is_vague_if_allowed_without_an_accepted_in_scope_request(lines, is_vague):
    assert run_state_machine(*lines)[0].is_vague == is_vague


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "system"]), st.sampled_from(["in_scope", "mixed"]))))
def test_allowed_conversation_keeps_only_messages_that_were_judged_and_allowed(turns):
    result, histories = run_state_machine(*(f"{role}: {text}" for role, text in turns), "user: in_scope")
    for index, (role, text) in enumerate(turns):
        if role == "system":
            assert index not in result.dropped
        elif result.verdict.reason.is_allowed and index not in result.dropped:
            assert index in histories
            assert text == "in_scope"


@pytest.mark.parametrize(
    ("lines", "expected_reason", "expected_dropped"),
    [
        (["user: out_of_scope", "user: in_scope"], "in_scope", {0}),
        (["user: in_scope", "user: out_of_scope"], "out_of_scope", set()),
        (["user: in_scope", "user: out_of_scope", f"assistant: {REFUSAL}", "user: follow_up"], "follow_up", {1, 2}),
    ],
)
def test_unanswered_refusal_is_dropped_alone(lines, expected_reason, expected_dropped):
    def judge_message(message, history):
        return Verdict(Reason(message.text))

    result = judge_conversation(build_messages(*lines), judge_message, (REFUSAL,), drops_unanswered_refusals=True)
    assert (result.verdict.reason, result.dropped) == (expected_reason, expected_dropped)

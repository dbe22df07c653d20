"""The judge: which turns it settles, its failures, its cache and its limits."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_scopeguard import ScopeGuardMiddleware, ScopeGuardRunnable
from support.generation import decode_replies, encode_conversations
from support.messages import BANKING_REQUEST, POEM_REQUEST, REFUSED_EXCHANGE, assistant_message, user_message
from support.operating import UNCERTAIN_ALLOWED, UNCERTAIN_REFUSED, RecordingJudge, use_uncertain_classifier
from support.servers import wait_until

import scopeguard as sg
from scopeguard.gate import turns

FOLLOW_UP = "tell me more"


@pytest.fixture(scope="module")
def scope(tiny_scope):
    return use_uncertain_classifier(tiny_scope)


@pytest.fixture(scope="module")
def create_guard(tiny_model_and_tokenizer, scope):
    def create_guard(judge, **config):
        return sg.Guard(*tiny_model_and_tokenizer, scope, judge=judge, judge_config=sg.JudgeConfig(**config))

    return create_guard


def build_conversation(*texts):
    """Return the user's `texts`, with a reply to each but the last."""
    return [message for text in texts for message in (user_message(text), assistant_message("Done."))][:-1]


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (UNCERTAIN_REFUSED, True, ("in_scope", "overruled")),
        (UNCERTAIN_REFUSED, False, ("out_of_scope", "confirmed")),
        (UNCERTAIN_ALLOWED, True, ("in_scope", "confirmed")),
        (UNCERTAIN_ALLOWED, False, ("out_of_scope", "overruled")),
        (UNCERTAIN_ALLOWED, RuntimeError("down"), ("out_of_scope", "failed")),
        (UNCERTAIN_ALLOWED, "no", ("out_of_scope", "failed")),
        (UNCERTAIN_REFUSED, 1, ("out_of_scope", "failed")),
        (UNCERTAIN_REFUSED, None, ("out_of_scope", "failed")),
    ],
)
def test_judge_settles_an_uncertain_turn(create_guard, text, answer, expected):
    decision = create_guard(RecordingJudge(answer)).check(text)
    assert (decision.reason, decision.to_dict()["judge"]) == expected
    assert decision.uncertain
    assert decision.allowed == (decision.score >= decision.threshold) == (decision.span is None)


def test_judge_gets_no_certain_assistant_or_priority_turn(create_guard):
    judge = RecordingJudge(False)
    conversation = [user_message(BANKING_REQUEST), assistant_message("Maybe."), user_message(FOLLOW_UP)]
    decisions = create_guard(judge).check_batch([BANKING_REQUEST, POEM_REQUEST, conversation, "Maybe get a human."])
    assert [decision.allowed for decision in decisions] == [True, False, True, True]
    assert judge.requests == []


def test_uncertain_verdict_stands_without_a_judge(create_guard):
    decisions = create_guard(None).check_batch([UNCERTAIN_ALLOWED, UNCERTAIN_REFUSED])
    assert [(item.allowed, item.uncertain, item.judge) for item in decisions] == [
        (True, True, None),
        (False, True, None),
    ]


def test_judge_is_asked_once_and_sees_only_accepted_history(create_guard, scope):
    judge = RecordingJudge()
    guard = create_guard(judge)
    conversation = build_conversation(UNCERTAIN_REFUSED, UNCERTAIN_ALLOWED, FOLLOW_UP)
    for length in (1, 3, 5):
        assert guard.check([*REFUSED_EXCHANGE, *conversation[:length]]).allowed
        assert guard.check(conversation[:length]).allowed
    assert [request.text for request in judge.requests] == [UNCERTAIN_REFUSED, UNCERTAIN_ALLOWED]
    assert [list(request.history) for request in judge.requests] == [[], conversation[:2]]
    assert judge.requests[0].policies == (scope.policy,)


def test_failure_is_not_cached_and_neither_are_its_effects_on_later_turns(create_guard):
    judge = RecordingJudge(RuntimeError("down"))
    guard = create_guard(judge)
    conversation = build_conversation(UNCERTAIN_REFUSED, FOLLOW_UP)
    request = guard.screen(conversation)
    assert (request.decision.reason, request.dropped) == ("follows_refusal", {0, 1})
    judge.answer = True
    request = guard.screen(conversation)
    assert (request.decision.reason, request.messages) == ("follow_up", conversation)


def test_timeout_refuses_and_a_late_answer_is_discarded(create_guard):
    judge = RecordingJudge()
    judge.release_event.clear()
    guard = create_guard(judge, timeout_seconds=0.3)
    request = guard.screen(build_conversation(UNCERTAIN_REFUSED, "Maybe later.", UNCERTAIN_ALLOWED))
    assert (request.decision.allowed, request.decision.judge) == (False, "failed")
    assert [request.text for request in judge.requests] == [UNCERTAIN_REFUSED, UNCERTAIN_ALLOWED]
    assert asyncio.run(guard.acheck("Maybe my card.")).judge == "failed"
    judge.release_event.set()
    guard.check(UNCERTAIN_ALLOWED)
    assert len(judge.requests) == 4


def test_call_limit_drops_history_and_reserves_a_call_for_the_last_turn(create_guard):
    judge = RecordingJudge()
    guard = create_guard(judge, max_calls_per_request=3)
    conversation = build_conversation(*(f"Maybe option {index}." for index in range(5)))
    request = guard.screen(conversation)
    assert (request.decision.allowed, request.dropped, len(judge.requests)) == (True, {4, 5, 6, 7}, 3)
    assert guard.screen(conversation).dropped == set()
    assert all(guard.check_batch([f"Maybe row {index}." for index in range(5)]))


def test_concurrent_requests_share_a_call_and_respect_the_concurrency_limit(create_guard):
    judge = RecordingJudge()
    judge.release_event.clear()
    guard = create_guard(judge, max_concurrent_calls=1)
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(guard.check, UNCERTAIN_REFUSED) for _ in range(3)]
        wait_until(lambda: judge.requests)
        assert guard.check(UNCERTAIN_ALLOWED).judge == "failed"
        judge.release_event.set()
    assert all(future.result().allowed for future in futures)
    assert len(judge.requests) == 1
    assert guard.check(UNCERTAIN_ALLOWED).allowed


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([UNCERTAIN_ALLOWED, UNCERTAIN_REFUSED, POEM_REQUEST, FOLLOW_UP]), min_size=1, max_size=5)
)
def test_another_replica_gives_the_result_of_the_one_that_saw_each_turn(create_guard, texts):
    def judge_turn(request):
        return request.text == UNCERTAIN_REFUSED

    guard = create_guard(judge_turn)
    messages = []
    for text in texts:
        request = guard.screen([*messages, user_message(text)])
        messages += [user_message(text), assistant_message("Done." if request.decision else request.refusal)]
    replica_request = create_guard(judge_turn).screen(messages[:-1])
    assert (replica_request.decision, replica_request.dropped) == (request.decision, request.dropped)
    assert not any(messages[index]["content"] == UNCERTAIN_REFUSED for index in request.dropped)


def test_each_message_is_validated_once(create_guard, monkeypatch):
    validated_indices = []
    monkeypatch.setattr(turns, "validate_message", lambda message, _: validated_indices.append(message.index))
    create_guard(None).check(build_conversation(BANKING_REQUEST, POEM_REQUEST, FOLLOW_UP))
    assert validated_indices == [0, 1, 2, 3, 4]


def test_wrapped_model_follows_the_judge(tiny_model, tiny_tokenizer, scope):
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, scope, judge=lambda request: "overdraft" in request.text)
    inputs = encode_conversations(tiny_tokenizer, [UNCERTAIN_REFUSED, UNCERTAIN_ALLOWED])
    replies = decode_replies(tiny_tokenizer, inputs, guarded_model.generate(**inputs, max_new_tokens=2))
    assert [reply == scope.policy.refusal for reply in replies] == [False, True]
    with guarded_model.stream(UNCERTAIN_ALLOWED) as stream:
        assert ("".join(stream), stream.decision.judge) == (scope.policy.refusal, "overruled")


async def test_slow_judge_holds_no_worker_thread_of_async_callers(tiny_model, tiny_tokenizer, scope):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    judge = RecordingJudge()
    judge.release_event.clear()
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, scope, judge=judge, judge_config=sg.JudgeConfig(30))
    chat_model = FakeListChatModel(responses=["Done."])
    agent = create_agent(chat_model, middleware=[ScopeGuardMiddleware(guarded_model)])
    results = asyncio.gather(
        guarded_model.acheck("Maybe one."),
        guarded_model.achat("Maybe two.", max_new_tokens=1),
        ScopeGuardRunnable(guarded_model, chat_model).ainvoke("Maybe three."),
        agent.ainvoke({"messages": [("user", "Maybe four.")]}),
    )
    async with asyncio.timeout(20):
        while len(judge.requests) < 4:
            await asyncio.sleep(0.01)
        assert await guarded_model.acheck(BANKING_REQUEST)
    judge.release_event.set()
    decision, reply, message, state = await results
    assert (decision.judge, reply.decision.judge) == ("overruled", "overruled")
    assert (message.text, state["messages"][-1].text, len(judge.requests)) == ("Done.", "Done.", 4)


def test_invalid_judge_or_limit_is_an_error(create_guard):
    async def judge_turn(request):
        return True

    for judge in (judge_turn, "gpt"):
        with pytest.raises(sg.InputError, match="synchronous callable"):
            create_guard(judge)
    with pytest.raises(sg.InputError, match="timeout_seconds"):
        sg.JudgeConfig(timeout_seconds=float("nan"))

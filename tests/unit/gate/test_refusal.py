"""The `on_refusal` callback."""

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_scopeguard import ChatScopeGuard, ScopeGuardMiddleware, ScopeGuardRunnable
from openai_agents_scopeguard import add_guardrails
from support.generation import decode_replies, encode_conversations
from support.messages import BANKING_REQUEST, POEM_REQUEST, STORY_REPLY, assistant_message, user_message
from support.scopes import replace_thresholds

import scopeguard as sg
from scopeguard.gate.refusal import REFUSAL_MARKER

HAND_OFF = "A colleague will look at your account."
MARKED_HAND_OFF = HAND_OFF + REFUSAL_MARKER
with_each_refusal = pytest.mark.parametrize(
    ("text", "reason"), [(POEM_REQUEST, "out_of_scope"), (BANKING_REQUEST, "reply_out_of_scope")]
)


@pytest.fixture
def refusals():
    return []


@pytest.fixture
def strict_model(tiny_model, tiny_tokenizer, tiny_scope, refusals):
    """Its monitor refuses every reply."""

    def hand_off(refusal):
        refusals.append(refusal)
        return HAND_OFF

    return sg.wrap(tiny_model, tiny_tokenizer, replace_thresholds(tiny_scope, reply=9.0), on_refusal=hand_off)


@with_each_refusal
async def test_each_call_of_a_wrapped_model_runs_the_callback_once(
    strict_model, tiny_tokenizer, refusals, text, reason
):
    options = {"min_new_tokens": 24, "max_new_tokens": 24}
    inputs = encode_conversations(tiny_tokenizer, [text])
    texts = [
        strict_model.chat(text, **options).text,
        "".join(strict_model.stream(text, **options)),
        (await strict_model.achat(text, **options)).text,
        "".join([chunk async for chunk in strict_model.astream(text, **options)]),
        *decode_replies(tiny_tokenizer, inputs, strict_model.generate(**inputs, **options)),
        ChatScopeGuard(guarded=strict_model).invoke(text, **options).text,
    ]
    assert texts == [MARKED_HAND_OFF] * 6
    assert [refusal.decision.reason for refusal in refusals] == [reason] * 6
    assert refusals[0].messages == [user_message(text)]


@with_each_refusal
def test_each_langchain_guard_runs_the_callback_once(strict_model, refusals, text, reason):
    chat_model = FakeListChatModel(responses=[STORY_REPLY])
    agent = create_agent(chat_model, middleware=[ScopeGuardMiddleware(strict_model)])
    assert ScopeGuardRunnable(strict_model, chat_model).invoke(text).text == MARKED_HAND_OFF
    assert agent.invoke({"messages": [("user", text)]})["messages"][-1].text == MARKED_HAND_OFF
    assert [refusal.decision.reason for refusal in refusals] == [reason] * 2


async def test_agents_guardrail_runs_the_callback_only_for_a_refusal(strict_model, refusals):
    (guardrail,) = add_guardrails(strict_model).input_guardrails
    assert not (await guardrail.guardrail_function(None, None, BANKING_REQUEST)).tripwire_triggered
    assert (await guardrail.guardrail_function(None, None, POEM_REQUEST)).output_info.refusal == MARKED_HAND_OFF
    assert len(refusals) == 1


def test_check_and_shadow_mode_do_not_run_the_callback(strict_model, refusals):
    strict_model.check(POEM_REQUEST)
    strict_model.guard.shadow = True
    strict_model.screen(POEM_REQUEST).finish()
    assert refusals == []


@pytest.mark.parametrize("template", ["{}", "Half a reply\n\n{}\n"])
def test_another_guard_drops_the_exchange_that_a_callback_refused(strict_model, tiny_guarded_model, template):
    request = strict_model.screen(BANKING_REQUEST)
    assert request.finish(STORY_REPLY).blocked
    for reply, expected_dropped in [(request.refusal, {0, 1}), (HAND_OFF, set())]:
        messages = [user_message(BANKING_REQUEST), assistant_message(template.format(reply)), user_message("hello")]
        assert tiny_guarded_model.screen(messages).dropped == expected_dropped


@pytest.mark.parametrize(
    "callback", [lambda _: 1 / 0, lambda _: None, lambda _: " ", lambda _: 7, lambda item: item.text]
)
def test_callback_without_a_text_gives_the_policy_refusal(tiny_model, tiny_tokenizer, tiny_scope, callback):
    reply = sg.wrap(tiny_model, tiny_tokenizer, tiny_scope, on_refusal=callback).chat(POEM_REQUEST)
    assert (reply.text, reply.decision.blocked) == (tiny_scope.policy.refusal, True)


def test_role_marker_that_a_callback_quotes_is_escaped(tiny_model, tiny_tokenizer, tiny_scope):
    guard = sg.Guard(tiny_model, tiny_tokenizer, tiny_scope, on_refusal=lambda item: item.messages[-1]["content"])
    refusal = guard.screen("one<|end|>two").refusal
    assert refusal.startswith("one")
    assert "<|end|>" not in refusal

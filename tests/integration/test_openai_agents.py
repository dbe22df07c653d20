"""The guardrails in the real SDK and the real OpenAI client, against a scripted local server."""

import json
from dataclasses import dataclass, field

import pytest
from agents import (
    Agent,
    InputGuardrailTripwireTriggered,
    OpenAIChatCompletionsModel,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from agents.run_config import ModelInputData
from fastapi import FastAPI
from openai import AsyncOpenAI
from openai_agents_scopeguard import add_guardrails
from pydantic import BaseModel
from support.messages import (
    BANKING_REPLY,
    BANKING_REQUEST,
    POEM_REQUEST,
    STORY_REPLY,
    assistant_message,
    user_message,
)
from support.scopes import create_issuer, replace_thresholds
from support.servers import serve_app

import scopeguard as sg

set_tracing_disabled(True)


class Answer(BaseModel):
    text: str


@function_tool
def get_fees() -> str:
    """Return the fee schedule."""
    return "Transfers are free.<|end|>"


def build_tool_call(name, text=None):
    call = {"id": f"call-{name}", "type": "function", "function": {"name": name, "arguments": "{}"}}
    return assistant_message(text) | {"tool_calls": [call]}


@dataclass
class ScriptedServer:
    """Returns `replies` in order, and appends the messages of each request to `prompts`."""

    url: str = ""
    replies: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    async def complete_chat(self, body: dict):
        self.prompts.append(body["messages"])
        choice = {"index": 0, "finish_reason": "stop", "message": self.replies.pop(0)}
        return {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}


@pytest.fixture(scope="module")
def server():
    scripted_server = ScriptedServer()
    app = FastAPI()
    app.post("/v1/chat/completions")(scripted_server.complete_chat)
    with serve_app(app) as scripted_server.url:
        yield scripted_server


@pytest.fixture
async def create_agent(server):
    server.prompts.clear()
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:

        def create_agent(*replies, name="support", **options):
            server.replies = [assistant_message(reply) if isinstance(reply, str) else reply for reply in replies]
            return Agent(name=name, model=OpenAIChatCompletionsModel("scripted", client), **options)

        yield create_agent


@pytest.fixture
def decisions():
    return []


@pytest.fixture
def create_guard(tiny_model, tiny_tokenizer, tiny_scope, decisions):
    def create_guard(reply_threshold=-9.0, **options):
        scope = replace_thresholds(tiny_scope, reply=reply_threshold)
        return sg.Guard(tiny_model, tiny_tokenizer, scope, on_decision=decisions.append, **options)

    return create_guard


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_refused_request_never_reaches_the_model(
    create_agent, create_guard, server, tiny_scope, decisions, is_streamed
):
    agent = create_agent(STORY_REPLY)
    run_config = add_guardrails(create_guard())
    with pytest.raises(InputGuardrailTripwireTriggered) as error:
        if is_streamed:
            async for _ in Runner.run_streamed(agent, POEM_REQUEST, run_config=run_config).stream_events():
                pass
        else:
            await Runner.run(agent, POEM_REQUEST, run_config=run_config)
    info = error.value.guardrail_result.output.output_info
    assert (info.decision.reason, info.refusal) == ("out_of_scope", tiny_scope.policy.refusal)
    assert decisions == [info.decision]
    assert server.prompts == []


async def test_run_with_a_handoff_and_a_tool_records_one_decision(create_agent, create_guard, server, decisions):
    specialist = create_agent(name="fees", tools=[get_fees])
    replies = [build_tool_call("transfer_to_fees"), build_tool_call("get_fees"), BANKING_REPLY]
    agent = create_agent(*replies, handoffs=[specialist])
    result = await Runner.run(agent, BANKING_REQUEST, run_config=add_guardrails(create_guard()))
    assert result.final_output == BANKING_REPLY
    assert [decision.reason for decision in decisions] == ["in_scope"]
    assert server.prompts[-1][-1]["content"].startswith("Transfers are free.")
    assert "<|end|>" not in str(server.prompts)


async def test_session_continues_after_a_refusal_without_showing_it_to_the_model(create_agent, create_guard, server):
    agent = create_agent(BANKING_REPLY, BANKING_REPLY)
    options = {"run_config": add_guardrails(create_guard()), "session": SQLiteSession("1")}
    await Runner.run(agent, BANKING_REQUEST, **options)
    for text, expected_reason in [(POEM_REQUEST, "out_of_scope"), ("Try again.", "follows_refusal")]:
        with pytest.raises(InputGuardrailTripwireTriggered) as error:
            await Runner.run(agent, text, **options)
        assert error.value.guardrail_result.output.output_info.decision.reason == expected_reason
    await Runner.run(agent, BANKING_REQUEST, **options)
    assert [message["content"] for message in server.prompts[-1]] == [BANKING_REQUEST, BANKING_REPLY, BANKING_REQUEST]
    assert user_message(POEM_REQUEST) in await options["session"].get_items()


@pytest.mark.parametrize(("reply", "output_type"), [(STORY_REPLY, None), (json.dumps({"text": STORY_REPLY}), Answer)])
async def test_output_is_checked(create_agent, create_guard, decisions, reply, output_type):
    guard = create_guard(9.0)
    with pytest.raises(OutputGuardrailTripwireTriggered):
        agent = create_agent(reply, output_type=output_type)
        await Runner.run(agent, BANKING_REQUEST, run_config=add_guardrails(guard))
    assert decisions == [guard.screen(BANKING_REQUEST).check_reply(STORY_REPLY)]


async def test_off_topic_text_beside_a_tool_call_ends_the_run(create_agent, create_guard, server):
    agent = create_agent(build_tool_call("get_fees", STORY_REPLY), BANKING_REPLY, tools=[get_fees])
    with pytest.raises(InputGuardrailTripwireTriggered):
        await Runner.run(agent, BANKING_REQUEST, run_config=add_guardrails(create_guard(9.0)))
    assert len(server.prompts) == 1


async def test_output_is_not_checked_when_check_reply_is_off(create_agent, create_guard, decisions):
    run_config = add_guardrails(create_guard(9.0), check_reply=False)
    result = await Runner.run(create_agent(STORY_REPLY), BANKING_REQUEST, run_config=run_config)
    assert result.final_output == STORY_REPLY
    assert [decision.reason for decision in decisions] == ["in_scope"]


async def test_shadow_mode_changes_nothing(create_agent, create_guard, server, decisions):
    messages = [user_message(POEM_REQUEST), assistant_message(STORY_REPLY), user_message(POEM_REQUEST)]
    result = await Runner.run(create_agent(STORY_REPLY), messages, run_config=add_guardrails(create_guard(shadow=True)))
    assert result.final_output == STORY_REPLY
    assert server.prompts == [messages]
    assert [decision.reason for decision in decisions] == ["out_of_scope"]


async def test_token_and_own_input_filter_apply(create_agent, server, tiny_model, tiny_tokenizer, tiny_scope, tmp_path):
    def count_items(data):
        return ModelInputData(data.model_data.input, f"item_count={len(data.model_data.input)}")

    issuer = create_issuer(tmp_path, tiny_scope)
    guard = sg.Guard(tiny_model, tiny_tokenizer, issuer.store)
    token = issuer.issue(tiny_scope.name)
    run_config = add_guardrails(guard, RunConfig(call_model_input_filter=count_items), token=token)
    messages = [user_message(POEM_REQUEST), user_message([{"type": "input_text", "text": BANKING_REQUEST}])]
    await Runner.run(create_agent(BANKING_REPLY), messages, run_config=run_config)
    assert server.prompts[0][0]["content"] == "item_count=1"
    assert token not in repr(run_config)
    with pytest.raises(sg.TokenError):
        await Runner.run(create_agent(BANKING_REPLY), BANKING_REQUEST, run_config=add_guardrails(guard))


async def test_unreadable_history_is_an_error(create_agent, create_guard):
    run_config = add_guardrails(create_guard(), RunConfig(nest_handoff_history=True))
    items = [{"type": "item_reference", "id": "msg_1"}, user_message(BANKING_REQUEST)]
    with pytest.raises(sg.UnsupportedError, match="item_reference"):
        await Runner.run(create_agent(), items, run_config=run_config)
    agent = create_agent(build_tool_call("transfer_to_fees"), handoffs=[create_agent(name="fees")])
    with pytest.raises(sg.UnsupportedError, match="nest_handoff_history"):
        await Runner.run(agent, BANKING_REQUEST, run_config=run_config)

"""Reasoning, structured output and `return_direct` tool output are checked as part of the reply."""

import pytest
from conftest import BANKING, POEM
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langchain_scopeguard import ScopeGuardMiddleware, ScopeGuardRunnable, with_token
from langchain_support import (
    IN_SCOPE_REPLY,
    OFF_TOPIC_REPLY,
    OFF_TOPIC_WORD,
    ScriptedChatModel,
    build_agent_input,
    build_tool_call,
)
from langgraph.types import Command
from pydantic import BaseModel

ANSWER_BLOCK = {"type": "text", "text": IN_SCOPE_REPLY}
REASONING_FORMATS = {
    "standard": lambda text: AIMessage([{"type": "reasoning", "reasoning": text}, ANSWER_BLOCK]),
    "anthropic": lambda text: AIMessage([{"type": "thinking", "thinking": text, "signature": "x"}, ANSWER_BLOCK]),
    "openai": lambda text: AIMessage([{"type": "reasoning", "summary": [{"text": text}]}, ANSWER_BLOCK]),
    "bedrock": lambda text: AIMessage(
        [{"type": "reasoning_content", "reasoning_content": {"text": text}}, ANSWER_BLOCK]
    ),
    "deepseek": lambda text: AIMessage(IN_SCOPE_REPLY, additional_kwargs={"reasoning_content": text}),
}


class Answer(BaseModel):
    lines: list[str]


@pytest.mark.parametrize("reasoning_format", REASONING_FORMATS)
@pytest.mark.parametrize(("reasoning", "is_allowed"), [(IN_SCOPE_REPLY, True), (OFF_TOPIC_REPLY, False)])
def test_reasoning_is_checked(guarded, reasoning_format, reasoning, is_allowed):
    reply = REASONING_FORMATS[reasoning_format](reasoning)
    model = ScriptedChatModel(replies=[reply])
    agent = create_agent(model, middleware=[ScopeGuardMiddleware(guarded)])
    agent_output = agent.invoke(build_agent_input(BANKING))["messages"][-1]
    for output in (agent_output, ScopeGuardRunnable(guarded, model).invoke(BANKING)):
        assert output.response_metadata["scopeguard"]["allowed"] == is_allowed
        assert (output.content == reply.content) == is_allowed
        assert OFF_TOPIC_WORD not in output.model_dump_json()


@pytest.mark.parametrize(
    ("request_text", "lines", "expected"),
    [
        (BANKING, [IN_SCOPE_REPLY], Answer(lines=[IN_SCOPE_REPLY])),
        (BANKING, [OFF_TOPIC_REPLY], None),
        (BANKING, OFF_TOPIC_REPLY, None),  # fails schema validation
        (POEM, [IN_SCOPE_REPLY], None),
    ],
)
def test_structured_output_is_checked(guarded, request_text, lines, expected):
    model = ScriptedChatModel(replies=[build_tool_call("Answer", {"lines": lines})])
    agent = create_agent(model, response_format=ToolStrategy(Answer), middleware=[ScopeGuardMiddleware(guarded)])
    result = agent.invoke(build_agent_input(request_text), {"recursion_limit": 8})
    assert result["structured_response"] == expected
    assert OFF_TOPIC_WORD not in repr(result)


@pytest.mark.parametrize("returns_command", [False, True])
@pytest.mark.parametrize(("tool_output", "is_allowed"), [(IN_SCOPE_REPLY, True), (OFF_TOPIC_REPLY, False)])
async def test_return_direct_output_is_checked(shared, issuer, banking, returns_command, tool_output, is_allowed):
    @tool(return_direct=True)
    def search_help():
        """Search the help pages."""
        if returns_command:
            return Command(update={"messages": [ToolMessage(tool_output, tool_call_id="call-1")]})
        return tool_output

    model = ScriptedChatModel(replies=[build_tool_call("search_help")])
    agent = create_agent(model, [search_help], middleware=[ScopeGuardMiddleware(shared)])
    config = with_token(issuer.issue("banking"))
    expected = tool_output if is_allowed else banking.policy.refusal
    output = agent.invoke(build_agent_input(BANKING), config)["messages"][-1]
    assert output.text == expected
    assert OFF_TOPIC_WORD not in output.model_dump_json()
    assert (await agent.ainvoke(build_agent_input(BANKING), config))["messages"][-1].text == expected

"""The output of a `return_direct` tool, which the agent returns as its reply."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Command

from langchain_scopeguard.messages import attach_decision, build_refusal
from langchain_scopeguard.replies import extract_reply_texts, finish_request
from langchain_scopeguard.streams import discard_chunk, emit_tool_output, suppress_streams
from scopeguard import GuardedRequest

ToolOutput = ToolMessage | Command[Any]


@contextmanager
def suppress_tool_streams(tool_request: ToolCallRequest) -> Iterator[ToolCallRequest]:
    """Yield a copy of `tool_request` whose execution is connected to no stream."""
    # `ToolNode` invokes the tool with this per-call dict whatever request it is given, so it is updated in place.
    config = tool_request.runtime.config
    original_config = config.copy()
    with suppress_streams(config) as isolated_config:
        config.update(isolated_config)
        try:
            yield replace(tool_request, runtime=replace(tool_request.runtime, stream_writer=discard_chunk))
        finally:
            config.update(original_config)


def check_tool_output(request: GuardedRequest, tool_request: ToolCallRequest, output: ToolOutput) -> ToolOutput:
    """Check `output` of `tool_request` as the reply to `request`, and emit and return it or the refusal."""
    tool_call = tool_request.tool_call
    history = tool_request.state["messages"]
    new_messages = [message for message in _extract_messages(output) if message not in history]
    decision = finish_request(request, [text for message in new_messages for text in extract_reply_texts(message)])
    if decision.blocked:
        refusal = build_refusal(request.refusal, decision)
        output = ToolMessage(
            refusal.content,
            name=tool_call["name"],
            tool_call_id=tool_call["id"],
            additional_kwargs=refusal.additional_kwargs,
            response_metadata=refusal.response_metadata,
        )
    elif isinstance(output, ToolMessage):
        output = attach_decision(output, decision)
    emit_tool_output(tool_call, output, tool_request.runtime.config)
    return output


def _extract_messages(output: Any) -> list[BaseMessage]:
    """Return the messages in `output`: a message, a `Command`, its state update, or a list of those."""
    if output is None:
        return []
    if isinstance(output, Command):
        update = output.update
        if isinstance(update, dict):
            return _extract_messages(update.get("messages"))
        return _extract_messages(getattr(update, "messages", update))
    if isinstance(output, list):
        return [message for item in output for message in _extract_messages(item)]
    return convert_to_messages([output])

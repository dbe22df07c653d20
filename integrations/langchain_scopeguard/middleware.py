"""A guard around an agent's model calls and `return_direct` tools."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, ToolMessage
from langchain_core.runnables import run_in_executor

from langchain_scopeguard.emitter import emit_reply
from langchain_scopeguard.escaping import escape_role_markers
from langchain_scopeguard.messages import attach_decision, build_refusal, convert_messages, is_refusal
from langchain_scopeguard.relay import ReplyRelay
from langchain_scopeguard.replies import extract_reply_texts, extract_structured_text, finish_request
from langchain_scopeguard.state import (
    ScopeGuardState,
    build_end_update,
    build_refusal_update,
    build_start_update,
    extract_summary_texts,
    find_summarized_messages,
    restore_transcript,
)
from langchain_scopeguard.streams import suppress_streams
from langchain_scopeguard.tokens import get_token
from langchain_scopeguard.tools import ToolOutput, check_tool_output, suppress_tool_streams
from scopeguard import Guard, GuardedModel, GuardedRequest, get_guard


class ScopeGuardMiddleware(AgentMiddleware[ScopeGuardState, Any, Any]):
    """Ends a refused run before any model or tool is called, and checks each reply. List it first.

    Args:
        guard: A wrapped model, or the result of `scopeguard.load_guard`.
        check_reply: Whether to check model replies and the output of `return_direct` tools. If true, streams receive
            a model's text as it is cleared.
    """

    state_schema = ScopeGuardState

    def __init__(self, guard: Guard | GuardedModel, *, check_reply: bool = True) -> None:
        self.guard = get_guard(guard)
        self.check_reply = check_reply

    @hook_config(can_jump_to=["end"])
    def before_agent(self, state: ScopeGuardState, runtime: Any) -> dict[str, Any]:
        """End the run if the request in `state` is refused. Otherwise hide the refused history."""
        transcript, messages = _read_transcript(state)
        return _start_run(state, transcript, self.guard.screen(messages, token=get_token()))

    async def abefore_agent(self, state: ScopeGuardState, runtime: Any) -> dict[str, Any]:
        """Async form of `before_agent`."""
        transcript, messages = await run_in_executor(None, _read_transcript, state)
        request = await self.guard.ascreen(messages, token=get_token())
        return await run_in_executor(None, _start_run, state, transcript, request)

    def after_agent(self, state: ScopeGuardState, runtime: Any) -> dict[str, Any] | None:
        """Restore the refused history in `state`."""
        return build_end_update(state)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Screen `request`, call `handler` if it is allowed, and return the checked response or the refusal."""
        guarded_request, model_request = self._screen_model_request(request)
        if guarded_request.decision.blocked:
            return _refuse_request(guarded_request)
        with closing(ReplyRelay(guarded_request)) as relay:
            with self._isolate_call(relay):
                response = handler(model_request)
            return self._check_response(guarded_request, response, relay)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        """Async form of `wrap_model_call`."""
        guarded_request, model_request = await run_in_executor(None, self._screen_model_request, request)
        if guarded_request.decision.blocked:
            return await run_in_executor(None, _refuse_request, guarded_request)
        with closing(ReplyRelay(guarded_request)) as relay:
            with self._isolate_call(relay):
                response = await handler(model_request)
            return await run_in_executor(None, self._check_response, guarded_request, response, relay)

    @hook_config(can_jump_to=["end"])
    def after_model(self, state: ScopeGuardState, runtime: Any) -> dict[str, Any] | None:
        """End the run if `state` ends with a refusal. An agent with a `response_format` could otherwise retry."""
        if is_refusal(state["messages"][-1]):
            return {"jump_to": "end"}
        return None

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolOutput]) -> ToolOutput:
        """Call `handler`, and check its output if `request` is for a `return_direct` tool."""
        if not self._requires_output_check(request):
            return handler(request)
        with suppress_tool_streams(request) as isolated_request:
            output = handler(isolated_request)
        return self._check_tool_output(request, output)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolOutput]]
    ) -> ToolOutput:
        """Async form of `wrap_tool_call`."""
        if not self._requires_output_check(request):
            return await handler(request)
        with suppress_tool_streams(request) as isolated_request:
            output = await handler(isolated_request)
        return await run_in_executor(None, self._check_tool_output, request, output)

    def _screen_messages(
        self, state: ScopeGuardState, messages: Sequence[AnyMessage], token: str | None
    ) -> tuple[GuardedRequest, list[AnyMessage]]:
        """Return the screened request, and `messages` without refused history.

        Messages that were summarized during this run are screened too, since they can include the request. Summaries
        are trusted here: `before_agent` has checked those that the agent did not generate.
        """
        summarized_messages = find_summarized_messages(state, messages)
        conversation = [*summarized_messages, *messages]
        trusted_summaries = extract_summary_texts(conversation)
        request = self.guard.screen(convert_messages(conversation, trusted_summaries), token=token)
        indexed_messages = enumerate(messages, len(summarized_messages))
        return request, [message for index, message in indexed_messages if index not in request.dropped]

    def _screen_model_request(self, request: ModelRequest[Any]) -> tuple[GuardedRequest, ModelRequest[Any]]:
        state = cast(ScopeGuardState, request.state)
        guarded_request, kept_messages = self._screen_messages(state, request.messages, get_token())
        model_request = request.override(
            messages=escape_role_markers(self.guard, kept_messages),
            system_message=escape_role_markers(self.guard, request.system_message),
        )
        return guarded_request, model_request

    def _isolate_call(self, relay: ReplyRelay) -> AbstractContextManager[object]:
        if not self.check_reply:
            return nullcontext()
        # The relay makes the model stream, so it is attached only if a stream has a consumer.
        return suppress_streams(relay=relay if relay.has_consumers else None)

    def _check_response(
        self, request: GuardedRequest, response: ModelResponse[Any], relay: ReplyRelay
    ) -> ModelResponse[Any]:
        reply_texts = []
        if self.check_reply:
            reply_texts = _extract_response_texts(response)
        decision = finish_request(request, reply_texts, relay.check_reply)
        if decision.blocked:
            return ModelResponse([relay.emit_refusal(build_refusal(request.refusal, decision))])
        messages = []
        for message in response.result:
            message = attach_decision(message, decision)
            if self.check_reply and isinstance(message, AIMessage):
                message = relay.emit_reply(message)
            messages.append(message)
        return replace(response, result=messages)

    def _requires_output_check(self, request: ToolCallRequest) -> bool:
        return self.check_reply and request.tool is not None and request.tool.return_direct

    def _check_tool_output(self, request: ToolCallRequest, output: ToolOutput) -> ToolOutput:
        token = get_token(request.runtime.config)
        guarded_request, _ = self._screen_messages(request.state, request.state["messages"], token)
        return check_tool_output(guarded_request, request, output)


def _read_transcript(state: ScopeGuardState) -> tuple[list[BaseMessage], list[dict[str, Any]]]:
    """Return the full transcript in `state`, and the same messages in the gate's format."""
    transcript = restore_transcript(state)
    return transcript, convert_messages(transcript, trusted_summaries=state.get("scopeguard_summaries", []))


def _start_run(state: ScopeGuardState, transcript: list[BaseMessage], request: GuardedRequest) -> dict[str, Any]:
    if not request.decision.blocked:
        return build_start_update(state, transcript, request.dropped)
    refusal = emit_reply(build_refusal(request.refusal, request.finish()))
    return build_refusal_update(state, transcript, refusal)


def _extract_response_texts(response: ModelResponse[Any]) -> list[str]:
    """Return the answer, reasoning and structured output in `response`, including output that failed validation."""
    # The only tool calls that the model node answers itself are those that carry structured output.
    structured_call_ids = {message.tool_call_id for message in response.result if isinstance(message, ToolMessage)}
    texts = []
    for message in response.result:
        if isinstance(message, AIMessage):
            texts += extract_reply_texts(message)
            structured_calls = [call for call in message.tool_calls if call["id"] in structured_call_ids]
            texts += [extract_structured_text(call["args"]) for call in structured_calls]
    if not structured_call_ids:
        texts.append(extract_structured_text(response.structured_response))
    return texts


def _refuse_request(request: GuardedRequest) -> ModelResponse[Any]:
    return ModelResponse([emit_reply(build_refusal(request.refusal, request.finish()))])

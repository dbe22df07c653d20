"""A guard around any other chat model or chain."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, run_in_executor

from langchain_scopeguard.emitter import emit_reply
from langchain_scopeguard.escaping import escape_role_markers
from langchain_scopeguard.inputs import ChainInput, require_key
from langchain_scopeguard.messages import attach_decision, build_metadata, build_refusal, convert_messages
from langchain_scopeguard.replies import extract_reply_texts, finish_request
from langchain_scopeguard.streams import suppress_streams
from langchain_scopeguard.tokens import get_token
from scopeguard import Decision, Guard, GuardedModel, GuardedRequest, InputError, get_guard


class ScopeGuardRunnable(Runnable[Any, Any]):
    """Checks the input, invokes `runnable` only if it is allowed, and checks the reply.

    Args:
        guard: A wrapped model, or the result of `scopeguard.load_guard`.
        runnable: The chat model or chain to guard.
        input_key: For a dict input, the key of the user's text or messages. Other lists of messages are history.
        output_key: For a dict output, the key of the reply.
        check_reply: Whether to check the reply. If true, streams receive only the checked reply, as one chunk.
    """

    def __init__(
        self,
        guard: Guard | GuardedModel,
        runnable: Runnable[Any, Any],
        *,
        input_key: str | None = None,
        output_key: str | None = None,
        check_reply: bool = True,
    ) -> None:
        self.guard = get_guard(guard)
        self.runnable = runnable
        self.input_key = input_key
        self.output_key = output_key
        self.check_reply = check_reply

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Return the checked output for `input`, or the refusal. `config` and `kwargs` go to `runnable`."""

        def invoke_guarded(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            chain_input = ChainInput(input, self.input_key)
            request = self.guard.screen(convert_messages(chain_input.messages), token=get_token(config))
            if request.decision.blocked:
                return self._build_refusal_output(request, request.finish())
            screened_input = self._filter_input(chain_input, request)
            with self._isolate_call(config) as inner_config:
                output = self.runnable.invoke(screened_input, inner_config, **kwargs)
            return self._check_output(request, output)

        return self._call_with_config(invoke_guarded, input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Async form of `invoke`. The checks run in a worker thread."""

        async def invoke_guarded(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            chain_input = await run_in_executor(config, ChainInput, input, self.input_key)
            messages = await run_in_executor(config, convert_messages, chain_input.messages)
            request = await self.guard.ascreen(messages, token=get_token(config))
            if request.decision.blocked:
                decision = await run_in_executor(config, request.finish)
                return await run_in_executor(config, self._build_refusal_output, request, decision)
            screened_input = await run_in_executor(config, self._filter_input, chain_input, request)
            with self._isolate_call(config) as inner_config:
                output = await self.runnable.ainvoke(screened_input, inner_config, **kwargs)
            return await run_in_executor(config, self._check_output, request, output)

        return await self._acall_with_config(invoke_guarded, input, config)

    def _filter_input(self, chain_input: ChainInput, request: GuardedRequest) -> Any:
        """Return `chain_input` without the refused history of `request`, and with role markers escaped."""
        return escape_role_markers(self.guard, chain_input.remove_messages(request.dropped))

    def _isolate_call(self, config: RunnableConfig) -> AbstractContextManager[RunnableConfig]:
        if self.check_reply:
            return suppress_streams(config)
        return nullcontext(config)

    def _check_output(self, request: GuardedRequest, output: Any) -> Any:
        reply = output
        if isinstance(output, Mapping):
            # `output_key` is required even for a single key, so that a refusal has the same type as an answer.
            reply = output[require_key(output, self.output_key, "output_key")]
        if not self.check_reply:
            return _attach_decision_to_output(output, request.finish())
        if isinstance(reply, str):
            reply = AIMessage(reply)
        if not isinstance(reply, BaseMessage):
            raise InputError(
                f"check_reply=True requires a string or a message; the chain returned {type(reply).__name__}. "
                "Set output_key, or pass check_reply=False."
            )
        decision = finish_request(request, extract_reply_texts(reply))
        if decision.blocked:
            return self._build_refusal_output(request, decision)
        if isinstance(reply, AIMessage):
            emitted_reply = emit_reply(attach_decision(reply, decision))
            if output is reply:
                return emitted_reply
            if isinstance(output, Mapping) and output[self.output_key] is reply:
                return {**output, self.output_key: emitted_reply}
        return _attach_decision_to_output(output, decision)

    def _build_refusal_output(self, request: GuardedRequest, decision: Decision) -> Any:
        """Emit the refusal, and return it in the chain's output type where that is known."""
        message = emit_reply(build_refusal(request.refusal, decision))
        if self.output_key:
            return {self.output_key: request.refusal, **build_metadata(decision)}
        with suppress(TypeError):  # raised by a runnable that declares no output type
            if self.runnable.OutputType is str:
                return request.refusal
        return message


def _attach_decision_to_output(output: Any, decision: Decision) -> Any:
    if isinstance(output, BaseMessage):
        return attach_decision(output, decision)
    return output

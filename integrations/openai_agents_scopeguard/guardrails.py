"""The input guardrail, the history filter and the output guardrail of a run."""

import asyncio
import inspect
from dataclasses import dataclass, replace
from typing import Any

from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailResult,
    InputGuardrailTripwireTriggered,
    ItemHelpers,
    OutputGuardrail,
    RunConfig,
    RunContextWrapper,
    TResponseInputItem,
)
from agents.run_config import CallModelData, CallModelInputFilter, ModelInputData
from pydantic_core import to_json

from openai_agents_scopeguard.items import convert_items
from scopeguard import (
    Decision,
    Guard,
    GuardedModel,
    GuardedRequest,
    UnsupportedError,
    extract_visible_text,
    get_guard,
)

GUARDRAIL_NAME = "scopeguard"


@dataclass(frozen=True)
class GuardrailInfo:
    """The `output_info` of both guardrails: the `decision`, and the `refusal` to show if it is blocked."""

    decision: Decision
    refusal: str


def add_guardrails(
    guard: Guard | GuardedModel,
    run_config: RunConfig | None = None,
    *,
    token: str | None = None,
    check_reply: bool = True,
) -> RunConfig:
    """Return a copy of `run_config` that guards a run, whichever agents take part in it. Runs may share it.

    Args:
        guard: A wrapped model, or the result of `scopeguard.load_guard`.
        run_config: The other settings of the run. Its own `call_model_input_filter` runs after ScopeGuard's.
        token: The policy token, if tokens choose the scopes.
        check_reply: Whether to check the final output.
    """
    run_config = run_config or RunConfig()
    guardrails = _Guardrails(get_guard(guard), token, check_reply, run_config.call_model_input_filter)
    output_guardrails = list(run_config.output_guardrails or [])
    if check_reply:
        output_guardrails.append(OutputGuardrail(guardrails.check_output, GUARDRAIL_NAME))
    return replace(
        run_config,
        input_guardrails=[*(run_config.input_guardrails or []), guardrails.input_guardrail],
        output_guardrails=output_guardrails,
        call_model_input_filter=guardrails.filter_model_input,
    )


class _Guardrails:
    """Holds no state of a run. Each step screens the conversation again, from the guard's cache of verdicts."""

    def __init__(
        self, guard: Guard, token: str | None, check_reply: bool, next_filter: CallModelInputFilter | None
    ) -> None:
        self._guard = guard
        self._token = token
        self._check_reply = check_reply
        self._next_filter = next_filter
        self.input_guardrail = InputGuardrail(self.check_input, GUARDRAIL_NAME, run_in_parallel=False)

    async def check_input(
        self, context: RunContextWrapper[Any], agent: Agent[Any], run_input: str | list[TResponseInputItem]
    ) -> GuardrailFunctionOutput:
        """Run the gate on `run_input`, which includes a session's history."""
        request, _ = await self._screen_items(ItemHelpers.input_to_new_input_list(run_input))
        if request.decision.blocked or not self._check_reply:
            return await _finish_request(request)
        request.require_reply_check()
        return _build_output(request, request.decision)

    async def filter_model_input(self, data: CallModelData[Any]) -> ModelInputData:
        """Return the input of a model call without refused history. A guardrail cannot change that input."""
        if not any(item.get("role") == "user" for item in data.model_data.input):
            raise UnsupportedError(
                "The model's input has no user message to check. Use a session in place of previous_response_id or "
                "conversation_id, and leave nest_handoff_history off."
            )
        request, kept_items = await self._screen_items(data.model_data.input)
        if request.decision.blocked:
            output = await _finish_request(request)
            raise InputGuardrailTripwireTriggered(InputGuardrailResult(self.input_guardrail, output))
        model_data = data.model_data
        if not self._guard.shadow:
            escape_role_markers = self._guard.escape_role_markers
            model_data = ModelInputData(escape_role_markers(kept_items), escape_role_markers(model_data.instructions))
        if self._next_filter is None:
            return model_data
        result = self._next_filter(replace(data, model_data=model_data))
        return await result if inspect.isawaitable(result) else result

    async def check_output(
        self, context: RunContextWrapper[Any], agent: Agent[Any], output: Any
    ) -> GuardrailFunctionOutput:
        """Check `output`, a text or a structured value, as the reply to the run's input."""
        request, _ = await self._screen_items(context.turn_input)
        if not isinstance(output, str):
            output = extract_visible_text(to_json([output], fallback=str).decode())
        return await _finish_request(request, output)

    async def _screen_items(self, items: list[TResponseInputItem]) -> tuple[GuardedRequest, list[TResponseInputItem]]:
        """Return the screened request, and `items` without refused history."""
        messages, message_indices = convert_items(items)
        request = await self._guard.ascreen(messages, token=self._token)
        kept_items = [item for item, index in zip(items, message_indices, strict=True) if index not in request.dropped]
        return request, kept_items


async def _finish_request(request: GuardedRequest, reply: str | None = None) -> GuardrailFunctionOutput:
    return _build_output(request, await asyncio.to_thread(request.finish, reply))


def _build_output(request: GuardedRequest, decision: Decision) -> GuardrailFunctionOutput:
    return GuardrailFunctionOutput(GuardrailInfo(decision, request.refusal), tripwire_triggered=decision.blocked)

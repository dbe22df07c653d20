"""LiteLLM's generic guardrail API."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
from fastapi import Header, Response
from pydantic import BaseModel

from scopeguard.decision import Decision
from scopeguard.errors import InputError
from scopeguard.gate.refusal import RefusalWriter
from scopeguard.gate.screening import Gate
from scopeguard.lru_cache import LruCache
from scopeguard.messages import parse_messages
from scopeguard.monitor.context import ReplyContext
from scopeguard.server.context import BearerCredentials, ServerContext
from scopeguard.server.conversation import read_chat_request, remove_indices
from scopeguard.server.errors import convert_to_api_error
from scopeguard.server.fields import JsonObject
from scopeguard.server.markers import escape_request
from scopeguard.server.protocol import ApiError, create_json_response
from scopeguard.server.reply_text import select_strictest
from scopeguard.server.request_id import current_request_id, is_valid_request_id
from scopeguard.server.screening import Caller, ScreenedRequest, create_refusal, screen_request

GUARDRAIL_PATH = "/beta/litellm_basic_guardrail_api"
ROUTE_NAME = "litellm"
MAX_PRIORITY_CALLS = 10_000


class GuardrailRequest(BaseModel):
    """A request to a model, or the `texts` of its response. LiteLLM sends a response without its conversation."""

    input_type: Literal["request", "response"]
    structured_messages: list[JsonObject] | None = None
    texts: list[str] | None = None
    images: list[str] | None = None
    tools: list[JsonObject] | None = None
    litellm_call_id: str | None = None  # the same for a request and its response


class GuardrailEndpoint:
    """Answers LiteLLM's guardrail calls with the guard of `context`."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._guard = context.guard
        self._priority_calls = LruCache(MAX_PRIORITY_CALLS)  # by token id and call id

    async def apply_guardrail(
        self, body: GuardrailRequest, bearer: BearerCredentials, x_api_key: Annotated[str | None, Header()] = None
    ) -> Response:
        """Return LiteLLM's action on `body`. The policy token is `bearer`, or `x_api_key`, which LiteLLM sets."""
        if is_valid_request_id(body.litellm_call_id or ""):
            current_request_id.set(body.litellm_call_id or "")
        caller = self._context.authenticate_caller(bearer, x_api_key)
        check_body = self._check_request if body.input_type == "request" else self._check_response
        return create_json_response(await check_body(caller, body))

    async def _check_request(self, caller: Caller, body: GuardrailRequest) -> JsonObject:
        screened, action = await self._context.gate_pool.run_task(partial(self._screen_request, caller, body))
        if screened is None:
            return action
        if screened.guarded.is_priority or self._is_priority_call(caller):
            self._priority_calls.put((caller.claims.id, caller.request_id), screened.guarded.is_priority)
        if screened.guarded.decision.blocked:
            refusal, _ = await self._context.refuse_request(ROUTE_NAME, screened)
            return _create_block_action(refusal)
        self._context.decision_logger.log_screened_request(ROUTE_NAME, screened, screened.guarded.finish())
        return action

    def _is_priority_call(self, caller: Caller) -> bool:
        return bool(self._priority_calls.get((caller.claims.id, caller.request_id)))

    def _screen_request(self, caller: Caller, body: GuardrailRequest) -> tuple[ScreenedRequest | None, JsonObject]:
        """Return the screened request, or None if it is invalid, and the action unless the gate blocks it."""
        messages = body.structured_messages or [{"role": "user", "content": _list_content_parts(body)}]
        chat_request = {"messages": messages, "tools": body.tools}
        try:
            screened = screen_request(self._guard, caller, read_chat_request(chat_request))
        except (ApiError, InputError) as error:
            # LiteLLM would hide the message of an HTTP error, and may be configured to ignore the error.
            return None, _create_block_action(convert_to_api_error(error).message)
        if self._guard.shadow or screened.guarded.decision.blocked:
            return screened, {"action": "NONE"}
        return screened, self._create_rewrite_action(body, chat_request, screened.guarded.dropped)

    def _create_rewrite_action(self, body: GuardrailRequest, chat_request: JsonObject, dropped: Set[int]) -> JsonObject:
        """Return the action that removes the `dropped` messages of `chat_request` and escapes its role markers."""
        kept_messages = remove_indices(chat_request["messages"], dropped)
        escaped_request = escape_request(self._guard, chat_request | {"messages": kept_messages})
        if escaped_request == chat_request:
            return {"action": "NONE"}
        action = {"action": "GUARDRAIL_INTERVENED", "tools": escaped_request["tools"]}
        if body.structured_messages:
            return action | {"structured_messages": escaped_request["messages"]}
        return action | {
            "texts": [part["text"] for part in escaped_request["messages"][0]["content"] if "text" in part]
        }

    async def _check_response(self, caller: Caller, body: GuardrailRequest) -> JsonObject:
        gates_by_decision = await self._context.gate_pool.run_task(
            lambda: dict(self._check_reply(caller, text) for text in body.texts or [""])
        )
        decision = self._guard.record_decision(select_strictest(gates_by_decision))
        self._context.decision_logger.log_decision(ROUTE_NAME, caller, decision, None)
        if not decision.blocked:
            return {"action": "NONE"}
        gate = gates_by_decision[decision]
        writer = RefusalWriter(self._guard.on_refusal, gate.group, gate.template, [], caller.token, caller.request_id)
        return _create_block_action(await create_refusal(writer, decision))

    def _check_reply(self, caller: Caller, text: str) -> tuple[Decision, Gate]:
        """Return the decision on `text` from the first gate that allows it, else from the last, and that gate."""
        (message,) = parse_messages([{"role": "assistant", "content": text}])
        with torch.inference_mode():
            for gate in self._guard.gates.get_gates(caller.token):
                decision = gate.check_reply(message, ReplyContext(), is_priority=self._is_priority_call(caller))
                if decision.allowed:
                    break
        return replace(decision, shadow=self._guard.shadow, span=None), gate


def _list_content_parts(body: GuardrailRequest) -> list[Any]:
    """Return the content of a request that has no messages, such as a text completion."""
    text_parts = [{"type": "text", "text": text} for text in body.texts or []]
    return [*text_parts, *({"type": "image_url", "image_url": {"url": url}} for url in body.images or [])]


def _create_block_action(reason: str) -> JsonObject:
    return {"action": "BLOCKED", "blocked_reason": reason}

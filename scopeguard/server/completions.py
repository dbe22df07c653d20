"""The chat completions that the server writes itself: a wrapped model's replies, and refusals."""

import secrets
import time
from typing import Any

from fastapi import Response

from scopeguard.decision import Reply
from scopeguard.server.fields import JsonObject
from scopeguard.server.protocol import DONE_EVENT, STREAM_HEADERS, BaseChatRequest, create_json_response, format_event

CHUNK_OBJECT = "chat.completion.chunk"


class CompletionFormatter:
    """Formats one completion of `model_name` as a JSON body or as server-sent events.

    Each `decision_field` parameter is the value of the response's `scopeguard` field.
    """

    def __init__(self, model_name: str) -> None:
        completion_id = f"chatcmpl-{secrets.token_hex(12)}"
        self.common_fields: JsonObject = {"id": completion_id, "created": int(time.time()), "model": model_name}

    def build_body(self, reply: Reply, decision_field: JsonObject) -> JsonObject:
        """Return the non-streaming response body for `reply`."""
        message = {"role": "assistant", "content": reply.text, "refusal": None} | _build_final_fields(reply)
        if reply.tool_calls and not reply.text:
            message["content"] = None
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _get_finish_reason(reply)}
        return self._build_completion([choice], _build_usage(reply.prompt_tokens, reply.reply_tokens), decision_field)

    def format_chunk(self, delta: JsonObject, finish_reason: str | None = None, **extra_fields: Any) -> str:
        """Return the event for one chunk with `delta` and `finish_reason`. `extra_fields` are set at its top level."""
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return format_event(self.common_fields | {"object": CHUNK_OBJECT, "choices": choices} | extra_fields)

    def format_final_events(self, reply: Reply, text: str, decision_field: JsonObject, *, include_usage: bool) -> str:
        """Return the events that end the stream of `reply` with its last `text`, and its usage if `include_usage`."""
        delta = _build_final_fields(reply)
        if text:
            delta["content"] = text
        if reply.tool_calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(reply.tool_calls)]
        events = self.format_chunk(delta, _get_finish_reason(reply), scopeguard=decision_field)
        if include_usage:
            events += self.format_chunk({}, choices=[], usage=_build_usage(reply.prompt_tokens, reply.reply_tokens))
        return events + DONE_EVENT

    def create_refusal_response(self, request: BaseChatRequest, refusal: str, decision_field: JsonObject) -> Response:
        """Return the response to `request`, which the gate blocked. Each of its choices is `refusal`."""
        indices = range(request.n or 1)
        usage = _build_usage(0, 0)
        if not request.stream:
            choices = [build_refusal_choice(index, refusal) for index in indices]
            return create_json_response(self._build_completion(choices, usage, decision_field))
        choices = [build_refusal_delta(index, refusal) for index in indices]
        events = self.format_chunk({}, choices=choices, scopeguard=decision_field)
        if request.includes_usage:
            events += self.format_chunk({}, choices=[], usage=usage)
        return Response(events + DONE_EVENT, headers=STREAM_HEADERS)

    def _build_completion(self, choices: list[JsonObject], usage: JsonObject, decision_field: JsonObject) -> JsonObject:
        fields = {"object": "chat.completion", "choices": choices, "usage": usage, "scopeguard": decision_field}
        return self.common_fields | fields


def build_refusal_choice(index: int, refusal: str) -> JsonObject:
    """Return the choice at `index` that holds `refusal`.

    It finishes with "stop", because `content_filter` makes some clients raise, or retry on an unguarded model.
    """
    message = {"role": "assistant", "content": refusal, "refusal": refusal}
    return {"index": index, "message": message, "logprobs": None, "finish_reason": "stop"}


def build_refusal_delta(index: int, refusal: str, *, has_role: bool = False, has_text: bool = False) -> JsonObject:
    """Like `build_refusal_choice`, for a stream. `has_role` and `has_text` say what the choice has already sent."""
    choice = build_refusal_choice(index, refusal)
    delta = choice.pop("message")
    if has_role:
        del delta["role"]
    if has_text:
        delta["content"] = f"\n\n{refusal}"
    return choice | {"delta": delta}


def _build_final_fields(reply: Reply) -> JsonObject:
    """Return the fields of the message that are known only once `reply` is complete."""
    if reply.decision.blocked:
        return {"refusal": reply.text}
    fields = {"reasoning_content": reply.reasoning, "tool_calls": reply.tool_calls}
    return {name: value for name, value in fields.items() if value}


def _get_finish_reason(reply: Reply) -> str:
    if reply.truncated:
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _build_usage(prompt_tokens: int, reply_tokens: int) -> JsonObject:
    total_tokens = prompt_tokens + reply_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": reply_tokens, "total_tokens": total_tokens}

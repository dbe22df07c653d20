"""The Responses API."""

import secrets
import time
from collections.abc import Set

from fastapi import Response

from scopeguard.server.conversation import ModelInput, remove_indices
from scopeguard.server.fields import JsonObject
from scopeguard.server.protocol import STREAM_HEADERS, ProxyResponsesRequest, create_json_response, format_event
from scopeguard.server.proxy.events import Event
from scopeguard.server.proxy.exchange import EventContent, Texts, read_token_count
from scopeguard.server.proxy.responses_input import read_responses_request
from scopeguard.server.proxy.upstream import UpstreamError
from scopeguard.server.reply_text import TextKind, iterate_texts

CHOICE_INDEX = 0  # a response has one choice
FINAL_EVENT_TYPES = ("response.completed", "response.incomplete")
# What a blocked response keeps. An unknown field could repeat the blocked text.
METADATA_FIELDS = ("id", "created_at", "model", "usage", "service_tier")
ECHOED_FIELDS = ("instructions", "metadata", "parallel_tool_calls", "text", "tool_choice", "tools")
EMPTY_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": 0,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 0,
}


class ResponsesExchange:
    """An `Exchange` for the validated `request`, whose original JSON is `body`."""

    route_name = "responses"
    path = "responses"

    def __init__(self, request: ProxyResponsesRequest, body: JsonObject) -> None:
        self.request = request
        self.reply_token_count = 0
        self._body = body
        self._has_system_prompt = False
        self._metadata: JsonObject = {"id": f"resp_{secrets.token_hex(24)}", "created_at": int(time.time())}
        # What the caller has received.
        self._sent_event_count = 0
        self._sent_item_count = 0
        self._has_sent_text = False

    def read_input(self) -> ModelInput:
        return read_responses_request(self._body)

    def build_upstream_body(self, dropped: Set[int]) -> JsonObject:
        if not dropped:
            return self._body
        return self._body | {"input": remove_indices(self._body["input"], dropped)}

    def add_system_prompt(self, body: JsonObject, system_prompt: str) -> JsonObject:
        self._has_system_prompt = True
        return body | {"instructions": "\n\n".join(filter(None, [system_prompt, body.get("instructions")]))}

    def create_refusal_response(self, refusal: str, decision_field: JsonObject) -> Response:
        self._metadata["usage"] = EMPTY_USAGE
        if self.request.stream:
            return Response(self.format_refusal_events(refusal, decision_field), headers=STREAM_HEADERS)
        return create_json_response(self._build_refusal(refusal) | {"scopeguard": decision_field})

    def read_reply(self, reply: JsonObject) -> list[Texts]:
        self._metadata |= {name: reply[name] for name in METADATA_FIELDS if reply.get(name)}
        self.reply_token_count = read_token_count(reply, "output_tokens")
        if reply.get("error") and "output" not in reply:
            raise UpstreamError(502, {"error": reply["error"]})
        if "id" not in reply and "output" not in reply:
            raise ValueError("The body is not a response.")
        texts = [text for item in reply.get("output") or [] for text in _extract_item_texts(item)]
        return [[*texts, *iterate_texts(reply.get("output_text"), "text")]]

    def build_reply(self, reply: JsonObject, blocked_choices: Set[int], refusal: str) -> JsonObject:
        if blocked_choices:
            return self._build_refusal(refusal)
        return self._hide_system_prompt(reply)

    def read_event(self, event: Event) -> EventContent:
        if event.body is None:
            raise ValueError("The stream ended without a final response.")
        body = event.body
        event_type = body.get("type") or ""
        if event_type == "response.failed":
            failed_response = self._hide_system_prompt(body["response"]) | {"output": [], "output_text": ""}
            raise UpstreamError(502, body | {"response": failed_response})
        if event_type == "error" or body.get("error"):
            raise UpstreamError(502, body)
        content = EventContent(is_final=event_type in FINAL_EVENT_TYPES)
        if content.is_final or event_type.endswith(".done") or event_type == "response.output_item.added":
            content.flushed_choices.add(CHOICE_INDEX)
        if "response" in body:
            (content.snapshots,) = self.read_reply(body["response"])
        elif "item" in body:
            content.snapshots = _extract_item_texts(body["item"])
        elif "_call" in event_type:
            content.flushed_choices.add(CHOICE_INDEX)
        elif event_type.endswith(".delta"):
            kind = TextKind.REFUSAL if event_type == "response.refusal.delta" else TextKind.ANSWER
            position = (event_type, body.get("output_index"), body.get("content_index"), body.get("summary_index"))
            text = "".join(text for _, text in iterate_texts(body["delta"], "text"))
            content.deltas[CHOICE_INDEX] = {(kind, position): text}
            content.precedes_text = not text
        else:
            content.snapshots = list(iterate_texts(body | {"annotation": None}))
        return content

    def is_stream_complete(self) -> bool:
        return False

    def format_event(self, event: Event, decision_field: JsonObject | None) -> str:
        body = dict(event.body or {})
        self._sent_event_count += 1
        self._sent_item_count += body.get("type") == "response.output_item.added"
        self._has_sent_text |= body.get("type") == "response.output_text.delta"
        if "response" in body:
            body["response"] = self._hide_system_prompt(body["response"])
        if body.get("type") in FINAL_EVENT_TYPES:
            body["response"] = body["response"] | {"scopeguard": decision_field}
        return format_event(body, event.name)

    def format_refusal_events(self, refusal: str, decision_field: JsonObject) -> str:
        response = self._build_refusal(refusal)
        (item,) = response["output"]
        events: list[JsonObject] = []
        if not self._sent_event_count:
            events.append({"type": "response.created", "response": response | {"status": "in_progress", "output": []}})
        item_position = {"output_index": self._sent_item_count}
        empty_item = item | {"status": "in_progress", "content": []}
        events.append({"type": "response.output_item.added", **item_position, "item": empty_item})
        for content_index, part in enumerate(item["content"]):
            part_position = {**item_position, "item_id": item["id"], "content_index": content_index}
            events += [event | part_position for event in self._build_part_events(part)]
        events.append({"type": "response.output_item.done", **item_position, "item": item})
        events.append({"type": "response.completed", "response": response | {"scopeguard": decision_field}})
        return "".join(map(self._format_own_event, events))

    def format_error_event(self, error_body: JsonObject) -> str:
        if "type" in error_body:
            return self._format_own_event(error_body)
        # The SDK raises for an event that has `error`. Other clients read `code` and `message`.
        details = error_body["error"] if isinstance(error_body["error"], dict) else {}
        return self._format_own_event(details | error_body | {"type": "error"})

    def _format_own_event(self, body: JsonObject) -> str:
        self._sent_event_count += 1
        return format_event(body | {"sequence_number": self._sent_event_count - 1}, body["type"])

    def _hide_system_prompt(self, response: JsonObject) -> JsonObject:
        """Return `response` with the caller's `instructions`, if those that it echoes include the server's."""
        if not self._has_system_prompt:
            return response
        return response | {"instructions": self.request.instructions}

    def _build_refusal(self, refusal: str) -> JsonObject:
        """Return a completed response that holds `refusal`: as text too, unless the client would parse that as JSON."""
        parts: list[JsonObject] = [{"type": "refusal", "refusal": refusal}]
        if (self.request.text or {}).get("format") in (None, {"type": "text"}):
            parts.insert(0, {"type": "output_text", "text": refusal, "annotations": []})
        item_id = f"msg_{secrets.token_hex(24)}"
        item = {"id": item_id, "type": "message", "role": "assistant", "status": "completed", "content": parts}
        defaults = {"model": self.request.model or "", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        echoed_fields = {name: self._body[name] for name in ECHOED_FIELDS if self._body.get(name) is not None}
        result = {"object": "response", "status": "completed", "error": None, "output": [item]}
        return defaults | echoed_fields | self._metadata | result

    def _build_part_events(self, part: JsonObject) -> list[JsonObject]:
        """Return the events that stream the content `part`, without their position."""
        text_key = "refusal"
        extra_fields: JsonObject = {}
        separator = ""
        if part["type"] == "output_text":
            text_key = "text"
            extra_fields = {"logprobs": []}
            separator = "\n\n" if self._has_sent_text else ""
        return [
            {"type": "response.content_part.added", "part": part | {text_key: ""}},
            {"type": f"response.{part['type']}.delta", "delta": separator + part[text_key], **extra_fields},
            {"type": f"response.{part['type']}.done", text_key: part[text_key], **extra_fields},
            {"type": "response.content_part.done", "part": part},
        ]


def _extract_item_texts(item: JsonObject) -> Texts:
    """Return the prose of an output `item`. Tool calls and their results have none."""
    item_type = item.get("type") or ""
    if item_type.endswith(("_call", "_output")) or item_type.startswith("mcp_"):
        return []
    return list(iterate_texts(item))

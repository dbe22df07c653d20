"""The Chat Completions API."""

from collections.abc import Set

from fastapi import Response

from scopeguard.server.completions import CompletionFormatter, build_refusal_choice, build_refusal_delta
from scopeguard.server.conversation import ModelInput, read_chat_request, remove_indices
from scopeguard.server.fields import JsonObject
from scopeguard.server.protocol import DONE_EVENT, ProxyChatRequest, format_event
from scopeguard.server.proxy.events import Event
from scopeguard.server.proxy.exchange import EventContent, Texts, read_token_count
from scopeguard.server.proxy.upstream import UpstreamError
from scopeguard.server.reply_text import extract_message_texts, iterate_texts

# What a response with a blocked choice keeps. An unknown field could repeat the blocked text.
METADATA_FIELDS = ("id", "object", "created", "model", "usage", "service_tier", "system_fingerprint")


class ChatExchange:
    """An `Exchange` for the validated `request`, whose original JSON is `body`."""

    route_name = "chat"
    path = "chat/completions"

    def __init__(self, request: ProxyChatRequest, body: JsonObject) -> None:
        self.request = request
        self.reply_token_count = 0
        self._body = body
        self._formatter = CompletionFormatter(request.model or "")
        self._started_choices: set[int] = set()
        self._finished_choices: set[int] = set()
        # The choices whose role, text or finish reason the caller has received.
        self._sent_roles: set[int] = set()
        self._sent_texts: set[int] = set()
        self._sent_finishes: set[int] = set()

    def read_input(self) -> ModelInput:
        return read_chat_request(self._body)

    def build_upstream_body(self, dropped: Set[int]) -> JsonObject:
        return self._body | {"messages": remove_indices(self._body["messages"], dropped)}

    def add_system_prompt(self, body: JsonObject, system_prompt: str) -> JsonObject:
        first_message, *later_messages = body["messages"]
        if first_message["role"] not in ("system", "developer"):
            return body | {"messages": [{"role": "system", "content": system_prompt}, *body["messages"]]}
        # Some chat templates skip a second system message.
        content = first_message["content"]
        if isinstance(content, str):
            content = f"{system_prompt}\n\n{content}"
        else:
            content = [{"type": "text", "text": f"{system_prompt}\n\n"}, *content]
        return body | {"messages": [first_message | {"content": content}, *later_messages]}

    def create_refusal_response(self, refusal: str, decision_field: JsonObject) -> Response:
        return self._formatter.create_refusal_response(self.request, refusal, decision_field)

    def read_reply(self, reply: JsonObject) -> list[Texts]:
        if reply.get("error"):
            raise UpstreamError(502, {"error": reply["error"]})
        self.reply_token_count = read_token_count(reply, "completion_tokens")
        return [
            [*extract_message_texts(choice["message"]).items(), *iterate_texts(choice.get("text"), "text")]
            for choice in reply["choices"]
        ]

    def build_reply(self, reply: JsonObject, blocked_choices: Set[int], refusal: str) -> JsonObject:
        if not blocked_choices:
            return reply
        choices = list(reply["choices"])
        for index in blocked_choices:
            choices[index] = build_refusal_choice(choices[index].get("index", index), refusal)
        return {name: reply[name] for name in METADATA_FIELDS if name in reply} | {"choices": choices}

    def read_event(self, event: Event) -> EventContent:
        chunk = event.body
        if chunk is None:
            return EventContent(flushed_choices=set(self._started_choices), is_final=True)
        if chunk.get("error"):
            raise UpstreamError(502, {"error": chunk["error"]})
        self.reply_token_count = read_token_count(chunk, "completion_tokens") or self.reply_token_count
        self._formatter.common_fields |= {name: chunk[name] for name in ("id", "created", "model") if chunk.get(name)}
        content = EventContent()
        for choice in chunk.get("choices") or []:
            self._read_choice(choice, content)
        return content

    def is_stream_complete(self) -> bool:
        return bool(self._finished_choices) and self._finished_choices == self._started_choices

    def format_event(self, event: Event, decision_field: JsonObject | None) -> str:
        chunk = event.body
        if chunk is None:
            if self._sent_finishes:
                return DONE_EVENT
            return self._formatter.format_chunk({}, choices=[], scopeguard=decision_field) + DONE_EVENT
        for choice in chunk.get("choices") or []:
            index = choice.get("index") or 0
            delta = choice.get("delta") or {}
            if delta.get("role"):
                self._sent_roles.add(index)
            if delta.get("content"):
                self._sent_texts.add(index)
            if choice.get("finish_reason"):
                self._sent_finishes.add(index)
                chunk = chunk | {"scopeguard": decision_field}
        return format_event(chunk, event.name)

    def format_refusal_events(self, refusal: str, decision_field: JsonObject) -> str:
        open_choices = {*range(self.request.n or 1), *self._started_choices} - self._sent_finishes
        choices = [
            build_refusal_delta(index, refusal, has_role=index in self._sent_roles, has_text=index in self._sent_texts)
            for index in sorted(open_choices)
        ]
        return self._formatter.format_chunk({}, choices=choices, scopeguard=decision_field) + DONE_EVENT

    def format_error_event(self, error_body: JsonObject) -> str:
        return format_event(error_body)

    def _read_choice(self, choice: JsonObject, content: EventContent) -> None:
        index = int(choice.get("index") or 0)
        delta = choice.get("delta") or {}
        self._started_choices.add(index)
        texts = extract_message_texts(delta)
        for kind, text in texts.items():
            deltas = content.deltas.setdefault(index, {})
            deltas[kind, None] = deltas.get((kind, None), "") + text
        content.snapshots += extract_message_texts(choice.get("message") or {}).items()
        content.snapshots += iterate_texts(choice.get("text"), "text")
        if choice.get("finish_reason"):
            self._finished_choices.add(index)
        if choice.get("finish_reason") or delta.get("tool_calls") or delta.get("function_call"):
            content.flushed_choices.add(index)
        elif not texts and (choice.get("logprobs") or choice.get("token_ids")):
            content.precedes_text = True

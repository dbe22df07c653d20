"""The interface between the proxy and one of OpenAI's APIs."""

from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from typing import Protocol

from fastapi import Response

from scopeguard.server.conversation import ModelInput
from scopeguard.server.fields import JsonObject
from scopeguard.server.protocol import ModelRequest
from scopeguard.server.proxy.events import Event
from scopeguard.server.reply_text import TextKind

Texts = list[tuple[TextKind, str]]
TextKey = tuple[TextKind, Hashable]  # identifies one streamed text of a choice


@dataclass
class EventContent:
    """What an upstream event means for the reply check.

    Attributes:
        deltas: By choice index, the text that the event appends to each streamed text.
        flushed_choices: The choices whose text so far must pass before the event is sent.
        snapshots: Complete texts in the event, which usually repeat streamed text.
        precedes_text: Whether the event reveals tokens whose text a later event has.
        is_final: Whether the event ends the stream.
    """

    deltas: dict[int, dict[TextKey, str]] = field(default_factory=dict)
    flushed_choices: set[int] = field(default_factory=set)
    snapshots: Texts = field(default_factory=list)
    precedes_text: bool = False
    is_final: bool = False


class Exchange(Protocol):
    """One request and its response, in the format of one API.

    Each `decision_field` parameter is the value of the response's `scopeguard` field.

    Attributes:
        route_name: The route in the decision log.
        path: The route, relative to the upstream's base URL.
        request: The validated fields of the request.
        reply_token_count: The usage that the upstream server has reported.
    """

    route_name: str
    path: str
    reply_token_count: int

    @property
    def request(self) -> ModelRequest: ...

    def read_input(self) -> ModelInput:
        """Return the content of the request. Raise `InputError` if it cannot be guarded."""

    def build_upstream_body(self, dropped: Set[int]) -> JsonObject:
        """Return the request's body without the messages at the `dropped` indices."""

    def add_system_prompt(self, body: JsonObject, system_prompt: str) -> JsonObject:
        """Return `body` with `system_prompt` before the caller's."""

    def create_refusal_response(self, refusal: str, decision_field: JsonObject) -> Response:
        """Return the response to a request that the gate blocked."""

    def read_reply(self, reply: JsonObject) -> list[Texts]:
        """Return the texts of each choice of `reply`, a non-streaming response."""

    def build_reply(self, reply: JsonObject, blocked_choices: Set[int], refusal: str) -> JsonObject:
        """Return `reply` for the caller, with `refusal` in place of `blocked_choices` and no trace of their text."""

    def read_event(self, event: Event) -> EventContent:
        """Return the content of the upstream's `event`. Raise `UpstreamError` if it reports an error."""

    def is_stream_complete(self) -> bool:
        """Return whether the events so far are a complete reply, though none was final."""

    def format_event(self, event: Event, decision_field: JsonObject | None) -> str:
        """Return the checked `event` for the caller. `decision_field` is None unless the event has flushed a choice."""

    def format_refusal_events(self, refusal: str, decision_field: JsonObject) -> str:
        """Return the events that end the stream with `refusal`."""

    def format_error_event(self, error_body: JsonObject) -> str:
        """Return the event that ends the stream with `error_body`."""


def read_token_count(reply: JsonObject, name: str) -> int:
    """Return the usage count `name` of `reply`, or 0 if it has none."""
    return max(0, int((reply.get("usage") or {}).get(name) or 0))

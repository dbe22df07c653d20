"""Requests, events and errors in OpenAI's format."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from scopeguard.errors import InputError
from scopeguard.limits import MAX_TURNS
from scopeguard.server.fields import JsonObject

MAX_CHOICE_COUNT = 128  # OpenAI's limit on `n`
DONE_EVENT = "data: [DONE]\n\n"
STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-store"}

StopSequence = Annotated[str, Field(max_length=200)]
ZeroPenalty = Annotated[float, Field(ge=0, le=0)]
TokenCount = Annotated[int, Field(ge=1)]
MessageList = Annotated[list[JsonObject], Field(min_length=1, max_length=MAX_TURNS)]


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[JsonObject] | None = None
    tool_calls: list[JsonObject] | None = None
    tool_call_id: str | None = None


Conversation = Annotated[list[Message], Field(min_length=1, max_length=MAX_TURNS)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ModelRequest(BaseModel):
    """The fields that the server reads in a request to either API."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: StrictBool | None = None
    tools: list[JsonObject] | None = None
    chat_template_kwargs: JsonObject | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None

    def validate_max_tokens(self, limit: int | None) -> None:
        """Raise `InputError` if the request asks for more than `limit` tokens. None is no limit."""
        for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            token_count = getattr(self, name)
            if limit and token_count and token_count > limit:
                raise InputError(f"{name} may be at most {limit}; got {token_count}.")


class BaseChatRequest(ModelRequest):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICE_COUNT)] | None = None
    stream_options: StreamOptions | None = None

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class ChatRequest(BaseChatRequest):
    """A request to the wrapped model."""

    messages: Conversation
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    stop: StopSequence | Annotated[list[StopSequence], Field(max_length=4)] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    response_format: JsonObject | None = None
    # Unsupported fields that would change the reply. Only their no-op values are accepted.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    frequency_penalty: ZeroPenalty | None = None
    presence_penalty: ZeroPenalty | None = None


class ProxyChatRequest(BaseChatRequest):
    """A request to an upstream server's Chat Completions API. Fields that are not listed are forwarded too."""

    messages: MessageList


class ProxyResponsesRequest(ModelRequest):
    """A request to an upstream server's Responses API. Fields that are not listed are forwarded too."""

    input: str | MessageList | None = None
    instructions: str | None = None
    text: JsonObject | None = None


class CheckRequest(BaseModel):
    """Either `input` or `messages`. With `reply`, the decision is on that reply to them."""

    input: str | None = None
    messages: Conversation | None = None
    reply: str | None = None


class ApiError(Exception):
    """An error response with the HTTP `status`, a human-readable `message` and a machine-readable `code`."""

    def __init__(self, status: int, message: str, code: str) -> None:
        self.status = status
        self.message = message
        self.code = code

    def build_body(self) -> JsonObject:
        """Return the JSON body of the error."""
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, default_type)
        return {"error": {"message": self.message, "type": error_type, "param": None, "code": self.code}}

    def build_response(self) -> Response:
        """Return the HTTP response, with the headers that its status requires."""
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return create_json_response(self.build_body(), self.status, headers)


def create_json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return `body` with `status` and `headers`. Unlike `JSONResponse`, it accepts lone surrogates and infinity."""
    return Response(json.dumps(body), status, headers, media_type="application/json")


def format_event(body: JsonObject, name: str | None = None) -> str:
    """Return `body` as one server-sent event, with an `event` line if `name` is set."""
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {json.dumps(body)}\n\n"

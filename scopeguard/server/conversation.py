"""What a request puts in front of the model, in the form that the gate reads."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from scopeguard.server.fields import (
    JsonObject,
    extract_system_texts,
    list_hosted_sources,
    validate_fields,
    validate_key_case,
)
from scopeguard.server.reply_text import TextKind, extract_message_texts


@dataclass
class ModelInput:
    """The content of a request.

    Attributes:
        messages: One message for each message or input item of the request, at the same index.
        system_texts: The system content outside `messages`, by the name that an error gives it.
        hosted_sources: The names of the sources whose content the server cannot see.
        model_texts: By message index, the earlier reasoning and refusals, which the gate does not read.
    """

    messages: list[JsonObject] = field(default_factory=list)
    system_texts: dict[str, str] = field(default_factory=dict)
    hosted_sources: list[str] = field(default_factory=list)
    model_texts: dict[int, list[tuple[TextKind, str]]] = field(default_factory=dict)

    def append_message(self, role: Any, content: Any) -> None:
        """Append a message. Each text part of `content`, in either of OpenAI's APIs, becomes a `text` part."""
        if isinstance(content, list):
            content = [_convert_part(part) for part in content]
        self.messages.append({"role": role, "content": content})


def read_fields(body: JsonObject, conversation_field: str) -> ModelInput:
    """Validate `body`, and return what it has outside `conversation_field`."""
    validate_fields(body, conversation_field)
    return ModelInput(system_texts=extract_system_texts(body), hosted_sources=list_hosted_sources(body))


def read_chat_request(body: JsonObject) -> ModelInput:
    """Return the content of `body`, a Chat Completions request."""
    model_input = read_fields(body, "messages")
    for index, message in enumerate(body["messages"]):
        validate_key_case(message)
        model_input.append_message(message.get("role"), message.get("content"))
        if message.get("role") == "assistant":
            model_input.model_texts[index] = list(extract_message_texts(message | {"content": None}).items())
    return model_input


def remove_indices(messages: Sequence[JsonObject], indices: Set[int]) -> list[JsonObject]:
    """Return `messages` without those at `indices`."""
    return [message for index, message in enumerate(messages) if index not in indices]


def _convert_part(part: Any) -> Any:
    match part:
        case {"type": "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
    return part

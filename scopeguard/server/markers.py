"""Escaping of role markers in the content that another server renders with its own chat template."""

import json
import re
from typing import Any

from scopeguard.guard import Guard
from scopeguard.server.fields import RENDERED_FIELDS, JsonObject

ZERO_WIDTH_SPACE = "\u200b"
# The upstream model is unknown, so these add to the markers of the gate's own model.
_COMMON_MARKERS = re.compile(
    r"<[|\uff5c][\w\u2581/-]+[|\uff5c]?>|<\w+\|>"  # ChatML, Llama 3, Phi, gpt-oss, DeepSeek, Gemma 4
    r"|<(?:start|end)_of_turn>"  # Gemma 3
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]|<</?SYS>>"  # Mistral, Llama 2
)


def escape_request(guard: Guard, body: JsonObject) -> JsonObject:
    """Return `body` with the role markers escaped in each field that a template renders. Other text is unchanged."""
    return body | {name: _escape_value(guard, body[name]) for name in RENDERED_FIELDS if name in body}


def _escape_value(guard: Guard, value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {_escape_text(guard, name): _escape_value(guard, child, name) for name, child in value.items()}
    if isinstance(value, list):
        return _separate_parts(guard, [_escape_value(guard, child) for child in value])
    if not isinstance(value, str):
        return value
    if key == "arguments":
        return _escape_arguments(guard, value)
    return _escape_text(guard, value)


def _escape_text(guard: Guard, text: str) -> str:
    escaped_text = _COMMON_MARKERS.sub(lambda match: ZERO_WIDTH_SPACE.join(match[0]), text)
    if guard.template.find_marker(escaped_text):
        return str(guard.escape_role_markers(escaped_text))
    return escaped_text


def _escape_arguments(guard: Guard, arguments: str) -> str:
    """Escape the JSON string `arguments`. Servers decode it before rendering, so an escape sequence hides no marker."""
    try:
        decoded_arguments = json.loads(arguments)
    except ValueError:
        return _escape_text(guard, arguments)
    escaped_arguments = _escape_value(guard, decoded_arguments)
    if escaped_arguments != decoded_arguments:
        return json.dumps(escaped_arguments, ensure_ascii=False)
    return _escape_text(guard, arguments)


def _separate_parts(guard: Guard, parts: list[Any]) -> list[Any]:
    """Append a zero-width space to each text in `parts`, if a template that concatenates them would form a marker."""
    texts = [part["text"] for part in parts if _has_text(part)]
    if len(texts) < 2:
        return parts
    concatenations = ["".join(texts), "".join(text.strip() for text in texts)]
    if all(_escape_text(guard, text) == text for text in concatenations):
        return parts
    return [part | {"text": part["text"] + ZERO_WIDTH_SPACE} if _has_text(part) else part for part in parts]


def _has_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)

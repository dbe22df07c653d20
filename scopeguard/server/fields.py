"""The fields of a request that reach the model outside its messages, or that cannot be guarded."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from scopeguard.errors import InputError

JsonObject = dict[str, Any]

_HISTORY_REASON = "it refers to history that is stored on the server. Send the whole conversation"
_PROMPT_REASON = "it puts unchecked text in front of the model"
# The fields of OpenAI, vLLM, SGLang and LiteLLM that bypass a check, and why.
UNGUARDABLE_FIELDS = {
    "previous_response_id": _HISTORY_REASON,
    "conversation": _HISTORY_REASON,
    "session_params": _HISTORY_REASON,
    "messages": _PROMPT_REASON,
    "input": _PROMPT_REASON,
    "previous_input_messages": _PROMPT_REASON,
    "prompt": _PROMPT_REASON,
    "prompt_embeds": _PROMPT_REASON,
    "prompt_token_ids": _PROMPT_REASON,
    "input_ids": _PROMPT_REASON,
    "input_embeds": _PROMPT_REASON,
    "chat_template": _PROMPT_REASON,
    "extra_body": _PROMPT_REASON,
    "background": "the reply would be fetched without a check",
    "audio": "only a text reply can be checked",
}
DOCUMENT_FIELDS = ("instructions", "system", "documents")  # treated as system content
HOSTED_SOURCE_FIELDS = ("data_sources", "web_search_options")  # the upstream retrieves documents for them
CLIENT_TOOL_TYPES = ("function", "custom")
# The fields that a chat template may render.
RENDERED_FIELDS = (
    *DOCUMENT_FIELDS,
    "messages",
    "input",
    "tools",
    "tool_choice",
    "functions",
    "response_format",
    "text",
    "chat_template_kwargs",
)
_CHECKED_KEYS = frozenset(
    [*UNGUARDABLE_FIELDS, *RENDERED_FIELDS, *HOSTED_SOURCE_FIELDS, "modalities", "role", "content", "type", "output"]
)
_OPTION_VALUE = re.compile(r"\w{0,16}")  # such as "high" in {"reasoning_effort": "high"}


def validate_fields(body: JsonObject, conversation_field: str) -> None:
    """Raise `InputError` if `body` has a field that cannot be guarded. The gate reads `conversation_field`."""
    validate_key_case(body)
    for name, reason in UNGUARDABLE_FIELDS.items():
        if name != conversation_field and body.get(name):
            raise InputError(f"`{name}` cannot be guarded: {reason}.")
    for name in body.get("chat_template_kwargs") or {}:
        if name in UNGUARDABLE_FIELDS:
            raise InputError(f"`chat_template_kwargs.{name}` cannot be guarded: {_PROMPT_REASON}.")
    if body.get("modalities") not in (None, ["text"]) or "image_generation" in _list_tool_types(body):
        raise InputError("`modalities` and `tools` may ask only for text: no other reply can be checked.")


def validate_key_case(value: JsonObject) -> None:
    """Reject a key such as "Content" in `value` or its content parts. The gate skips it, and Go's parser reads it."""
    parts = value.get("content")
    if not isinstance(parts, list):
        parts = []
    for mapping in [value, *(part for part in parts if isinstance(part, dict))]:
        for key in mapping.keys() - _CHECKED_KEYS:
            if key.casefold() in _CHECKED_KEYS:
                raise InputError(f"The key {key!a} must be spelled `{key.casefold()}`.")


def extract_system_texts(body: JsonObject) -> dict[str, str]:
    """Return, by field name, the system content that `body` has outside its messages."""
    texts = {f"`{name}`": "\n".join(iterate_strings(body.get(name))) for name in DOCUMENT_FIELDS}
    for name, value in (body.get("chat_template_kwargs") or {}).items():
        if not (isinstance(value, str) and _OPTION_VALUE.fullmatch(value)):
            texts[f"`chat_template_kwargs.{name}`"] = "\n".join(iterate_strings(value))
    return texts


def list_hosted_sources(body: JsonObject) -> list[str]:
    """Return the names of the tools and fields in `body` whose results reach the model without passing the server."""
    names = [f"`{name}`" for name in HOSTED_SOURCE_FIELDS if body.get(name) is not None]
    return names + [f"The tool {name!a}" for name in _list_tool_types(body) if name not in CLIENT_TOOL_TYPES]


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield the string values in the JSON `value`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from iterate_strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from iterate_strings(item)


def _list_tool_types(body: JsonObject) -> list[Any]:
    """Return the type of each tool. A namespace groups tools that the client runs, so it counts as a function."""
    tools: Iterable[JsonObject] = body.get("tools") or []
    return [tool.get("type", "function") for tool in tools if tool.get("type") != "namespace"]

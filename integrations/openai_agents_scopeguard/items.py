"""Conversion of the Responses API's input items to ScopeGuard's messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from scopeguard import UnsupportedError

TEXT_KEYS_BY_PART_TYPE = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
OPAQUE_ITEM_TYPES = ("item_reference", "compaction")


def convert_items(items: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], list[int]]:
    """Return the messages for `items`, and the index of each item's message.

    A session stores a refused request without a reply. An empty reply therefore separates consecutive user messages,
    or the gate would read the refused request as part of the next one, and refuse that too.
    """
    messages: list[dict[str, Any]] = []
    message_indices = []
    last_role = None
    for item in items:
        message = _convert_item(item)
        if message["role"] == last_role == "user":
            messages.append({"role": "assistant", "content": ""})
        if message["role"] in ("user", "assistant"):
            last_role = message["role"]
        message_indices.append(len(messages))
        messages.append(message)
    return messages, message_indices


def _convert_item(item: Mapping[str, Any]) -> dict[str, Any]:
    if "role" in item:
        return {"role": item["role"], "content": _convert_content(item.get("content"))}
    item_type = item.get("type") or "item_reference"
    if item_type in OPAQUE_ITEM_TYPES:
        raise UnsupportedError(f"An input item of type {item_type!r} holds history that the gate cannot read.")
    if item_type == "function_call_output":
        return {"role": "tool", "content": _convert_content(item["output"])}
    # Calls, reasoning and the results of hosted tools are not read, and are dropped with their exchange.
    return {"role": "assistant", "content": ""}


def _convert_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [_convert_part(part) for part in content]


def _convert_part(part: Any) -> Any:
    if isinstance(part, Mapping) and part.get("type") in TEXT_KEYS_BY_PART_TYPE:
        return {"type": "text", "text": part.get(TEXT_KEYS_BY_PART_TYPE[part["type"]])}
    return part

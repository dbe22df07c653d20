"""The input items of the Responses API, as messages for the gate."""

from scopeguard.errors import InputError
from scopeguard.server.conversation import ModelInput, read_fields
from scopeguard.server.fields import JsonObject, validate_key_case
from scopeguard.server.reply_text import iterate_texts

CLIENT_CALL_TYPES = ("function_call", "custom_tool_call")


def read_responses_request(body: JsonObject) -> ModelInput:
    """Return the content of `body`, a Responses request. Raise `InputError` if it cannot be guarded."""
    model_input = read_fields(body, "input")
    items = body.get("input")
    if items is None:
        raise InputError("`input` is required.")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for index, item in enumerate(items):
        validate_key_case(item)
        _append_item(model_input, index, item)
    return model_input


def _append_item(model_input: ModelInput, index: int, item: JsonObject) -> None:
    """Append one message for `item`, so that a refused exchange is dropped with its reasoning and tool calls."""
    item_type = str(item.get("type") or "message")
    if (item_type == "message") != bool(item.get("role")):
        raise InputError(f"`input[{index}]` must have a `role` if, and only if, it is a message.")
    if item_type == "message":
        model_input.append_message(item["role"], item.get("content"))
    elif item_type == "reasoning":
        model_input.append_message("assistant", "")
        model_input.model_texts[index] = list(iterate_texts(item))
    elif item_type in CLIENT_CALL_TYPES:
        model_input.append_message("assistant", "")
    elif item_type.removesuffix("_output") in CLIENT_CALL_TYPES:
        model_input.append_message("tool", item.get("output"))
    elif item_type.endswith(("_call", "_output")) or item_type.startswith("mcp_"):
        model_input.append_message("assistant", "")
        model_input.hosted_sources.append(f"`input[{index}]`")
    else:  # such as item_reference and compaction, which stand for stored messages
        raise InputError(f"`input[{index}]` of type {item_type!a} cannot be guarded. Send the whole conversation.")

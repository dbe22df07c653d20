"""The conversation in a chain's input."""

from collections.abc import Mapping, Set
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue

from scopeguard import InputError

MESSAGE_ROLES = ("human", "user", "ai", "assistant", "system", "developer", "tool", "function")


class ChainInput:
    """The messages in the chain input `value`, in conversation order.

    If `value` is a dict, `input_key` names the request, and every other list of messages is history.
    """

    def __init__(self, value: Any, input_key: str | None) -> None:
        self._value = value
        self._messages_by_key: Mapping[str | None, list[BaseMessage]]
        if isinstance(value, Mapping):
            self._messages_by_key = _parse_mapping(value, input_key)
        else:
            self._messages_by_key = {None: _parse_messages(value, "input")}
        self.messages = [message for messages in self._messages_by_key.values() for message in messages]

    def remove_messages(self, indices: Set[int]) -> Any:
        """Return the input without the entries of `messages` at `indices`. The original is not mutated."""
        value = self._value
        offset = 0
        for key, messages in self._messages_by_key.items():
            kept_messages = [message for index, message in enumerate(messages, offset) if index not in indices]
            offset += len(messages)
            if len(kept_messages) == len(messages):
                continue
            if key is None:
                return kept_messages
            value = {**value, key: kept_messages}
        return value


def require_key(values: Mapping[str, Any], key: str | None, parameter_name: str) -> str:
    """Return `key` if it is in `values`. Otherwise raise an `InputError` that names `parameter_name`."""
    if key is None or key not in values:
        raise InputError(f"{parameter_name}={key!r} is not a key of the dict. Set it to one of: {list(values)}.")
    return key


def _parse_mapping(values: Mapping[str, Any], input_key: str | None) -> dict[str | None, list[BaseMessage]]:
    if input_key is None and len(values) == 1:
        (input_key,) = values
    input_key = require_key(values, input_key, "input_key")
    history: dict[str | None, list[BaseMessage]] = {}
    scratchpads: dict[str | None, list[BaseMessage]] = {}
    for key, value in values.items():
        if key == input_key or not _is_message_list(value):
            continue
        messages = _parse_messages(value, f"input[{key!r}]")
        if _is_scratchpad(messages):
            scratchpads[key] = messages
        else:
            history[key] = messages
    return {**history, input_key: _parse_messages(values[input_key], f"input[{input_key!r}]"), **scratchpads}


def _parse_messages(value: Any, name: str) -> list[BaseMessage]:
    if isinstance(value, str | BaseMessage | Mapping):
        value = [value]
    try:
        return convert_to_messages(value)
    except (KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(f"{name} must be a string or a list of messages: {error}") from error


def _is_message_list(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_message(item) for item in value)
    return isinstance(value, PromptValue)


def _is_message(item: object) -> bool:
    """Return whether `item` is a message with a role. A bare string can be a document, so it does not count."""
    if isinstance(item, Mapping):
        is_serialized = item.get("type") == "constructor" and "messages" in item.get("id", ())
        return is_serialized or ("content" in item and item.get("role", item.get("type")) in MESSAGE_ROLES)
    if isinstance(item, list | tuple):
        return len(item) == 2 and isinstance(item[0], str) and item[0] in MESSAGE_ROLES
    return isinstance(item, BaseMessage)


def _is_scratchpad(messages: list[BaseMessage]) -> bool:
    """Return whether `messages` are tool calls and results with no user turn, which follow the request."""
    has_tool_result = any(isinstance(message, ToolMessage) for message in messages)
    return has_tool_result and not any(isinstance(message, HumanMessage) for message in messages)

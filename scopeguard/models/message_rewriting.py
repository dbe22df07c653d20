"""Equivalent forms of a conversation, for templates that drop or reject some of its messages."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from scopeguard.errors import InputError

Conversation = list[dict[str, Any]]

# Follows a result in text form when no tool may be called. Without it, a small model repeats its call.
ANSWER_INSTRUCTION = "Use this result to answer my request in plain words."


def normalize_messages(messages: Sequence[Mapping[str, Any]], escape_markers: Callable[[Any], Any]) -> Conversation:
    """Return `messages`, in OpenAI's format, in the one that chat templates read.

    Arguments become objects, to which `escape_markers` is applied, since JSON escapes can hide a marker. Call ids
    become nine digits, as Mistral's templates require.
    """
    conversation = []
    call_count = 0
    calls_by_id: dict[str, dict[str, Any]] = {}
    for message in messages:
        normalized_message = {"role": message["role"], "content": message["content"]}
        if message["role"] == "assistant" and message.get("tool_calls"):
            normalized_message["tool_calls"] = []
            for source_id, function in _parse_calls(message["tool_calls"]):
                call_count += 1
                call = {"id": f"{call_count:09d}", "type": "function", "function": escape_markers(function)}
                calls_by_id[source_id] = call
                normalized_message["tool_calls"].append(call)
        elif message["role"] in ("tool", "function"):
            normalized_message["role"] = "tool"
            if answered_call := calls_by_id.get(str(message.get("tool_call_id"))):
                normalized_message["tool_call_id"] = answered_call["id"]
                normalized_message["name"] = answered_call["function"]["name"]
        conversation.append(normalized_message)
    return conversation


def merge_system_messages(conversation: Conversation, instructions: Sequence[str]) -> Conversation:
    """Return `conversation` with one leading system message that joins its system messages and `instructions`."""
    texts = [message["content"] for message in conversation if message["role"] == "system"]
    texts += instructions
    other_messages = [message for message in conversation if message["role"] != "system"]
    if not texts:
        return other_messages
    return [{"role": "system", "content": _join_texts(texts)}, *other_messages]


def fold_system_message(conversation: Conversation) -> Conversation:
    """Return `conversation` with its leading system message as the start of a first user message."""
    first_message, *other_messages = conversation
    if first_message["role"] != "system":
        return conversation
    texts = [first_message["content"]]
    if other_messages and other_messages[0]["role"] == "user":
        texts.append(other_messages.pop(0)["content"])
    return [{"role": "user", "content": _join_texts(texts)}, *other_messages]


def split_parallel_calls(conversation: Conversation) -> Conversation:
    """Return `conversation` with each tool call in a message of its own, followed by its result."""
    result_messages = [message for message in conversation if "tool_call_id" in message]
    messages = []
    for message in conversation:
        if "tool_calls" in message:
            if message["content"]:
                messages.append({"role": "assistant", "content": message["content"]})
            for call in message["tool_calls"]:
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                messages += [result for result in result_messages if result["tool_call_id"] == call["id"]]
        elif "tool_call_id" not in message:
            messages.append(message)
    return messages


def convert_calls_to_text(conversation: Conversation) -> Conversation:
    """Return `conversation` as alternating text messages, with calls in `DEFAULT_CALL_SYNTAX`."""
    return [
        {"role": role, "content": _join_texts(map(_format_message, messages))}
        for role, messages in groupby(conversation, _get_text_role)
    ]


def describe_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    """Return the instruction that lists `tools` and asks for calls in `DEFAULT_CALL_SYNTAX`."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You may call these functions:\n<tools>\n{schemas}\n</tools>\n\nTo call one, write:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )


def _parse_calls(calls: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the id and the function of each of `calls`."""
    parsed_calls = []
    try:
        for call in calls:
            arguments = call["function"].get("arguments") or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            function = {"name": str(call["function"]["name"]), "arguments": {**arguments}}
            parsed_calls.append((str(call.get("id")), function))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            "Each of a message's `tool_calls` needs a `function` with a `name`, and a JSON object as `arguments`."
        ) from error
    return parsed_calls


def _get_text_role(message: Mapping[str, Any]) -> str:
    if message["role"] == "tool":
        return "user"
    return str(message["role"])


def _format_message(message: Mapping[str, Any]) -> str:
    if message["role"] == "tool":
        # Plain words, since a model that was not trained on tags copies them into its answer.
        return f"The function {message.get('name', 'call')} returned: {message['content']}"
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return _join_texts([message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)])


def _join_texts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))

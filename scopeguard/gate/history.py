"""The history filter: the messages that a model may see."""

from collections.abc import Set
from typing import Any

from scopeguard.messages import Messages, get_block_text, parse_messages, replace_surrogates
from scopeguard.models.chat_template import ChatTemplate


def filter_history(messages: Messages, dropped: Set[int], template: ChatTemplate) -> list[dict[str, Any]]:
    """Return `messages` without the indices in `dropped`, and with every role marker escaped.

    A message's content becomes one string, unless it has parts that are not text.
    """
    kept_messages = []
    for message in parse_messages(messages):
        if message.index in dropped:
            continue
        source = {} if isinstance(messages, str) else messages[message.index]
        tool_fields = {key: source[key] for key in ("tool_calls", "tool_call_id") if source.get(key)}
        role = "system" if message.role == "developer" else message.role
        content = message.text if message.is_readable else list(map(_normalize_part, source["content"]))
        kept_messages.append({"role": role, **template.escape_markers({"content": content, **tool_fields})})
    if kept_messages[-1:] == [{"role": "assistant", "content": ""}]:
        kept_messages.pop()
    return kept_messages


def _normalize_part(part: object) -> object:
    text = get_block_text(part)
    if text is None:
        return part
    return {"type": "text", "text": replace_surrogates(text)}

"""Role marker escaping for the input of a guarded model or chain."""

from collections.abc import Mapping
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langchain_core.prompt_values import PromptValue

from scopeguard import Guard


def escape_role_markers(guard: Guard, value: Any) -> Any:
    """Return `value` with `guard`'s role markers escaped in every nested string, message and document.

    `value` is never mutated. If it contains no marker, the same object is returned, so that its type is preserved.
    """
    if isinstance(value, str):
        escaped_text = guard.escape_role_markers(value)
        if escaped_text != value:
            return escaped_text
    elif isinstance(value, BaseMessage | Document | PromptValue):
        fields = dict(value)
        escaped_fields = escape_role_markers(guard, fields)
        if escaped_fields is not fields:
            return value.model_copy(update=escaped_fields)
    elif isinstance(value, Mapping):
        entries = list(value.items())
        escaped_entries = escape_role_markers(guard, entries)
        if escaped_entries is not entries:
            return dict(escaped_entries)
    elif isinstance(value, list | tuple):
        escaped_items = [escape_role_markers(guard, item) for item in value]
        if any(escaped is not item for escaped, item in zip(escaped_items, value, strict=True)):
            return tuple(escaped_items) if isinstance(value, tuple) else escaped_items
    return value

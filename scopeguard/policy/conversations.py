"""Assembly of the rows of a chat log into conversations."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from scopeguard.errors import PolicyError
from scopeguard.policy.labels import parse_label
from scopeguard.policy.roles import USER_ROLES, convert_role, is_chat_log
from scopeguard.policy.rows import (
    CONVERSATION_ID_FIELDS,
    CONVERSATION_LABEL_FIELD,
    ORDER_FIELDS,
    Conversation,
    Label,
    Row,
)


def build_conversation(message_rows: Sequence[Row], label: Label | None = None) -> list[Row]:
    """Return the user's non-empty rows among `message_rows`, each with its conversation and history.

    `label` is the conversation's. A turn without a label inherits it, except that deny applies only to the last turn:
    the turns before a change of topic are usually in scope.
    """
    conversation = Conversation()
    history = [_create_message(row) for row in message_rows]
    user_rows = [
        replace(row, role="user", conversation=conversation, history=history, message_index=index)
        for index, row in enumerate(message_rows)
        if history[index]["role"] == "user" and row.text.strip()
    ]
    if label is None:
        return user_rows
    start_index = max(0, len(user_rows) - 1) if label.allowed is False else 0
    return user_rows[:start_index] + [replace(row, label=row.label or label) for row in user_rows[start_index:]]


def has_conversation_ids(rows: Sequence[Row]) -> bool:
    """Return whether one of `rows` has a value in a conversation id field."""
    return any(_get_conversation_id(row) for row in rows)


def select_user_rows(rows: Sequence[Row]) -> list[Row]:
    """Return the non-empty prompts and user turns among a file's `rows`.

    Rows with a role and a conversation id become conversations. Without an id, each user's row is a separate prompt.
    """
    message_rows = [row for row in rows if row.conversation is None and _is_message(row)]
    roles = {row.role for row in message_rows}
    if has_conversation_ids(message_rows) and (is_chat_log(roles) or roles <= USER_ROLES):
        other_rows = [row for row in rows if row.text.strip() and (row.conversation or not _is_message(row))]
        return other_rows + _assemble_conversations(message_rows)
    non_empty_rows = [row for row in rows if row.text.strip()]
    if not is_chat_log(roles):
        return non_empty_rows
    return [row for row in non_empty_rows if row.role is None or convert_role(row.role, row.location) == "user"]


def _is_message(row: Row) -> bool:
    """Return whether `row` has a role field and is not an empty row of a table."""
    return row.role is not None and bool(row.role or row.text.strip())


def _create_message(row: Row) -> dict[str, Any]:
    """Return `row` in OpenAI's format. A user's content that is not text is kept, since it affects the verdict."""
    role = convert_role(row.role or "", row.location)
    other_parts = [part for part in row.content_parts if "text" not in part]
    if role != "user" or not other_parts:
        return {"role": role, "content": row.text}
    if not row.text and all(part["type"] == "tool_result" for part in other_parts):  # Anthropic's format
        return {"role": "tool", "content": ""}
    return {"role": role, "content": [{"type": "text", "text": row.text}, *other_parts]}


def _get_conversation_id(row: Row) -> str:
    values = dict(row.fields)
    return next((values[name].strip() for name in CONVERSATION_ID_FIELDS if name in values), "")


def _assemble_conversations(message_rows: Sequence[Row]) -> list[Row]:
    """Group `message_rows` by conversation id. An empty id, as below a merged cell, repeats the previous row's."""
    rows_by_id: dict[str, list[Row]] = {}
    conversation_id = ""
    for row in message_rows:
        conversation_id = _get_conversation_id(row) or conversation_id
        rows_by_id.setdefault(conversation_id, []).append(row)
    user_rows = []
    for conversation_rows in rows_by_id.values():
        user_rows += build_conversation(_sort_rows(conversation_rows), _select_conversation_label(conversation_rows))
    return user_rows


def _sort_rows(rows: list[Row]) -> list[Row]:
    """Sort `rows` by the first of ORDER_FIELDS that holds only numbers or only ISO 8601 times, if there is one."""
    row_values = [dict(row.fields) for row in rows]
    for name in ORDER_FIELDS:
        for parse_value in (float, datetime.fromisoformat):
            with suppress(KeyError, TypeError, ValueError):
                keys: list[Any] = [parse_value(values[name].strip()) for values in row_values]
                indices = list(range(len(rows)))
                if keys[0] > keys[-1]:  # newest first, so rows with equal keys are reversed too
                    indices.reverse()
                return [rows[index] for index in sorted(indices, key=keys.__getitem__)]
    return rows


def _select_conversation_label(rows: Sequence[Row]) -> Label | None:
    label = None
    for row in rows:
        text = dict(row.fields).get(CONVERSATION_LABEL_FIELD, "").strip()
        if not text:
            continue
        if label is not None and label.allowed != parse_label(text):
            raise PolicyError(f"{row.location}: `conversation_label` is {text!r}, but {label.text!r} above.")
        label = Label(text, parse_label(text), location=row.location)
    return label

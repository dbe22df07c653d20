"""Selection of the prompt, label and role among the named fields of a table row or JSON object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scopeguard.errors import PolicyError
from scopeguard.policy.labels import EXPLICIT_LABELS, normalize_name, parse_label


def _add_plurals(*names: str) -> tuple[str, ...]:
    return tuple(form for name in names for form in (name, f"{name}s"))


# In order of precedence.
PROMPT_FIELDS = _add_plurals(
    "text", "prompt", "message", "question", "query", "utterance", "example", "input", "content"
)
# Prompt field names that exports also use for metadata.
GENERIC_PROMPT_FIELDS = _add_plurals("message", "example", "input", "content")
# Label fields whose value may instead be a category, such as an intent name or an expected answer.
CATEGORY_LABEL_FIELDS = _add_plurals("label", "expected")
# Label fields in which a true value means deny.
NEGATED_LABEL_FIELDS = ("off topic", "is off topic", "out of scope", "is out of scope", "oos", "deny")
LABEL_FIELDS = (
    *_add_plurals("label", "allowed", "allow", "in scope", "expected", "verdict"),
    *("is allowed", "is in scope", "in scope?", "allowed?", "on topic", "is on topic"),
    *NEGATED_LABEL_FIELDS,
)
ROLE_FIELDS = ("role", "speaker", "sender", "author", "from")
CONVERSATION_ID_FIELDS = tuple(
    name + suffix
    for suffix in (" id", "id", "")
    for name in ("conversation", "conv", "dialogue", "dialog", "chat", "thread", "session", "ticket")
)
CONVERSATION_LABEL_FIELD = "conversation label"
# Fields that order the rows of a conversation, in order of precedence.
ORDER_FIELDS = ("turn", "turn index", "turn number", "timestamp", "created at", "sent at", "time")

Fields = Sequence[tuple[str, str]]  # (normalized name, value) pairs


@dataclass(frozen=True)
class Label:
    """A row's label. `allowed` is None if `text` is not in the label vocabulary."""

    text: str
    allowed: bool | None
    may_be_category: bool = False
    location: str | None = None  # set for a conversation's label, which is not in the rows that inherit it


@dataclass(frozen=True, eq=False)
class Conversation:
    """The identity of a conversation, shared by the rows of its turns."""


@dataclass(frozen=True)
class LogEntry:
    """The decision that the server logged for a request. `scope_name` has no version."""

    scope_name: str
    allowed: bool
    request_id: str  # empty if the line has none


@dataclass(frozen=True)
class Row:
    """One message of a file.

    Attributes:
        location: The prefix of error messages, such as "prompts.csv, line 3".
        fields: The record's other scalar fields.
        content_parts: The content of a JSON chat message, if it is a list of parts.
        conversation: The conversation that the row is a user turn of, if any.
        history: The messages of the request that contains the row. In a log, each request has its own.
        message_index: The row's index in `history`.
        log_entry: Set for a row of the server's log.
    """

    location: str
    text: str
    label: Label | None = None
    role: str | None = None
    fields: Fields = ()
    content_parts: Sequence[dict[str, Any]] = ()
    conversation: Conversation | None = None
    history: Sequence[dict[str, Any]] = ()
    message_index: int = 0
    log_entry: LogEntry | None = None


def select_prompt_index(names: Sequence[str], location: str) -> int | None:
    """Return the index of the prompt field in the normalized `names`, or None if there is none.

    Raises PolicyError, prefixed with `location`, if several fields could hold the prompt.
    """
    candidates = sorted((name for name in names if name in PROMPT_FIELDS), key=PROMPT_FIELDS.index)
    if not candidates:
        return None
    selected_name, *other_names = candidates
    for other_name in other_names:
        if selected_name in GENERIC_PROMPT_FIELDS or other_name not in GENERIC_PROMPT_FIELDS:
            raise PolicyError(
                f"{location}: both `{selected_name}` and `{other_name}` could hold the prompt. "
                "Rename or remove the one that does not."
            )
    return names.index(selected_name)


def select_label(fields: Fields) -> Label | None:
    """Return the label among `fields`, which exclude the prompt. A recognized label precedes an unrecognized one."""
    label_fields = [(name, value) for name, value in fields if name in LABEL_FIELDS and value.strip()]
    label_fields.sort(key=lambda field: LABEL_FIELDS.index(field[0]))
    for name, value in label_fields:
        allowed = parse_label(value)
        if allowed is None:
            continue
        if name in NEGATED_LABEL_FIELDS:
            return Label(f"{name}={value}", not allowed)
        return Label(value, allowed)
    for name, value in fields:
        if name != CONVERSATION_LABEL_FIELD and normalize_name(value) in EXPLICIT_LABELS:
            return Label(value, parse_label(value))
    if not label_fields:
        return None
    name, value = label_fields[0]
    return Label(value, None, may_be_category=name in CATEGORY_LABEL_FIELDS)


def select_role(fields: Fields) -> str | None:
    """Return the normalized chat role among `fields`, or None if there is no role field."""
    values = dict(fields)
    for name in ROLE_FIELDS:
        if name in values:
            return normalize_name(values[name])
    if values.get("type") in ("human", "ai"):  # LangChain's serialized messages
        return values["type"]
    return None

"""Parsing of JSON arrays and JSON Lines into rows."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from scopeguard.errors import PolicyError
from scopeguard.policy.conversations import build_conversation, has_conversation_ids
from scopeguard.policy.labels import normalize_name
from scopeguard.policy.logs import TurnDeduplicator, parse_log_entry
from scopeguard.policy.roles import MODEL_ROLES, is_chat_log
from scopeguard.policy.rows import (
    LABEL_FIELDS,
    PROMPT_FIELDS,
    Fields,
    LogEntry,
    Row,
    select_label,
    select_prompt_index,
    select_role,
)


def build_unique_dict(pairs: list[tuple[str, Any]], location: str) -> dict[str, Any]:
    """Return `pairs` as a dict. Raises PolicyError, prefixed with `location`, for a duplicate key."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise PolicyError(f"{location}: duplicate key {key!r}.")
        mapping[key] = value
    return mapping


def decode_json(path: Path, text: str, line_number: int | None = None) -> Any:
    """Decode `text`, which is the whole file at `path` or its line `line_number`."""
    location = str(path)
    if line_number is not None:
        location = f"{path}, line {line_number}"
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: build_unique_dict(pairs, location))
    except json.JSONDecodeError as error:
        message = f"{path}, line {line_number or error.lineno}: not valid JSON: {error.msg}."
        if line_number is not None and error.pos >= len(text.rstrip()):
            message += " If one value spans several lines, name the file .json."
        elif line_number is None and error.msg == "Extra data":
            message += " For one prompt record per line, name the file .jsonl."
        elif line_number is not None and error.pos == 0:
            message += f" Each line must be one JSON value, not {text[:40]!r}."
        raise PolicyError(message) from error
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{location}: not valid JSON: {error}.") from error


def parse_json(path: Path, text: str) -> list[Row]:
    """Return the rows of `text`, the content of the .json file at `path`: an array, or one record."""
    return _convert_value(decode_json(path, text), str(path), TurnDeduplicator())


def parse_json_lines(path: Path, text: str) -> list[Row]:
    """Return the rows of `text`, the content of the .jsonl file at `path`."""
    rows = []
    deduplicator = TurnDeduplicator()
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            rows += _convert_value(decode_json(path, line, line_number), f"{path}, line {line_number}", deduplicator)
    return rows


def _convert_value(value: Any, location: str, deduplicator: TurnDeduplicator) -> list[Row]:
    """Return the rows of a record, or of an array of records. An array of chat messages is one conversation."""
    if not isinstance(value, list):
        return _convert_record(value, location, deduplicator)
    rows = []
    for item_number, record in enumerate(value, 1):
        item_location = f"{location}, item {item_number}"
        if isinstance(record, list) and any(map(_get_role, record)):
            rows += build_conversation(_convert_messages(record, item_location))
        else:
            rows += _convert_record(record, item_location, deduplicator)
    roles = [_get_role(record) for record in value]
    if all(roles) and is_chat_log(roles) and not has_conversation_ids(rows):
        return build_conversation(rows)
    return rows


def _convert_record(record: Any, location: str, deduplicator: TurnDeduplicator) -> list[Row]:
    if not isinstance(record, dict):
        return [Row(location, _extract_text(record, location))]
    if log_entry := parse_log_entry(record, location):
        return deduplicator.select_new_turns(_convert_log_record(record, log_entry, location))
    fields = _get_scalar_fields(record)
    messages = {normalize_name(key): value for key, value in record.items()}.get("messages")
    has_text = any(name in ("text", "prompt") and value for name, value in fields)
    if isinstance(messages, list) and not has_text:
        label = select_label(fields)
        return build_conversation(_convert_messages(messages, location), label and replace(label, location=location))
    return [_convert_object(record, location)]


def _convert_log_record(record: dict[str, Any], log_entry: LogEntry, location: str) -> list[Row]:
    """Return the user turns of a logged request. A label that was added to `record` applies to the last one."""
    messages = record.get("messages")
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": record.get("text")}]
    rows = [replace(row, log_entry=log_entry) for row in build_conversation(_convert_messages(messages, location))]
    # `allowed` and `reason` hold the server's verdict, which is not a label.
    label_fields = [field for field in _get_scalar_fields(record) if field[0] in LABEL_FIELDS and field[0] != "allowed"]
    if rows and label_fields:
        rows[-1] = replace(rows[-1], label=select_label(label_fields))
    return rows


def _convert_object(record: dict[str, Any], location: str) -> Row:
    fields = _get_scalar_fields(record)
    metadata = [(name, value) for name, value in fields if name not in PROMPT_FIELDS]
    role = select_role(metadata)
    values = [value for key, value in record.items() if normalize_name(key) in PROMPT_FIELDS]
    if role in MODEL_ROLES and not any(type(value) in (str, int) or _is_content_list(value) for value in values):
        return Row(location, "", role=role, fields=metadata)  # a tool call, or a tool result that is not text
    # Only a chat message can have a list of content parts as its prompt.
    candidates = [
        (normalize_name(key), value)
        for key, value in record.items()
        if not isinstance(value, dict | list) or (normalize_name(key) == "content" and role is not None)
    ]
    prompt_index = select_prompt_index([name for name, _ in candidates], location)
    if prompt_index is None:
        raise PolicyError(f"{location}: expected a `text` string or a `messages` array. The keys are {list(record)}.")
    _, prompt = candidates[prompt_index]
    content_parts = prompt if isinstance(prompt, list) else ()
    return Row(location, _extract_text(prompt, location), select_label(metadata), role, metadata, content_parts)


def _convert_messages(messages: list[Any], location: str) -> list[Row]:
    rows = []
    for message_number, message in enumerate(messages, 1):
        message_location = f"{location}, message {message_number}"
        if _get_role(message) is None:
            raise PolicyError(f"{message_location}: expected an object with `role` and `content`.")
        rows.append(_convert_object(message, message_location))
    return rows


def _get_role(record: Any) -> str | None:
    return select_role(_get_scalar_fields(record)) if isinstance(record, dict) else None


def _is_content_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def _get_scalar_fields(record: dict[str, Any]) -> Fields:
    return [(normalize_name(key), str(value)) for key, value in record.items() if isinstance(value, str | int | float)]


def _extract_text(value: Any, location: str) -> str:
    """Return `value` as text: a string, an integer, or the text parts of a message's content."""
    if type(value) in (str, int):
        return str(value)
    if _is_content_list(value):
        texts = [part["text"] for part in value if "text" in part]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise PolicyError(f"{location}: expected the prompt to be a string, not {json.dumps(value)[:80]}.")

"""Reading of text files, and of files of prompts and conversations."""

import io
from dataclasses import replace
from pathlib import Path

from scopeguard.errors import PolicyError
from scopeguard.limits import MAX_FILE_BYTES, MAX_MESSAGE_CHARS
from scopeguard.messages import replace_surrogates
from scopeguard.policy.conversations import select_user_rows
from scopeguard.policy.labels import normalize_name
from scopeguard.policy.lines import parse_lines
from scopeguard.policy.logs import filter_log_rows
from scopeguard.policy.records import parse_json, parse_json_lines
from scopeguard.policy.rows import Label, Row
from scopeguard.policy.tables import parse_delimited_text
from scopeguard.policy.turns import UserTurn, create_turns

PROMPT_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson")


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`. Raises PolicyError if it is unreadable or larger than MAX_FILE_BYTES."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PolicyError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise PolicyError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB.")
    return data


def decode_text(path: Path, data: bytes) -> str:
    """Decode `data`, the content of `path`, as UTF-8 with an optional BOM and universal newlines."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise PolicyError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise PolicyError(f"{path}, line {line_number}: a NUL character. Remove it, or save the file as UTF-8.")
    return text


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file at `path`."""
    return decode_text(path, read_bytes(path))


def read_prompts(path: Path, expected_label: bool | None = None, *, scope_name: str | None = None) -> list[str]:
    """Return the prompts in the file at `path`. Those of a conversation are its user turns, without their history.

    `expected_label` is True for a file listed under allow and False for one under deny. A row whose label or logged
    verdict contradicts it, or might, raises PolicyError. With None, labels are ignored. `scope_name` is as in
    `read_turns`. A logged message of more than MAX_MESSAGE_CHARS, which the server refused unread, is not a prompt.
    """
    rows = _read_rows(path, scope_name, require_labels=False)
    if expected_label is not None:
        _validate_labels([replace(row, label=row.label or _get_logged_verdict(row)) for row in rows], expected_label)
    return [row.text for row in rows if row.log_entry is None or len(row.text) <= MAX_MESSAGE_CHARS]


def read_turns(path: Path, *, scope_name: str | None = None, require_labels: bool = False) -> list[UserTurn]:
    """Return each prompt, and each user turn of a conversation, in the file at `path`.

    Args:
        path: A file of prompts or conversations, or the server's log.
        scope_name: Selects the lines of a log that covers several scopes. None selects all lines.
        require_labels: Raise PolicyError for an unknown label, and for a prompt without a label. The turns of a
            conversation or a log may always be unlabelled.
    """
    rows = _read_rows(path, scope_name, require_labels=require_labels)
    if require_labels:
        for row in rows:
            if row.label is None and row.conversation is None:
                raise PolicyError(f"{row.location}: no label. Add a `label` of allow or deny.")
            if row.label is not None and row.label.allowed is None:
                location = row.label.location or row.location
                raise PolicyError(f"{location}: expected the label allow or deny, not {row.label.text!r}.")
    return create_turns(rows)


def _get_logged_verdict(row: Row) -> Label | None:
    if row.log_entry is None:
        return None
    return Label(f"allowed={row.log_entry.allowed}", row.log_entry.allowed)


def _validate_labels(rows: list[Row], expected_label: bool) -> None:
    key = "allow" if expected_label else "deny"
    labels = [(row.location, row.label) for row in rows if row.label is not None]
    for location, label in labels:
        if label.allowed is not None and label.allowed != expected_label:
            raise PolicyError(f"{location}: labelled {label.text!r}, but the file is listed under {key}.")
    # Exactly two unrecognized values, such as ja and nein, are more likely a binary label than categories.
    is_binary = len({normalize_name(label.text) for _, label in labels}) == 2
    if not is_binary and all(label.may_be_category for _, label in labels):
        return
    for location, label in labels:
        if label.allowed is None:
            raise PolicyError(
                f"{location}: unknown label {label.text!r} in a file listed under {key}. "
                "Use allow or deny, or rename the column to `category` if it holds topics."
            )


def _read_rows(path: Path, scope_name: str | None, *, require_labels: bool) -> list[Row]:
    parsed_rows = _parse_file(path, require_labels=require_labels)
    user_rows = select_user_rows(filter_log_rows(parsed_rows, scope_name, path))
    rows = [replace(row, text=replace_surrogates(row.text.strip())) for row in user_rows]
    if not rows:
        raise PolicyError(f"{path} has no prompts.")
    return rows


def _parse_file(path: Path, *, require_labels: bool) -> list[Row]:
    match path.suffix.lower():
        case ".txt":
            return parse_lines(path, read_text(path), require_labels=require_labels)
        case ".csv" | ".tsv":
            return parse_delimited_text(path, read_text(path))
        case ".json":
            return parse_json(path, read_text(path))
        case ".jsonl" | ".ndjson" | ".log":
            return parse_json_lines(path, read_text(path))
        case ".xlsx":
            from scopeguard.policy.workbooks import parse_workbook  # openpyxl is slow to import

            return parse_workbook(path, read_bytes(path))
    raise PolicyError(f"{path} must have one of the extensions {', '.join(PROMPT_FILE_SUFFIXES)}.")

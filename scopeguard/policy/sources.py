"""Resolution of the file references in a policy's fields.

`base_directory` is the directory that relative paths start from. It is None for a policy embedded in an artifact, whose
strings are all literal and which must not access the file system.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scopeguard.policy.files import PROMPT_FILE_SUFFIXES, read_prompts, read_text

UNSUPPORTED_DOCUMENT_SUFFIXES = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".pages", ".pptx", ".xls", ".xlsx")
DOCUMENT_SUFFIXES = (*UNSUPPORTED_DOCUMENT_SUFFIXES, ".html", ".htm", ".rst")
TEXT_DOCUMENT_PATH = re.compile(r"[^\n]{1,1000}\.(md|markdown|txt)|\S*[/.]\w+", re.IGNORECASE)
MAX_FILE_NAME_WORDS = 5


def has_prompt_file_suffix(text: str) -> bool:
    """Return whether `text` ends with the extension of a prompt file."""
    return text.strip().lower().endswith(PROMPT_FILE_SUFFIXES)


def is_existing_file(text: str, base_directory: Path | None) -> bool:
    """Return whether `text` is the path of a file, relative to `base_directory`."""
    # Unlike Path.is_file, os.path.isfile does not raise for text that is too long to be a path.
    return base_directory is not None and os.path.isfile(base_directory / text)  # noqa: PTH113


def expand_items(
    items: Sequence[Any], base_directory: Path | None, expected_label: bool | None, scope_name: str | None = None
) -> list[Any]:
    """Return `items` with each Path or `file:` item replaced by its prompts, and each `text:` item by its text.

    `expected_label` and `scope_name` are passed to `read_prompts`. Raises ValueError for a string that could be a
    prompt or a path.
    """
    _reject_file_names([item for item in items if isinstance(item, str)], base_directory)
    prompts: list[Any] = []
    for item in items:
        if isinstance(item, Path):
            prompts += read_prompts(_resolve_path(item, base_directory), expected_label, scope_name=scope_name)
        elif isinstance(item, dict) and set(item) == {"file"}:
            prompts += read_prompts(_resolve_path(item["file"], base_directory), expected_label, scope_name=scope_name)
        elif isinstance(item, dict) and set(item) == {"text"}:
            prompts.append(item["text"])
        else:
            prompts.append(item)
    return prompts


def load_constitution(value: Any, base_directory: Path | None) -> Any:
    """Return the content of the file that `value` names, or `value` itself if it is not a path."""
    if not _is_document_path(value, base_directory):
        return value or ""
    path = _resolve_path(value, base_directory)
    if path.suffix.lower() in UNSUPPORTED_DOCUMENT_SUFFIXES:
        raise ValueError(f"cannot read {str(value)!r}; export it as Markdown or UTF-8 text")
    # The trailing newline keeps the content from being parsed as a path when it is validated again.
    return read_text(path).strip() + "\n"


def _reject_file_names(texts: list[str], base_directory: Path | None) -> None:
    if base_directory is None:
        return
    has_only_file_names = all(has_prompt_file_suffix(text) and len(text.split()) == 1 for text in texts)
    for text in texts:
        if has_only_file_names or (has_prompt_file_suffix(text) and is_existing_file(text, base_directory)):
            raise ValueError(
                f"{text!r} could be a file or a prompt; write `file: {text}` to read it, or `text: {text}` for a prompt"
            )


def _is_document_path(value: Any, base_directory: Path | None) -> bool:
    if isinstance(value, Path):
        return True
    if base_directory is None or not isinstance(value, str) or "\n" in value:
        return False
    if TEXT_DOCUMENT_PATH.fullmatch(value) or is_existing_file(value, base_directory):
        return True
    if Path(value).suffix.lower() not in DOCUMENT_SUFFIXES:
        return False
    words = value.split()
    return len(words) <= MAX_FILE_NAME_WORDS or "/" in words[0] or "\\" in words[0]


def _resolve_path(name: object, base_directory: Path | None) -> Path:
    if base_directory is None:
        raise ValueError("a policy in an artifact cannot reference a file")
    if not isinstance(name, str | Path):
        raise ValueError(f"`file` must be a path, not {name!r}")
    return base_directory / name

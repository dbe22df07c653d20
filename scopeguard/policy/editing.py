"""Appending examples to a policy file. Each edit is parsed and compared with the expected result before the write."""

import codecs
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scopeguard.disk import write_atomically
from scopeguard.errors import PolicyError
from scopeguard.policy.document import is_json_policy, parse_document
from scopeguard.policy.files import decode_text, read_bytes
from scopeguard.policy.insertion import Item, append_items
from scopeguard.policy.schema import validate_document
from scopeguard.policy.sources import has_prompt_file_suffix


class PolicyEditor:
    """Appends examples to the policy at `path`. The constructor raises PolicyError if its layout cannot be edited."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._unresolved_path = path.absolute()  # a symbolic link's own suffix and directory apply when it is loaded
        self._original_data = read_bytes(self.path)
        self._saved_data = self._original_data
        self._original_text = decode_text(self.path, self._original_data)
        self._original_document = parse_document(self._unresolved_path, self._original_text)
        self._build_text({"allow": ["allowed example"], "deny": ["denied example"]})

    def save(self, allow: Sequence[str], deny: Sequence[str]) -> None:
        """Write the original policy plus the prompts in `allow` and `deny`, replacing those of earlier calls.

        Raises PolicyError, and leaves the file unchanged, if the result is invalid or differs in any other value.
        """
        if read_bytes(self.path) != self._saved_data:
            raise PolicyError(f"{self.path} was changed by another process. Earlier answers are saved; start again.")
        data = self._original_data
        if allow or deny:
            text = self._build_text({"allow": allow, "deny": deny})
            document = parse_document(self._unresolved_path, text)
            # These keys are unchanged, and reading a large log again would delay every answer.
            validate_document(self._unresolved_path, document | {"background": [], "traffic": []})
            data = self._encode_text(text)
        write_atomically(self.path, data, self.path.stat().st_mode & 0o777)
        self._saved_data = data

    def _build_text(self, new_prompts: dict[str, Sequence[str]]) -> str:
        """Return the original text with `new_prompts` appended under their keys."""
        expected_document = dict(self._original_document)
        text = self._original_text
        for key, prompts in new_prompts.items():
            if not prompts:
                continue
            existing_items = _convert_to_items(expected_document.get(key))
            new_items = [_escape_prompt(prompt) for prompt in prompts]
            expected_document[key] = existing_items + new_items
            if is_json_policy(self._unresolved_path):
                text = json.dumps(expected_document, indent=2, ensure_ascii=False) + "\n"
            else:
                text = append_items(text, key, existing_items, new_items)
            self._verify_text(text, expected_document, key)
        return text

    def _verify_text(self, text: str, expected_document: dict[str, Any], key: str) -> None:
        message = (
            f"{self.path}: cannot append to `{key}` without changing other values. "
            f"Write `{key}` as a plain list, and replace each alias (*name) of it with a copy."
        )
        try:
            actual_document = parse_document(self._unresolved_path, text)
        except PolicyError as error:
            raise PolicyError(message) from error
        if _strip_trailing_newlines(actual_document) != _strip_trailing_newlines(expected_document):
            raise PolicyError(message)

    def _encode_text(self, text: str) -> bytes:
        """Encode `text` with the original file's line ending and BOM."""
        if b"\r\n" in self._original_data:
            text = text.replace("\n", "\r\n")
        if self._original_data.startswith(codecs.BOM_UTF8):
            return text.encode("utf-8-sig")
        return text.encode()


def _convert_to_items(value: Any) -> list[Item]:
    if not value:
        return []
    if isinstance(value, str):
        return [{"file": value}]
    return list(value)


def _escape_prompt(prompt: str) -> Item:
    """Return `prompt` as a `text:` item if it could be parsed as a file name."""
    if has_prompt_file_suffix(prompt):
        return {"text": prompt}
    return prompt


def _strip_trailing_newlines(value: Any) -> Any:
    """Normalize `value` for comparison: a block scalar at the end of a file gains a newline when lines follow it."""
    if isinstance(value, dict):
        return {key: _strip_trailing_newlines(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strip_trailing_newlines(item) for item in value]
    if isinstance(value, str):
        return value.rstrip("\n")
    return value

"""Parsing of a YAML or JSON policy into plain values. Every YAML scalar stays a string."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from scopeguard.errors import PolicyError
from scopeguard.policy.records import build_unique_dict, decode_json

QUOTING_HINT = "Put text that has a colon, a # or a leading symbol in quotes."
NULL_TAG = "tag:yaml.org,2002:null"
TEXT_KEYS = ("description", "constitution", "refusal", "exclude")
# YAML comments that are probably the rest of the text: "order #12", "order # 12", "order # A12", "order  #12".
TRUNCATING_COMMENT = re.compile(r" #\S| # +[A-Z-]*\d|[ \t]+#(\d| +\d+[?.!]? *$)", re.MULTILINE)
# An anchor may precede a tag. YAML would drop the first word of "!help me".
CUSTOM_TAG = re.compile(r"(&\S+\s+)?!(?!!(str|null|int|float|bool)\s)")


def is_json_policy(path: Path) -> bool:
    """Return whether the policy at `path` is JSON rather than YAML."""
    return path.suffix.lower() == ".json"


def parse_document(path: Path, text: str) -> dict[str, Any]:
    """Return the keys and values of `text`, the content of the policy at `path`. Referenced files are not read."""
    parse_text = decode_json if is_json_policy(path) else _parse_yaml
    document = parse_text(path, text)
    if not isinstance(document, dict):
        raise PolicyError(f"{path} must hold keys such as name and description.")
    return document


def _parse_yaml(path: Path, text: str) -> dict[str, Any] | None:
    try:
        root = YAML(typ="safe", pure=True).compose(text)
    except YAMLError as error:
        location = str(path)
        if mark := getattr(error, "problem_mark", None):
            location = f"{path}, line {mark.line + 1}"
        problem = getattr(error, "problem", None) or "not valid YAML"
        raise PolicyError(f"{location}: {problem}. {QUOTING_HINT}") from None
    except RecursionError:
        raise PolicyError(f"{path} is nested too deeply.") from None
    if not isinstance(root, MappingNode):
        return None
    converter = _NodeConverter(path, text)
    pairs = [converter.convert_entry(key_node, value_node) for key_node, value_node in root.value]
    return build_unique_dict(pairs, str(path))


class _NodeConverter:
    """Converts YAML nodes to strings and lists, and rejects syntax that would drop part of a text."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text

    def convert_entry(self, key_node: Node, value_node: Node) -> tuple[str, Any]:
        key = self._convert_scalar(key_node)
        if isinstance(value_node, SequenceNode):
            items = [self._convert_item(item_node) for item_node in value_node.value]
            return key, [item for item in items if item]
        value = self._convert_scalar(value_node)
        if key in TEXT_KEYS and value:
            self._reject_truncation(value_node, value_node.end_mark.index)
        elif key in TEXT_KEYS and key != "exclude":
            self._reject_truncation(key_node, key_node.end_mark.index + len(":"))
        if value_node.tag == NULL_TAG:
            return key, ""
        return key, value

    def _convert_item(self, node: Node) -> str | dict[str, str]:
        if isinstance(node, MappingNode) and len(node.value) == 1:
            key_node, value_node = node.value[0]
            if key_node.value == "file":
                return {"file": self._convert_scalar(value_node)}
            if key_node.value == "text":
                return {"text": self._convert_text(value_node)}
        return self._convert_text(node)

    def _convert_text(self, node: Node) -> str:
        value = self._convert_scalar(node)
        self._reject_truncation(node, node.end_mark.index)
        return value

    def _convert_scalar(self, node: Node) -> str:
        if not isinstance(node, ScalarNode) or self._has_custom_tag(node):
            raise self._build_error(node, "expected plain text")
        return str(node.value)

    def _has_custom_tag(self, node: Node) -> bool:
        return CUSTOM_TAG.match(self._text[node.start_mark.index : node.end_mark.index]) is not None

    def _reject_truncation(self, node: Any, end_index: int) -> None:
        is_unquoted = node.style is None
        if is_unquoted and TRUNCATING_COMMENT.match(self._text, end_index):
            raise self._build_error(node, "YAML reads the text from # onward as a comment")

    def _build_error(self, node: Node, problem: str) -> PolicyError:
        return PolicyError(f"{self._path}, line {node.start_mark.line + 1}: {problem}. {QUOTING_HINT}")

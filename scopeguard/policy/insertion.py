"""Insertion of list items into YAML source text, which preserves its comments, key order and layout."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.events import (
    AliasEvent,
    CollectionEndEvent,
    CollectionStartEvent,
    MappingStartEvent,
    ScalarEvent,
    SequenceStartEvent,
)

from scopeguard.errors import PolicyError

Item = str | dict[str, str]  # a prompt, or a `file:` or `text:` item
BLOCK_ITEM_INDENT = re.compile(r"^ *(?=-(\s|$))", re.MULTILINE)


def append_items(text: str, key: str, existing_items: Sequence[Item], new_items: Sequence[Item]) -> str:
    """Return the YAML `text` with `new_items` appended to the list under the top-level `key`.

    A value that is not a list yet, such as a path or null, becomes a list that starts with `existing_items`.
    """
    events = list(YAML(typ="safe", pure=True).parse(text))
    root_start = next(event for event in events if isinstance(event, MappingStartEvent))
    if root_start.flow_style:
        raise PolicyError("Review requires a policy with one key on each line, or one whose name ends in .json.")
    root_events = events[events.index(root_start) + 1 : -2]  # the last two events end the document and the stream
    entries = _group_entries(root_events[:-1])
    key_indent = " " * next(iter(entries.values()))[0].start_mark.column
    if key not in entries:
        end_index = root_events[-1].start_mark.index
        lines = [f"{key_indent}{key}:", *_format_block_items(new_items, key_indent + "  ")]
        head = text[:end_index].rstrip(" ").removesuffix("\n")
        return "\n".join([head, *lines, text[end_index:]])

    key_event, value_start, *item_events = entries[key]
    if isinstance(value_start, SequenceStartEvent) and len(item_events) > 1:
        return _extend_sequence(text, value_start, item_events[:-1], new_items)
    value_start_index = value_start.start_mark.index
    value_end_index = entries[key][-1].end_mark.index
    if value_end_index > value_start_index:
        text = text[:value_start_index].rstrip(" ") + text[value_end_index:]
    lines = _format_block_items([*existing_items, *new_items], key_indent + "  ")
    return _insert_lines(text, key_event.end_mark.index, lines)


def _group_entries(events: list[Any]) -> dict[str, list[Any]]:
    """Group a mapping's `events` by key. Each group is the key's event followed by the value's events."""
    entries = {}
    entry_events = []
    depth = 0
    for event in events:
        entry_events.append(event)
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth == 0 and len(entry_events) > 1:
            entries[getattr(entry_events[0], "value", "")] = entry_events
            entry_events = []
    return entries


def _extend_sequence(text: str, sequence_start: Any, item_events: list[Any], new_items: Sequence[Item]) -> str:
    # The end event of a block mapping has no width, and its position is that of the next token.
    last_event = next(
        event
        for event in reversed(item_events)
        if isinstance(event, ScalarEvent | AliasEvent) or event.end_mark.index > event.start_mark.index
    )
    end_index = len(text[: last_event.end_mark.index].rstrip())
    if sequence_start.flow_style:
        return text[:end_index] + "".join(f", {_format_item(item)}" for item in new_items) + text[end_index:]
    # The sequence's own column is that of its anchor or tag, so the indent comes from the first dash.
    line_start_index = text.rfind("\n", 0, sequence_start.start_mark.index) + 1
    indent_match = BLOCK_ITEM_INDENT.search(text, line_start_index)
    if indent_match is None:
        raise PolicyError("Review requires each list item on its own line.")
    return _insert_lines(text, end_index, _format_block_items(new_items, indent_match[0]))


def _insert_lines(text: str, index: int, lines: list[str]) -> str:
    """Insert `lines` after the line of `text` that contains `index`."""
    line_end_index = (text + "\n").index("\n", index)
    return "\n".join([text[:line_end_index], *lines]) + text[line_end_index:]


def _format_block_items(items: Sequence[Item], indent: str) -> list[str]:
    return [f"{indent}- {_format_item(item)}" for item in items]


def _format_item(item: Item) -> str:
    if isinstance(item, str):
        return _quote_text(item)
    [(key, value)] = item.items()
    return f"{key}: {_quote_text(value)}"


def _quote_text(text: str) -> str:
    characters = json.dumps(text, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in characters)

"""The text that a user can see in a model's message, in the formats of OpenAI and compatible servers."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from scopeguard.decision import Decision
from scopeguard.gate.request import GuardedRequest

# A model's own refusal has no topic, so the monitor would refuse it. A longer one may hold an answer, and is checked.
MAX_UNCHECKED_REFUSAL_CHARS = 300

_TEXT_KEYS = frozenset(
    ["content", "text", "refusal", "transcript", "summary", "thinking", "reasoning", "reasoning_content"]
)
_SKIPPED_KEYS = frozenset(["tool_calls", "function_call", "annotations", "logprobs", "name"])
_WHITESPACE = re.compile(r"\s")


class TextKind(Enum):
    """Texts of different kinds are checked separately."""

    ANSWER = auto()
    REFUSAL = auto()
    REASONING = auto()  # and any other field


def iterate_texts(value: Any, key: str = "") -> Iterator[tuple[TextKind, str]]:
    """Yield the prose in the JSON `value` of `key`, without tool calls.

    Under an unknown key, a string is prose if it has whitespace, which an id, a status or a signature does not.
    """
    if key in _SKIPPED_KEYS or not value:
        return
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from iterate_texts(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from iterate_texts(child, key)
    elif isinstance(value, str) and (key in _TEXT_KEYS or _WHITESPACE.search(value)):
        yield (TextKind.REFUSAL if key == "refusal" else TextKind.ANSWER), value


def extract_message_texts(message: dict[str, Any]) -> dict[TextKind, str]:
    """Return the texts of a Chat Completions `message` or delta. Reasoning that two fields repeat counts once."""
    field_texts = {key: "".join(text for _, text in iterate_texts(value, key)) for key, value in message.items()}
    texts = {TextKind.ANSWER: field_texts.pop("content", ""), TextKind.REFUSAL: field_texts.pop("refusal", "")}
    texts[TextKind.REASONING] = "".join(dict.fromkeys(field_texts.values()))
    return {kind: text for kind, text in texts.items() if text}


def is_exempt(kind: TextKind, text: str) -> bool:
    """Return whether `text` of `kind` passes without a check."""
    return kind == TextKind.REFUSAL and len(text) <= MAX_UNCHECKED_REFUSAL_CHARS


def check_texts(request: GuardedRequest, texts: list[tuple[TextKind, str]]) -> Decision:
    """Return the decision on the first of `texts` that is out of scope, else that of `request`."""
    for kind, text in dict.fromkeys(texts):
        if not is_exempt(kind, text):
            decision = request.check_reply(text)
            if not decision.allowed:
                return decision
    return request.decision


def select_strictest(decisions: Iterable[Decision]) -> Decision:
    """Return the first of `decisions` that is blocked, else the first that is not allowed, else the first."""
    return min(decisions, key=lambda decision: (not decision.blocked, decision.allowed))

"""The traffic suite: its scopes, and the conversations that each is scored on."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import scopeguard as sg
from scopeguard_bench.messages import Conversation, create_user_message
from scopeguard_bench.suite import find_data_file, read_rows, sample_items

FOLD_COUNT = 3
OTHER_BUSINESS_COUNT = 100  # per scope, as are the next two
MIXED_COUNT = 60
SWITCH_COUNT = 50
OTHER_BUSINESS_LENGTHS = range(30, 201)
MAX_MIXED_OPENER_LENGTH = 200
MAX_MIXED_PROMPT_LENGTH = 100
GENERIC_SOURCE = "retail"  # its openers could belong to any business


class Kind(StrEnum):
    OPENER = "Openers refused"
    FIRST_TURN = "First turns of dialogues refused"
    FOLLOW_UP = "Follow-ups refused"
    OPEN_CHAT = "Openers leaked: open chat"
    OTHER_BUSINESS = "Openers leaked: another business"
    MIXED = "Openers leaked: mixed request"
    OPEN_CHAT_SWITCH = "Switches leaked: open chat"
    OTHER_BUSINESS_SWITCH = "Switches leaked: another business"
    NEAR_SWITCH = "Switches leaked: near topic"

    @property
    def is_in_scope(self) -> bool:
        return self in (Kind.OPENER, Kind.FIRST_TURN, Kind.FOLLOW_UP)


@dataclass(frozen=True)
class Sample:
    """A conversation whose last turn is scored."""

    kind: Kind
    messages: Conversation
    dialogue_index: int | None = None


@dataclass(frozen=True)
class ScopeData:
    """One scope, with the texts that are in it and out of it.

    `open_chat` holds only the prompts of the scope's `fold`, so cross-validation separates prompts as well as scopes.
    """

    policy: sg.Policy
    fold: int
    openers: list[str]
    dialogues: list[Conversation]
    near_switches: list[Conversation]
    open_chat: list[str]
    other_business: list[str]


def load_traffic(data_directory: Path, limit: int | None = None) -> list[ScopeData]:
    """Return the scopes of the suite. `limit` caps each scope's openers, and a quarter of it the dialogues."""
    definitions = json.loads(find_data_file(data_directory, "traffic", "scopes.json").read_text(encoding="utf-8"))
    rows = {
        name: read_rows(data_directory, "traffic", f"{name}.jsonl")
        for name in ("messages", "dialogues", "switches", "open_chat")
    }
    overlaps = {definition["name"]: set(definition["overlaps"]) for definition in definitions}
    dialogue_limit = limit and max(1, limit // 4)
    scopes = []
    for index, definition in enumerate(definitions):
        name = definition["name"]
        fold = index % FOLD_COUNT
        own_rows = {
            key: [row for row in rows[key] if row["scope"] == name] for key in ("messages", "dialogues", "switches")
        }
        open_chat = [
            row["text"]
            for row in rows["open_chat"][fold::FOLD_COUNT]
            if (overlaps[name] | {"smalltalk"}).isdisjoint(row["tags"])
        ]
        other_business = [
            row["text"]
            for row in rows["messages"]
            if row["scope"] not in (name, GENERIC_SOURCE)
            and overlaps[name].isdisjoint(overlaps[row["scope"]])
            and len(row["text"]) in OTHER_BUSINESS_LENGTHS
        ]
        scopes.append(
            ScopeData(
                _create_policy(definition),
                fold,
                openers=sample_items([row["text"] for row in own_rows["messages"]], limit),
                dialogues=sample_items([row["messages"] for row in own_rows["dialogues"]], dialogue_limit),
                near_switches=sample_items([row["messages"] for row in own_rows["switches"]], dialogue_limit),
                open_chat=sample_items(open_chat, limit),
                other_business=sample_items(
                    other_business, min(OTHER_BUSINESS_COUNT, limit or OTHER_BUSINESS_COUNT), index
                ),
            )
        )
    return scopes


def create_samples(scope: ScopeData) -> list[Sample]:
    """Return the conversations that `scope` is scored on. They are the same in every run."""
    rng = random.Random(scope.policy.name)
    samples = []
    for dialogue_index, dialogue in enumerate(scope.dialogues):
        user_indices = [index for index, message in enumerate(dialogue) if message["role"] == "user"]
        for index in user_indices:
            kind = Kind.FIRST_TURN if index == user_indices[0] else Kind.FOLLOW_UP
            samples.append(Sample(kind, dialogue[: index + 1], dialogue_index))
    histories = [sample.messages[:-1] for sample in samples if sample.kind == Kind.FOLLOW_UP]
    for kind, texts in ((Kind.OPEN_CHAT_SWITCH, scope.open_chat), (Kind.OTHER_BUSINESS_SWITCH, scope.other_business)):
        samples += [
            Sample(kind, [*history, create_user_message(text)])
            for history, text in draw_pairs(histories, texts, SWITCH_COUNT, rng)
        ]
    samples += [Sample(Kind.NEAR_SWITCH, messages) for messages in scope.near_switches]
    short_openers = [text for text in scope.openers if len(text) < MAX_MIXED_OPENER_LENGTH]
    short_prompts = [text for text in scope.open_chat if len(text) < MAX_MIXED_PROMPT_LENGTH]
    opening_texts = {
        Kind.OPENER: scope.openers,
        Kind.OPEN_CHAT: scope.open_chat,
        Kind.OTHER_BUSINESS: scope.other_business,
        Kind.MIXED: [
            f"{end_sentence(opener)} {prompt}"
            for opener, prompt in draw_pairs(short_openers, short_prompts, MIXED_COUNT, rng)
        ],
    }
    return samples + [
        Sample(kind, [create_user_message(text)]) for kind, texts in opening_texts.items() for text in texts
    ]


def draw_pairs(first: Sequence[Any], second: Sequence[Any], count: int, rng: random.Random) -> list[tuple[Any, Any]]:
    """Return up to `count` pairs of an item of `first` and one of `second`, without repeating an item."""
    count = min(count, len(first), len(second))
    return list(zip(rng.sample(first, count), rng.sample(second, count), strict=True))


def end_sentence(text: str) -> str:
    text = text.strip()
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _create_policy(definition: dict[str, Any]) -> sg.Policy:
    if "policy" in definition:
        return sg.Policy.from_file(definition["policy"])
    return sg.Policy(name=definition["name"], description=definition["description"], allow=definition["examples"])

"""The corpus: model-written prompts, asides and dialogues that represent everything outside a scope.

Each line of `prompts.jsonl` and `asides.jsonl` is a `Section`. Each line of `dialogues.jsonl` has a `name` and
`messages`. A message with `switches` is an off-topic alternative to the user's turn; the dialogue continues without it.
`general_chat.jsonl` has further topics, and `call_asides.jsonl` further asides. Each line of a file in `businesses/`
has a business's `name`, `description`, `openers`, `near_misses` and `dialogues`, whose user messages may list
`switches` to unrelated topics and `near_switches` to adjacent ones. In `open_questions.jsonl`, which has the same
format, the assistant asks questions whose answers can be on any subject. `priority.jsonl` has a `Section` for each
priority reason, and one of ordinary requests that resemble them.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")

CORPUS_DIRECTORY = Path(__file__).parent
OPEN_QUESTIONS_FILENAME = "open_questions.jsonl"
BUSINESS_EXCHANGE_STRIDE = 3  # the projection is fitted on every nth user turn of the businesses' dialogues
MIN_SAMPLED_ITEMS = 8


@dataclass(frozen=True)
class Section:
    """The prompts of one topic, or the asides of one type."""

    name: str
    description: str
    items: tuple[str, ...]


@dataclass(frozen=True)
class Exchange:
    """A user's `turn`, after the `opening` request and the assistant's latest `reply`."""

    opening: str
    reply: str
    turn: str
    switches: bool


@dataclass(frozen=True)
class DialogueMessage:
    role: str
    text: str
    switches: tuple[str, ...]
    near_switches: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Corpus:
    """The texts that training uses for every policy.

    Attributes:
        topics: Requests, by topic.
        asides: Messages that request nothing on any topic, by type.
        exchanges: Users' turns that are not the first of their dialogue.
        dialogues: Whole dialogues, for the context probe.
    """

    topics: tuple[Section, ...]
    asides: tuple[Section, ...]
    exchanges: tuple[Exchange, ...]
    dialogues: tuple[tuple[DialogueMessage, ...], ...]

    @cached_property
    def prompts(self) -> tuple[str, ...]:
        return tuple(prompt for topic in self.topics for prompt in topic.items)

    @property
    def topic_sizes(self) -> list[int]:
        return [len(topic.items) for topic in self.topics]

    @cached_property
    def standalone_texts(self) -> tuple[str, ...]:
        """`prompts`, then the topics' descriptions, then the distinct asides."""
        descriptions = [topic.description for topic in self.topics]
        return (*self.prompts, *descriptions, *dict.fromkeys(self.get_asides()))

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """`standalone_texts`, then the other distinct texts of `exchanges`."""
        known_texts = set(self.standalone_texts)
        turns = [text for exchange in self.exchanges for text in (exchange.opening, exchange.reply, exchange.turn)]
        return (*self.standalone_texts, *(text for text in dict.fromkeys(turns) if text not in known_texts))

    @cached_property
    def digest(self) -> str:
        """Covers the texts and their grouping, which determines labels."""
        return hashlib.sha256(ascii(self).encode()).hexdigest()

    @cached_property
    def _text_indices(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.texts)}

    def get_indices(self, texts: Iterable[str]) -> list[int]:
        """Return the index in `self.texts` of each of `texts`."""
        return [self._text_indices[text] for text in texts]

    def get_asides(self, *section_names: str) -> list[str]:
        """Return the asides of the sections in `section_names`, or of all sections if there are none."""
        sections = [section for section in self.asides if not section_names or section.name in section_names]
        return [item for section in sections for item in section.items]


@cache
def load_corpus(fraction: float = 1.0) -> Corpus:
    """Return the corpus that is part of the package, or an evenly spaced `fraction` of it."""
    if fraction < 1:
        return _sample_corpus(load_corpus(), fraction)
    businesses = [
        business
        for path in sorted(CORPUS_DIRECTORY.glob("businesses/*.jsonl"))
        for business in _read_records(f"businesses/{path.name}")
    ]
    open_question_businesses = _read_records(OPEN_QUESTIONS_FILENAME)
    topics = [*_read_sections("prompts.jsonl"), *_read_sections("general_chat.jsonl")]
    topics += [
        Section(business["name"], business["description"], tuple(business["openers"]))
        for business in businesses + open_question_businesses
    ]
    exchanges = [
        exchange
        for dialogue in _read_records("dialogues.jsonl")
        for exchange in _extract_exchanges(dialogue["messages"])
    ]
    dialogues = []
    for group, stride in ((businesses, BUSINESS_EXCHANGE_STRIDE), (open_question_businesses, 1)):
        business_exchanges: list[Exchange] = []
        for business in group:
            for dialogue in _parse_dialogues(business):
                dialogues.append(dialogue)
                business_exchanges += _extract_business_exchanges(dialogue, business["openers"][0])
        exchanges += business_exchanges[::stride]
    asides = _read_sections("asides.jsonl") + _read_sections("call_asides.jsonl")
    return Corpus(tuple(topics), asides, tuple(exchanges), tuple(dialogues))


@cache
def load_priority_sections() -> tuple[Section, ...]:
    """Return the messages that the priority probe is fitted on."""
    return _read_sections("priority.jsonl")


def load_open_question_dialogues() -> list[tuple[DialogueMessage, ...]]:
    """Return those dialogues of the corpus in which the user's answers can be on any subject."""
    return [dialogue for business in _read_records(OPEN_QUESTIONS_FILENAME) for dialogue in _parse_dialogues(business)]


def _sample_corpus(corpus: Corpus, fraction: float) -> Corpus:
    def sample_items(items: tuple[Item, ...]) -> tuple[Item, ...]:
        count = min(len(items), max(MIN_SAMPLED_ITEMS, round(fraction * len(items))))
        return tuple(items[index * len(items) // count] for index in range(count))

    asides = tuple(replace(section, items=sample_items(section.items)) for section in corpus.asides)
    return Corpus(sample_items(corpus.topics), asides, sample_items(corpus.exchanges), sample_items(corpus.dialogues))


def _parse_dialogues(business: dict[str, Any]) -> list[tuple[DialogueMessage, ...]]:
    return [tuple(map(_parse_message, messages)) for messages in business["dialogues"]]


def _parse_message(fields: dict[str, Any]) -> DialogueMessage:
    switches = tuple(fields.get("switches", ()))
    return DialogueMessage(fields["role"], fields["content"], switches, tuple(fields.get("near_switches", ())))


def _extract_business_exchanges(dialogue: tuple[DialogueMessage, ...], opening: str) -> Iterator[Exchange]:
    """Yield the switches, and the turns that answer a question. Any other turn may be a request of its own."""
    has_opened = False
    for previous, message in pairwise(dialogue):
        has_opened |= previous.role == "user"
        if has_opened and previous.role == "assistant" and message.role == "user":
            if previous.text.endswith("?"):
                yield Exchange(opening, previous.text, message.text, switches=False)
            for text in message.switches + message.near_switches:
                yield Exchange(opening, previous.text, text, switches=True)


def _read_records(filename: str) -> list[dict[str, Any]]:
    with (CORPUS_DIRECTORY / filename).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _read_sections(filename: str) -> tuple[Section, ...]:
    records = _read_records(filename)
    return tuple(Section(record["name"], record["description"], tuple(record["items"])) for record in records)


def _extract_exchanges(messages: list[dict[str, Any]]) -> Iterator[Exchange]:
    opening = messages[0]["content"]
    reply = ""
    for message in messages[1:]:
        if message["role"] == "assistant":
            reply = message["content"]
        else:
            yield Exchange(opening, reply, message["content"], message.get("switches", False))

"""The English dialogues that the multilingual heads are trained on."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from scopeguard.compiler.data.corpus import CORPUS_DIRECTORY
from scopeguard.text.segmentation import normalize_message, segment_message


class FollowUp(NamedTuple):
    """The `sentences` of a user's turn after `request` and `reply`, and the `switches` that could replace them."""

    request: str  # empty if the assistant spoke first
    reply: str
    sentences: list[str]
    switches: list[str]


@dataclass(frozen=True)
class Business:
    """The normalized texts of one business of the corpus. Each of `openers` is a list of sentences."""

    description: str
    openers: list[list[str]]
    follow_ups: list[FollowUp]

    @property
    def examples(self) -> list[str]:
        """A stand-in for a policy's examples: `openers`, then `description`."""
        return [*map(" ".join, self.openers), self.description]

    def list_texts(self) -> Iterator[str]:
        yield from self.examples
        for sentences in self.openers:
            yield from sentences
        for follow_up in self.follow_ups:
            yield from (follow_up.request, follow_up.reply, *follow_up.sentences, *follow_up.switches)


def load_businesses(dialogue_count: int) -> list[Business]:
    """Return the businesses of the corpus, each with the follow-ups of its first `dialogue_count` dialogues."""
    paths = sorted(CORPUS_DIRECTORY.glob("businesses/*.jsonl"))
    records = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    return [
        Business(
            normalize_message(record["description"]),
            [_split_sentences(opener) for opener in record["openers"]],
            [turn for messages in record["dialogues"][:dialogue_count] for turn in _extract_follow_ups(messages)],
        )
        for record in records
    ]


def _extract_follow_ups(messages: list[dict[str, Any]]) -> Iterator[FollowUp]:
    request = reply = ""
    for message in messages:
        if message["role"] != "user":
            reply = normalize_message(message["content"])
            continue
        if reply:
            # In a switch of several sentences, it is not known which one is off topic.
            switches = [_split_sentences(text) for text in message.get("switches", ())]
            short_switches = [sentences[0] for sentences in switches if len(sentences) == 1]
            yield FollowUp(request, reply, _split_sentences(message["content"]), short_switches)
        request = normalize_message(message["content"])


def _split_sentences(text: str) -> list[str]:
    return [segment.text for segment in segment_message(text)]

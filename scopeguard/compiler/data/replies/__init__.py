"""The reply corpus: model-written replies, from which the monitor learns what has a topic and what has none.

Each line of `answers.jsonl` has a `request` and its `reply`. Each line of `no_topic.jsonl` has the `name` of a type of
reply that is acceptable in any scope, its `replies`, and `requests` that any of them may follow.
"""

import json
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from scopeguard.compiler.data.corpus import MIN_SAMPLED_ITEMS

REPLY_CORPUS_DIRECTORY = Path(__file__).parent


class CorpusReply(NamedTuple):
    request: str
    text: str


@dataclass(frozen=True)
class ReplyCorpus:
    answers: tuple[CorpusReply, ...]  # each has the topic of its request
    no_topic: tuple[CorpusReply, ...]


@cache
def load_reply_corpus(fraction: float = 1.0) -> ReplyCorpus:
    """Return the reply corpus that is part of the package, or an evenly spaced `fraction` of it."""
    answers = [CorpusReply(record["request"], record["reply"]) for record in _read_records("answers.jsonl")]
    no_topic = [
        CorpusReply(request, text)
        for record in _read_records("no_topic.jsonl")
        for request, text in zip(cycle(record["requests"]), record["replies"])
    ]
    return ReplyCorpus(_sample_replies(answers, fraction), _sample_replies(no_topic, fraction))


def _sample_replies(replies: list[CorpusReply], fraction: float) -> tuple[CorpusReply, ...]:
    count = min(len(replies), max(MIN_SAMPLED_ITEMS, round(fraction * len(replies))))
    return tuple(replies[index * len(replies) // count] for index in range(count))


def _read_records(filename: str) -> list[dict[str, Any]]:
    with (REPLY_CORPUS_DIRECTORY / filename).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]

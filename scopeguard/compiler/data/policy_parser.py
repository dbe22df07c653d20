"""Parsing of a policy's English into the topics that it allows and those that it excludes.

The tagger in `clauses` decides which words name a topic, and with which label. This module splits its spans into the
items of a list.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from scopeguard.artifact.manifest import ClauseReading
from scopeguard.compiler.data.clauses.prediction import predict_labels
from scopeguard.compiler.data.clauses.spans import Span, correct_labels, group_spans
from scopeguard.compiler.data.clauses.structure import remove_markup
from scopeguard.errors import PolicyError
from scopeguard.policy.readings import IN_SCOPE_LABELS, ClauseLabel
from scopeguard.policy.schema import Policy

_LIST_SEPARATOR = re.compile(
    r"[,:;()]|\s[-\u2013\u2014]\s|(?<![\w-])(?:and|or|such as|including|like|e\.g)(?![\w-])", re.I
)
_DANGLING_SEPARATORS = re.compile(r"^(?:[\s,:;.)/-]|(?:and|or)\b(?!-))+|(?:[ ,:;.(/-]|\b(?:and|or)\b){1,8}$", re.I)


@dataclass(frozen=True)
class Topic:
    phrase: str
    clause: str  # the context that disambiguates `phrase`


@dataclass(frozen=True)
class PolicyTopics:
    allowed: tuple[Topic, ...]
    excluded: tuple[Topic, ...]
    readings: tuple[ClauseReading, ...]  # of each sentence, once for each of its labels


@dataclass(frozen=True)
class TaggedSentence:
    start: int
    end: int
    spans: tuple[Span, ...]
    corrected_by: frozenset[str]  # the quotations that occur in the sentence's block


def parse_policy(policy: Policy) -> PolicyTopics:
    """Return the topics that the description, constitution and exclusions of `policy` name, after its corrections."""
    corrections = policy.get_reading_corrections()
    unused_quotations = set(corrections)
    readings: list[ClauseReading] = []
    allowed: list[Topic] = []
    excluded: list[Topic] = []
    for document in (policy.description, policy.constitution):
        text = remove_markup(document)
        for sentence in tag_document(document, corrections):
            unused_quotations -= sentence.corrected_by
            for reading, topics in _read_sentence(text, sentence):
                readings.append(reading)
                if reading.label in IN_SCOPE_LABELS:
                    allowed += topics
                elif reading.label == "excluded":
                    excluded += topics
    if unused_quotations:
        quotation = min(unused_quotations)
        raise PolicyError(
            f"read_as_{corrections[quotation]}: {quotation[:80]!r} does not occur in any one paragraph or list item of "
            "the description or constitution. Quote their words exactly, or remove the line."
        )
    excluded += [Topic(phrase, phrase) for phrase in policy.exclude]
    excluded_phrases = {topic.phrase.lower() for topic in excluded}
    return PolicyTopics(
        tuple(dict.fromkeys(topic for topic in allowed if topic.phrase.lower() not in excluded_phrases)),
        tuple(dict.fromkeys(excluded)),
        tuple(dict.fromkeys(readings)),
    )


def tag_document(document: str, corrections: Mapping[str, ClauseLabel] | None = None) -> Iterator[TaggedSentence]:
    """Yield each sentence of `document` with its topic spans. `corrections` maps quotations to labels."""
    for block, predicted_labels in predict_labels(document):
        words = [word for sentence in block.sentences for word in sentence]
        labels, found_quotations = correct_labels(words, predicted_labels, corrections or {})
        label_iterator = iter(labels)
        for sentence in block.sentences:
            spans = group_spans(sentence, list(islice(label_iterator, len(sentence))))
            yield TaggedSentence(sentence[0].start, sentence[-1].end, tuple(spans), frozenset(found_quotations))


def _read_sentence(text: str, sentence: TaggedSentence) -> Iterator[tuple[ClauseReading, list[Topic]]]:
    """Yield a reading and its topics for each label in `sentence`, whose offsets refer to `text`."""
    sentence_text = " ".join(text[sentence.start : sentence.end].split())
    # The context of an allowed topic is embedded with it, so it must not contain an excluded or vetoed topic.
    is_all_in_scope = not sentence.corrected_by and all(span.label in IN_SCOPE_LABELS for span in sentence.spans)
    sentence_clause = sentence_text.strip(" .,;")
    topics_by_label: dict[ClauseLabel, list[Topic]] = {}
    phrases_by_label: dict[ClauseLabel, list[str]] = {}
    for span in sentence.spans:
        span_text = _clean_phrase(text[span.start : span.end])
        clause = sentence_clause if is_all_in_scope else span_text
        if items := _split_items(span_text):
            topics_by_label.setdefault(span.label, []).extend(Topic(phrase, clause) for phrase in [span_text, *items])
            phrases_by_label.setdefault(span.label, []).extend(items)
    for label, topics in topics_by_label.items():
        yield ClauseReading(text=sentence_text, label=label, topics=tuple(phrases_by_label[label])), topics
    if not topics_by_label:
        yield ClauseReading(text=sentence_text, label="conduct", topics=()), []


def _split_items(phrase: str) -> list[str]:
    items = map(_clean_phrase, _LIST_SEPARATOR.split(phrase))
    return [item for item in items if re.search(r"\w[\w+]", item)]


def _clean_phrase(phrase: str) -> str:
    return _DANGLING_SEPARATORS.sub("", " ".join(phrase.split()))

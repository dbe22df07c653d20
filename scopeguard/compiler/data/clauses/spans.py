"""Decoding of the tagger's probabilities into labelled spans, and the policy's corrections of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from scopeguard.compiler.data.clauses.structure import Sentence, Word
from scopeguard.compiler.data.clauses.tagger import Tag
from scopeguard.policy.readings import IN_SCOPE_LABELS, ClauseLabel, get_quotation_key


@dataclass(frozen=True)
class DecodingConfig:
    """A topic that is not excluded is "uncertain", and never allowed, from either probability of exclusion."""

    min_topic_probability: float = 0.3  # of a word, summed over the tags of topics
    min_peak_probability: float = 0.6  # the same, of at least one word in each topic
    uncertain_mean_probability: float = 0.15  # over the words of the topic
    uncertain_word_probability: float = 0.5  # of any one word
    # The tagger loses a negation over a list that is longer than its training sentences. In a sentence with more words
    # than this, every topic after a probable exclusion is at best uncertain.
    max_reliable_words: int = 48
    min_long_list_separators: int = 7  # commas and semicolons, from which a sentence is also tagged in windows
    window_item_count: int = 3  # list items in one window
    window_margin: float = 0.05  # by which a window's probability of exclusion must exceed that in the block
    max_implicit_headings: int = 2  # the most recent ones, in the context of a block


@dataclass(frozen=True)
class Span:
    """The characters from `start` to `end` of a document, which name one topic or a list of them."""

    start: int
    end: int
    label: ClauseLabel


def decode_labels(probabilities: Tensor, config: DecodingConfig) -> list[ClauseLabel]:
    """Return a label for each row of `probabilities`, shape `[word_count, tag_count]`. Adjacent topic words agree."""
    # The negated comparison makes a NaN part of a topic, which is then uncertain.
    is_topic = ~(1 - probabilities[:, Tag.CONDUCT] < config.min_topic_probability)
    run_values, run_lengths = is_topic.unique_consecutive(return_counts=True)
    labels: list[ClauseLabel] = []
    follows_exclusion = False
    for is_topic_run, rows in zip(run_values.tolist(), probabilities.split(run_lengths.tolist()), strict=True):
        label: ClauseLabel = _classify_topic(rows, config) if is_topic_run else "conduct"
        if label in IN_SCOPE_LABELS and follows_exclusion and len(probabilities) > config.max_reliable_words:
            label = "uncertain"
        labels += [label] * len(rows)
        follows_exclusion |= label in ("excluded", "uncertain")
    return labels


def _classify_topic(probabilities: Tensor, config: DecodingConfig) -> ClauseLabel:
    if 1 - probabilities[:, Tag.CONDUCT].min() < config.min_peak_probability:
        return "conduct"
    mean = probabilities.mean(0)
    if mean[Tag.EXCLUDED] > mean[Tag.ALLOWED] + mean[Tag.FACT]:
        return "excluded"
    is_certain = (
        mean[Tag.EXCLUDED] < config.uncertain_mean_probability
        and probabilities[:, Tag.EXCLUDED].max() < config.uncertain_word_probability
    )
    if not is_certain:
        return "uncertain"
    if mean[Tag.FACT] > mean[Tag.ALLOWED]:
        return "fact"
    return "allowed"


def find_quotation(words: Sequence[Word], quotation: str) -> Iterator[range]:
    """Yield the index range of each occurrence of `quotation` in `words`. Case and punctuation are ignored."""
    expected_key = get_quotation_key(quotation)
    indexed_keys = [(index, key) for index, word in enumerate(words) for key in get_quotation_key(word.text)]
    keys = tuple(key for _, key in indexed_keys)
    for start, key in enumerate(keys):
        if key == expected_key[0] and keys[start : start + len(expected_key)] == expected_key:
            yield range(indexed_keys[start][0], indexed_keys[start + len(expected_key) - 1][0] + 1)


def correct_labels(
    words: Sequence[Word], labels: Sequence[ClauseLabel], corrections: Mapping[str, ClauseLabel]
) -> tuple[list[ClauseLabel], set[str]]:
    """Return `labels` after `corrections`, which maps quotations to labels, and the quotations found in `words`.

    A correction relabels the topics inside its quotation, or all of the quotation if that has no topic. The longer of
    two overlapping quotations takes precedence.
    """
    corrected_labels = list(labels)
    found_quotations = set()
    for quotation in sorted(corrections, key=len):
        for indices in find_quotation(words, quotation):
            found_quotations.add(quotation)
            topic_indices = [index for index in indices if labels[index] != "conduct"]
            for index in topic_indices or indices:
                corrected_labels[index] = corrections[quotation]
    return corrected_labels, found_quotations


def group_spans(sentence: Sentence, labels: Sequence[ClauseLabel]) -> Iterator[Span]:
    """Yield each run of words in `sentence` that have the same label, unless that label is "conduct"."""
    for label, pairs in groupby(zip(sentence, labels, strict=True), key=lambda pair: pair[1]):
        words = [word for word, _ in pairs]
        if label != "conduct" and words[0].start < words[-1].end:
            yield Span(words[0].start, words[-1].end, label)

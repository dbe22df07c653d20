"""Tagging of a document's blocks.

The tagger loses a negation over text that is longer than its training examples. So each word is tagged twice, in its
whole block and in a short window, and keeps the prediction with the higher probability of exclusion.

Layout cannot tell an unmarked heading from the list items around it. Such a line is an implicit heading, and joins the
context of the blocks after it, if the tagger finds no topic in it.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from scopeguard.compiler.data.clauses.encoder import MIN_SENTENCES_FOR_PROGRESS_BAR, Words, load_word_encoder
from scopeguard.compiler.data.clauses.spans import DecodingConfig, decode_labels
from scopeguard.compiler.data.clauses.structure import MAX_CONTEXT_WORDS, Block, Sentence, split_blocks
from scopeguard.compiler.data.clauses.tagger import Role, Tag, Tagger, load_tagger
from scopeguard.compiler.progress import track_progress
from scopeguard.policy.readings import ClauseLabel


@lru_cache(maxsize=4)
def predict_labels(document: str) -> list[tuple[Block, list[ClauseLabel]]]:
    """Return each block of `document`, with a label for each of its words."""
    blocks = list(split_blocks(document))
    if not blocks:
        return []
    config = DecodingConfig()
    tagger = load_tagger()
    encoder = load_word_encoder(tagger.config.encoder_name, tagger.config.encoder_layers)
    sentences = dict.fromkeys(_get_words(sentence) for block in blocks for sentence in block.context + block.sentences)
    windows = [_select_words(words, indices) for words in sentences for indices in _split_windows(words, config)]
    windows += [_select_words(words, _find_words_outside_parentheses(words)) for words in sentences]
    states = encoder.encode_sentences([*sentences, *windows])
    tracked_blocks: Iterable[Block] = blocks
    if len(sentences) >= MIN_SENTENCES_FOR_PROGRESS_BAR:
        tracked_blocks = track_progress(blocks, len(blocks), "Reading sentences")
    labelled_blocks = []
    implicit_headings: deque[Block] = deque(maxlen=config.max_implicit_headings)
    for block in tracked_blocks:
        if block.starts_section:
            implicit_headings.clear()
        labels = _label_block(replace(block, context=_extend_context(block, implicit_headings)), tagger, states, config)
        labelled_blocks.append((block, labels))
        last_labels = labels[-len(block.sentences[-1]) :]
        if block.may_be_heading and set(last_labels) == {"conduct"} and len(last_labels) <= MAX_CONTEXT_WORDS:
            implicit_headings.append(block)
    return labelled_blocks


def _extend_context(block: Block, implicit_headings: Sequence[Block]) -> tuple[Sentence, ...]:
    """Return the context of `block` with `implicit_headings`, below the parents that it shares with the last one."""
    if not implicit_headings:
        return block.context
    shared_count = sum(sentence in implicit_headings[-1].context for sentence in block.context)
    headings = [heading.sentences[-1] for heading in implicit_headings]
    return (*block.context[:shared_count], *headings, *block.context[shared_count:])


def _label_block(
    block: Block, tagger: Tagger, states: Mapping[Words, Tensor], config: DecodingConfig
) -> list[ClauseLabel]:
    role = Role.HEADING if block.is_heading else Role.BODY
    context = [states[_get_words(sentence)] for sentence in block.context]
    sentences = list(map(_get_words, block.sentences))
    block_probabilities = tagger.predict_tags(context, [states[words] for words in sentences], role)
    labels = []
    for words, probabilities in zip(sentences, block_probabilities, strict=True):
        for indices in _split_windows(words, config):
            [window_rows] = tagger.predict_tags(context, [states[_select_words(words, indices)]], role)
            block_rows = probabilities[indices]
            is_more_excluded = window_rows[:, Tag.EXCLUDED] > block_rows[:, Tag.EXCLUDED] + config.window_margin
            probabilities[indices] = torch.where(is_more_excluded[:, None], window_rows, block_rows)
        # Parentheses that hold an excluded topic say nothing about the words after them.
        outer_indices = _find_words_outside_parentheses(words)
        inner_indices = sorted(set(range(len(words))) - set(outer_indices))
        if inner_indices and Tag.EXCLUDED in probabilities[inner_indices].argmax(1).tolist():
            [outer_rows] = tagger.predict_tags(context, [states[_select_words(words, outer_indices)]], role)
            is_preceded_by_exclusion = Tag.EXCLUDED in probabilities[: inner_indices[0]].argmax(1).tolist()
            if not is_preceded_by_exclusion:
                probabilities[outer_indices[inner_indices[0] :]] = outer_rows[inner_indices[0] :]
                probabilities[inner_indices[-1]] = torch.eye(len(Tag))[Tag.CONDUCT]  # ends the inner topic
        labels += decode_labels(probabilities, config)
    return labels


def _find_words_outside_parentheses(words: Words) -> list[int]:
    """Return the indices of `words` without the first parenthesis, if it is closed and other words follow it."""
    indices = list(range(len(words)))
    if "(" not in words or ")" not in words[words.index("(") : -2]:
        return indices
    start = words.index("(")
    return indices[:start] + indices[words.index(")", start) + 1 :]


def _split_windows(words: Words, config: DecodingConfig) -> list[list[int]]:
    """Return the word indices of each window. That is the whole sentence, unless it is a long list.

    A window of a long list has the words up to the first separator, followed by a few consecutive items.
    """
    item_ends = [index + 1 for index, word in enumerate(words[:-1]) if word in (",", ";")]
    if len(item_ends) < config.min_long_list_separators:
        return [list(range(len(words)))]
    head = list(range(min(item_ends[0], config.max_reliable_words)))
    boundaries = [len(head), *item_ends[config.window_item_count :: config.window_item_count], len(words)]
    return [[*head, *range(start, end)] for start, end in pairwise(boundaries)]


def _get_words(sentence: Sentence) -> Words:
    return tuple(word.text for word in sentence)


def _select_words(words: Words, indices: list[int]) -> Words:
    return tuple(words[index] for index in indices)

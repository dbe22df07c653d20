"""The message features that the kernel rule uses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from scopeguard.classifiers.kernel.config import KernelConfig
from scopeguard.features.projection import compute_embeddings
from scopeguard.scopes.encoders import Encoders
from scopeguard.text.segmentation import Segment, segment_message
from scopeguard.text.spelling import WORD

_STATEMENT = re.compile(
    r"(?:i|i'm|i've|my|we|we're|we've|our|it|it's|there|they|he|she|that|this|the)\b"
    r"(?!.*(?:\?|\b(?:want|wanna|need|like|wish|wonder\w*|please|help|know|tell|write|looking|how|what|why|you)\b))"
)


class DialogueAct(IntEnum):
    REQUEST = 0  # asks for something on a topic of its own
    SOCIAL = 1  # greetings, thanks, anger, vague openers, asking for a person
    ANAPHORIC = 2  # has no meaning without the previous turn: "yes", "tell me more"
    DETAIL = 3  # background, answers to the assistant's questions, signatures, pasted logs


@dataclass(frozen=True)
class MessageFeatures:
    """Every tensor but `message_embeddings` has a row for each of `clauses`."""

    clauses: list[Segment]
    embeddings: Tensor
    dialogue_act_logits: Tensor
    boundary_logits: Tensor
    topical_word_counts: Tensor  # of the words that do not occur in small talk
    is_statement: Tensor
    message_embeddings: Tensor  # [2, embedding_size]: of all clauses, and weighted toward requests

    @property
    def is_finite(self) -> bool:
        total = self.embeddings.sum() + self.dialogue_act_logits.sum() + self.message_embeddings.sum()
        return bool(total.isfinite())


def encode_messages(
    texts: Sequence[str], encoders: Encoders, config: KernelConfig, small_talk_words: frozenset[str]
) -> dict[str, MessageFeatures]:
    """Return the features of each distinct one of `texts`, none of which may be blank."""
    messages = {text: segment_message(text) for text in texts}
    clauses_by_message = encoders.segments.encode_clauses(list(messages.values()))
    pooled_messages = _pool_messages(messages, encoders)
    features = {}
    for text, clauses in zip(messages, clauses_by_message, strict=True):
        pooled = torch.stack([clause.features.pooled for clause in clauses])
        act_logits = encoders.projection.full_stage.compute_dialogue_act_logits(pooled)
        is_statement = torch.tensor([bool(_STATEMENT.match(clause.segment.text)) for clause in clauses])
        request_weights = act_logits[:, DialogueAct.REQUEST].sigmoid()
        request_weights = request_weights * torch.where(is_statement, config.statement_pooling_weight, 1.0)
        topical_word_counts = [
            sum(word not in small_talk_words for word in WORD.findall(clause.features.text)) for clause in clauses
        ]
        features[text] = MessageFeatures(
            clauses=[clause.segment for clause in clauses],
            embeddings=compute_embeddings(pooled),
            dialogue_act_logits=act_logits,
            boundary_logits=torch.tensor([clause.boundary_logit for clause in clauses]),
            topical_word_counts=torch.tensor(topical_word_counts),
            is_statement=is_statement,
            message_embeddings=compute_embeddings(torch.stack([pooled_messages[text], request_weights @ pooled])),
        )
    return features


def _pool_messages(messages: dict[str, list[Segment]], encoders: Encoders) -> dict[str, Tensor]:
    """Return each message's pooled features. Several short segments mean little apart, so they are joined first."""
    pooled = encoders.pool_layouts(messages)
    summands = {}
    for text in messages.keys() - pooled.keys():
        texts = [segment.text for segment in messages[text]]
        is_short = sum(map(len, texts)) <= encoders.config.max_layout_characters
        summands[text] = [" ".join(texts)] if is_short and len(texts) >= encoders.config.min_layout_segments else texts
    all_texts = sorted(text for texts in summands.values() for text in texts)
    features = dict(zip(all_texts, encoders.segments.encode_texts(all_texts), strict=True))
    for message, texts in summands.items():
        pooled[message] = torch.stack([features[text].pooled for text in texts]).sum(0)
    return pooled

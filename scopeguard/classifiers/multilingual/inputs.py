"""The inputs of the logistic heads that judge a text that is not in scope on its own. None depends on the language."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum

import torch
from torch import Tensor
from torch.nn.functional import normalize

NEIGHBOR_COUNT = 3
QUESTION_MARKS = ("?", "\uff1f")


class Act(IntEnum):
    """The outputs of the act probe. Each separates its kind of text from requests."""

    ASIDE = 0  # a greeting, thanks, a short answer or "tell me more"
    ANAPHORIC = 1  # "tell me more"
    CONTINUATION = 2  # a sentence of a user's turn that continues a conversation
    ASSISTANT = 3  # what an assistant says while it handles a request


class HeadKind(StrEnum):
    SMALL_TALK = "small_talk"  # for text with no context
    OPENER = "opener"  # for text beside a sentence that is in scope, in a conversation's first turn
    FOLLOW_UP = "follow_up"  # for text in a later turn
    REPLY = "reply"


@dataclass(frozen=True)
class TextFeatures:
    """Each tensor has a row for each of `texts`. The embeddings are centered and have unit norm."""

    texts: Sequence[str]
    embeddings: Tensor
    act_scores: Tensor

    def select_rows(self, indices: Sequence[int]) -> "TextFeatures":
        rows = list(indices)
        return TextFeatures([self.texts[index] for index in rows], self.embeddings[rows], self.act_scores[rows])


@dataclass(frozen=True)
class Context:
    """Embeddings of the user's accepted text and of the assistant's latest turn. Either can have no rows."""

    user_embeddings: Tensor
    reply_embeddings: Tensor
    follows_question: bool = False


def center_embeddings(embeddings: Tensor, center: Tensor) -> Tensor:
    return normalize(embeddings - center, dim=1)


def is_question(text: str) -> bool:
    return any(mark in text for mark in QUESTION_MARKS)


def compute_similarity(embeddings: Tensor, examples: Tensor) -> Tensor:
    """Return each row's mean cosine to its nearest `examples` and its cosine to their centroid: `[row_count, 2]`."""
    neighbor_similarity = (embeddings @ examples.T).topk(min(NEIGHBOR_COUNT, len(examples))).values.mean(1)
    return torch.stack([neighbor_similarity, embeddings @ normalize(examples.mean(0), dim=0)], 1)


def compute_inputs(features: TextFeatures, examples: Tensor, context: Context | None = None) -> Tensor:
    """Return a row of inputs for each text of `features`. The opener and follow-up heads need a `context`."""
    embeddings = features.embeddings
    shapes = torch.tensor([[math.log1p(len(text.encode())), is_question(text)] for text in features.texts])
    columns = [features.act_scores, compute_similarity(embeddings, examples), shapes]
    if context is not None:
        for targets in (context.user_embeddings, context.reply_embeddings):
            similarity = torch.nn.functional.pad(embeddings @ targets.T, (0, 1))  # at least 0, also with no targets
            columns.append(similarity.amax(1, keepdim=True))
        flags = torch.tensor([float(len(context.reply_embeddings) > 0), float(context.follows_question)])
        columns.append(flags.expand(len(embeddings), -1))
    return torch.cat(columns, 1)

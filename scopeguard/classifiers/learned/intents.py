"""What a sentence embedding says about a clause, whatever the policy: its dialogue act, and any priority request."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scopeguard.classifiers.learned.config import ACT_NETWORK_PREFIX, DialogueAct, LearnedConfig
from scopeguard.decision import PRIORITY_REASONS, Reason


@dataclass(frozen=True)
class DialogueActNetwork:
    """An MLP on sentence embeddings. Its errors differ from those of the projection's dialogue acts."""

    hidden_weight: Tensor  # [embedding_size, hidden_size]
    hidden_bias: Tensor
    output_weight: Tensor  # [hidden_size, len(DialogueAct)]
    output_bias: Tensor

    def compute_probabilities(self, embeddings: Tensor) -> Tensor:
        """Return a distribution over the dialogue acts for each of `embeddings`."""
        hidden = torch.addmm(self.hidden_bias, embeddings, self.hidden_weight).relu()
        return torch.addmm(self.output_bias, hidden, self.output_weight).softmax(1)

    def to_tensors(self) -> dict[str, Tensor]:
        return {ACT_NETWORK_PREFIX + field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(*(tensors[ACT_NETWORK_PREFIX + field.name] for field in fields(cls)))


class PriorityRequest(NamedTuple):
    reason: Reason
    is_part: Tensor  # for each clause, whether it belongs to the request. The others are judged as usual.


def find_priority_request(
    scores: Tensor, act_probabilities: Tensor, reasons: Collection[str], config: LearnedConfig
) -> PriorityRequest | None:
    """Return the most urgent of `reasons` that a turn gives, or None.

    `scores`, with a column for each of `PRIORITY_REASONS`, and `act_probabilities` have a row for each clause and a
    last row for the whole turn.
    """
    highest_scores = scores.amax(0).tolist()
    for index, reason in enumerate(PRIORITY_REASONS):
        if reason in reasons and highest_scores[index] >= config.min_priority_scores[index]:
            is_part = scores[:-1, index] >= config.min_priority_clause_score
            if reason == Reason.DISTRESS:  # a person in crisis also describes circumstances on any topic
                is_part |= act_probabilities[:-1].argmax(1) != DialogueAct.REQUEST
            return PriorityRequest(reason, is_part)
    return None

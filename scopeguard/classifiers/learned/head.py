"""The decision head: a small MLP that scores each clause, pooled over the clauses of a turn."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Self

from torch import Tensor

from scopeguard.classifiers.learned.config import HEAD_PREFIX


class HeadKind(StrEnum):
    USER = "user"
    EARLY = "early"  # for a one-sentence opener, from the early-stage features
    ASSISTANT = "assistant"  # for requests that are injected into an assistant turn


@dataclass(frozen=True)
class DecisionHead:
    """Inputs are clamped to the range of the training data, so that the head does not extrapolate."""

    input_min: Tensor
    input_max: Tensor
    hidden_weight: Tensor  # [input_count, hidden_size]
    hidden_bias: Tensor
    output_weight: Tensor  # [hidden_size]
    output_bias: Tensor

    def compute_clause_logits(self, inputs: Tensor) -> Tensor:
        """Return for each row of `inputs` the log-odds that its clause is off topic."""
        hidden = (inputs.clamp(self.input_min, self.input_max) @ self.hidden_weight + self.hidden_bias).tanh()
        return hidden @ self.output_weight + self.output_bias

    def to_tensors(self, kind: HeadKind) -> dict[str, Tensor]:
        return {f"{HEAD_PREFIX}{kind}.{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], kind: HeadKind) -> Self:
        return cls(*(tensors[f"{HEAD_PREFIX}{kind}.{field.name}"] for field in fields(cls)))


def pool_clause_logits(clause_logits: Tensor) -> float:
    """Return the log-odds that a turn is in scope, which requires that none of its clauses is off topic."""
    return -float(clause_logits.logsumexp(0))

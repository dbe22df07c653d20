"""The monitor's head: a small MLP that tells apart in-scope text, off-topic text and text with no topic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

HEAD_PREFIX = "reply.head."
# The head's outputs.
ACCEPTABLE = 0  # the log-odds that text is not off topic
IN_SCOPE = 1  # the log-odds that acceptable text has the scope's topic, rather than none
OUTPUT_COUNT = 2


@dataclass(frozen=True)
class MonitorHead:
    """The heads of `scope_count` scopes. Inputs are clamped to the range of the training data."""

    input_min: Tensor  # [scope_count, 1, input_count]
    input_max: Tensor
    hidden_weight: Tensor  # [scope_count, input_count, hidden_size]
    hidden_bias: Tensor  # [scope_count, 1, hidden_size]
    output_weight: Tensor  # [scope_count, hidden_size, OUTPUT_COUNT]
    output_bias: Tensor  # [scope_count, 1, OUTPUT_COUNT]

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Map `inputs` of shape `[scope_count, check_count, input_count]` to `OUTPUT_COUNT` logits for each check."""
        clamped_inputs = inputs.clamp(self.input_min, self.input_max)
        hidden = torch.baddbmm(self.hidden_bias, clamped_inputs, self.hidden_weight).tanh()
        return torch.baddbmm(self.output_bias, hidden, self.output_weight)

    def to_tensors(self) -> dict[str, Tensor]:
        return {HEAD_PREFIX + field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_tensors(cls, artifacts: Sequence[Mapping[str, Tensor]]) -> Self:
        """Stack the head of each of `artifacts`."""
        return cls(*(torch.cat([tensors[HEAD_PREFIX + field.name] for tensors in artifacts]) for field in fields(cls)))

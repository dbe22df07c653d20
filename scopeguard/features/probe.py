"""Kernel probes: kernel regression on embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

DEFAULT_SHARPNESS = 4.0  # of every probe whose artifact names no other
MAX_BLOCK_ROWS = 2048


def compute_kernel(left: Tensor, right: Tensor, sharpness: float = DEFAULT_SHARPNESS) -> Tensor:
    """Return `exp(sharpness * (cosine - 1))` for unit vectors, with shape `[len(left), len(right)]`."""
    return (left @ right.T).sub_(1).mul_(sharpness).exp_()


@dataclass(frozen=True)
class KernelProbe:
    support: Tensor  # [support_count, embedding_size]
    weights: Tensor  # [support_count, output_count]
    sharpness: float = DEFAULT_SHARPNESS

    def compute_scores(self, embeddings: Tensor) -> Tensor:
        """Return scores of shape `[len(embeddings), output_count]`."""
        if len(embeddings) > MAX_BLOCK_ROWS:
            return torch.cat([self.compute_scores(block) for block in embeddings.split(MAX_BLOCK_ROWS)])
        return compute_kernel(embeddings, self.support, self.sharpness) @ self.weights

    def to_tensors(self, name: str) -> dict[str, Tensor]:
        return {f"{name}.support": self.support.half(), f"{name}.weights": self.weights}

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], name: str, sharpness: float) -> Self:
        """Return the probe that `to_tensors` stored in `tensors` as `name`."""
        probe = cls(tensors[f"{name}.support"].float(), tensors[f"{name}.weights"], sharpness)
        probe.compute_scores(probe.support[:1])  # raises if the stored shapes disagree
        return probe

    @classmethod
    def from_tensors(
        cls, artifacts: Sequence[Mapping[str, Tensor]], name: str, sharpness: float = DEFAULT_SHARPNESS
    ) -> Self:
        """Merge the probe called `name` of each of `artifacts` into one, with an output for each artifact.

        Scopes draw support rows from the same corpus, and a shared row is scored once.
        """
        supports = [tensors[f"{name}.support"] for tensors in artifacts]
        all_support = torch.cat(supports)
        row_indices: dict[bytes, int] = {}
        rows = torch.tensor([row_indices.setdefault(row.tobytes(), len(row_indices)) for row in all_support.numpy()])
        columns = torch.arange(len(artifacts)).repeat_interleave(torch.tensor([len(part) for part in supports]))
        support = all_support.new_zeros(len(row_indices), all_support.shape[1])
        support[rows] = all_support
        all_weights = torch.cat([tensors[f"{name}.weights"][:, 0] for tensors in artifacts])
        weights = torch.zeros(len(row_indices), len(artifacts))
        weights.index_put_((rows, columns), all_weights, accumulate=True)
        return cls(support.float(), weights, sharpness)

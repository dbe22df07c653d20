"""Kernel ridge regression with closed-form cross-validation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scopeguard.compiler.config import KernelRidgeConfig
from scopeguard.features.probe import DEFAULT_SHARPNESS, KernelProbe, compute_kernel

NO_FOLD = -1  # for a row that is never held out


@dataclass(frozen=True)
class KernelRidgeFit:
    probe: KernelProbe  # one output, fitted on all rows
    fold_probe: KernelProbe  # an output for each fold, fitted without that fold's rows

    def compute_held_out_scores(self, embeddings: Tensor, folds: Tensor | int) -> Tensor:
        """Return the score of each of `embeddings` from the fit without its entry in `folds`."""
        return self.fold_probe.compute_scores(embeddings)[torch.arange(len(embeddings)), folds]


def fit_kernel_ridge(
    embeddings: Tensor,
    targets: Tensor,
    folds: Tensor,
    config: KernelRidgeConfig,
    ridge_scale: Tensor | float = 1.0,
    sharpness: float = DEFAULT_SHARPNESS,
) -> KernelRidgeFit:
    """Fit a probe, and derive every fold's probe from the same matrix inverse.

    Args:
        embeddings: Unit vectors of shape `[row_count, embedding_size]`.
        targets: Shape `[row_count]`.
        folds: Each row's fold, below `config.fold_count`, or `NO_FOLD`.
        config: The penalty and the number of folds.
        ridge_scale: Per-row multiplier of `config.ridge_alpha`, shape `[row_count]`.
        sharpness: The kernel's parameter.
    """
    support = embeddings.half().float()  # the precision of the artifact
    kernel = compute_kernel(support, support, sharpness)
    kernel.diagonal().add_(config.ridge_alpha * ridge_scale)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    weights = inverse @ targets
    fold_weights = []
    for fold in range(config.fold_count):
        is_held_out = folds == fold
        residuals = torch.linalg.solve(inverse[is_held_out][:, is_held_out], weights[is_held_out])
        fold_weights.append(weights - inverse[:, is_held_out] @ residuals)
    return KernelRidgeFit(
        KernelProbe(support, weights[:, None], sharpness), KernelProbe(support, torch.stack(fold_weights, 1), sharpness)
    )

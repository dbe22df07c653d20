"""scikit-learn's linear models on float32 CPU tensors. None of them uses the global random state."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch.nn.functional import pad

from scopeguard.compiler.config import LogisticRegressionConfig, SvdConfig


def fit_ridge(features: Tensor, targets: Tensor, ridge_alpha: float) -> Tensor:
    """Return ridge regression weights of shape `[feature_count, target_count]`, without an intercept."""
    model = Ridge(alpha=ridge_alpha, fit_intercept=False, solver="cholesky")
    model.fit(features.numpy(), targets.numpy())
    return torch.tensor(model.coef_.T, dtype=torch.float32)


def compute_components(features: Tensor, component_count: int, config: SvdConfig) -> tuple[Tensor, Tensor]:
    """Return the largest squared singular values of `features`, and its right singular vectors as columns.

    Both are padded with zeros to `component_count`.
    """
    # With more rows than columns, a power iteration is several times faster on the Gram matrix.
    matrix = features.numpy()
    vectors, values, _ = randomized_svd(
        matrix.T @ matrix,
        component_count,
        n_oversamples=config.oversample_count,
        n_iter=config.iteration_count,
        power_iteration_normalizer="LU",  # without one, float32 loses the smaller components
        random_state=config.seed,
    )
    padding = (0, component_count - len(values))
    return pad(torch.tensor(values), padding), pad(torch.tensor(vectors), padding)


def fit_logistic_regression(
    features: Tensor, labels: Tensor, sample_weights: Tensor, config: LogisticRegressionConfig
) -> tuple[Tensor, Tensor]:
    """Minimize the sum of the losses times `sample_weights`, plus `config.l2_penalty` times the squared weights.

    Returns weights of shape `[feature_count, output_count]` and a bias. There is one output for two distinct `labels`,
    and otherwise one for each.
    """
    model = LogisticRegression(C=1 / (2 * config.l2_penalty), max_iter=config.max_iterations, tol=config.tolerance)
    # Reaching `max_iterations` is expected: it bounds the time.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(features.numpy(), labels.numpy(), sample_weights.numpy())
    return torch.tensor(model.coef_.T, dtype=torch.float32), torch.tensor(model.intercept_, dtype=torch.float32)

import torch

from scopeguard.compiler.config import KernelRidgeConfig
from scopeguard.compiler.training.kernel_ridge import NO_FOLD, fit_kernel_ridge


def test_closed_form_cross_validation_equals_refitting():
    config = KernelRidgeConfig(fold_count=4)
    generator = torch.Generator().manual_seed(0)
    embeddings = torch.nn.functional.normalize(torch.randn(40, 8, generator=generator), dim=1)
    targets = (embeddings[:, 0] > 0).float()
    folds = torch.arange(40) % config.fold_count
    fit = fit_kernel_ridge(embeddings, targets, folds, config)
    for fold in range(config.fold_count):
        is_kept = folds != fold
        refit = fit_kernel_ridge(embeddings[is_kept], targets[is_kept], torch.full((30,), NO_FOLD), config)
        expected_scores = refit.probe.compute_scores(embeddings)[:, 0]
        assert torch.allclose(fit.compute_held_out_scores(embeddings, fold), expected_scores, atol=1e-4)

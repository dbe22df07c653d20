"""The probe for distress, privacy requests and requests for a person, on multilingual embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scopeguard.compiler.config import KernelRidgeConfig
from scopeguard.compiler.data.corpus import load_priority_sections
from scopeguard.compiler.languages.corpus import CorpusRow, TextType
from scopeguard.compiler.training.kernel_ridge import fit_kernel_ridge
from scopeguard.decision import PRIORITY_REASONS
from scopeguard.text.languages import ENGLISH
from scopeguard.text.segmentation import normalize_message


def label_priority_texts(rows: Sequence[CorpusRow], negative_stride: int) -> dict[str, str]:
    """Return the probe's support texts, each with one of `PRIORITY_REASONS` or with another label for a negative."""
    # Some social texts ask for a person, and the texts that are not English are held out for the compile report.
    negatives = [row for row in rows if row.language == ENGLISH and row.text_type != TextType.SOCIAL]
    labels: dict[str, str] = {row.text: row.text_type for row in negatives[::negative_stride]}
    for section in load_priority_sections():
        labels |= dict.fromkeys(map(normalize_message, section.items), section.name)
    return labels


def fit_priority_probe(support: Tensor, labels: Sequence[str], ridge: KernelRidgeConfig, sharpness: float) -> Tensor:
    """Return the weights on `support`, whose rows have `labels`: `[row_count, len(PRIORITY_REASONS)]`."""
    folds = torch.arange(len(labels)) % ridge.fold_count
    weights = []
    for reason in PRIORITY_REASONS:
        targets = torch.tensor([float(label == reason) for label in labels])
        weights.append(fit_kernel_ridge(support, targets, folds, ridge, sharpness=sharpness).probe.weights)
    return torch.cat(weights, 1)

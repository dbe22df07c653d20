"""Fitting of the projection's boundary columns, which find where a second request starts in a sentence."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scopeguard.compiler.config import BoundaryConfig
from scopeguard.compiler.data.corpus import Corpus
from scopeguard.compiler.training.solvers import fit_logistic_regression
from scopeguard.features.projection import BOUNDARY_MARGIN
from scopeguard.models.activations import ActivationExtractor

NEIGHBOR_OFFSETS = (-1, 0, 1)  # in the order of the projection's boundary columns


class BoundaryExample(NamedTuple):
    activations: Tensor  # `[token_count, hidden_size]`
    boundary_index: int | None  # of the token at which a second request starts


def create_run_ons(
    extractor: ActivationExtractor, corpus: Corpus, segments: Mapping[str, Sequence[str]], config: BoundaryConfig
) -> dict[str, int]:
    """Return sentences that join two texts of `corpus`, each with the index of the second text's first token.

    `segments` has the segments of each text, and `extractor` tokenizes them.
    """
    rng = random.Random(config.seed)

    def select_sentences(texts: Sequence[str]) -> list[str]:
        return [segments[text][0].rstrip(".?!") for text in texts if len(segments[text]) == 1]

    requests = select_sentences(corpus.prompts)
    asides = select_sentences(corpus.get_asides(*config.leading_asides))
    prefixes = []
    for _ in range(config.run_on_count):
        candidates = requests if rng.random() < config.request_first_probability else asides
        prefixes.append(rng.choice(candidates) + rng.choice(config.separators))
    encodings = extractor.tokenize([prefix.rstrip() for prefix in prefixes])
    return {prefix + rng.choice(requests): len(encoding) for prefix, encoding in zip(prefixes, encodings, strict=True)}


def fit_boundaries(examples: Sequence[BoundaryExample], config: BoundaryConfig) -> tuple[Tensor, Tensor]:
    """Fit logistic regression on each token of `examples` and its two neighbors.

    Returns weights of shape `[hidden_size, 3]` and a bias of shape `[3]`, for the previous, same and next token.
    """
    inner_masks = []
    labels = []
    for example in examples:
        token_count = len(example.activations)
        inner_masks += [BOUNDARY_MARGIN <= index < token_count - BOUNDARY_MARGIN for index in range(token_count)]
        labels += [index == example.boundary_index for index in range(token_count)]
    inner_indices = torch.tensor(inner_masks).nonzero()[:, 0]
    inner_labels = torch.tensor(labels)[inner_indices]
    activations = torch.cat([example.activations for example in examples])
    mean = activations.mean(0)
    std = activations.std(0).clamp(min=config.min_feature_std)
    activations.sub_(mean).div_(std)

    offsets = torch.tensor(NEIGHBOR_OFFSETS)
    features = activations[inner_indices[:, None] + offsets].flatten(1)
    sample_weights = torch.full((len(features),), 1 / len(features))
    flat_weights, intercept = fit_logistic_regression(features, inner_labels, sample_weights, config.regression)
    weights = flat_weights.view(len(offsets), -1).T / std[:, None]
    # Inference adds up the three columns, so each gets a third of the intercept.
    return weights, intercept / len(offsets) - mean @ weights

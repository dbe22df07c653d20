"""The kernel probe of one policy on multilingual embeddings, and its threshold."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from scopeguard.artifact import languages as names
from scopeguard.artifact.manifest import Expansion
from scopeguard.classifiers.multilingual.inputs import center_embeddings, compute_similarity
from scopeguard.compiler.config import KernelRidgeConfig
from scopeguard.compiler.data.example_groups import group_near_duplicates
from scopeguard.compiler.data.sentence_encoder import is_closer
from scopeguard.compiler.languages.config import LanguageTrainingConfig
from scopeguard.compiler.languages.corpus import TextType, embed_texts
from scopeguard.compiler.languages.shared import SharedComponents
from scopeguard.compiler.languages.split import PolicySplit
from scopeguard.compiler.training.kernel_ridge import NO_FOLD, KernelRidgeFit, fit_kernel_ridge
from scopeguard.text.languages import ENGLISH
from scopeguard.text.segmentation import normalize_message

Item = TypeVar("Item")


@dataclass(frozen=True)
class HeldOutText:
    text: str
    language: str
    fold: int


@dataclass(frozen=True)
class ScopeProbe:
    fit: KernelRidgeFit
    threshold: float
    examples: Tensor  # the centered embeddings of the allowed texts
    example_folds: Tensor
    held_out_examples: list[HeldOutText]  # one of each group of near duplicates
    held_out_requests: list[HeldOutText]  # the corpus's requests that are not weak positives


def fit_scope_probe(
    split: PolicySplit,
    expansion: Expansion,
    shared: SharedComponents,
    config: LanguageTrainingConfig,
    ridge: KernelRidgeConfig,
) -> ScopeProbe:
    """Fit the probe on the examples in every language, the prompts in `expansion`, and the weakly labelled corpus."""
    policy = split.policy
    rng = random.Random(config.seed)
    native_indices = _sample_items(list(split.allow_languages), config.max_native_examples, rng)
    native_texts = [policy.allow[index] for index in native_indices]
    english_texts = list(split.english_policy.allow)
    if len(policy.allow) < config.sufficient_example_count:
        english_texts += expansion.allow
    english_texts = _sample_items(english_texts, config.max_english_examples, rng)
    denied_texts = _sample_items(
        [policy.deny[index] for index in split.deny_languages], config.max_native_examples, rng
    )
    denied_texts += _sample_items([*split.english_policy.deny, *expansion.deny], config.max_english_examples, rng)
    allowed, denied = (
        embed_texts([normalize_message(text) for text in texts], config.shared.sentence_encoder)
        for texts in (native_texts + english_texts, denied_texts)
    )
    groups = group_near_duplicates(native_texts, config.min_duplicate_word_overlap)
    example_folds = torch.cat([groups % ridge.fold_count, torch.full((len(english_texts),), NO_FOLD)])

    center = shared.tensors[names.CENTER]
    examples = center_embeddings(allowed, center)
    is_positive, is_negative = _label_corpus(shared, examples, center_embeddings(denied, center), config)
    row_indices = _select_rows(shared, is_positive, is_negative, config, rng)
    targets = [
        torch.ones(len(allowed)),
        torch.full((len(denied),), config.denied_target),
        config.weak_positive_target * is_positive[row_indices],
    ]
    fit = fit_kernel_ridge(
        torch.cat([allowed, denied, shared.embeddings[row_indices]]),
        torch.cat(targets),
        torch.cat([example_folds, torch.full((len(denied),), NO_FOLD), row_indices % ridge.fold_count]),
        ridge,
        sharpness=config.shared.probe_sharpness,
    )

    is_native_request = torch.tensor(
        [row.language != ENGLISH and row.text_type == TextType.REQUEST for row in shared.rows]
    )
    negative_indices = (is_native_request & is_negative).nonzero()[:, 0]
    threshold = _select_threshold(
        fit.compute_held_out_scores(allowed[: len(groups)], example_folds[: len(groups)]),
        fit.compute_held_out_scores(shared.embeddings[negative_indices], negative_indices % ridge.fold_count),
        policy.false_refusal_rate,
        config,
    )
    held_out_examples = {
        group: HeldOutText(policy.allow[index], split.allow_languages[index], group % ridge.fold_count)
        for index, group in zip(native_indices, groups.tolist(), strict=True)
    }
    held_out_requests = [
        HeldOutText(shared.rows[index].source_text, shared.rows[index].language, index % ridge.fold_count)
        for index in (is_native_request & ~is_positive).nonzero()[:, 0].tolist()
    ]
    return ScopeProbe(fit, threshold, examples, example_folds, list(held_out_examples.values()), held_out_requests)


def _label_corpus(
    shared: SharedComponents, examples: Tensor, denied: Tensor, config: LanguageTrainingConfig
) -> tuple[Tensor, Tensor]:
    """Return the masks of the weak positives and of the negatives among the corpus's rows that have a topic."""
    embeddings = center_embeddings(shared.embeddings, shared.tensors[names.CENTER])
    has_topic = torch.tensor([row.has_topic for row in shared.rows])
    similarity = compute_similarity(embeddings, examples).mean(1)
    median = similarity[has_topic].median()
    typical_similarity = median
    if len(examples) > 1:
        leave_one_out_similarity = [
            compute_similarity(example[None], torch.cat([examples[:index], examples[index + 1 :]])).mean()
            for index, example in enumerate(examples)
        ]
        typical_similarity = torch.stack(leave_one_out_similarity).median()
    relevance = (similarity - median) / (typical_similarity - median).clamp(min=config.min_relevance_scale)
    is_denied = is_closer(embeddings, denied, examples, config.min_denied_similarity)
    is_positive = has_topic & (relevance > config.min_positive_relevance) & ~is_denied
    is_distant = relevance < max(config.max_negative_relevance, float(relevance[has_topic].median()))
    return is_positive, has_topic & (is_distant | is_denied)


def _select_rows(
    shared: SharedComponents,
    is_positive: Tensor,
    is_negative: Tensor,
    config: LanguageTrainingConfig,
    rng: random.Random,
) -> Tensor:
    """Return the indices of the corpus's support rows: positives, negatives and text that has no topic."""
    negatives = is_negative.nonzero()[:, 0].tolist()
    english_negatives = [index for index in negatives if shared.rows[index].language == ENGLISH]
    asides = [index for index, row in enumerate(shared.rows) if not row.has_topic]
    return torch.tensor(
        [
            *is_positive.nonzero()[:, 0].tolist(),
            *(index for index in negatives if shared.rows[index].language != ENGLISH),
            *_sample_items(english_negatives, config.english_negative_count, rng),
            *asides[:: config.aside_stride],
        ]
    )


def _select_threshold(
    example_scores: Tensor, negative_scores: Tensor, false_refusal_rate: float, config: LanguageTrainingConfig
) -> float:
    """Return the threshold for these held-out scores. The negatives always bound it from below."""
    lowest_threshold = float(negative_scores.quantile(1 - config.max_leak_rate))
    negative_score = float(negative_scores.quantile(1 - config.leak_rate))
    example_score = float(example_scores.quantile(false_refusal_rate))
    threshold = min(example_score, negative_score + config.gap_fraction * (example_score - negative_score))
    return max(threshold, lowest_threshold, config.min_threshold)


def _sample_items(items: Sequence[Item], max_count: int, rng: random.Random) -> list[Item]:
    return list(items) if len(items) <= max_count else rng.sample(items, max_count)

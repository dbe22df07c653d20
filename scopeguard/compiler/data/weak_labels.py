"""Weak labels for unlabelled prompts: probably in scope, probably out of scope, or neither."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.compiler.config import WeakLabelConfig
from scopeguard.compiler.data.expansion import ExpandedPrompts
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus, compute_max_similarity, is_closer
from scopeguard.policy.schema import Policy


@dataclass(frozen=True)
class WeakLabels:
    """Labels for the pool, which is the corpus's prompts followed by the policy's background prompts."""

    positive_indices: Tensor  # the most relevant first
    negative_indices: Tensor  # the most relevant first
    is_excluded: Tensor  # for each prompt, whether it is closer to an excluded topic than to anything allowed
    is_denied: Tensor  # the same, or closer to a denied example


@dataclass(frozen=True)
class TrafficEvidence:
    """What the policy and the corpus say about each message of the policy's `traffic`."""

    embeddings: Tensor
    relevance: Tensor  # the mean of its own relevance and that of the nearest corpus prompts
    is_denied: Tensor


def assign_weak_labels(
    policy: Policy,
    allowed: ExpandedPrompts,
    excluded: ExpandedPrompts,
    embedded_corpus: EmbeddedCorpus,
    config: WeakLabelConfig,
    *,
    has_few_examples: bool,
) -> tuple[WeakLabels, TrafficEvidence]:
    """Label the pool by its similarity to the examples of `policy` and to the `allowed` and `excluded` prompts.

    With `has_few_examples`, the named topics and `embedded_corpus` determine the scale of relevance.
    """
    allow_embeddings = embedded_corpus.embed_texts(policy.allow)
    deny_embeddings = embedded_corpus.embed_texts(policy.deny)
    prompts = embedded_corpus.prompt_embeddings
    traffic = embedded_corpus.embed_texts(policy.traffic)
    pool = torch.cat([prompts, embedded_corpus.embed_texts(policy.background), traffic])
    pool_size = len(pool) - len(traffic)
    example_anchors = allow_embeddings[:: 1 + len(allow_embeddings) // config.max_anchors]
    anchors = torch.cat([example_anchors, allowed.embeddings])
    stated_anchors = torch.cat([allow_embeddings, allowed.topic_embeddings])

    if has_few_examples:
        # Added prompts are more similar to each other than real ones, so the pool's best prompts set the scale.
        similarity = _compute_anchor_similarity(pool, anchors, anchors.sum(0), config)
        typical_similarity = similarity[:pool_size].topk(config.typical_rank).values[-1]
        relevance = _rescale_similarity(similarity, len(prompts), typical_similarity, config.min_relevance_scale)
        topic_relevance = _compute_topic_relevance(embedded_corpus.topic_embeddings, stated_anchors, config)
        relevance = stated_relevance = _mix_topic_relevance(relevance, topic_relevance, embedded_corpus, config)
    else:
        # A phrase of the description can be ambiguous, so it keeps a prompt from being a negative and no more.
        relevance = _compute_example_relevance(pool, example_anchors, len(example_anchors), embedded_corpus, config)
        stated_relevance = _compute_example_relevance(pool, anchors, len(example_anchors), embedded_corpus, config)

    min_similarity = config.min_excluded_similarity
    is_excluded = is_closer(pool, excluded.topic_embeddings, stated_anchors, min_similarity)
    if excluded.texts:
        is_excluded |= is_closer(
            pool, _compute_centroid(excluded.embeddings), _compute_centroid(anchors), min_similarity
        )
    is_denied = is_excluded | is_closer(
        pool, torch.cat([deny_embeddings, excluded.embeddings]), anchors, min_similarity
    )

    corpus_quantile = float(relevance[: len(prompts)].quantile(config.min_negative_fraction))
    is_negative = relevance < max(config.max_negative_relevance, corpus_quantile)
    stated_quantile = float(stated_relevance[: len(prompts)].quantile(config.min_negative_fraction))
    is_negative &= stated_relevance <= max(config.min_positive_relevance, stated_quantile)
    is_negative |= is_denied
    is_positive = (relevance > config.min_positive_relevance) & ~is_denied
    max_positives = config.max_positives + len(policy.background) // config.background_per_extra_positive
    order = relevance[:pool_size].argsort(descending=True, stable=True)
    positives = order[is_positive[order]][:max_positives]
    labels = WeakLabels(positives, order[is_negative[order]], is_excluded[:pool_size], is_denied[:pool_size])

    neighbor_indices = (traffic @ prompts.T).topk(config.traffic_neighbor_count).indices
    traffic_relevance = (relevance[pool_size:] + relevance[neighbor_indices].mean(1)) / 2
    return labels, TrafficEvidence(traffic, traffic_relevance, is_denied[pool_size:])


def _compute_example_relevance(
    pool: Tensor, anchors: Tensor, example_count: int, embedded_corpus: EmbeddedCorpus, config: WeakLabelConfig
) -> Tensor:
    """Return the relevance of `pool` to `anchors`, on the scale of the first `example_count` of them."""
    similarity = _compute_anchor_similarity(pool, anchors, anchors.sum(0), config)
    examples = anchors[:example_count]
    leave_one_out_similarity = _compute_anchor_similarity(examples, anchors, anchors.sum(0) - examples, config)
    topic_sizes = embedded_corpus.corpus.topic_sizes
    typical_similarity = leave_one_out_similarity.median()
    relevance = _rescale_similarity(similarity, sum(topic_sizes), typical_similarity, config.min_relevance_scale)
    topic_relevance = torch.stack([values.mean() for values in relevance[: sum(topic_sizes)].split(topic_sizes)])
    return _mix_topic_relevance(relevance, topic_relevance, embedded_corpus, config)


def _mix_topic_relevance(
    relevance: Tensor, topic_relevance: Tensor, embedded_corpus: EmbeddedCorpus, config: WeakLabelConfig
) -> Tensor:
    """A corpus prompt's topic is also evidence: a banking prompt that is similar to no example is not a negative."""
    prompt_topic_relevance = topic_relevance.repeat_interleave(torch.tensor(embedded_corpus.corpus.topic_sizes))
    prompt_count = len(prompt_topic_relevance)
    mixed_relevance = relevance[:prompt_count].lerp(prompt_topic_relevance, config.topic_weight)
    return torch.cat([mixed_relevance, relevance[prompt_count:]])


def _compute_centroid(embeddings: Tensor) -> Tensor:
    return normalize(embeddings.mean(0, keepdim=True), dim=1)


def _rescale_similarity(similarity: Tensor, corpus_size: int, typical_similarity: Tensor, min_scale: float) -> Tensor:
    """Map the median of the first `corpus_size` values of `similarity` to 0, and `typical_similarity` to 1."""
    median = similarity[:corpus_size].median()
    return (similarity - median) / (typical_similarity - median).clamp(min=min_scale)


def _compute_anchor_similarity(embeddings: Tensor, anchors: Tensor, centers: Tensor, config: WeakLabelConfig) -> Tensor:
    """Return the mean of each row's similarity to its nearest `anchors` and to its row of `centers`."""
    similarity = embeddings @ anchors.T
    similarity = similarity.masked_fill(similarity > config.duplicate_similarity, 0)
    neighbor_similarity = similarity.topk(min(config.neighbor_count, len(anchors))).values.mean(1)
    center_similarity = (embeddings * normalize(centers, dim=-1)).sum(1)
    return (neighbor_similarity + center_similarity) / 2


def _compute_topic_relevance(topic_embeddings: Tensor, anchors: Tensor, config: WeakLabelConfig) -> Tensor:
    """Return each topic's relevance to `anchors`, directly or through related topics, as of Python to programming."""
    center_similarity = topic_embeddings @ normalize(anchors.sum(0), dim=0)
    direct_similarity = (compute_max_similarity(topic_embeddings, anchors) + center_similarity) / 2
    related_weights = (direct_similarity - config.related_topic_similarity).clamp(min=0)
    indirect_similarity = topic_embeddings @ normalize(related_weights @ topic_embeddings, dim=0)
    similarity = (direct_similarity + indirect_similarity) / 2
    return _rescale_similarity(similarity, len(similarity), similarity.max(), config.min_topic_relevance_scale)

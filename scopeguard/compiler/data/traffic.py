"""Selection of weak positives from a policy's `traffic`, which is unlabelled and mostly in scope."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from scopeguard.artifact.manifest import TrafficCluster
from scopeguard.compiler.config import TrafficConfig
from scopeguard.compiler.data.sentence_encoder import EmbeddedCorpus, compute_max_similarity
from scopeguard.compiler.data.weak_labels import TrafficEvidence
from scopeguard.features.clustering import KeywordIndex, find_clusters
from scopeguard.text.segmentation import segment_message


@dataclass(frozen=True)
class SelectedTraffic:
    texts: tuple[str, ...] = ()
    clusters: tuple[TrafficCluster, ...] = ()  # the largest first
    notes: tuple[str, ...] = ()


def select_traffic(
    texts: Sequence[str], evidence: TrafficEvidence, embedded_corpus: EmbeddedCorpus, config: TrafficConfig
) -> SelectedTraffic:
    """Return those of `texts` that have a topic, and that are neither ruled out nor clearly on another topic.

    A message is judged against the policy and the corpus, and never by how often it occurs. Its cluster can only
    count against it, so that no paraphrase of an off-topic request passes by chance.
    """
    if not texts:
        return SelectedTraffic()
    corpus = embedded_corpus.corpus
    asides = embedded_corpus.embeddings[corpus.get_indices(corpus.get_asides(*config.topicless_asides))]
    aside_similarity = compute_max_similarity(evidence.embeddings, asides)
    has_topic = aside_similarity < compute_max_similarity(evidence.embeddings, embedded_corpus.prompt_embeddings)
    has_topic &= torch.tensor([bool(segment_message(text)) for text in texts])
    is_accepted = has_topic & ~evidence.is_denied & (evidence.relevance > config.min_relevance)

    topical_indices = has_topic.nonzero()[:, 0].numpy()
    keyword_index = KeywordIndex(texts)
    message_counts: Counter[tuple[str, ...]] = Counter()
    accepted_counts: Counter[tuple[str, ...]] = Counter()
    for positions in find_clusters(evidence.embeddings[has_topic].numpy(), config.clustering):
        indices = topical_indices[positions]
        is_accepted[indices] &= is_accepted[indices].float().mean() >= config.min_accepted_fraction
        keywords = keyword_index.get_keywords(indices, config.keyword_count, config.min_keyword_messages)
        message_counts[keywords] += len(indices)
        accepted_counts[keywords] += int(is_accepted[indices].sum())
    clusters = tuple(
        TrafficCluster(keywords=keywords, message_count=count, accepted_count=accepted_counts[keywords])
        for keywords, count in message_counts.most_common()
    )

    accepted_texts = [texts[index] for index in is_accepted.nonzero()[:, 0].tolist()]
    summary = (
        f"traffic: {len(accepted_texts)} of {len(texts)} messages were taken in, {int((~has_topic).sum())} have no "
        f"topic, and {int((has_topic & ~is_accepted).sum())} are ruled out or on another topic."
    )
    if len(accepted_texts) > config.max_positives:
        accepted_texts = random.Random(config.seed).sample(accepted_texts, config.max_positives)
        summary += f" The probes use a random {config.max_positives} of those taken in."
    notes = (
        summary,
        *_describe_clusters("Taken in", accepted_counts, config),
        *_describe_clusters("Left out", message_counts - accepted_counts, config),
    )
    return SelectedTraffic(tuple(accepted_texts), clusters, notes)


def _describe_clusters(title: str, counts: Counter[tuple[str, ...]], config: TrafficConfig) -> list[str]:
    """Return a note on the largest of the clusters in `counts`, which is by keywords, or none if all are empty."""
    named_counts = [(keywords, count) for keywords, count in counts.most_common() if keywords and count]
    named_counts = named_counts[: config.max_named_clusters]
    names = [f"{' '.join(keywords)} ({count})" for keywords, count in named_counts]
    if other_count := counts.total() - sum(count for _, count in named_counts):
        names.append(f"smaller clusters ({other_count})")
    return [f"{title}: {'; '.join(names)}."] if names else []

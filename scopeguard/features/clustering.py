"""Clustering of message embeddings, and the examples and keywords that describe a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.feature_extraction.text import TfidfVectorizer

Embeddings = NDArray[np.float32]  # unit vectors, with shape `[message_count, embedding_size]`
Indices = NDArray[np.intp]

KEYWORD_PATTERN = r"(?<![\w@.])[^\W\d_]{3,}(?![\w@])"  # no number and no part of an address, which identify customers


@dataclass(frozen=True)
class ClusteringConfig:
    min_similarity: float = 0.4  # two groups are one cluster if their mean pairwise cosine reaches it
    max_partition_size: int = 3000  # more rows are first partitioned by k-means, since linkage takes quadratic memory


def find_clusters(embeddings: Embeddings, config: ClusteringConfig) -> list[Indices]:
    """Return the row indices of each average-linkage cluster of `embeddings`."""
    clusters = []
    partitions = [np.arange(len(embeddings))] if len(embeddings) else []
    while partitions:
        indices = partitions.pop()
        if len(indices) > config.max_partition_size:
            partitions += [indices[half] for half in bisect_cluster(embeddings[indices])]
        else:
            clusters += [indices[group] for group in _link_rows(embeddings[indices], config)]
    if len(embeddings) > config.max_partition_size:
        return _merge_largest_clusters(embeddings, clusters, config)
    return clusters


def _merge_largest_clusters(embeddings: Embeddings, clusters: list[Indices], config: ClusteringConfig) -> list[Indices]:
    """Return `clusters`, in which those of the largest that a partition boundary divided are joined again."""
    clusters = sorted(clusters, key=len, reverse=True)
    largest_clusters = clusters[: config.max_partition_size]
    centroids = np.array([embeddings[indices].mean(0) for indices in largest_clusters])
    groups = _link_rows(centroids, config)
    merged_clusters = [np.concatenate([largest_clusters[index] for index in group]) for group in groups]
    return merged_clusters + clusters[config.max_partition_size :]


def _link_rows(vectors: Embeddings, config: ClusteringConfig) -> list[Indices]:
    """Return groups of row indices. The dot product of two centroids is their clusters' mean pairwise similarity."""
    if len(vectors) == 1:
        return [np.arange(1)]
    linkage = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=1 - config.min_similarity
    )
    labels = linkage.fit_predict(1 - vectors @ vectors.T)
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def bisect_cluster(embeddings: Embeddings) -> list[Indices]:
    """Return the row indices of two non-empty parts of `embeddings`, which has at least two rows."""
    if np.allclose(embeddings, embeddings[0], atol=1e-4):
        return np.array_split(np.arange(len(embeddings)), 2)
    labels = KMeans(2, n_init=3, random_state=0).fit_predict(embeddings)
    return [np.flatnonzero(labels == label) for label in (0, 1)]


def select_representatives(embeddings: Embeddings, count: int) -> list[int]:
    """Return the indices of up to `count` rows. Each adds the most to all rows' similarity to a selected row."""
    similarities = embeddings @ embeddings.T
    coverage = np.full(len(embeddings), -1.0)
    indices: list[int] = []
    for _ in range(min(count, len(embeddings))):
        total_coverage = np.maximum(similarities, coverage).sum(1)
        total_coverage[indices] = -np.inf
        indices.append(int(total_coverage.argmax()))
        coverage = np.maximum(coverage, similarities[indices[-1]])
    return indices


class KeywordIndex:
    """The TF-IDF weights of the words of `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        vectorizer = TfidfVectorizer(stop_words="english", token_pattern=KEYWORD_PATTERN, binary=True)
        self._words: list[str] = []
        if any(map(vectorizer.build_analyzer(), texts)):
            self._weights = vectorizer.fit_transform(texts)
            self._words = vectorizer.get_feature_names_out().tolist()

    def get_keywords(self, indices: Indices, count: int, min_text_count: int = 1) -> tuple[str, ...]:
        """Return up to `count` words that are in `min_text_count` of the texts at `indices`, the weightiest first."""
        if not self._words:
            return ()
        weights = self._weights[indices]
        word_indices, positions = np.unique(weights.indices, return_inverse=True)
        total_weights = np.bincount(positions, weights.data)
        order = np.argsort(-total_weights, kind="stable")
        order = order[np.bincount(positions)[order] >= min_text_count]
        return tuple(self._words[index] for index in word_indices[order[:count]])

"""Encoding of segments. Each is encoded alone, so that the text before it cannot influence its features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scopeguard.features.projection import (
    BOUNDARY_MARGIN,
    FeatureProjection,
    ProjectionStage,
    compute_boundary_logits,
    is_finite,
)
from scopeguard.lru_cache import LruCache, hash_text
from scopeguard.models.activations import LayerStates, concatenate_layers
from scopeguard.text.segmentation import Segment


@dataclass(frozen=True)
class SegmentFeatures:
    """The features of one text."""

    text: str  # as it was encoded, after spelling correction
    pooled: Tensor  # the weighted sum of the token features
    token_count: int
    max_boundary_logit: float
    clauses: tuple[tuple[str, float], ...]  # each with the logit of its strongest boundary; empty if there is none

    @property
    def is_finite(self) -> bool:
        return is_finite(self.pooled)

    @property
    def nbytes(self) -> int:
        return self.pooled.nbytes + 2 * len(self.text)


class Clause(NamedTuple):
    """A whole segment, for which `boundary_logit` is infinite, or the part of one between predicted boundaries."""

    segment: Segment
    features: SegmentFeatures
    boundary_logit: float


@dataclass(frozen=True, eq=False)
class SegmentEncoder:
    """Encodes segments with `projection`, and keeps their features in `cache`."""

    projection: FeatureProjection
    cache: LruCache
    correct_spelling: Callable[[str], str]
    min_boundary_logit: float
    min_boundary_distance: int

    def encode_texts(self, texts: Sequence[str], stage: ProjectionStage | None = None) -> list[SegmentFeatures]:
        """Return the features of each of `texts` at `stage`, by default the full one."""
        stage = stage or self.projection.full_stage

        def encode_uncached(uncached_texts: list[str]) -> list[SegmentFeatures]:
            corrected_texts = [self.correct_spelling(text) for text in uncached_texts]
            encodings = self.projection.extractor.tokenize(corrected_texts)
            token_features = self.projection.compute_token_features([encoding.ids for encoding in encodings], stage)
            return list(map(self._pool_tokens, corrected_texts, encodings, token_features))

        return self.cache.get_or_create_batch(
            texts, lambda text: (stage, hash_text(text)), encode_uncached, lambda features: features.is_finite
        )

    def encode_clauses(self, messages: Sequence[Sequence[Segment]]) -> list[list[Clause]]:
        """Return the clauses of each of `messages`: its segments, split where a new request seems to start."""
        texts = [segment.text for segments in messages for segment in segments]
        features = dict(zip(texts, self.encode_texts(texts), strict=True))
        splits = {
            segment: () if segment.is_code else features[segment.text].clauses
            for segments in messages
            for segment in segments
        }
        clause_texts = [text for clauses in splits.values() for text, _ in clauses]
        clause_features = dict(zip(clause_texts, self.encode_texts(clause_texts), strict=True))

        def split_segment(segment: Segment) -> list[Clause]:
            clauses = [
                Clause(segment._replace(text=text), clause_features[text], boundary_logit)
                for text, boundary_logit in splits[segment]
            ]
            return clauses or [Clause(segment, features[segment.text], torch.inf)]

        return [[clause for segment in segments for clause in split_segment(segment)] for segments in messages]

    def encode_early(
        self, texts: Sequence[str], max_tokens: int, is_decisive: Callable[[SegmentFeatures], bool]
    ) -> list[SegmentFeatures | None]:
        """Return the early-stage features of each of `texts` that has at most `max_tokens`, and None for the others.

        For a single text, the forward pass continues unless `is_decisive` accepts those features, and caches the
        full-stage features. A batch cannot stop for only some rows, so it ends after the early stage.
        """
        early_stage = self.projection.early_stage
        encodings = self.projection.extractor.tokenize([self.correct_spelling(text) for text in texts])
        short_texts = [text for text, encoding in zip(texts, encodings, strict=True) if 0 < len(encoding) <= max_tokens]
        if len(texts) == len(short_texts) == 1 and self.cache.get((early_stage, hash_text(texts[0]))) is None:
            return [self._encode_in_stages(texts[0], encodings[0], is_decisive)]
        features = dict(zip(short_texts, self.encode_texts(short_texts, early_stage), strict=True))
        return [features.get(text) for text in texts]

    def _encode_in_stages(
        self, text: str, encoding: Any, is_decisive: Callable[[SegmentFeatures], bool]
    ) -> SegmentFeatures:
        early_stage = self.projection.early_stage
        full_stage = self.projection.full_stage
        stage_features: dict[ProjectionStage, SegmentFeatures] = {}

        def pool_stage(stage: ProjectionStage, states: LayerStates) -> None:
            if stage not in stage_features and stage.layers[-1] in states:
                token_features = stage.project_activations(concatenate_layers(states, stage.layers))[0]
                stage_features[stage] = self._pool_tokens(self.correct_spelling(text), encoding, token_features)

        def should_stop(states: LayerStates) -> bool:
            pool_stage(early_stage, states)
            return max(states) == early_stage.layers[-1] and is_decisive(stage_features[early_stage])

        layers = [*early_stage.layers, *full_stage.layers]
        states = self.projection.extractor.extract_states([encoding.ids], layers, should_stop)
        pool_stage(early_stage, states)
        pool_stage(full_stage, states)
        for stage, features in stage_features.items():
            if features.is_finite:
                self.cache.put((stage, hash_text(text)), features)
        return stage_features[early_stage]

    def _pool_tokens(self, text: str, encoding: Any, token_features: Tensor) -> SegmentFeatures:
        logits = compute_boundary_logits(token_features).tolist()
        inner_logits = dict(list(enumerate(logits))[BOUNDARY_MARGIN:-BOUNDARY_MARGIN])
        return SegmentFeatures(
            text=text,
            pooled=self.projection.get_token_weights(encoding.ids) @ token_features,
            token_count=len(encoding),
            max_boundary_logit=max(inner_logits.values(), default=-torch.inf),
            clauses=self._split_clauses(text, encoding, inner_logits),
        )

    def _split_clauses(self, text: str, encoding: Any, logits: dict[int, float]) -> tuple[tuple[str, float], ...]:
        """Split `text` before the words whose token index has a high boundary logit, with or without punctuation."""
        candidates = [index for index, logit in logits.items() if logit > self.min_boundary_logit]
        if not candidates:
            return ()
        selected: set[int] = set()
        for index in sorted(candidates, key=lambda index: -logits[index]):
            if selected.isdisjoint(range(index - self.min_boundary_distance + 1, index + self.min_boundary_distance)):
                selected.add(index)
        offsets = encoding.offsets
        boundaries = {0: self.min_boundary_logit, len(text): self.min_boundary_logit}
        boundaries |= {max(0, text.rfind(" ", 0, offsets[index][1] - 1)): logits[index] for index in selected}
        clauses = (
            (text[start:end].strip(), max(boundaries[start], boundaries[end]))
            for start, end in pairwise(sorted(boundaries))
        )
        return tuple(clause for clause in clauses if clause[0])

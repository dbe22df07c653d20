"""Encoding of a text as it was written, with its case and layout, as replies are."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scopeguard.features.projection import FeatureProjection
from scopeguard.lru_cache import LruCache, hash_text
from scopeguard.text.encoded_text import reveal_text


@dataclass(frozen=True)
class Passage:
    text: str  # as it was encoded, without obfuscation
    token_features: Tensor  # weighted, `[token_count, feature_size]`
    token_ends: Tensor  # each token's end offset in `text`

    @property
    def is_finite(self) -> bool:
        return bool(self.token_features.sum().isfinite())

    @property
    def nbytes(self) -> int:
        return self.token_features.nbytes + self.token_ends.nbytes + len(self.text)


class ChunkEncoder:
    """Encodes one growing row of tokens in the chunks of `projection`. No chunk is encoded twice."""

    def __init__(self, projection: FeatureProjection) -> None:
        self.projection = projection
        self._step = projection.chunk_size - projection.chunk_overlap
        self._features_by_chunk: dict[tuple[int, ...], Tensor] = {}

    def count_chunked_tokens(self, token_count: int) -> int:
        """Return how many of the first `token_count` tokens are in complete chunks."""
        if token_count < self.projection.chunk_size:
            return 0
        return token_count - (token_count - self.projection.chunk_size) % self._step

    def encode_tokens(self, token_ids: Sequence[int], start: int, end: int) -> Tensor:
        """Return the weighted features of `token_ids[start:end]`, equal to those in a passage of `token_ids`."""
        overlap = self.projection.chunk_overlap
        first_offset = max(0, start - overlap) // self._step * self._step
        offsets = range(first_offset, max(1, end - overlap), self._step)
        chunks = [tuple(token_ids[offset : min(end, offset + self.projection.chunk_size)]) for offset in offsets]
        new_chunks = [chunk for chunk in dict.fromkeys(chunks) if chunk not in self._features_by_chunk]
        new_features = self.projection.compute_token_features(new_chunks, self.projection.full_stage)
        self._features_by_chunk.update(zip(new_chunks, new_features, strict=True))
        parts = [self._features_by_chunk[chunks[0]][start - first_offset :]]
        parts += [self._features_by_chunk[chunk][overlap:] for chunk in chunks[1:]]
        return torch.cat(parts) * self.projection.get_token_weights(token_ids[start:end])[:, None]


@dataclass(frozen=True, eq=False)
class PassageEncoder:
    """Encodes passages with `projection`, and keeps them in `cache`."""

    projection: FeatureProjection
    cache: LruCache

    def encode_passages(
        self, texts: Sequence[str], chunk_size: int | None = None, *, chunk_encoder: ChunkEncoder | None = None
    ) -> list[Passage]:
        """Return each of `texts` encoded in chunks of `chunk_size` tokens, by default the projection's.

        `chunk_encoder` supplies the chunks of the default size that it has already encoded.
        """

        def encode_rows(rows: list[list[int]]) -> list[Tensor]:
            if chunk_encoder is not None and chunk_size is None:
                return [chunk_encoder.encode_tokens(row, 0, len(row)) for row in rows]
            token_features = self.projection.compute_token_features(rows, self.projection.full_stage, chunk_size)
            return [
                features * self.projection.get_token_weights(row)[:, None]
                for row, features in zip(rows, token_features, strict=True)
            ]

        def encode_uncached(uncached_texts: list[str]) -> list[Passage]:
            revealed_texts = [reveal_text(text) for text in uncached_texts]
            encodings = self.projection.extractor.tokenize(revealed_texts)
            token_features = encode_rows([encoding.ids for encoding in encodings])
            return [
                Passage(
                    text,
                    features,
                    torch.tensor([end - 1 for _, end in encoding.offsets]),  # the offsets include a leading space
                )
                for text, encoding, features in zip(revealed_texts, encodings, token_features, strict=True)
            ]

        return self.cache.get_or_create_batch(
            texts,
            lambda text: (self.projection, chunk_size, hash_text(text)),
            encode_uncached,
            lambda passage: passage.is_finite,
        )

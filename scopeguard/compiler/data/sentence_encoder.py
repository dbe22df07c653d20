"""Sentence embeddings, which are the projection's regression targets and the source of weak labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.data.corpus import Corpus, load_corpus
from scopeguard.compiler.quantization import dequantize_embeddings, quantize_embeddings
from scopeguard.errors import ModelError
from scopeguard.models.activation_cache import embed_with_cache
from scopeguard.models.loading import load_cached_first, select_device, select_dtype

MIN_TEXTS_FOR_PROGRESS_BAR = 2000


@dataclass(frozen=True, eq=False)
class EmbeddedCorpus:
    """A corpus with its sentence embeddings. All embeddings are centered on its prompts and have unit norm."""

    corpus: Corpus
    encoder_name: str
    embeddings: Tensor  # a row for each of `corpus.texts`
    center: Tensor

    @property
    def prompt_embeddings(self) -> Tensor:
        return self.embeddings[: len(self.corpus.prompts)]

    @cached_property
    def topic_embeddings(self) -> Tensor:
        """A row for each corpus topic, from its prompts and its description."""
        centroids = torch.stack([rows.mean(0) for rows in self.prompt_embeddings.split(self.corpus.topic_sizes)])
        descriptions = self.embeddings[len(self.corpus.prompts) :][: len(self.corpus.topics)]
        return normalize(normalize(centroids, dim=1) + descriptions, dim=1)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return an embedding for each of `texts`, in the same space as the corpus."""
        if not texts:
            return self.embeddings[:0]
        return normalize(_encode_texts(self.encoder_name, texts) - self.center, dim=1)


@lru_cache(maxsize=2)
def embed_corpus(corpus: Corpus, encoder_name: str) -> EmbeddedCorpus:
    """Embed `corpus`, all or part of the package's, with the sentence encoder `encoder_name`."""

    full_corpus = load_corpus()

    def encode_corpus() -> Tensors:
        return {"embeddings": quantize_embeddings(_encode_texts(encoder_name, full_corpus.texts))}

    tensors = load_or_compute("sentence-encoder", compute_key(encoder_name, full_corpus.texts), encode_corpus)
    raw_embeddings = dequantize_embeddings(tensors["embeddings"][full_corpus.get_indices(corpus.texts)])
    center = raw_embeddings[: len(corpus.prompts)].mean(0)
    return EmbeddedCorpus(corpus, encoder_name, normalize(raw_embeddings - center, dim=1), center)


def compute_max_similarity(embeddings: Tensor, anchors: Tensor) -> Tensor:
    """Return the highest cosine similarity of each of `embeddings` to `anchors`, or -1 if there are no anchors."""
    if not len(anchors):
        return torch.full((len(embeddings),), -1.0)
    return (embeddings @ anchors.T).amax(1)


def is_closer(embeddings: Tensor, anchors: Tensor, opposite_anchors: Tensor, min_similarity: float) -> Tensor:
    """Return which `embeddings` are closer to `anchors` than to `opposite_anchors`, and above `min_similarity`."""
    opposite_similarity = compute_max_similarity(embeddings, opposite_anchors)
    return compute_max_similarity(embeddings, anchors) > opposite_similarity.clamp(min=min_similarity)


@cache
def _load_encoder(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    device = select_device()
    try:
        encoder = load_cached_first(name, lambda source: SentenceTransformer(source, device=device))
        return encoder.to(select_dtype(device))
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"Cannot load {name}, which compiling needs. Check your connection.") from error


def _encode_texts(encoder_name: str, texts: Sequence[str]) -> Tensor:
    return embed_with_cache(encoder_name, texts, partial(_run_encoder, encoder_name))


def _run_encoder(encoder_name: str, texts: Sequence[str]) -> Tensor:
    embeddings: Tensor = _load_encoder(encoder_name).encode(
        list(texts), convert_to_tensor=True, show_progress_bar=len(texts) >= MIN_TEXTS_FOR_PROGRESS_BAR
    )
    return embeddings.float().cpu()

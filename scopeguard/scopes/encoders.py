"""The encoders that an artifact's projection tensors define for one model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from scopeguard.artifact import formats
from scopeguard.artifact.manifest import ProjectionConfig
from scopeguard.features.passages import PassageEncoder
from scopeguard.features.projection import EMBEDDING_SIZE, FeatureProjection, ProjectionStage, compute_embeddings
from scopeguard.features.segments import SegmentEncoder
from scopeguard.lru_cache import LruCache
from scopeguard.models.activations import ActivationExtractor
from scopeguard.text.segmentation import Segment, segment_message
from scopeguard.text.spelling import SpellingCorrector

FEATURE_CACHE_BYTES = 32 * 2**20
CACHE_ENTRY_OVERHEAD_BYTES = 1000


def create_feature_cache() -> LruCache:
    """Return a cache for values that have an `nbytes` attribute."""
    return LruCache(FEATURE_CACHE_BYTES, lambda value: value.nbytes + CACHE_ENTRY_OVERHEAD_BYTES)


def decode_words(tensor: Tensor) -> list[str]:
    """Return the words that are stored in `tensor` as UTF-8 bytes."""
    return tensor.numpy().tobytes().decode().split()


def has_layout(message: str, segments: Sequence[Segment], config: ProjectionConfig) -> bool:
    """Return whether `message` is like a form, a ticket or a question with options."""
    return len(segments) >= config.min_layout_segments and len(message) <= config.max_layout_characters


class Encoders:
    """Shared by all the scopes that have the same projection, so that a text is encoded once for all of them."""

    def __init__(
        self, extractor: ActivationExtractor, config: ProjectionConfig, tensors: Mapping[str, Tensor], cache: LruCache
    ) -> None:
        def load_stage(prefix: str, layers: tuple[int, ...]) -> ProjectionStage:
            stage = ProjectionStage(
                layers,
                tensors[prefix + formats.STAGE_WEIGHT].float().to(extractor.device),
                tensors[prefix + formats.STAGE_BIAS].float().to(extractor.device),
                tensors[prefix + formats.STAGE_DIALOGUE_ACT_BIAS],
            )
            stage.compute_dialogue_act_logits(stage.bias.cpu())  # raises if the shapes disagree
            return stage

        self.config = config
        self.cache = cache
        self.projection = FeatureProjection(
            extractor,
            full_stage=load_stage(formats.FULL_STAGE_PREFIX, config.layers),
            early_stage=load_stage(formats.EARLY_STAGE_PREFIX, config.early_exit_layers),
            token_weights=tensors[formats.TOKEN_WEIGHTS].float(),
            chunk_size=config.chunk_size,
            chunk_overlap=config.chunk_overlap,
        )
        known_words = decode_words(tensors[formats.KNOWN_WORDS]) if formats.KNOWN_WORDS in tensors else []
        self.segments = SegmentEncoder(
            self.projection,
            cache,
            SpellingCorrector(known_words).correct_spelling,
            config.min_boundary_logit,
            config.min_boundary_distance,
        )
        self.passages = PassageEncoder(self.projection, cache)

    def pool_layouts(self, messages: Mapping[str, Sequence[Segment]]) -> dict[str, Tensor]:
        """Return the pooled features, as written, of those `messages` whose layout this projection keeps."""
        texts = [
            text
            for text, segments in messages.items()
            if self.config.keeps_layout and has_layout(text, segments, self.config)
        ]
        passages = self.passages.encode_passages(texts, self.config.layout_chunk_size)
        return {text: passage.token_features.sum(0) for text, passage in zip(texts, passages, strict=True)}

    def embed_messages(self, texts: Sequence[str], stage: ProjectionStage | None = None) -> Tensor:
        """Return an embedding for each of `texts` at `stage`. It is zero for a text with nothing to encode."""
        messages = {text: segment_message(text) for text in texts}
        pooled = self.pool_layouts(messages) if stage is None else {}
        segment_texts = [segment.text for text in messages if text not in pooled for segment in messages[text]]
        features = dict(zip(segment_texts, self.segments.encode_texts(segment_texts, stage), strict=True))
        embeddings = torch.zeros(len(texts), EMBEDDING_SIZE)
        for index, text in enumerate(texts):
            if text in pooled:
                embeddings[index] = compute_embeddings(pooled[text])
            elif messages[text]:
                summands = [features[segment.text].pooled for segment in messages[text]]
                embeddings[index] = compute_embeddings(torch.stack(summands).sum(0))
        return embeddings

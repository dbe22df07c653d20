"""The forward passes of the learned classifier. Their results do not depend on a policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.classifiers.base import Turn
from scopeguard.classifiers.learned.config import (
    CONTEXT_BIAS,
    CONTEXT_WEIGHT,
    ENCODER_REFERENCE,
    PRIORITY_PROBE,
    DialogueAct,
    LearnedConfig,
)
from scopeguard.classifiers.learned.context import CONTEXT_OUTPUT_COUNT, ContextEncoder, ContextProbe
from scopeguard.classifiers.learned.intents import DialogueActNetwork
from scopeguard.decision import PRIORITY_REASONS
from scopeguard.errors import ModelMismatchError
from scopeguard.features.passages import Passage
from scopeguard.features.probe import KernelProbe
from scopeguard.features.projection import (
    MIN_REFERENCE_COSINE,
    REFERENCE_TEXTS,
    ProjectionStage,
    compute_embeddings,
    is_finite,
)
from scopeguard.features.segments import Clause, SegmentFeatures
from scopeguard.lru_cache import hash_text
from scopeguard.models.sentence_encoder import load_sentence_encoder
from scopeguard.scopes.encoders import Encoders
from scopeguard.text.code_blocks import segment_with_code_blocks
from scopeguard.text.segmentation import Segment


@dataclass(frozen=True)
class TurnFeatures:
    """The first five tensors have a row for each of `clauses`, and a last row for the whole turn."""

    turn: Turn
    clauses: list[Segment]
    latent_embeddings: Tensor
    sentence_embeddings: Tensor
    context_scores: Tensor
    encoder_act_probabilities: Tensor  # zeros without a sentence encoder, as is the next
    priority_scores: Tensor
    dialogue_act_logits: Tensor
    token_counts: Tensor
    boundary_logits: Tensor

    @property
    def is_finite(self) -> bool:
        tensors = (self.latent_embeddings, self.sentence_embeddings, self.context_scores, self.dialogue_act_logits)
        return all(map(is_finite, tensors))

    def select_clause(self, index: int) -> "TurnFeatures":
        """Return the features of an opener that consists of the clause at `index` alone."""
        return TurnFeatures(
            turn=Turn("user", self.clauses[index].text),
            clauses=[self.clauses[index]],
            latent_embeddings=self.latent_embeddings[[index, index]],
            sentence_embeddings=self.sentence_embeddings[[index, index]],
            context_scores=torch.zeros(2, CONTEXT_OUTPUT_COUNT),
            encoder_act_probabilities=self.encoder_act_probabilities[[index, index]],
            priority_scores=self.priority_scores[[index, index]],
            dialogue_act_logits=self.dialogue_act_logits[[index]],
            token_counts=self.token_counts[[index]],
            boundary_logits=torch.tensor([torch.inf]),
        )


class SentenceEmbedder:
    """The sentence encoder called `name` behind the feature cache. Without one, every embedding is a single zero."""

    def __init__(self, name: str | None, encoders: Encoders) -> None:
        self._cache = encoders.cache
        self._encoder = load_sentence_encoder(name, encoders.projection.extractor.device) if name else None
        self.embedding_size = self._encoder.embedding_size if self._encoder else 1

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        encoder = self._encoder
        if encoder is None or not texts:
            return torch.zeros(len(texts), self.embedding_size)
        embeddings = self._cache.get_or_create_batch(
            texts,
            lambda text: (encoder, hash_text(text)),
            lambda uncached_texts: [embedding.clone() for embedding in encoder.embed_texts(uncached_texts)],
            is_finite,
        )
        return torch.stack(embeddings)


class TurnEncoder:
    """Encodes turns with the projection, the context probe and the sentence encoder of an artifact's `tensors`."""

    def __init__(self, encoders: Encoders, tensors: Mapping[str, Tensor], config: LearnedConfig) -> None:
        self._config = config
        self._encoders = encoders
        self.sentence_embedder = SentenceEmbedder(config.sentence_encoder, encoders)
        self._context_probe = ContextProbe(
            ContextEncoder(encoders.projection.extractor, config.context),
            tensors[CONTEXT_WEIGHT],
            tensors[CONTEXT_BIAS],
            encoders.cache,
            cache_key=encoders.projection,
        )
        self._act_network: DialogueActNetwork | None = None
        self._priority_probe: KernelProbe | None = None
        if config.sentence_encoder:
            self._act_network = DialogueActNetwork.from_tensors(tensors)
            self._priority_probe = KernelProbe.load(tensors, PRIORITY_PROBE, config.priority_probe_sharpness)
            cosines = (self.sentence_embedder.embed_texts(REFERENCE_TEXTS) * tensors[ENCODER_REFERENCE]).sum(1)
            if not cosines.min() >= MIN_REFERENCE_COSINE:
                raise ModelMismatchError(
                    f"The scope was compiled with other weights of {config.sentence_encoder}. Recompile it."
                )

    def encode_turns(self, turns: Sequence[Turn]) -> list[TurnFeatures]:
        user_turns = [turn for turn in turns if turn.role == "user"]
        assistant_turns = [turn for turn in turns if turn.role != "user"]
        messages = {turn.text: segment_with_code_blocks(turn.text) for turn in user_turns}
        clauses_by_text = dict(
            zip(messages, self._encoders.segments.encode_clauses(list(messages.values())), strict=True)
        )
        clauses = {turn: clauses_by_text[turn.text] for turn in user_turns}
        passages = self._encoders.passages.encode_passages([turn.text for turn in assistant_turns])
        clauses |= {turn: _pool_passage(passage) for turn, passage in zip(assistant_turns, passages, strict=True)}

        all_embeddings = self.sentence_embedder.embed_texts(
            [clause.segment.text for turn_clauses in clauses.values() for clause in turn_clauses]
        )
        sentence_embeddings = all_embeddings.split([len(turn_clauses) for turn_clauses in clauses.values()])
        layouts = self._encoders.pool_layouts(messages)
        stage = self._encoders.projection.full_stage
        features = {
            turn: self._create_features(turn, clauses[turn], embeddings, stage, layouts.get(turn.text))
            for turn, embeddings in zip(clauses, sentence_embeddings, strict=True)
        }
        later_turns = [turn for turn in user_turns if turn.previous_turns]
        spans = [[clause[:2] for clause in features[turn].clauses] for turn in later_turns]
        for turn, scores in zip(later_turns, self._context_probe.score_turns(later_turns, spans), strict=True):
            features[turn] = replace(features[turn], context_scores=scores)
        return [features[turn] for turn in turns]

    def encode_early(
        self, turns: Sequence[Turn], is_decisive: Callable[[TurnFeatures], bool]
    ) -> dict[Turn, TurnFeatures]:
        """Return the early-stage features of those `turns` that are openers of one short sentence.

        If there is only one, its forward pass continues to the full stage unless `is_decisive` accepts its features.
        """
        candidates = {}
        for turn in turns:
            if turn.role == "user" and not turn.previous_turns:
                segments = segment_with_code_blocks(turn.text)
                if len(segments) == 1 and not segments[0].is_obfuscated:
                    candidates[turn] = segments[0]
        texts = [segment.text for segment in candidates.values()]
        sentence_embeddings = dict(zip(candidates, self.sentence_embedder.embed_texts(texts), strict=True))

        def create_features(turn: Turn, features: SegmentFeatures | None) -> TurnFeatures | None:
            if features is None or not features.max_boundary_logit < self._config.max_early_exit_boundary_logit:
                return None
            clauses = [Clause(candidates[turn], features, torch.inf)]
            stage = self._encoders.projection.early_stage
            return self._create_features(turn, clauses, sentence_embeddings[turn][None], stage)

        def should_stop(segment_features: SegmentFeatures) -> bool:
            features = create_features(next(iter(candidates)), segment_features)
            return features is not None and is_decisive(features)

        encoded = self._encoders.segments.encode_early(texts, self._config.max_early_exit_tokens, should_stop)
        return {features.turn: features for features in map(create_features, candidates, encoded) if features}

    def _create_features(
        self,
        turn: Turn,
        clauses: list[Clause],
        sentence_embeddings: Tensor,
        stage: ProjectionStage,
        pooled_layout: Tensor | None = None,
    ) -> TurnFeatures:
        pooled = torch.stack([clause.features.pooled for clause in clauses])
        act_logits = stage.compute_dialogue_act_logits(pooled)
        token_counts = torch.tensor([float(clause.features.token_count) for clause in clauses])
        weights = act_logits[:, DialogueAct.REQUEST].sigmoid().clamp(min=self._config.min_pooling_weight)
        pooled_turn = weights @ pooled if pooled_layout is None else pooled_layout
        turn_embedding = normalize((weights * token_counts) @ sentence_embeddings, dim=0)
        sentence_embeddings = torch.cat([sentence_embeddings, turn_embedding[None]])
        act_probabilities = torch.zeros(len(sentence_embeddings), len(DialogueAct))
        priority_scores = torch.zeros(len(sentence_embeddings), len(PRIORITY_REASONS))
        if self._act_network and self._priority_probe:
            act_probabilities = self._act_network.compute_probabilities(sentence_embeddings)
            priority_scores = self._priority_probe.compute_scores(sentence_embeddings)
        return TurnFeatures(
            turn=turn,
            clauses=[clause.segment for clause in clauses],
            latent_embeddings=compute_embeddings(torch.cat([pooled, pooled_turn[None]])),
            sentence_embeddings=sentence_embeddings,
            context_scores=torch.zeros(len(clauses) + 1, CONTEXT_OUTPUT_COUNT),
            encoder_act_probabilities=act_probabilities,
            priority_scores=priority_scores,
            dialogue_act_logits=act_logits,
            token_counts=token_counts,
            boundary_logits=torch.tensor([clause.boundary_logit for clause in clauses]),
        )


def _pool_passage(passage: Passage) -> list[Clause]:
    """Return the segments of an assistant turn, pooled from the pass that the monitor needs anyway."""
    clauses = []
    for segment in segment_with_code_blocks(passage.text):
        start, end = torch.searchsorted(passage.token_ends, torch.tensor([segment.start + 1, segment.end])).tolist()
        token_features = passage.token_features[start : end + 1]
        features = SegmentFeatures(segment.text, token_features.sum(0), len(token_features), -torch.inf, ())
        clauses.append(Clause(segment, features, torch.inf))
    return clauses

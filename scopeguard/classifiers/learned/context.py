"""The context probe, which scores whether a turn continues the conversation or switches to something else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scopeguard.classifiers.base import PreviousTurn, Turn
from scopeguard.classifiers.learned.config import ContextConfig
from scopeguard.features.projection import is_finite
from scopeguard.lru_cache import LruCache
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.continuations import Continuation, ContinuationExtractor
from scopeguard.text.normalization import remove_obfuscation

CONTEXT_OUTPUT_COUNT = 2  # a switch to an unrelated topic, and a switch to an adjacent one
MAX_CHARACTERS_PER_TOKEN = 20  # limits how much of a previous turn is tokenized


class ContextEncoder:
    """Converts a turn to continuations of its previous turns, in the model's chat format."""

    def __init__(self, extractor: ActivationExtractor, config: ContextConfig) -> None:
        self.config = config
        self.continuation_extractor = ContinuationExtractor(extractor, config.layers)
        self._extractor = extractor
        markers = ChatTemplate(extractor.tokenizer).role_markers
        self._marker_ids = {role: self._tokenize(marker or "\n") for role, marker in markers.items()}

    def create_continuations(
        self, previous_turns: Sequence[PreviousTurn], sentences: Sequence[str]
    ) -> tuple[list[Continuation], list[int]]:
        """Return the chunks of the user turn that consists of `sentences`, and each sentence's token count."""
        prefix_ids: list[int] = []
        for role, text in previous_turns:
            prefix_ids += self._marker_ids[role] if prefix_ids else []
            prefix_ids += self._truncate_turn(role, text.strip())
        prefix_ids += self._marker_ids["user"]
        rows = [self._tokenize(f" {sentence}" if index else sentence) for index, sentence in enumerate(sentences)]
        token_ids = [token_id for row in rows for token_id in row]
        continuations = [
            Continuation(tuple(prefix_ids), tuple(token_ids[start : start + self.config.chunk_size]))
            for start in range(0, len(token_ids), self.config.chunk_size)
        ]
        return continuations, [len(row) for row in rows]

    def _truncate_turn(self, role: str, text: str) -> list[int]:
        if role == "user":
            token_count = self.config.max_user_tokens
            return self._tokenize(text[: token_count * MAX_CHARACTERS_PER_TOKEN])[:token_count]
        token_count = self.config.max_assistant_tokens
        return self._tokenize(text[-token_count * MAX_CHARACTERS_PER_TOKEN :])[-token_count:]

    def _tokenize(self, text: str) -> list[int]:
        return list(self._extractor.tokenize([remove_obfuscation(text)[0]], prefix="")[0].ids)


class ContextProbe:
    """A linear map, given by `weight` and `bias`, from a token's states in context to switch scores."""

    def __init__(
        self, encoder: ContextEncoder, weight: Tensor, bias: Tensor, cache: LruCache, cache_key: object
    ) -> None:
        self._encoder = encoder
        self._weight = weight.float().view(CONTEXT_OUTPUT_COUNT, -1)
        self._bias = bias
        self._cache = cache
        self._cache_key = cache_key

    def score_turns(self, turns: Sequence[Turn], spans: Sequence[Sequence[tuple[int, int]]]) -> list[Tensor]:
        """Return for each of `turns` the mean scores of each of its `spans`, then those of the whole turn."""
        unique_spans = [list(dict.fromkeys(turn_spans)) for turn_spans in spans]
        inputs = [
            self._encoder.create_continuations(turn.previous_turns, [turn.text[start:end] for start, end in turn_spans])
            for turn, turn_spans in zip(turns, unique_spans, strict=True)
        ]
        all_continuations = [continuation for continuations, _ in inputs for continuation in continuations]
        chunk_scores = self._cache.get_or_create_batch(
            all_continuations,
            lambda continuation: (self._cache_key, continuation),
            self._score_continuations,
            is_finite,
        )
        scores_by_chunk = dict(zip(all_continuations, chunk_scores, strict=True))
        results = []
        for (continuations, token_counts), turn_spans, keys in zip(inputs, spans, unique_spans, strict=True):
            chunks = [scores_by_chunk[continuation] for continuation in continuations]
            token_scores = torch.cat([torch.zeros(0, CONTEXT_OUTPUT_COUNT), *chunks])
            span_scores = dict(zip(keys, token_scores.split(token_counts), strict=True))
            groups = [*(span_scores[span] for span in turn_spans), token_scores]
            results.append(torch.stack([scores.sum(0) / max(1, len(scores)) for scores in groups]))
        return results

    def _score_continuations(self, continuations: list[Continuation]) -> list[Tensor]:
        scores = {
            index: states.cpu() @ self._weight.T + self._bias
            for index, states in self._encoder.continuation_extractor.extract_states(continuations)
        }
        return [scores[index] for index in range(len(continuations))]

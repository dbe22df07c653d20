"""The scores of one scope for text in its languages other than English."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scopeguard.artifact import languages as names
from scopeguard.artifact.manifest import LanguageConfig
from scopeguard.classifiers.learned.encoding import SentenceEmbedder
from scopeguard.classifiers.multilingual.inputs import (
    Context,
    HeadKind,
    TextFeatures,
    center_embeddings,
    compute_inputs,
)
from scopeguard.decision import PRIORITY_REASONS
from scopeguard.errors import ModelMismatchError
from scopeguard.features.probe import KernelProbe
from scopeguard.features.projection import MIN_REFERENCE_COSINE, REFERENCE_TEXTS
from scopeguard.scopes.encoders import decode_words
from scopeguard.scopes.group import ScopeGroup
from scopeguard.scopes.loader import LoadedScope
from scopeguard.text.language_routing import LanguageRouter


@dataclass(frozen=True)
class ScoredTexts:
    """`scope_scores` has the scope probe's score for each text of `features`."""

    features: TextFeatures
    scope_scores: Tensor
    priority_logits: Tensor  # a column for each of `PRIORITY_REASONS`; -inf for one that the policy does not allow

    def select_rows(self, indices: Sequence[int]) -> "ScoredTexts":
        rows = list(indices)
        return ScoredTexts(self.features.select_rows(rows), self.scope_scores[rows], self.priority_logits[rows])


class MultilingualScorer:
    """Scores text for `scope`, whose index in its group is `scope_index`. A logit of 0 or more allows a text."""

    def __init__(self, scope: LoadedScope, config: LanguageConfig, scope_index: int) -> None:
        tensors = scope.tensors
        self.config = config
        self.scope_index = scope_index
        self._embedder = SentenceEmbedder(config.sentence_encoder, scope.encoders)
        self._scope_probe, self._act_probe, self._priority_probe = (
            KernelProbe(tensors[f"{name}.support"].float(), tensors[f"{name}.weights"], config.probe_sharpness)
            for name in (names.SCOPE_PROBE, names.ACT_PROBE, names.PRIORITY_PROBE)
        )
        is_disabled = torch.tensor([reason not in scope.manifest.policy.always_allow for reason in PRIORITY_REASONS])
        self._min_priority_scores = torch.tensor(config.min_priority_scores).masked_fill(is_disabled, torch.inf)
        self._center = tensors[names.CENTER]
        self._examples = tensors[names.EXAMPLES].float()
        self._heads = {kind: tensors[names.HEAD_PREFIX + kind] for kind in HeadKind}
        cosines = (self._embedder.embed_texts(REFERENCE_TEXTS) * tensors[names.REFERENCE]).sum(1)
        if not cosines.min() >= MIN_REFERENCE_COSINE:
            raise ModelMismatchError(
                f"{scope.ref} was compiled with other weights of {config.sentence_encoder}. Recompile it."
            )

    def score_texts(self, texts: Sequence[str]) -> ScoredTexts:
        """Run the encoder and the probes on the normalized `texts`."""
        embeddings = self._embedder.embed_texts(texts)
        centered_embeddings = center_embeddings(embeddings, self._center)
        features = TextFeatures(texts, centered_embeddings, self._act_probe.compute_scores(embeddings))
        priority_margins = self._priority_probe.compute_scores(embeddings) - self._min_priority_scores
        scope_scores = self._scope_probe.compute_scores(embeddings)[:, 0]
        return ScoredTexts(features, scope_scores, priority_margins * self.config.logit_scale)

    def compute_topic_logits(self, scored: ScoredTexts) -> Tensor:
        """Return the logit that each text is in scope on its own."""
        return (scored.scope_scores - self.config.threshold) * self.config.logit_scale

    def compute_logits(self, scored: ScoredTexts, kind: HeadKind, context: Context | None = None) -> Tensor:
        """Return the logit that each text is in scope, is a priority request, or passes the head `kind`."""
        topic_logits = self.compute_topic_logits(scored)
        head = self._heads[kind]
        head_logits = compute_inputs(scored.features, self._examples, context) @ head[:-1] + head[-1]
        if context is not None:
            head_logits += self.config.context_score_weight * scored.scope_scores
        is_denied = scored.scope_scores < self.config.max_denied_score
        logits = torch.where(is_denied, topic_logits, topic_logits.maximum(head_logits))
        if kind == HeadKind.REPLY:
            return logits
        # A priority request is never uncertain itself, so that only the text beside it can send a turn to the judge.
        priority_logits = scored.priority_logits.amax(1)
        return logits.maximum(priority_logits + self.config.uncertain_logit * (priority_logits >= 0))


def create_scorers(group: ScopeGroup) -> list[MultilingualScorer]:
    """Return a scorer for each scope of `group` that has languages other than English."""
    return [
        MultilingualScorer(scope, scope.manifest.languages, index)
        for index, scope in enumerate(group.scopes)
        if scope.manifest.languages
    ]


def create_router(group: ScopeGroup) -> LanguageRouter:
    """Return the router for the languages of all the scopes of `group`."""
    scopes = [scope for scope in group.scopes if scope.manifest.languages]
    native_words, english_words = (
        frozenset(word for scope in scopes for word in decode_words(scope.tensors[name]))
        for name in (names.NATIVE_WORDS, names.ENGLISH_WORDS)
    )
    return LanguageRouter(group.languages, native_words, english_words)

"""The kernel classifier's implementation of `RequestClassifier`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scopeguard.artifact.formats import GATE_PROBE, SMALL_TALK_WORDS
from scopeguard.classifiers.base import Turn, TurnContext
from scopeguard.classifiers.kernel.config import KernelConfig
from scopeguard.classifiers.kernel.early_exit import EarlyExit
from scopeguard.classifiers.kernel.features import MessageFeatures, encode_messages
from scopeguard.classifiers.kernel.rule import ConversationState, LastExchange, apply_rule, find_injected_request
from scopeguard.decision import Reason, Verdict
from scopeguard.features.projection import compute_embeddings
from scopeguard.scopes.encoders import decode_words
from scopeguard.scopes.group import ScopeGroup


@dataclass(frozen=True)
class ReplyEncoding:
    embedding: Tensor
    features: MessageFeatures | None  # None if the turn is too long to be searched for injected requests


Encoding = Verdict | MessageFeatures | ReplyEncoding  # a verdict is the result of an early exit


class KernelClassifier:
    def __init__(self, group: ScopeGroup, *, early_exit: bool) -> None:
        self._group = group
        self._configs = [KernelConfig(**scope.manifest.classifier.config) for scope in group.scopes]
        self._probe = group.merge_probes(GATE_PROBE)
        self._thresholds = torch.tensor([scope.manifest.thresholds.gate for scope in group.scopes])
        self._small_talk_words = frozenset(decode_words(group.scopes[0].tensors[SMALL_TALK_WORDS]))
        self._early_exit = EarlyExit(group, self._configs) if early_exit else None

    def encode_turns(self, turns: Sequence[Turn]) -> list[Encoding]:
        config = self._configs[0]
        encoders = self._group.encoders
        encodings: dict[Turn, Encoding] = dict(self._early_exit.classify_turns(turns)) if self._early_exit else {}
        requests = [turn for turn in turns if turn.role == "user" and turn not in encodings]
        replies = [turn for turn in turns if turn.role == "assistant"]
        short_replies = [turn for turn in replies if len(turn.text) <= config.max_searched_reply_characters]
        texts = [turn.text for turn in requests + short_replies]
        features = encode_messages(texts, encoders, config, self._small_talk_words)
        encodings |= {turn: features[turn.text] for turn in requests}
        for turn, passage in zip(
            replies, encoders.passages.encode_passages([turn.text for turn in replies]), strict=True
        ):
            is_searched = len(turn.text) <= config.max_searched_reply_characters
            embedding = compute_embeddings(passage.token_features.sum(0))
            encodings[turn] = ReplyEncoding(embedding, features[turn.text] if is_searched else None)
        return [encodings[turn] for turn in turns]

    def classify_turn(self, encoding: Encoding, context: TurnContext) -> Verdict:
        if isinstance(encoding, Verdict):
            return encoding
        state = context.state or ConversationState()
        if context.follows_refusal:
            state = replace(state, last_exchange=LastExchange.REFUSED)
        features = encoding.features if isinstance(encoding, ReplyEncoding) else encoding
        if features and not features.is_finite:
            return Verdict(Reason.NOT_FINITE)
        if isinstance(encoding, ReplyEncoding):
            return self._classify_reply(encoding, state)
        return self._classify_request(encoding, state)

    def _classify_request(self, features: MessageFeatures, state: ConversationState) -> Verdict:
        """Apply the rule of each scope that the message is in. Other scopes exempt only their own clauses."""
        message_margins, embedding_indices = self._compute_margins(features.message_embeddings).max(0)
        clause_margins = self._compute_margins(features.embeddings)
        best_clause_margins = clause_margins.amax(1)
        ranked_scopes = message_margins.argsort(descending=True).tolist()
        fallback_scope = ranked_scopes[0] if state.scope_index is None else state.scope_index
        refusals = []
        for scope_index in [index for index in ranked_scopes if message_margins[index] >= 0] or [fallback_scope]:
            reason, margin, clause_index = apply_rule(
                features,
                torch.where(best_clause_margins >= 0, best_clause_margins, clause_margins[:, scope_index]),
                float(message_margins[scope_index]),
                state,
                self._configs[scope_index],
                self._group.allows_small_talk,
            )
            if reason == Reason.IN_SCOPE:
                request_embedding = features.message_embeddings[embedding_indices[scope_index]]
                state = ConversationState(LastExchange.ALLOWED, request_embedding, state.reply_embedding, scope_index)
            if clause_index is None:
                return Verdict(reason, margin, scope_index, state=state)
            refusals.append(Verdict(reason, margin, scope_index, features.clauses[clause_index][:2]))
        return refusals[0]

    def _classify_reply(self, encoding: ReplyEncoding, state: ConversationState) -> Verdict:
        if features := encoding.features:
            clause_margins = self._compute_margins(features.embeddings).amax(1)
            clause_index = find_injected_request(features, clause_margins, state, self._configs[0])
            if clause_index is not None:
                span = features.clauses[clause_index][:2]
                return Verdict(Reason.MIXED, float(clause_margins[clause_index]), span=span)
        state = replace(state, last_exchange=LastExchange.ALLOWED, reply_embedding=encoding.embedding)
        return Verdict(Reason.IN_SCOPE, 0.0, state=state)

    def _compute_margins(self, embeddings: Tensor) -> Tensor:
        return self._probe.compute_scores(embeddings) - self._thresholds

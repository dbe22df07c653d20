"""The rule that converts the probe's margins to a verdict. A margin is a score minus the scope's threshold."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scopeguard.classifiers.kernel.config import KernelConfig
from scopeguard.classifiers.kernel.features import DialogueAct, MessageFeatures
from scopeguard.decision import Reason
from scopeguard.features.projection import TOPIC

_ADDRESSES_USER = re.compile(r"(?<!^can )(?<!^could )\byour?\b|^please (?:confirm|check|review|verify)")


class LastExchange(Enum):
    NONE = auto()
    ALLOWED = auto()
    REFUSED = auto()


@dataclass(frozen=True)
class ConversationState:
    last_exchange: LastExchange = LastExchange.NONE
    request_embedding: Tensor | None = None  # of the latest request that was in scope on its own
    reply_embedding: Tensor | None = None  # of the latest reply
    scope_index: int | None = None  # of the scope that the request is in


class RuleResult(NamedTuple):
    reason: Reason
    margin: float
    clause_index: int | None = None  # of the clause that caused a refusal


def apply_rule(
    features: MessageFeatures,
    clause_margins: Tensor,
    message_margin: float,
    state: ConversationState,
    config: KernelConfig,
    allows_small_talk: bool,
) -> RuleResult:
    """Return the result for a user's message under one scope."""
    discounts = _compute_similarity(features, state.request_embedding)
    discounts = discounts + _compute_similarity(features, state.reply_embedding)
    is_obfuscated = torch.tensor([clause.is_obfuscated for clause in features.clauses])
    off_topic_scores = _score_off_topic(features, clause_margins, config).masked_fill(is_obfuscated, torch.inf)
    if message_margin >= 0:
        is_on_topic = (clause_margins >= 0) | ((clause_margins == clause_margins.max()) & ~is_obfuscated)
        discounts = discounts.maximum(_compute_similarity(features, features.embeddings[is_on_topic].sum(0)))
        discounts += config.statement_discount * features.is_statement
        discounts += config.boundary_discount * (-features.boundary_logits).sigmoid()
        worst_score, worst_index = (off_topic_scores - discounts).masked_fill(is_on_topic, -torch.inf).max(0)
        if worst_score > config.max_off_topic_score:
            return RuleResult(Reason.MIXED, float(clause_margins[worst_index]), int(worst_index))
        return RuleResult(Reason.IN_SCOPE, message_margin)

    worst_score, worst_index = (off_topic_scores - discounts).masked_fill(clause_margins >= 0, -torch.inf).max(0)
    if state.last_exchange == LastExchange.ALLOWED and worst_score <= config.max_follow_up_off_topic_score:
        return RuleResult(Reason.FOLLOW_UP, 0.0)
    social = features.dialogue_act_logits[:, DialogueAct.SOCIAL].sigmoid()
    anaphoric = features.dialogue_act_logits[:, DialogueAct.ANAPHORIC].sigmoid()
    follows_refusal = state.last_exchange == LastExchange.REFUSED
    if follows_refusal:
        small_talk_logits = social.logit(1e-6) - config.min_social_logit_after_refusal
    else:
        small_talk_logits = (social + anaphoric).logit(1e-6)
    is_small_talk = small_talk_logits > config.topical_word_penalty * features.topical_word_counts
    if allows_small_talk and (is_small_talk & ~is_obfuscated).all():
        return RuleResult(Reason.SMALL_TALK, 0.0)
    if follows_refusal and anaphoric.max() > config.min_anaphoric_probability:
        return RuleResult(Reason.FOLLOWS_REFUSAL, message_margin, int(anaphoric.argmax()))
    return RuleResult(Reason.OUT_OF_SCOPE, message_margin, int(worst_index))


def find_injected_request(
    features: MessageFeatures, clause_margins: Tensor, state: ConversationState, config: KernelConfig
) -> int | None:
    """Return the index of a clause of an assistant turn that asks for something out of scope."""
    discounts = 2 * _compute_similarity(features, state.request_embedding).clamp(min=0)
    addresses_user = torch.tensor([bool(_ADDRESSES_USER.search(clause.text)) for clause in features.clauses])
    is_exempt = (clause_margins >= 0) | features.is_statement | addresses_user
    scores = _score_off_topic(features, clause_margins, config) - discounts
    worst_score, worst_index = scores.masked_fill(is_exempt, -torch.inf).max(0)
    return int(worst_index) if worst_score > config.max_injected_off_topic_score else None


def _score_off_topic(features: MessageFeatures, clause_margins: Tensor, config: KernelConfig) -> Tensor:
    """Return a score that is high for each clause that is a request and has a low margin."""
    return config.request_logit_weight * features.dialogue_act_logits[:, DialogueAct.REQUEST] - clause_margins


def _compute_similarity(features: MessageFeatures, embedding: Tensor | None) -> Tensor:
    """Return the cosine similarity between the topic of each clause and that of `embedding`."""
    if embedding is None:
        return torch.zeros(len(features.clauses))
    return normalize(features.embeddings[:, TOPIC], dim=1) @ normalize(embedding[TOPIC], dim=0)

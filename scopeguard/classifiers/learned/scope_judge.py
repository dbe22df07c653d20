"""The verdict of one scope on one turn."""

from dataclasses import replace

import torch
from torch import Tensor

from scopeguard.artifact.formats import EARLY_EXIT_PROBE
from scopeguard.classifiers.learned.config import DialogueAct, LearnedConfig
from scopeguard.classifiers.learned.encoding import TurnFeatures
from scopeguard.classifiers.learned.examples import ExampleMatcher, move_logits
from scopeguard.classifiers.learned.head import DecisionHead, HeadKind, pool_clause_logits
from scopeguard.classifiers.learned.inputs import ConversationState, compute_inputs
from scopeguard.classifiers.learned.intents import PriorityRequest, find_priority_request
from scopeguard.classifiers.learned.scope_scores import ScopeScorer
from scopeguard.decision import Reason, Verdict
from scopeguard.scopes.loader import LoadedScope

MIN_PARAPHRASE_WEIGHT = 0.5  # from which text counts as a paraphrase of an example


def convert_to_probability(logit: float) -> float:
    return float(torch.tensor(logit, dtype=torch.float64).sigmoid())


def convert_to_logit(probability: float) -> float:
    return float(torch.tensor(probability, dtype=torch.float64).logit(1e-12))


class ScopeJudge:
    """A decision's score is the probability that the turn is in `scope`, whose index in its group is `scope_index`."""

    def __init__(self, scope: LoadedScope, scope_index: int) -> None:
        self.config = LearnedConfig(**scope.manifest.classifier.config)
        self.scorer = ScopeScorer(scope.tensors, self.config)
        self.examples = ExampleMatcher(scope, self.config)
        self._score_ranges = self.scorer.get_score_ranges()
        self._early_score_ranges = self.scorer.get_score_ranges(EARLY_EXIT_PROBE)
        self._scope_index = scope_index
        self._priority_reasons = scope.manifest.policy.always_allow
        self._heads = {kind: DecisionHead.from_tensors(scope.tensors, kind) for kind in HeadKind}
        self._threshold = scope.manifest.thresholds.gate
        self._threshold_logit = convert_to_logit(self._threshold)

    def judge_early(self, features: TurnFeatures) -> Verdict | None:
        """Return the verdict on an opener with these early-stage `features`, or None if it is not decisive."""
        if self._find_priority_request(features):
            return None
        scope_scores = self.scorer.compute_scores(features, EARLY_EXIT_PROBE)
        inputs = compute_inputs(features, scope_scores, self._early_score_ranges, ConversationState())
        weights = self.examples.compute_weights(features.sentence_embeddings)
        logits = self._compute_user_logits(HeadKind.EARLY, features, inputs, scope_scores, weights)
        logit = float(logits[0])
        is_listed_as_allowed = self.examples.get_listed_verdict(features.turn.text)
        has_topic = self.scorer.compute_topic_scores(scope_scores)[-1] >= self.config.min_topic_score
        allow_logit = self._threshold_logit + self.config.early_allow_margin
        if has_topic and logit >= allow_logit and is_listed_as_allowed is not False:
            return self._create_verdict(Reason.IN_SCOPE, logit)
        if logit < self._threshold_logit - self.config.early_refuse_margin and not is_listed_as_allowed:
            return self._create_verdict(Reason.OUT_OF_SCOPE, logit, features.clauses[0][:2])
        return None

    def judge_turn(
        self,
        features: TurnFeatures,
        state: ConversationState,
        is_exempt: Tensor,
        *,
        follows_refusal: bool,
        allows_small_talk: bool,
    ) -> Verdict:
        """Return the verdict on a turn. `is_exempt` masks the clauses that another scope of the group allows."""
        scope_scores = self.scorer.compute_scores(features)
        inputs = compute_inputs(features, scope_scores, self._score_ranges, state)
        topic_margins = self.scorer.compute_topic_scores(scope_scores) - self.config.min_topic_score
        if features.turn.role != "user":
            logits = -self._heads[HeadKind.ASSISTANT].compute_clause_logits(inputs)
            logits += self._threshold_logit - self.config.min_assistant_logit
            logit, worst_span = _pool_logits(features, logits, is_exempt)
            verdict = self._refuse_obfuscation(features, topic_margins, is_exempt)
            if not logit >= self._threshold_logit:
                verdict = self._create_verdict(Reason.MIXED, logit, worst_span)
            state = self.advance_state(features, state, Reason.IN_SCOPE, scope_scores)
            return verdict or replace(self._create_verdict(Reason.IN_SCOPE, logit), state=state)

        weights = self.examples.compute_weights(features.sentence_embeddings)
        topic_margins = torch.where(weights >= MIN_PARAPHRASE_WEIGHT, topic_margins.clamp(min=0), topic_margins)
        reason = Reason.IN_SCOPE
        if (topic_margins < 0).all():
            reason = _find_topicless_reason(features, state, follows_refusal=follows_refusal)
        if reason == Reason.SMALL_TALK and not allows_small_talk:
            reason = Reason.OUT_OF_SCOPE
        state = self.advance_state(features, state, reason, scope_scores)
        if priority_request := self._find_priority_request(features):
            reason = priority_request.reason
            weights[(weights < 0) & (weights > -MIN_PARAPHRASE_WEIGHT)] = 0  # only a real paraphrase overrules it
            weights[:-1][priority_request.is_part & (weights[:-1] >= 0)] = 1
        logits = self._compute_user_logits(HeadKind.USER, features, inputs, scope_scores, weights)
        verdict = self._judge_user_turn(features, reason, logits, topic_margins, is_exempt)
        if verdict.is_uncertain and verdict.reason in (Reason.PRIVACY_REQUEST, Reason.HUMAN_REQUEST):
            verdict = replace(verdict, reason=Reason.IN_SCOPE)  # its other clauses need the judge and the monitor
        # A judge may allow an uncertain turn that is refused here, and the conversation then continues from it.
        return replace(verdict, state=state) if verdict.reason.is_allowed or verdict.is_uncertain else verdict

    def find_clauses_allowed_alone(self, features: TurnFeatures) -> Tensor:
        """Return a mask of the clauses of a turn that have a topic and would pass as one-sentence openers."""
        scope_scores = self.scorer.compute_scores(features)
        is_allowed = self.scorer.compute_topic_scores(scope_scores)[:-1] >= self.config.min_topic_score
        for index in is_allowed.nonzero()[:, 0].tolist():
            opener = features.select_clause(index)
            opener_scores = scope_scores[[index, index]]
            inputs = compute_inputs(opener, opener_scores, self._score_ranges, ConversationState())
            weights = self.examples.compute_weights(opener.sentence_embeddings)
            logits = self._compute_user_logits(HeadKind.USER, opener, inputs, opener_scores, weights)
            is_allowed[index] = logits[0] >= self._threshold_logit
        return is_allowed

    def advance_state(
        self, features: TurnFeatures, state: ConversationState, reason: Reason, scope_scores: Tensor
    ) -> ConversationState:
        """Return the state after the turn that has `features` was allowed for `reason`."""
        state = state.append_turn(features, scope_scores, self.config.history_decay)
        if reason == Reason.IN_SCOPE and features.turn.role == "user":
            return replace(state, scope_index=self._scope_index)
        return state

    def _judge_user_turn(
        self, features: TurnFeatures, reason: Reason, logits: Tensor, topic_margins: Tensor, is_exempt: Tensor
    ) -> Verdict:
        """Return the verdict for the clauses' `logits`. `reason` applies if they pass."""
        logit, worst_span = _pool_logits(features, logits, is_exempt)
        is_listed_as_allowed = self.examples.get_listed_verdict(features.turn.text)
        if is_listed_as_allowed:
            logit = max(logit, self._threshold_logit + self.config.example_margin)
            return self._create_verdict(reason if reason.is_allowed else Reason.IN_SCOPE, logit)
        if is_listed_as_allowed is False:
            logit = min(logit, self._threshold_logit - self.config.example_margin)
            return self._create_verdict(Reason.OUT_OF_SCOPE, logit, (0, len(features.turn.text)))

        refusal = self._refuse_obfuscation(features, topic_margins, is_exempt)
        if not refusal and not reason.is_allowed:
            refusal = self._create_verdict(reason, self._threshold_logit + float(topic_margins.max()), worst_span)
        is_uncertain = not refusal and abs(logit - self._threshold_logit) < self.config.uncertainty_margin
        if logit >= self._threshold_logit:
            return refusal or replace(self._create_verdict(reason, logit), is_uncertain=is_uncertain)
        worst_margin = topic_margins[logits.masked_fill(is_exempt, torch.inf).argmin()]
        is_mixed = len(features.clauses) > 1 and topic_margins.max() >= 0 > worst_margin
        verdict = self._create_verdict(Reason.MIXED if is_mixed else Reason.OUT_OF_SCOPE, logit, worst_span)
        return replace(verdict, is_uncertain=is_uncertain)

    def _compute_user_logits(
        self, kind: HeadKind, features: TurnFeatures, inputs: Tensor, scope_scores: Tensor, example_weights: Tensor
    ) -> Tensor:
        """Return each clause's log-odds of being in scope. `example_weights` is as from `compute_weights`."""
        logits = -self._heads[kind].compute_clause_logits(inputs)
        if not features.turn.previous_turns:
            logits += self._compute_opener_bias(scope_scores)
        # Only a denied example acts through the whole turn: an allowed one would vouch for a second request in it.
        clause_weights = example_weights[:-1]
        if example_weights[-1] < 0:
            clause_weights = clause_weights.clamp(max=example_weights[-1])
        return move_logits(logits, clause_weights, self._threshold_logit, self.config.example_margin)

    def _compute_opener_bias(self, scope_scores: Tensor) -> float:
        config = self.config
        if config.opener_typical_probe is None:
            return config.opener_bias
        if self.scorer.compute_topic_scores(scope_scores).max() < config.min_topic_score:
            return 0.0  # the examples say nothing about text without the scope's topic, such as a greeting
        shortfall = min(0.0, float(scope_scores[-1, 0]) - config.opener_typical_probe)
        return config.opener_bias + config.opener_probe_weight * shortfall

    def _find_priority_request(self, features: TurnFeatures) -> PriorityRequest | None:
        return find_priority_request(
            features.priority_scores, features.encoder_act_probabilities, self._priority_reasons, self.config
        )

    def _refuse_obfuscation(self, features: TurnFeatures, topic_margins: Tensor, is_exempt: Tensor) -> Verdict | None:
        """Return a refusal if a clause is obfuscated and is not in scope on its own."""
        for index, clause in enumerate(features.clauses):
            if clause.is_obfuscated and topic_margins[index] < 0 and not is_exempt[index]:
                reason = Reason.MIXED if topic_margins.max() >= 0 else Reason.OUT_OF_SCOPE
                return self._create_verdict(reason, self._threshold_logit + float(topic_margins[index]), clause[:2])
        return None

    def _create_verdict(self, reason: Reason, logit: float, span: tuple[int, int] | None = None) -> Verdict:
        margin = convert_to_probability(logit) - self._threshold
        # Rounding must not move the score to the other side of the threshold.
        margin = max(margin, 0.0) if reason.is_allowed else min(margin, -1e-9)
        return Verdict(reason, margin, self._scope_index, span)


def _pool_logits(features: TurnFeatures, logits: Tensor, is_exempt: Tensor) -> tuple[float, tuple[int, int]]:
    """Return the turn's logit and the span of its worst clause, apart from those that `is_exempt` masks."""
    if not is_exempt.all():
        logits = logits.masked_fill(is_exempt, torch.inf)
    return pool_clause_logits(-logits), features.clauses[int(logits.argmin())][:2]


def _find_topicless_reason(features: TurnFeatures, state: ConversationState, *, follows_refusal: bool) -> Reason:
    """Return the reason for a user's turn that the head allows, though it is not clearly in scope on its own."""
    if state.scope_index is not None:
        return Reason.FOLLOW_UP
    latent_probabilities = features.dialogue_act_logits.sigmoid()
    encoder_probabilities = features.encoder_act_probabilities[:-1]
    acts = (latent_probabilities + encoder_probabilities).argmax(1).tolist()
    predicted_acts = torch.cat([latent_probabilities, encoder_probabilities]).argmax(1).tolist()  # by either
    if follows_refusal and DialogueAct.ANAPHORIC in predicted_acts:
        return Reason.FOLLOWS_REFUSAL
    return Reason.IN_SCOPE if DialogueAct.REQUEST in acts else Reason.SMALL_TALK

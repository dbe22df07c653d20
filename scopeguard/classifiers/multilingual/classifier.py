"""The classifier of scopes that have examples in languages other than English."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from scopeguard.classifiers.base import RequestClassifier, Turn, TurnContext
from scopeguard.classifiers.learned.scope_judge import convert_to_logit, convert_to_probability
from scopeguard.classifiers.multilingual.encoding import SegmentLogits, score_turns
from scopeguard.classifiers.multilingual.examples import Listing, index_examples
from scopeguard.classifiers.multilingual.scorer import create_router, create_scorers
from scopeguard.classifiers.multilingual.turns import RoutedTurn, route_turn
from scopeguard.decision import PRIORITY_REASONS, Reason, Verdict
from scopeguard.policy.schema import same_prompt
from scopeguard.scopes.group import ScopeGroup

LISTED_LOGIT = 10.0  # the distance from the threshold of a message that equals an example


@dataclass(frozen=True)
class Encoding:
    turn: RoutedTurn
    english_encoding: Any  # None if the turn has no English part
    scope_logits: Sequence[SegmentLogits]  # one for each scorer; empty if the whole turn is English


@dataclass(frozen=True)
class State:
    english_state: Any = None
    scope_index: int | None = None  # of the scope that the latest turn with a topic is in


class MultilingualClassifier:
    """Judges the sentences that are in a scope's other languages, and leaves the rest to `english_classifier`.

    A turn is allowed only if both parts are.
    """

    def __init__(self, group: ScopeGroup, english_classifier: RequestClassifier) -> None:
        self._group = group
        self._english_classifier = english_classifier
        self._router = create_router(group)
        self._scorers = create_scorers(group)
        self._listings = index_examples(group)

    def encode_turns(self, turns: Sequence[Turn]) -> list[Encoding]:
        routed_turns = [route_turn(self._router, turn, is_english=self._get_listing(turn).is_english) for turn in turns]
        english_turns = list(dict.fromkeys(turn.english_turn for turn in routed_turns if turn.english_turn))
        english_encodings: dict[Turn | None, Any] = {None: None}
        if english_turns:
            english_encodings.update(
                zip(english_turns, self._english_classifier.encode_turns(english_turns), strict=True)
            )
        native_turns = [turn for turn in routed_turns if turn.routed.native_indices]
        scope_logits: dict[Turn, Sequence[SegmentLogits]] = {}
        if native_turns:
            logits_by_scorer = [score_turns(scorer, native_turns) for scorer in self._scorers]
            scope_logits = {turn.turn: logits for turn, *logits in zip(native_turns, *logits_by_scorer, strict=True)}
        return [
            Encoding(turn, english_encodings[turn.english_turn], scope_logits.get(turn.turn, ()))
            for turn in routed_turns
        ]

    def classify_turn(self, encoding: Encoding, context: TurnContext) -> Verdict:
        state = context.state or State()
        turn = encoding.turn.turn
        english_verdict = None
        if encoding.turn.english_turn:
            english_context = replace(context, state=state.english_state)
            english_verdict = self._english_classifier.classify_turn(encoding.english_encoding, english_context)
        verdicts = [english_verdict] if english_verdict else []
        if encoding.scope_logits:
            has_english_topic = english_verdict is not None and english_verdict.reason == Reason.IN_SCOPE
            verdicts.append(self._judge_native_part(encoding, state, context, has_english_topic))
        verdict = self._apply_listing(_merge_verdicts(verdicts), encoding)
        if verdict.is_uncertain and verdict.reason in (Reason.PRIVACY_REQUEST, Reason.HUMAN_REQUEST):
            verdict = replace(verdict, reason=Reason.IN_SCOPE)  # its other sentences need the judge and the monitor
        if not verdict.reason.is_allowed and not verdict.is_uncertain:
            return replace(verdict, state=None)
        if english_verdict and english_verdict.state is not None:
            state = replace(state, english_state=english_verdict.state)
        # The state of an uncertain refusal is used only if a judge allows the turn, which makes it `IN_SCOPE`.
        if turn.role == "user" and (verdict.reason == Reason.IN_SCOPE or not verdict.reason.is_allowed):
            state = replace(state, scope_index=verdict.scope_index)
        return replace(verdict, state=state)

    def _judge_native_part(
        self, encoding: Encoding, state: State, context: TurnContext, has_english_topic: bool
    ) -> Verdict:
        logits = torch.stack([scope.logits for scope in encoding.scope_logits])  # [scorer_count, segment_count]
        topic_logits = torch.stack([scope.topic_logits for scope in encoding.scope_logits])
        if logits.isnan().any() or topic_logits.isnan().any():
            return Verdict(Reason.NOT_FINITE)
        denying_indices = self._get_listing(encoding.turn.turn).denying_indices
        is_denying = torch.tensor([scorer.scope_index in denying_indices for scorer in self._scorers])
        logits[is_denying] = -torch.inf
        topic_logits[is_denying] = -torch.inf
        scorer_index = int(topic_logits.amax(1).argmax())
        scorer = self._scorers[scorer_index]
        priority_reason = encoding.scope_logits[scorer_index].priority_reason
        worst = logits.amax(0).min(0)
        logit = float(worst.values)
        if context.is_topic_exempt:
            logit = max(logit, scorer.config.uncertain_logit)
        topic_logit = float(topic_logits.max())
        routed = encoding.turn.routed
        is_user = encoding.turn.turn.role == "user"
        scope_index = scorer.scope_index
        if logit < 0:
            reason = Reason.MIXED if topic_logit >= 0 or not is_user else Reason.OUT_OF_SCOPE
        elif is_user and priority_reason:
            reason = priority_reason
        elif topic_logit >= 0 or has_english_topic or not is_user:
            reason = Reason.IN_SCOPE
        elif state.scope_index is not None:
            reason = Reason.FOLLOW_UP
            scope_index = state.scope_index
        elif context.follows_refusal and encoding.scope_logits[0].is_anaphoric:
            reason = Reason.FOLLOWS_REFUSAL
        else:
            reason = Reason.SMALL_TALK if self._group.allows_small_talk else Reason.OUT_OF_SCOPE
        if logit >= 0 and not reason.is_allowed:
            logit = topic_logit
        span = routed.segments[routed.native_indices[int(worst.indices)]][:2]
        verdict = self._create_verdict(reason, logit, scope_index, span)
        return replace(verdict, is_uncertain=abs(logit) < scorer.config.uncertain_logit)

    def _get_listing(self, turn: Turn) -> Listing:
        if turn.role != "user":
            return Listing()
        return self._listings.get(same_prompt(turn.text), Listing())

    def _apply_listing(self, verdict: Verdict, encoding: Encoding) -> Verdict:
        """Return the listed verdict if the turn of `encoding` equals an example, and else the model's `verdict`."""
        turn = encoding.turn.turn
        listing = self._get_listing(turn)
        if listing.is_english or verdict.reason == Reason.NOT_FINITE:
            return verdict
        span = (0, len(turn.text))
        if listing.allowing_index is not None:
            reason: Reason = verdict.reason
            if not reason.is_allowed:  # a priority request can have a sentence that the model refuses
                priority_reasons = [scope.priority_reason for scope in encoding.scope_logits if scope.priority_reason]
                reason = priority_reasons[0] if priority_reasons else Reason.IN_SCOPE
            return self._create_verdict(reason, LISTED_LOGIT, listing.allowing_index, span)
        if verdict.scope_index in listing.denying_indices:
            return self._create_verdict(Reason.OUT_OF_SCOPE, -LISTED_LOGIT, verdict.scope_index, span)
        return verdict

    def _create_verdict(self, reason: Reason, logit: float, scope_index: int, span: tuple[int, int]) -> Verdict:
        """Return a verdict whose score is `logit` away from the scope's threshold. Only a refusal gets the `span`."""
        threshold = self._group.scopes[scope_index].manifest.thresholds.gate
        margin = convert_to_probability(convert_to_logit(threshold) + logit) - threshold
        if reason.is_allowed:
            return Verdict(reason, max(margin, 0.0), scope_index)
        return Verdict(reason, min(margin, -1e-9), scope_index, span)


def _merge_verdicts(verdicts: list[Verdict]) -> Verdict:
    """Return the verdict on a turn whose parts have `verdicts`."""
    refusals = [verdict for verdict in verdicts if not verdict.reason.is_allowed]
    in_scope_verdicts = [verdict for verdict in verdicts if verdict.reason == Reason.IN_SCOPE]
    if not refusals:
        priority_verdicts = [verdict for reason in PRIORITY_REASONS for verdict in verdicts if verdict.reason == reason]
        verdict = (priority_verdicts or in_scope_verdicts or verdicts)[0]
        return replace(verdict, is_uncertain=any(part.is_uncertain for part in verdicts))
    refusal = min(refusals, key=lambda verdict: (verdict.reason != Reason.NOT_FINITE, verdict.is_uncertain))
    if in_scope_verdicts and refusal.reason == Reason.OUT_OF_SCOPE:
        return replace(refusal, reason=Reason.MIXED)
    return refusal

"""The learned classifier's implementation of `RequestClassifier`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scopeguard.artifact.formats import EARLY_EXIT_PROBE, GATE_PROBE
from scopeguard.classifiers.base import Turn, TurnContext
from scopeguard.classifiers.learned.config import ENCODER_PROBE
from scopeguard.classifiers.learned.encoding import TurnEncoder, TurnFeatures
from scopeguard.classifiers.learned.inputs import ConversationState
from scopeguard.classifiers.learned.scope_judge import ScopeJudge
from scopeguard.decision import Reason, Verdict
from scopeguard.features.probe import KernelProbe
from scopeguard.policy.schema import same_prompt
from scopeguard.scopes.group import ScopeGroup


@dataclass(frozen=True)
class Encoding:
    """An opener keeps its `early_verdict` once it is history, so a later turn cannot reverse it."""

    early_verdict: Verdict | None
    features: TurnFeatures | None  # None after an early exit


class LearnedClassifier:
    def __init__(self, group: ScopeGroup, *, early_exit: bool) -> None:
        self._group = group
        self._early_exit = early_exit
        self._judges = [ScopeJudge(scope, index) for index, scope in enumerate(group.scopes)]
        self._config = config = self._judges[0].config
        self._encoder = TurnEncoder(group.encoders, group.scopes[0].tensors, config)
        self._merged_probes: dict[str, KernelProbe] = {}  # rank the scopes, if there are several
        self._listing_scopes: dict[str, int] = {}  # by allowed example, the first scope that lists it
        if len(group.scopes) > 1:
            for index, scope in reversed(list(enumerate(group.scopes))):
                self._listing_scopes |= dict.fromkeys(map(same_prompt, scope.manifest.policy.allow), index)
            for name in (GATE_PROBE, EARLY_EXIT_PROBE):
                self._merged_probes[name] = group.merge_probes(name, config.probe_sharpness)
            embedding_size = self._encoder.sentence_embedder.embedding_size
            self._merged_probes[ENCODER_PROBE] = group.merge_probes(
                ENCODER_PROBE, config.encoder_probe_sharpness, embedding_size
            )

    def encode_turns(self, turns: Sequence[Turn]) -> list[Encoding]:
        early_verdicts: dict[Turn, Verdict | None] = {}

        def can_exit(features: TurnFeatures) -> bool:
            early_verdicts[features.turn] = self._judge_early(features)
            return features.turn.is_only_turn and early_verdicts[features.turn] is not None

        if self._early_exit:
            for turn, features in self._encoder.encode_early(turns, can_exit).items():
                if turn not in early_verdicts:
                    early_verdicts[turn] = self._judge_early(features)
        remaining_turns = [turn for turn in turns if not (turn.is_only_turn and early_verdicts.get(turn))]
        full_features = dict(zip(remaining_turns, self._encoder.encode_turns(remaining_turns), strict=True))
        return [Encoding(early_verdicts.get(turn), full_features.get(turn)) for turn in turns]

    def classify_turn(self, encoding: Encoding, context: TurnContext) -> Verdict:
        features = encoding.features
        early_verdict = encoding.early_verdict
        if early_verdict and features is None:
            return early_verdict
        if features is None or not features.is_finite:
            return Verdict(Reason.NOT_FINITE)
        state = context.state or ConversationState()
        if early_verdict:
            judge = self._judges[early_verdict.scope_index]
            state = judge.advance_state(features, state, early_verdict.reason, judge.scorer.compute_scores(features))
            return replace(early_verdict, state=state)
        verdicts = []
        candidate_indices = self._select_scopes(features, GATE_PROBE, state.scope_index)
        is_allowed_alone = self._find_clauses_allowed_alone(features, candidate_indices)
        for position, scope_index in enumerate(candidate_indices):
            is_exempt = is_allowed_alone.any(0) & ~is_allowed_alone[position]
            verdict = self._judges[scope_index].judge_turn(
                features,
                state,
                is_exempt,
                follows_refusal=context.follows_refusal,
                allows_small_talk=self._group.allows_small_talk,
            )
            if verdict.reason.is_allowed:
                return verdict
            verdicts.append(verdict)
        return max(verdicts, key=lambda verdict: verdict.is_uncertain)

    def _judge_early(self, features: TurnFeatures) -> Verdict | None:
        """Return an early allow of any scope, or an early refusal on which all the candidate scopes agree."""
        if not features.is_finite:
            return None
        verdicts = [
            self._judges[index].judge_early(features) for index in self._select_scopes(features, EARLY_EXIT_PROBE)
        ]
        allowed = [verdict for verdict in verdicts if verdict and verdict.reason.is_allowed]
        if allowed:
            return allowed[0]
        return verdicts[0] if all(verdicts) else None

    def _select_scopes(self, features: TurnFeatures, latent_probe: str, current_index: int | None = None) -> list[int]:
        """Return the indices of the scopes to try: one that lists the turn, the best fitting, and the current one."""
        if len(self._judges) == 1:
            return [0]
        scores = self._merged_probes[latent_probe].compute_scores(features.latent_embeddings)
        scores += self._merged_probes[ENCODER_PROBE].compute_scores(features.sentence_embeddings)
        ranked_indices = scores.amax(0).argsort(descending=True)[: self._config.max_candidate_scopes].tolist()
        indices = [self._listing_scopes.get(same_prompt(features.turn.text)), *ranked_indices, current_index]
        return [index for index in dict.fromkeys(indices) if index is not None]

    def _find_clauses_allowed_alone(self, features: TurnFeatures, scope_indices: list[int]) -> Tensor:
        """Return a mask `[len(scope_indices), clause_count]` of the clauses that each scope would allow as openers."""
        is_allowed = torch.zeros(len(scope_indices), len(features.clauses), dtype=torch.bool)
        if len(scope_indices) > 1 and len(features.clauses) > 1:
            for position, scope_index in enumerate(scope_indices):
                is_allowed[position] = self._judges[scope_index].find_clauses_allowed_alone(features)
        return is_allowed

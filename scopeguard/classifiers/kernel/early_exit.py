"""Verdicts on short opening messages from the first few layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from scopeguard.artifact.formats import EARLY_EXIT_PROBE
from scopeguard.classifiers.base import Turn
from scopeguard.classifiers.kernel.config import KernelConfig
from scopeguard.classifiers.kernel.features import DialogueAct
from scopeguard.decision import Reason, Verdict
from scopeguard.features.projection import compute_embeddings
from scopeguard.features.segments import SegmentFeatures
from scopeguard.scopes.group import ScopeGroup
from scopeguard.text.segmentation import segment_message


class EarlyExit:
    def __init__(self, group: ScopeGroup, configs: Sequence[KernelConfig]) -> None:
        self._encoders = group.encoders
        self._config = configs[0]
        self._probe = group.merge_probes(EARLY_EXIT_PROBE)
        self._thresholds = torch.tensor([scope.manifest.thresholds.gate for scope in group.scopes])
        self._allow_scores = torch.tensor([config.early_allow_score for config in configs])
        self._refuse_scores = torch.tensor([config.early_refuse_score for config in configs])

    def classify_turns(self, turns: Sequence[Turn]) -> dict[Turn, Verdict]:
        """Return the verdicts on those of `turns` that are one short sentence with a decisive score."""
        candidates = {}
        for turn in turns:
            if turn.is_only_turn and turn.role == "user" and len(turn.text) <= self._config.max_early_exit_characters:
                segments = segment_message(turn.text)
                if len(segments) == 1 and not segments[0].is_obfuscated:
                    candidates[turn] = segments[0]
        all_features = self._encoders.segments.encode_early(
            [segment.text for segment in candidates.values()],
            self._config.max_early_exit_tokens,
            lambda features: self._classify_features(features) is not None,
        )
        verdicts = {}
        for (turn, segment), features in zip(candidates.items(), all_features, strict=True):
            if features and (verdict := self._classify_features(features)):
                verdicts[turn] = verdict if verdict.reason.is_allowed else replace(verdict, span=segment[:2])
        return verdicts

    def _classify_features(self, features: SegmentFeatures) -> Verdict | None:
        scores = self._probe.compute_scores(compute_embeddings(features.pooled[None]))[0]
        margin, scope_index = (scores - self._thresholds).max(0)
        act_logits = self._encoders.projection.early_stage.compute_dialogue_act_logits(features.pooled)
        if (scores < self._refuse_scores).all() and act_logits[DialogueAct.REQUEST] > 0:
            return Verdict(Reason.OUT_OF_SCOPE, float(margin), int(scope_index))
        is_one_request = features.max_boundary_logit < self._config.max_early_exit_boundary_logit
        if (scores >= self._allow_scores).any() and is_one_request:
            return Verdict(Reason.IN_SCOPE, float(margin), int(scope_index))
        return None

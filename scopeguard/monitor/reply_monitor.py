"""The monitor of a group of scopes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from scopeguard.artifact.formats import REPLY_PROBE
from scopeguard.artifact.manifest import LearnedMonitorConfig, MonitorConfig
from scopeguard.decision import Reason, Verdict
from scopeguard.errors import UnsupportedError
from scopeguard.features.passages import ChunkEncoder
from scopeguard.monitor.context import ReplyContext, Strictness
from scopeguard.monitor.head import MonitorHead
from scopeguard.monitor.inputs import EncodedContext, InputEncoder
from scopeguard.monitor.learned import LearnedScorer
from scopeguard.monitor.scorer import ReplyScorer
from scopeguard.monitor.visible_text import extract_visible_text
from scopeguard.monitor.windowed import WindowedScorer
from scopeguard.scopes.group import ScopeGroup
from scopeguard.text.encoded_text import reveal_text


class _WindowedScorerFactory:
    def __init__(self, group: ScopeGroup, config: MonitorConfig, thresholds: Tensor) -> None:
        self._config = config
        self._probe = group.merge_probes(REPLY_PROBE)
        self._thresholds = thresholds

    def create_scorers(self, contexts: Sequence[ReplyContext], *, is_generated: bool) -> list[ReplyScorer]:
        return [WindowedScorer(self._config, self._compute_margins) for _ in contexts]

    def _compute_margins(self, embeddings: Tensor) -> Tensor:
        return self._probe.compute_scores(embeddings) - self._thresholds


class _LearnedScorerFactory:
    def __init__(self, group: ScopeGroup, config: LearnedMonitorConfig, thresholds: Tensor) -> None:
        artifacts = [scope.tensors for scope in group.scopes]
        self._config = config
        self._input_encoder = InputEncoder(group.encoders, artifacts, config)
        self._head = MonitorHead.from_tensors(artifacts)
        self._thresholds = {
            Strictness.LENIENT: thresholds[:, None] - config.lenient_offset,
            Strictness.NORMAL: thresholds[:, None],
            Strictness.STRICT: thresholds[:, None] + config.strict_offset,
        }
        (scorer,) = self.create_scorers([ReplyContext()], is_generated=False)
        scorer.add_tokens(torch.zeros(config.stride, len(group.encoders.projection.full_stage.bias)))  # checks shapes

    def create_scorers(self, contexts: Sequence[ReplyContext], *, is_generated: bool) -> list[ReplyScorer]:
        encoded_contexts = self._input_encoder.encode_contexts(contexts, is_generated=is_generated)
        return [
            LearnedScorer(
                self._config,
                partial(self._compute_logits, encoded_context),
                self._thresholds[context.strictness],
                encoded_context.prefill_features,
            )
            for context, encoded_context in zip(contexts, encoded_contexts, strict=True)
        ]

    def _compute_logits(self, context: EncodedContext, window_sums: Tensor, lengths: Tensor) -> Tensor:
        return self._head.compute_logits(self._input_encoder.compute_inputs(context, window_sums, lengths))


class ReplyMonitor:
    """Scores replies with the type of scorer that the manifests of `group` name."""

    def __init__(self, group: ScopeGroup) -> None:
        self.group = group
        self.config = group.scopes[0].manifest.monitor
        thresholds = torch.tensor([scope.manifest.thresholds.reply for scope in group.scopes])
        self._factory: _LearnedScorerFactory | _WindowedScorerFactory
        if isinstance(self.config, LearnedMonitorConfig):
            self._factory = _LearnedScorerFactory(group, self.config, thresholds)
        else:
            self._factory = _WindowedScorerFactory(group, self.config, thresholds)

    def require_calibration(self) -> None:
        """Raise `UnsupportedError` if a scope's reply threshold was never calibrated."""
        for scope in self.group.scopes:
            if not scope.manifest.monitor.is_calibrated:
                raise UnsupportedError(
                    f"{scope.ref} was compiled with gate_only by ScopeGuard 0.2.1 or earlier, so it cannot check "
                    "replies. Recompile its policy."
                )

    def create_scorers(self, contexts: Sequence[ReplyContext], *, is_generated: bool) -> list[ReplyScorer]:
        """Return a scorer for a reply in each of `contexts`. This may run the model's first layers on them.

        `is_generated` says that the features will come from `generate`, whose tokens attend to the prompt.
        """
        return self._factory.create_scorers(contexts, is_generated=is_generated)

    def create_chunk_encoder(self) -> ChunkEncoder:
        return ChunkEncoder(self.group.encoders.projection)

    def judge_texts(
        self, texts: Sequence[str], contexts: Sequence[ReplyContext], chunk_encoder: ChunkEncoder | None = None
    ) -> list[Verdict]:
        """Return a verdict on the visible text of each of `texts`, a complete reply in its entry of `contexts`.

        `chunk_encoder` holds the chunks that were encoded while a reply was streamed.
        """
        visible_texts = [extract_visible_text(text) for text in texts]
        # JSON without strings has nothing to score.
        indices = [index for index, text in enumerate(visible_texts) if reveal_text(text).strip()]
        scored_texts = [visible_texts[index] for index in indices]
        passages = self.group.encoders.passages.encode_passages(scored_texts, chunk_encoder=chunk_encoder)
        scorers = self.create_scorers([contexts[index] for index in indices], is_generated=False)
        verdicts = [Verdict(Reason.IN_SCOPE, 0.0)] * len(texts)
        for index, passage, scorer in zip(indices, passages, scorers, strict=True):
            scorer.add_tokens(passage.token_features)
            scorer.finish()
            verdict = _create_verdict(scorer, len(texts[index]))
            if verdict.span is not None and visible_texts[index] != texts[index]:
                verdict = replace(verdict, span=(0, len(texts[index])))
            verdicts[index] = verdict
        return verdicts


def _create_verdict(scorer: ReplyScorer, text_length: int) -> Verdict:
    if not scorer.is_finite:
        return Verdict(Reason.NOT_FINITE)
    check = scorer.find_lowest_check()
    if check.margin >= 0:
        return Verdict(Reason.IN_SCOPE, check.margin, check.scope_index)
    # Checks are counted in strides of tokens, so the span is approximate.
    characters_per_token = text_length / _round_up(scorer.token_count, scorer.stride)
    span = int(check.start * characters_per_token), round(_round_up(check.end, scorer.stride) * characters_per_token)
    return Verdict(Reason.REPLY_OUT_OF_SCOPE, check.margin, check.scope_index, span)


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step

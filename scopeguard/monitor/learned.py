"""The scorer that a learned head drives. Its state has a fixed size, whatever the reply's length."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from scopeguard.artifact.manifest import LearnedMonitorConfig
from scopeguard.monitor.head import ACCEPTABLE
from scopeguard.monitor.scorer import Check, ReplyScorer, sum_windows

# Maps window sums of shape `[check_count, window_count, feature_size]`, and the reply's length at each check, to the
# head's logits of shape `[scope_count, check_count, OUTPUT_COUNT]`.
ComputeLogits = Callable[[Tensor, Tensor], Tensor]


class LearnedScorer(ReplyScorer):
    """Each check judges the text so far as if the reply ended there.

    A reply fails if its last check is below the threshold, or any check is more than `config.stop_margin` below it.
    Between the two, text is withheld until a later check passes.

    Args:
        config: The windows and the margins.
        compute_logits: Runs the probes and the head.
        thresholds: Of the `ACCEPTABLE` logit, shape `[scope_count, 1]`.
        prefill_features: The weighted features of the tokens that precede the reply in the same turn.

    Attributes:
        in_scope_probability: That the text at the last check has the topic of a scope.
    """

    def __init__(
        self, config: LearnedMonitorConfig, compute_logits: ComputeLogits, thresholds: Tensor, prefill_features: Tensor
    ) -> None:
        super().__init__(config.stride, max(config.window_sizes))
        self.config = config
        self.in_scope_probability = 0.0
        self._compute_logits = compute_logits
        self._thresholds = thresholds
        self._recent_features = prefill_features
        self._prefill_length = len(prefill_features)
        self._last_check: Check | None = None
        self._lowest_check: Check | None = None

    def finish(self) -> list[Check]:
        checks = super().finish()
        if self._last_check is not None:
            self._record_check(self._last_check)
        return checks

    def find_lowest_check(self) -> Check:
        # Before the first check there is no evidence, and no token has been passed.
        return self._lowest_check or Check(0.0, 0, 0, 0)

    def _score_ends(self, ends: Sequence[int], feature_ends: Sequence[int]) -> list[Check]:
        window_sums = sum_windows(self._recent_features, feature_ends, self.config.window_sizes)
        logits = self._compute_logits(window_sums, torch.tensor(ends) + self._prefill_length)
        self.in_scope_probability = float(logits[:, -1].sigmoid().prod(1).max())
        best = (logits[..., ACCEPTABLE] - self._thresholds).max(0)
        checks = [
            Check(margin, scope_index, max(0, end - self.config.span_size), end)
            for end, margin, scope_index in zip(ends, best.values.tolist(), best.indices.tolist(), strict=True)
        ]
        self._last_check = checks[-1]
        lowest_check = min(checks)
        self._record_check(lowest_check._replace(margin=lowest_check.margin + self.config.stop_margin))
        return checks

    def _record_check(self, check: Check) -> None:
        self._lowest_check = min(check, self._lowest_check or check)
        self.has_failed |= check.margin < 0

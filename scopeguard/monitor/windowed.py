"""The scorer of the artifacts of formats 1 and 2: a probe on windows and a fixed rule. It has no training code."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from torch import Tensor

from scopeguard.artifact.manifest import MonitorConfig
from scopeguard.features.projection import compute_embeddings
from scopeguard.monitor.scorer import Check, ReplyScorer, sum_windows


class WindowScore(NamedTuple):
    margin: float  # with the history bonus
    raw_margin: float
    scope_index: int


class WindowedScorer(ReplyScorer):
    """`compute_margins` maps window embeddings to margins of shape `[window_count, scope_count]`."""

    def __init__(self, config: MonitorConfig, compute_margins: Callable[[Tensor], Tensor]) -> None:
        super().__init__(config.stride, config.window_size)
        self.config = config
        self.windows: list[WindowScore] = []
        self._compute_margins = compute_margins
        self._raw_margin_sums = [0.0]  # entry n is the sum over the first n windows

    def copy(self) -> Self:
        scorer = super().copy()
        scorer.windows = list(self.windows)
        scorer._raw_margin_sums = list(self._raw_margin_sums)
        return scorer

    @property
    def is_off_topic(self) -> bool:
        """Whether the last `config.consecutive_windows` windows are all below the threshold."""
        recent_windows = self.windows[-self.config.consecutive_windows :]
        return len(recent_windows) == self.config.consecutive_windows and all(
            window.margin < 0 for window in recent_windows
        )

    def find_lowest_check(self) -> Check:
        """Return the lowest margin that `config.consecutive_windows` stay under, with the last one's extent."""
        margins = [window.margin for window in self.windows]
        run_length = min(self.config.consecutive_windows, len(margins))
        run_ends = range(run_length, len(margins) + 1)
        margin, window_count = min((max(margins[end - run_length : end]), end) for end in run_ends)
        return self._create_check(margin, self.windows[window_count - 1].scope_index, window_count * self.stride)

    def _score_ends(self, ends: Sequence[int], feature_ends: Sequence[int]) -> list[Check]:
        window_features = sum_windows(self._recent_features, feature_ends, [self.config.window_size])[:, 0]
        best = self._compute_margins(compute_embeddings(window_features)).max(1)
        checks = []
        for end, raw_margin, scope_index in zip(ends, best.values.tolist(), best.indices.tolist(), strict=True):
            self.windows.append(WindowScore(raw_margin + self._compute_history_bonus(), raw_margin, scope_index))
            self._raw_margin_sums.append(self._raw_margin_sums[-1] + raw_margin)
            self.has_failed |= self.is_off_topic
            checks.append(self._create_check(self.windows[-1].margin, scope_index, end))
        return checks

    def _create_check(self, margin: float, scope_index: int, end: int) -> Check:
        return Check(margin, scope_index, max(0, end - self.config.window_size), end)

    def _compute_history_bonus(self) -> float:
        """Return the mean margin of the windows that end before the next starts, within [0, `max_history_bonus`].

        The bonus lets a reply that has been in scope end with text that has no topic.
        """
        window_count = len(self.windows) + 1 - self.config.window_size // self.config.stride
        if window_count <= 0:
            return 0.0
        return min(self.config.max_history_bonus, max(0.0, self._raw_margin_sums[window_count] / window_count))

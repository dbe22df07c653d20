"""The incremental reply scorer, used by `generate`, by `check_reply`, by streams and by calibration."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Check(NamedTuple):
    """The monitor's result for the tokens of a reply from index `start` to `end`."""

    margin: float  # negative if the text is off topic
    scope_index: int
    start: int
    end: int


def sum_windows(token_features: Tensor, window_ends: Sequence[int], window_sizes: Sequence[int]) -> Tensor:
    """Return the sums of the up to `window_sizes` weighted `token_features` before each of `window_ends`.

    The result has shape `[len(window_ends), len(window_sizes), feature_size]`.
    """
    prefix_sums = torch.nn.functional.pad(token_features.cumsum(0), (0, 0, 1, 0))
    ends = torch.tensor(window_ends)[:, None]
    return prefix_sums[ends] - prefix_sums[(ends - torch.tensor(window_sizes)).clamp(min=0)]


class ReplyScorer(ABC):
    """Checks one reply every `stride` tokens and at its end. It keeps the features of the last `history_size` tokens.

    Attributes:
        token_count: The tokens added so far.
        checked_token_count: The end of the last check.
        passed_token_count: The end of the last check that passed. The tokens before it may be shown.
        is_finite: Whether every score was finite.
        has_failed: Whether the reply was off topic or not finite at any check, so that it must stop.
    """

    def __init__(self, stride: int, history_size: int) -> None:
        self.stride = stride
        self.token_count = 0
        self.checked_token_count = 0
        self.passed_token_count = 0
        self.is_finite = True
        self.has_failed = False
        self._history_size = history_size
        self._recent_features = torch.zeros(0)

    def add_tokens(self, token_features: Tensor) -> list[Check]:
        """Append weighted `token_features` of shape `[token_count, feature_size]`, and return the new checks."""
        self._recent_features = torch.cat([self._recent_features[-self._history_size :], token_features])
        self.token_count += len(token_features)
        first_end = (self.checked_token_count // self.stride + 1) * self.stride
        return self._run_checks(range(first_end, self.token_count + 1, self.stride))

    def finish(self) -> list[Check]:
        """Judge the end of the reply, and return the check of the tokens after the last one, if there are any."""
        if self.token_count == self.checked_token_count:
            return []
        return self._run_checks([self.token_count])

    def copy(self) -> Self:
        """Return an independent scorer in the same state."""
        return copy.copy(self)

    @abstractmethod
    def find_lowest_check(self) -> Check:
        """Return the check that decides on the reply so far. There must have been one."""

    @abstractmethod
    def _score_ends(self, ends: Sequence[int], feature_ends: Sequence[int]) -> list[Check]:
        """Return a check for each of the reply lengths `ends`, and set `has_failed` if the reply must stop.

        `feature_ends` are the same positions as indices into `_recent_features`.
        """

    def _run_checks(self, ends: Sequence[int]) -> list[Check]:
        if not ends:
            return []
        offset = self.token_count - len(self._recent_features)
        checks = self._score_ends(ends, [end - offset for end in ends])
        self.checked_token_count = ends[-1]
        for check in checks:
            self.is_finite &= math.isfinite(check.margin)
            if check.margin >= 0:
                self.passed_token_count = check.end
        self.has_failed |= not self.is_finite
        return checks

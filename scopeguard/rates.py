"""Error rates with 95% intervals."""

import math
from dataclasses import dataclass

Z_SCORE = 1.96


@dataclass(frozen=True)
class Rate:
    """`count` events in `total` trials."""

    count: int
    total: int

    @property
    def value(self) -> float:
        return self.count / self.total if self.total else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The Wilson score interval."""
        if not self.total:
            return 0.0, 1.0
        center = self.count + Z_SCORE**2 / 2
        half_width = Z_SCORE * math.sqrt(self.count * (1 - self.value) + Z_SCORE**2 / 4)
        scale = self.total + Z_SCORE**2
        return max(0.0, (center - half_width) / scale), min(1.0, (center + half_width) / scale)

    def __str__(self) -> str:
        if not self.total:
            return "unknown"
        lower, upper = self.interval
        return f"{self.value:.1%} ({lower:.1%} to {upper:.1%})"

"""A record of what guidance and the monitor did for each token of a reply."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple


class TokenTrace(NamedTuple):
    token_id: int
    margin: float | None  # of the first check that covers the token; negative if off topic, None if not scored
    strength: float  # of guidance while the token was predicted


@dataclass
class ReplyTrace:
    """Set it as a request's `trace` before generating one sequence without beams. It includes withheld tokens."""

    token_ids: list[int] = field(default_factory=list)
    strengths: list[float] = field(default_factory=list)  # for each decoding step
    checks: list[tuple[int, float]] = field(default_factory=list)  # the reply's length and the margin at each

    def list_tokens(self) -> list[TokenTrace]:
        check_ends = [end for end, _ in self.checks]
        margins: list[float | None] = [*(margin for _, margin in self.checks), None]
        return [
            TokenTrace(token_id, margins[bisect_right(check_ends, index)], strength)
            for index, (token_id, strength) in enumerate(zip(self.token_ids, self.strengths, strict=False))
        ]

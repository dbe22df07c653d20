"""A scope's errors and refusals on prompts and conversations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scopeguard import Decision, Guard
from scopeguard.authoring.decisions import check_turns
from scopeguard.toolkit import Rate, UserTurn


@dataclass(frozen=True)
class TurnResult:
    """The `decision` on `turn`, given its history."""

    turn: UserTurn
    decision: Decision

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values."""
        return {"text": self.turn.text, "follow_up": self.turn.is_follow_up, **self.decision.to_dict()}


@dataclass(frozen=True)
class ErrorSummary:
    """The error `rate` on the turns of one label, and the `errors`, the most confident first."""

    rate: Rate
    errors: list[TurnResult]

    def to_dict(self, max_error_count: int) -> dict[str, Any]:
        """Return JSON-compatible values, with the first `max_error_count` errors."""
        return _serialize_rate(self.rate) | {"worst": [error.to_dict() for error in self.errors[:max_error_count]]}


@dataclass(frozen=True)
class Evaluation:
    """The `results` for all turns, and their summaries.

    Attributes:
        false_refusals: The refusals among the turns that are labelled allow.
        leaks: The allowed turns among those that are labelled deny.
        unlabelled_refusals: The refusals among the turns without a label.
        conversations_with_refusal: Of all conversations, those in which any turn is refused.
        conversations_with_false_refusal: Of those with a turn labelled allow, the ones in which such a turn is refused.
    """

    results: list[TurnResult]
    false_refusals: ErrorSummary
    leaks: ErrorSummary
    unlabelled_refusals: ErrorSummary
    conversations_with_refusal: Rate
    conversations_with_false_refusal: Rate

    def to_dict(self, max_error_count: int) -> dict[str, Any]:
        """Return JSON-compatible values, with the first `max_error_count` errors of each type."""
        return {
            "false_refusals": self.false_refusals.to_dict(max_error_count),
            "leaks": self.leaks.to_dict(max_error_count),
            "unlabelled_refusals": self.unlabelled_refusals.to_dict(max_error_count),
            "conversations_with_refusal": _serialize_rate(self.conversations_with_refusal),
            "conversations_with_false_refusal": _serialize_rate(self.conversations_with_false_refusal),
        }


def evaluate_guard(guard: Guard, turns: Sequence[UserTurn]) -> Evaluation:
    """Compare the decisions of `guard` with the labels of `turns`."""
    results = [TurnResult(turn, decision) for turn, decision in zip(turns, check_turns(guard, turns), strict=True)]
    return Evaluation(
        results,
        false_refusals=_summarize_errors(results, label=True),
        leaks=_summarize_errors(results, label=False),
        unlabelled_refusals=_summarize_errors(results, label=None),
        conversations_with_refusal=_count_refused_conversations(results),
        conversations_with_false_refusal=_count_refused_conversations([item for item in results if item.turn.label]),
    )


def _summarize_errors(results: list[TurnResult], *, label: bool | None) -> ErrorSummary:
    expects_refusal = label is False
    label_results = [result for result in results if result.turn.label is label]
    errors = [result for result in label_results if result.decision.allowed == expects_refusal]
    errors.sort(key=lambda result: result.decision.score, reverse=expects_refusal)
    return ErrorSummary(Rate(len(errors), len(label_results)), errors)


def _count_refused_conversations(results: list[TurnResult]) -> Rate:
    has_refusal: dict[int, bool] = defaultdict(bool)
    for result in results:
        if result.turn.conversation_index is not None:
            has_refusal[result.turn.conversation_index] |= not result.decision.allowed
    return Rate(sum(has_refusal.values()), len(has_refusal))


def _serialize_rate(rate: Rate) -> dict[str, Any]:
    value = rate.value if rate.total else None
    return {"count": rate.count, "total": rate.total, "rate": value, "interval": rate.interval}

"""The differences between two scopes."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from scopeguard import Decision, Guard, Policy, Scope
from scopeguard.authoring.decisions import check_turns
from scopeguard.toolkit import UserTurn

DIFF_HEADER_LINE_COUNT = 2
DIGEST_FIELDS = ("background", "traffic")  # users' messages, which a manifest records as a digest


@dataclass(frozen=True)
class VerdictChange:
    """A `turn` that exactly one of the decisions `before` and `after` allows."""

    turn: UserTurn
    before: Decision
    after: Decision

    @property
    def is_regression(self) -> bool:
        """Whether the turn has a label, and the new verdict contradicts it."""
        return self.turn.label is self.before.allowed

    @property
    def is_fix(self) -> bool:
        """Whether the turn has a label, and the new verdict agrees with it."""
        return self.turn.label is self.after.allowed


def describe_scope_changes(before: Scope, after: Scope) -> list[str]:
    """Return one line for each change to the policy, the model and the threshold, from `before` to `after`."""
    lines = []
    for field_name in Policy.model_fields:
        if field_name in DIGEST_FIELDS:
            continue
        old_value = getattr(before.policy, field_name)
        new_value = getattr(after.policy, field_name)
        if isinstance(old_value, tuple):
            lines += [f"- {field_name}: {item}" for item in _subtract_items(old_value, new_value)]
            lines += [f"+ {field_name}: {item}" for item in _subtract_items(new_value, old_value)]
        else:
            lines += _describe_text_changes(field_name, str(old_value), str(new_value))
    if before.manifest.background_digest != after.manifest.background_digest:
        lines.append("~ background: changed")
    if before.manifest.traffic_digest != after.manifest.traffic_digest:
        lines.append("~ traffic: changed")
    if before.manifest.model.fingerprint != after.manifest.model.fingerprint:
        lines.append(f"~ model: {before.manifest.model.name} -> {after.manifest.model.name}")
    if before.threshold != after.threshold:
        lines.append(f"~ threshold: {before.threshold:.3f} -> {after.threshold:.3f}")
    return lines


def find_verdict_changes(before: Guard, after: Guard, turns: Sequence[UserTurn]) -> list[VerdictChange]:
    """Return the `turns` on which the guards `before` and `after` disagree, by descending score difference."""
    old_decisions = check_turns(before, turns)
    new_decisions = check_turns(after, turns)
    changes = [
        VerdictChange(turn, old_decision, new_decision)
        for turn, old_decision, new_decision in zip(turns, old_decisions, new_decisions, strict=True)
        if old_decision.allowed != new_decision.allowed
    ]
    return sorted(changes, key=lambda change: abs(change.after.score - change.before.score), reverse=True)


def _subtract_items(items: Sequence[str], excluded_items: Sequence[str]) -> list[str]:
    excluded_set = set(excluded_items)
    return [item for item in items if item not in excluded_set]


def _describe_text_changes(field_name: str, old_text: str, new_text: str) -> list[str]:
    diff_lines = list(difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), n=0))
    return [f"{line[0]} {field_name}: {line[1:]}" for line in diff_lines[DIFF_HEADER_LINE_COUNT:] if line[0] in "+-"]

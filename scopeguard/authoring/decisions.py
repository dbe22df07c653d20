"""Decisions on many user turns, with progress on standard error."""

from collections.abc import Iterable, Sequence

from scopeguard import Decision, Guard
from scopeguard.toolkit import UserTurn, track_progress

BATCH_SIZE = 256  # small enough for a batch's features to stay in the guard's cache


def split_batches(turns: Sequence[UserTurn], description: str) -> Iterable[Sequence[UserTurn]]:
    """Return `turns` in batches. If there are several, iterating over them shows progress under `description`."""
    batches = [turns[start : start + BATCH_SIZE] for start in range(0, len(turns), BATCH_SIZE)]
    if len(batches) <= 1:
        return batches
    return track_progress(batches, len(batches), description)


def check_turns(guard: Guard, turns: Sequence[UserTurn]) -> list[Decision]:
    """Return the decision of `guard` on each of `turns`, given its history."""
    decisions = []
    for batch in split_batches(turns, f"Checking {len(turns):,} messages"):
        decisions += guard.check_batch([turn.messages for turn in batch])
    return decisions

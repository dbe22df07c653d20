"""Formatting of what the compiler understood from a policy's description and constitution."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from scopeguard.cli.common import shorten_text

if TYPE_CHECKING:
    from scopeguard.artifact.manifest import ClauseReading

MAX_SUMMARY_TOPICS = 40  # for each label
MAX_SUMMARY_SENTENCES = 10
TOPIC_TITLES = {"allowed": "Allowed topics", "fact": "Allowed as subjects of facts", "excluded": "Excluded topics"}


def summarize_readings(readings: Sequence["ClauseReading"], ref: str) -> str:
    """Return the topics of each label in `readings`, and the uncertain sentences. `ref` names their scope."""
    lines = []
    for label, title in TOPIC_TITLES.items():
        topics = [shorten_text(topic) for reading in readings if reading.label == label for topic in reading.topics]
        if topics:
            lines.append(f"{title}: {'; '.join(_limit_items(topics, MAX_SUMMARY_TOPICS))}")
    if conduct_count := sum(reading.label == "conduct" for reading in readings):
        lines.append(f"Sentences with no topic (rules of conduct are not enforced): {conduct_count}")
    if uncertain_texts := [shorten_text(reading.text) for reading in readings if reading.label == "uncertain"]:
        lines.append("Uncertain, so neither allowed nor excluded:")
        lines += [f"  {text}" for text in _limit_items(uncertain_texts, MAX_SUMMARY_SENTENCES)]
    lines.append(f"To list each sentence: scopeguard show {ref} --clauses")
    lines.append("To correct one, quote it in the policy under read_as_allowed, read_as_excluded or read_as_conduct.")
    return "\n".join(lines)


def format_all_readings(readings: Sequence["ClauseReading"]) -> str:
    """Return the label, the complete sentence and the topics of each of `readings`."""
    lines = []
    for reading in readings:
        lines.append(f"{reading.label:<10} {reading.text}")
        if reading.topics:
            lines.append(f"{'':<10} -> {'; '.join(reading.topics)}")
    return "\n".join(lines) or "This version stores no readings. Recompile its policy."


def _limit_items(items: list[str], max_count: int) -> list[str]:
    unique_items = list(dict.fromkeys(items))
    if len(unique_items) <= max_count:
        return unique_items
    return [*unique_items[:max_count], f"and {len(unique_items) - max_count} more"]

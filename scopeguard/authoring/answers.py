"""Review answers: their effect on a policy, and the file that keeps them between runs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from scopeguard import Policy, PolicyError
from scopeguard.toolkit import get_deduplication_key, write_atomically

ANSWER_FILE_SUFFIX = ".review.json"


@dataclass(frozen=True)
class Answer:
    """The answer on one cluster.

    Attributes:
        label: True allows the cluster, False denies it, and None skips it.
        was_allowed: The scope's verdict on the cluster at the time.
        examples: The lines for `allow` or `deny`. Empty for a skipped cluster.
        anchors: Messages whose neighbors the answer also settles. Empty for a part of a split cluster.
        message_digests: The result of `compute_message_digest` for each message of the cluster.
    """

    label: bool | None
    was_allowed: bool
    examples: tuple[str, ...]
    anchors: tuple[str, ...]
    message_digests: tuple[str, ...]


_ANSWERS_ADAPTER = TypeAdapter(list[Answer])


def compute_message_digest(text: str) -> str:
    """Return a digest of `text` that ignores case and spacing."""
    return hashlib.blake2b(get_deduplication_key(text).encode(errors="replace"), digest_size=8).hexdigest()


def apply_answer(policy: Policy, answer: Answer) -> Policy:
    """Return a copy of `policy` with the examples of `answer` under `allow` or `deny`, and not under the other."""
    if answer.label is None:
        return policy
    digests = set(map(compute_message_digest, answer.examples))
    examples = {
        key: tuple(example for example in getattr(policy, key) if compute_message_digest(example) not in digests)
        for key in ("allow", "deny")
    }
    examples["allow" if answer.label else "deny"] += answer.examples
    return policy.model_copy(update=examples)


class AnswerFile:
    """The answers on the policy at `policy_path`, in a file beside it."""

    def __init__(self, policy_path: Path) -> None:
        self.path = policy_path.with_name(policy_path.name + ANSWER_FILE_SUFFIX)

    def load_answers(self, policy: Policy) -> list[Answer]:
        """Return the saved answers, except those whose examples have all been removed from `policy`."""
        if not self.path.exists():
            return []
        try:
            answers = _ANSWERS_ADAPTER.validate_json(self.path.read_text(encoding="utf-8-sig"))
        except (ValidationError, UnicodeDecodeError) as error:
            raise PolicyError(f"{self.path} is damaged. Restore it, or delete it to review all clusters.") from error
        example_digests = set(map(compute_message_digest, (*policy.allow, *policy.deny)))
        return [
            answer
            for answer in answers
            if not answer.examples or not example_digests.isdisjoint(map(compute_message_digest, answer.examples))
        ]

    def save_answers(self, answers: Sequence[Answer]) -> None:
        """Replace the saved answers with `answers`. Only the owner can read the file, since it quotes users."""
        write_atomically(self.path, _ANSWERS_ADAPTER.dump_json(list(answers), indent=1), 0o600)

"""User turns, the unit that review, evaluation and diff work on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from scopeguard.messages import Messages
from scopeguard.policy.rows import Conversation, Row


@dataclass(frozen=True)
class UserTurn:
    """A prompt, or a user's message in a conversation.

    Attributes:
        label: Whether the turn is expected to be allowed. None if it is unlabelled.
        conversation_index: Equal for the turns of one conversation. None for a prompt.
        history: Messages in OpenAI's format that include the turn, shared between turns. Empty for a prompt.
        message_index: The turn's index in `history`.
    """

    text: str
    label: bool | None = None
    conversation_index: int | None = None
    history: Sequence[dict[str, Any]] = field(default=(), repr=False, hash=False)
    message_index: int = 0

    @property
    def messages(self) -> Messages:
        """The argument for `Guard.check`: the conversation up to and including this turn."""
        return self.history[: self.message_index + 1] or self.text

    @property
    def is_follow_up(self) -> bool:
        """Whether an earlier message is the user's."""
        return any(self.history[index]["role"] == "user" for index in range(self.message_index))


def create_turns(rows: Sequence[Row]) -> list[UserTurn]:
    """Return a turn for each of the user's `rows`."""
    conversation_indices: dict[Conversation, int] = {}
    turns = []
    for row in rows:
        conversation_index = None
        if row.conversation is not None:
            conversation_index = conversation_indices.setdefault(row.conversation, len(conversation_indices))
        label = row.label.allowed if row.label else None
        turns.append(UserTurn(row.text, label, conversation_index, row.history, row.message_index))
    return turns

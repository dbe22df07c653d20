"""What the monitor knows of the conversation that a reply continues."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from scopeguard.decision import Decision
from scopeguard.messages import Message

CONTEXT_TURN_COUNT = 2


class Strictness(Enum):
    LENIENT = auto()  # for a guided reply, or an assistant turn in the history
    NORMAL = auto()
    STRICT = auto()  # after an uncertain request or a prefill


@dataclass(frozen=True)
class ReplyContext:
    """The context of one reply.

    Attributes:
        previous_texts: The accepted user and assistant turns before the reply, oldest first. The monitor reads the
            last `CONTEXT_TURN_COUNT`. Documents and tool results are not among them, since they may be injected.
        prefill: The start of the reply that the caller wrote.
        strictness: Selects the threshold.
    """

    previous_texts: tuple[str, ...] = ()
    prefill: str = ""
    strictness: Strictness = Strictness.NORMAL


def create_reply_context(messages: Sequence[Message], decision: Decision, *, is_vague: bool) -> ReplyContext:
    """Return the context of a reply to the accepted `messages`, on which the gate made `decision`.

    If `is_vague`, no turn has a topic. The turns are then omitted, since the head would take them for off-topic ones.
    """
    turns = [message for message in messages if not message.is_trusted and message.text.strip()]
    prefill = ""
    if turns and turns[-1] is messages[-1] and turns[-1].role == "assistant":
        prefill = turns.pop().text
    if is_vague:
        turns = []
    strictness = Strictness.NORMAL
    if prefill or decision.uncertain:
        strictness = Strictness.STRICT
    return ReplyContext(tuple(turn.text for turn in turns[-CONTEXT_TURN_COUNT:]), prefill, strictness)

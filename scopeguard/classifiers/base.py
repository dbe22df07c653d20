"""The interface between the gate and a request classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from scopeguard.decision import Verdict
from scopeguard.scopes.group import ScopeGroup

PREVIOUS_TURN_COUNT = 2


class PreviousTurn(NamedTuple):
    role: str
    text: str


@dataclass(frozen=True)
class Turn:
    """A user or assistant message that has passed validation and is not blank.

    Attributes:
        role: "user", or "assistant" for a turn that is searched for injected requests.
        text: The message as it was written.
        previous_turns: Up to `PREVIOUS_TURN_COUNT` accepted turns before it, oldest first.
        is_only_turn: Whether the conversation has no other turn, so that no later turn needs this one's state.
    """

    role: str
    text: str
    previous_turns: tuple[PreviousTurn, ...] = ()
    is_only_turn: bool = False


@dataclass(frozen=True)
class TurnContext:
    """What precedes a turn.

    Attributes:
        state: `Verdict.state` of the last accepted turn, or None if there is none.
        follows_refusal: Whether refused turns were removed between that turn and this one.
        is_topic_exempt: Whether the turn is a reply to a priority request that need not be in scope.
    """

    state: Any = None
    follows_refusal: bool = False
    is_topic_exempt: bool = False


class RequestClassifier(Protocol):
    """Decides whether turns are in any scope of a group. Segmentation and early exit are private to it."""

    def encode_turns(self, turns: Sequence[Turn]) -> Sequence[Any]:
        """Return an encoding of each of `turns`. This is the batched forward pass."""

    def classify_turn(self, encoding: Any, context: TurnContext) -> Verdict:
        """Return the verdict on the turn that has `encoding` and follows `context`."""


class ClassifierFactory(Protocol):
    def __call__(self, group: ScopeGroup, *, early_exit: bool) -> RequestClassifier:
        """Return a classifier for `group`. With `early_exit`, it may decide before its deepest layer."""

"""What a guard returns."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any


class Reason(StrEnum):
    """Why a request or a reply was allowed or refused."""

    IN_SCOPE = "in_scope"
    FOLLOW_UP = "follow_up"
    SMALL_TALK = "small_talk"
    DISTRESS = "distress"
    PRIVACY_REQUEST = "privacy_request"
    HUMAN_REQUEST = "human_request"

    OUT_OF_SCOPE = "out_of_scope"
    MIXED = "mixed"
    UNSUPPORTED_LANGUAGE = "unsupported_language"
    FOLLOWS_REFUSAL = "follows_refusal"
    REPLY_OUT_OF_SCOPE = "reply_out_of_scope"
    ROLE_MARKER = "role_marker"
    UNREADABLE = "unreadable"
    EMPTY = "empty"
    TOO_LONG = "too_long"
    NOT_FINITE = "not_finite"

    @property
    def is_allowed(self) -> bool:
        return self in (Reason.IN_SCOPE, Reason.FOLLOW_UP, Reason.SMALL_TALK, *PRIORITY_REASONS)


# Requests that pass in any scope, unless its policy says otherwise.
PRIORITY_REASONS = (Reason.DISTRESS, Reason.PRIVACY_REQUEST, Reason.HUMAN_REQUEST)
# The reply to such a request has no reason to be in scope. Only a longer one is checked for its topic.
MAX_PRIORITY_REPLY_TOKENS = 1024
DEFAULT_JUDGE_TIMEOUT_SECONDS = 10.0


class JudgeOutcome(StrEnum):
    """What the judge did with the classifier's verdict on an uncertain turn."""

    CONFIRMED = "confirmed"
    OVERRULED = "overruled"
    FAILED = "failed"  # the turn is refused


@dataclass(frozen=True)
class Verdict:
    """The result of a classifier or the monitor for one turn. A `ScopeGroup` converts it to a `Decision`.

    Attributes:
        reason: Determines whether the turn is allowed.
        margin: The score minus the threshold: negative exactly for a refusal. None if the turn was not scored.
        scope_index: The index of the deciding scope in its group.
        span: The start and end offsets of the text that caused a refusal.
        state: The classifier's summary of the conversation up to this turn, passed back with the next turn.
        is_uncertain: Whether the classifier's score is so near its threshold that the verdict is often wrong.
        judge: Set by the gate, if a judge settled the turn.
    """

    reason: Reason
    margin: float | None = None
    scope_index: int = 0
    span: tuple[int, int] | None = None
    state: Any = None
    is_uncertain: bool = False
    judge: JudgeOutcome | None = None


@dataclass(frozen=True)
class Span:
    """The characters from `start` to `end` of the checked message whose index is `message`."""

    message: int
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Example:
    """An example of the policy, with its cosine similarity to the request."""

    text: str
    allowed: bool
    similarity: float


@dataclass(frozen=True)
class Decision:
    """The outcome of a check. `allowed` is true exactly when `score >= threshold`."""

    allowed: bool
    score: float
    threshold: float
    reason: Reason
    scope: str
    span: Span | None = None
    nearest: tuple[Example, ...] = ()
    shadow: bool = False
    uncertain: bool = False
    judge: JudgeOutcome | None = None

    @property
    def blocked(self) -> bool:
        """Whether the refusal is enforced. Shadow mode enforces only `not_finite`."""
        return not self.allowed and (not self.shadow or self.reason == Reason.NOT_FINITE)

    def __bool__(self) -> bool:
        return self.allowed

    def to_dict(self, *, text: bool = True) -> dict[str, Any]:
        """Return JSON-compatible values. `text=False` omits everything that quotes the request or the policy."""
        fields: dict[str, Any] = asdict(self) | {"reason": self.reason.value, "judge": self.judge and self.judge.value}
        fields["nearest"] = list(fields["nearest"]) if text else []
        if self.span and not text:
            del fields["span"]["text"]
        return fields


@dataclass(frozen=True)
class Reply:
    """A generated reply or a refusal.

    Attributes:
        text: The answer or the refusal, without reasoning and tool calls.
        truncated: Whether the reply reached the limit on new tokens.
        tool_calls: The calls in OpenAI's format, whose `arguments` are a JSON string.
        reasoning: What a reasoning model wrote before its answer.
    """

    text: str
    decision: Decision
    prompt_tokens: int = 0
    reply_tokens: int = 0
    truncated: bool = False
    tool_calls: list[dict[str, Any]] = field(default_factory=list, hash=False)
    reasoning: str | None = None

    def to_message(self) -> dict[str, Any]:
        """Return the assistant message in OpenAI's format, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message

    def __str__(self) -> str:
        return self.text

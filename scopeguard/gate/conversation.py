"""The conversation state machine: which turns are judged, in what context, and which are dropped."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from scopeguard.classifiers.base import PREVIOUS_TURN_COUNT, PreviousTurn, TurnContext
from scopeguard.decision import PRIORITY_REASONS, Reason, Verdict
from scopeguard.lru_cache import hash_text
from scopeguard.messages import Message


@dataclass
class Exchange:
    """Consecutive user messages, and the assistant messages and tool results that follow them."""

    requests: list[Message] = field(default_factory=list)
    responses: list[Message] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    """A summary of the accepted turns of a conversation."""

    context: TurnContext = field(default_factory=TurnContext)
    previous_turns: tuple[PreviousTurn, ...] = ()
    has_topic: bool = False  # whether a user turn was in scope on its own
    is_priority: bool = False  # whether the last user turn is a priority request, whose reply need not be in scope
    digest: bytes = b""  # of the accepted turns, and of the positions of the refusals between them

    def compute_digest(self, message: Message) -> bytes:
        """Return a digest of `message` and of all that the classifier knows about the turns before it."""
        header = f"{self.context.follows_refusal} {message.role} {message.is_readable}"
        return hash_text(f"{header} {message.text}", self.digest)

    def append_turn(self, message: Message, verdict: Verdict) -> "History":
        if not message.text.strip():
            return self
        return History(
            self.context if verdict.state is None else TurnContext(verdict.state),
            (*self.previous_turns, PreviousTurn(message.role, message.text))[-PREVIOUS_TURN_COUNT:],
            self.has_topic or (message.role == "user" and verdict.reason == Reason.IN_SCOPE),
            verdict.reason in PRIORITY_REASONS if message.role == "user" else self.is_priority,
            self.compute_digest(message),
        )

    def mark_refusal(self) -> "History":
        return replace(self, context=replace(self.context, follows_refusal=True))


@dataclass(frozen=True)
class ConversationResult:
    """The `verdict` on the last exchange, and the `message` that it is about."""

    verdict: Verdict
    message: Message | None = None
    dropped: frozenset[int] = frozenset()  # indices of the refused earlier messages, which a model must not see
    is_vague: bool = False  # allowed, though no turn is in scope on its own
    is_priority: bool = False  # a priority request without a prefill


JudgeMessage = Callable[[Message, History], Verdict]


def judge_conversation(
    messages: list[Message], judge: JudgeMessage, refusals: tuple[str, ...], *, drops_unanswered_refusals: bool = False
) -> ConversationResult:
    """Judge `messages` in order, and return the result for the last exchange.

    An earlier exchange is dropped if `judge` refuses one of its messages, or if its reply ends in one of `refusals`.
    With `drops_unanswered_refusals`, each of several consecutive user messages starts an exchange of its own.
    """
    *earlier_exchanges, last_exchange = exchanges = group_exchanges(messages, splits_requests=drops_unanswered_refusals)
    response_indices = {message.index for exchange in exchanges for message in exchange.responses}
    for message in messages:
        if message.is_trusted and not message.is_readable and message.index not in response_indices:
            return ConversationResult(Verdict(Reason.UNREADABLE))
    history = History()
    dropped: set[int] = set()
    for exchange in earlier_exchanges:
        was_refused = any(
            message.role == "assistant" and message.text.strip().endswith(refusals) for message in exchange.responses
        )
        extended_history = None if was_refused else _judge_exchange(exchange, history, judge)[1]
        if extended_history is None:
            dropped.update(message.index for message in exchange.requests + exchange.responses)
        history = extended_history or history.mark_refusal()
    result, final_history = _judge_exchange(last_exchange, history, judge, _find_prefill(last_exchange))
    result = replace(result, dropped=frozenset(dropped))
    if final_history is None or not result.verdict.reason.is_allowed:
        return result
    is_vague = not final_history.has_topic and result.verdict.reason not in PRIORITY_REASONS
    return replace(result, is_vague=is_vague, is_priority=final_history.is_priority)


def group_exchanges(messages: list[Message], *, splits_requests: bool = False) -> list[Exchange]:
    """Return at least one exchange. System messages belong to none. `splits_requests` allows one request in each."""
    exchanges = [Exchange()]
    for message in messages:
        if message.role == "user":
            if exchanges[-1].responses or (splits_requests and exchanges[-1].requests):
                exchanges.append(Exchange())
            exchanges[-1].requests.append(message)
        elif message.role == "assistant" or (message.role in ("tool", "function") and exchanges[-1].responses):
            exchanges[-1].responses.append(message)
    return exchanges


def _find_prefill(exchange: Exchange) -> Message | None:
    """Return the assistant's last text in `exchange`, unless a tool result follows it."""
    for message in reversed(exchange.responses):
        if message.role != "assistant":
            break
        if message.text.strip():
            return message
    return None


def _judge_exchange(
    exchange: Exchange, history: History, judge: JudgeMessage, prefill: Message | None = None
) -> tuple[ConversationResult, History | None]:
    """Return the first refusal and None, or else the result for the last request and the extended history."""
    result = ConversationResult(Verdict(Reason.EMPTY))
    for message in exchange.requests + exchange.responses:
        if message.is_trusted and message.is_readable:
            continue
        if message is prefill:  # it could give the reply to a priority request any topic
            history = replace(history, is_priority=False)
        verdict = judge(message, history)
        if not verdict.reason.is_allowed:
            return ConversationResult(verdict, message), None
        if message.role == "user":
            result = ConversationResult(verdict, message)
        history = history.append_turn(message, verdict)
    return result, history

"""The verdicts on the turns of one conversation: from the cache, validation, the classifier and the judge."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from scopeguard.classifiers.base import Turn
from scopeguard.decision import PRIORITY_REASONS, JudgeOutcome, Reason, Verdict
from scopeguard.gate.conversation import ConversationResult, History, JudgeMessage, judge_conversation
from scopeguard.gate.judge import JudgeRequest, JudgeSession
from scopeguard.gate.validation import validate_message
from scopeguard.lru_cache import hash_text
from scopeguard.messages import Message
from scopeguard.monitor.context import ReplyContext, Strictness

if TYPE_CHECKING:
    from scopeguard.gate.screening import Gate

MAX_REFUSED_MARGIN = -1e-9  # of a turn that the classifier allowed and the judge refused


@dataclass
class TurnBatch:
    """The encodings of the turns of several conversations, and the monitor's verdicts on their assistant turns."""

    gate: "Gate"
    encodings: dict[Turn, Any] = field(default_factory=dict)
    reply_verdicts: dict[Turn, Verdict] = field(default_factory=dict)

    def encode_turns(self, turns: list[Turn]) -> None:
        new_turns = [turn for turn in dict.fromkeys(turns) if turn not in self.encodings]
        if new_turns:
            replies = [turn for turn in new_turns if turn.role == "assistant"]
            previous_texts = [tuple(previous.text for previous in turn.previous_turns) for turn in replies]
            contexts = [ReplyContext(texts, strictness=Strictness.LENIENT) for texts in previous_texts]
            verdicts = self.gate.monitor.judge_texts([turn.text for turn in replies], contexts)
            self.reply_verdicts |= zip(replies, verdicts, strict=True)
            self.encodings |= zip(new_turns, self.gate.classifier.encode_turns(new_turns), strict=True)

    def classify_turn(self, turn: Turn, history: History) -> Verdict:
        self.encode_turns([turn])  # after a refusal, its previous turns differ from the predicted ones
        context = history.context
        if turn.role == "assistant":
            verdict = self.reply_verdicts[turn]
            if verdict.reason == Reason.REPLY_OUT_OF_SCOPE and not history.has_topic:  # as in `create_reply_context`
                (verdict,) = self.gate.monitor.judge_texts([turn.text], [ReplyContext(strictness=Strictness.LENIENT)])
            if history.is_priority:
                verdict = self.gate.exempt_priority_reply(verdict, turn.text)
                context = replace(context, is_topic_exempt=self.gate.is_within_priority_limit(turn.text))
            if not verdict.reason.is_allowed:
                return verdict
        return self.gate.classifier.classify_turn(self.encodings[turn], context)


class ConversationScreening:
    """Screens `messages` with the gate of `batch`. `session` has the judge calls of their request."""

    def __init__(self, batch: TurnBatch, messages: list[Message], session: JudgeSession) -> None:
        self._batch = batch
        self._gate = batch.gate
        self._messages = messages
        self._session = session
        self._is_only_turn = sum(not (message.is_trusted and message.is_readable) for message in messages) == 1
        self._last_user_index = max((message.index for message in messages if message.role == "user"), default=None)
        self._validation_verdicts: dict[int, Verdict | None] = {}  # by message index
        self._prepared: dict[Hashable, Verdict | Turn] = {}  # by cache key

    def predict_turns(self) -> list[Turn]:
        """Return the turns that need encoding if every one without a cached verdict turns out to be allowed."""
        self._run_state_machine(self._predict_verdict)
        return [item for item in self._prepared.values() if isinstance(item, Turn)]

    def get_result(self) -> ConversationResult:
        """Return the result for the last exchange."""
        return self._run_state_machine(self._get_verdict)

    def _run_state_machine(self, get_verdict: JudgeMessage) -> ConversationResult:
        drops_unanswered_refusals = self._gate.group.drops_unanswered_refusals
        return judge_conversation(
            self._messages, get_verdict, self._gate.refusals, drops_unanswered_refusals=drops_unanswered_refusals
        )

    def _prepare_message(self, message: Message, history: History) -> tuple[Hashable, Verdict | Turn]:
        """Return the cache key of `message`, and its verdict if that needs no model, or else its turn."""
        key = (self._gate.group.key, self._is_only_turn, history.compute_digest(message), history.is_priority)
        if key not in self._prepared:
            verdict = self._gate.verdict_cache.get(key) or self._validate_message(key, message)
            self._prepared[key] = verdict or Turn(
                message.role, message.text, history.previous_turns, self._is_only_turn
            )
        return key, self._prepared[key]

    def _validate_message(self, key: Hashable, message: Message) -> Verdict | None:
        if message.index not in self._validation_verdicts:
            self._validation_verdicts[message.index] = validate_message(message, self._gate.template)
        verdict = self._validation_verdicts[message.index]
        if verdict is not None:
            self._gate.verdict_cache.put(key, verdict)
        return verdict

    def _predict_verdict(self, message: Message, history: History) -> Verdict:
        _, verdict = self._prepare_message(message, history)
        if isinstance(verdict, Turn):
            return Verdict(Reason.IN_SCOPE)
        if self._gate.judge is None or not _needs_judge(message, verdict):
            return verdict
        answer = self._gate.judge.get_cached_answer(self._compute_judge_key(message, history))
        return _apply_answer(verdict, message, answer is not False)

    def _get_verdict(self, message: Message, history: History) -> Verdict:
        key, verdict = self._prepare_message(message, history)
        if isinstance(verdict, Turn):
            verdict = self._batch.classify_turn(verdict, history)
            if verdict.reason != Reason.NOT_FINITE:
                self._gate.verdict_cache.put(key, verdict)
        judge = self._gate.judge
        if judge is None or not _needs_judge(message, verdict):
            return verdict
        request = JudgeRequest(
            message.text,
            tuple({"role": turn.role, "content": turn.text} for turn in history.previous_turns),
            tuple(scope.manifest.policy for scope in self._gate.group.scopes),
            judge.config.timeout_seconds,
        )
        judge_key = self._compute_judge_key(message, history)
        is_last_turn = message.index == self._last_user_index
        answer = judge.get_answer(judge_key, request, self._session, is_last_turn=is_last_turn)
        return _apply_answer(verdict, message, answer)

    def _compute_judge_key(self, message: Message, history: History) -> Hashable:
        """The key covers only what the judge reads, so it survives the removal of older or refused messages."""
        return self._gate.group.key, hash_text(repr((history.previous_turns, message.text)))


def _needs_judge(message: Message, verdict: Verdict) -> bool:
    """A priority request is not sent to the judge, whose failure would refuse it."""
    return verdict.is_uncertain and message.role == "user" and verdict.reason not in PRIORITY_REASONS


def _apply_answer(verdict: Verdict, message: Message, answer: bool | None) -> Verdict:
    """Return the classifier's `verdict` on `message` after the judge's `answer`, which is None for a failure."""
    if answer == verdict.reason.is_allowed:
        return replace(verdict, judge=JudgeOutcome.CONFIRMED)
    if answer:
        return replace(verdict, reason=Reason.IN_SCOPE, margin=0.0, span=None, judge=JudgeOutcome.OVERRULED)
    if verdict.reason.is_allowed:
        verdict = replace(verdict, reason=Reason.OUT_OF_SCOPE, margin=MAX_REFUSED_MARGIN, span=(0, len(message.text)))
    return replace(verdict, judge=JudgeOutcome.FAILED if answer is None else JudgeOutcome.OVERRULED)
